"""Halves: where a gated W has its gate's rows, and where the others."""

from dataclasses import dataclass, replace

from ..host.specs import Spec


@dataclass(frozen=True)
class Halves:
    """Row `half * half_step + feature * feature_step` of an expert's W gives a feature."""

    gate: str | None  # "first", "second" or "alternating"; with None, W is all one half
    rows: int

    @property
    def count(self) -> int:
        return 2 if self.gate else 1

    @property
    def features(self) -> int:
        return self.rows // self.count

    @property
    def steps(self) -> tuple[int, int]:
        return (1, 2) if self.gate == "alternating" else (self.features, 1)

    def view(self, w: Spec) -> Spec:
        """Return `[experts, rows, columns]` as `[experts, halves, features, columns]`."""
        (experts, _, columns), (expert, row, column) = w.shape, w.strides
        strides = (expert, *(step * row for step in self.steps), column)
        return replace(w, shape=(experts, self.count, self.features, columns), strides=strides)

    def fields(self) -> dict[str, int]:
        """Return the values of the GEMM's `Params` that say this."""
        half_step, feature_step = self.steps
        return {
            "w_rows": self.rows,
            "features": self.features,
            "gate_half": int(self.gate == "second"),
            "half_step": half_step,
            "feature_step": feature_step,
        }
