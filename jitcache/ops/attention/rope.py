"""Rotary position embedding, as kernels_src/attention/rope.cuh reads it."""

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from ...errors import UsageError
from ...runtime.layout import Layout, Repeated
from ..host.checks import integer, require_known
from ..host.kinds import Kind, type_name
from .rope_scaling import Scaling

_MAX_PAIRS = 128
_NEVER = 2**31 - 1

ROPE = Layout(
    "jc::Rope",
    **dict.fromkeys(("channels", "interleaved", "vision_start", "vision_length"), "int32"),
    trained_length="int32",
    magnitude="float32",
    dynamic_factor="float64",
    frequencies=Repeated(Layout(within="float64", beyond="float64"), _MAX_PAIRS),
)

NO_ROPE = ROPE.pack(
    dict.fromkeys(ROPE.fields) | {"vision_start": _NEVER, "trained_length": _NEVER, "magnitude": 1}
)


class Rope:
    """How Q and K turn with their position. Make one for a model, and pass it to every call.

    Args:
        dim: How many of a head's channels rotate, from the first. Where `scaling` has a
            `partial_rotary_factor`, that is the head's size times it.
        base: Pair i turns by `base ** (-2 * i / dim)` for each position. By default it is the
            `rope_theta` in `scaling`, or else 10,000.
        style: "neox" pairs channels i and i + dim / 2; "gptj" pairs neighbours.
        scaling: A Hugging Face config's `rope_scaling` or `rope_parameters`, of the type linear,
            dynamic, llama3, yarn or longrope.
        max_positions: That config's `max_position_embeddings`, which some scalings need.
        vision_span: (v, n) gives the n tokens after position v one position between them.
    """

    __slots__ = ("_dim", "_packed", "_share", "text")

    def __init__(
        self,
        dim: int,
        base: float | None = None,
        *,
        style: Literal["neox", "gptj"] = "neox",
        scaling: Mapping[str, Any] | None = None,
        max_positions: int | None = None,
        vision_span: tuple[int, int] | None = None,
    ) -> None:
        self._dim = integer("Rope's dim", dim, 2, 2 * _MAX_PAIRS)
        if dim % 2:
            raise UsageError(f"Rope's dim must be even, not {dim}")
        require_known([str(style)], ("neox", "gptj"), "RoPE style")
        if not isinstance(scaling, Mapping | None):
            raise UsageError(f"Rope's scaling must be a dictionary, not {scaling!r}")
        start, length = _checked_span(vision_span)

        scaled = Scaling(self._dim, base, scaling or {}, max_positions)
        spectrum = scaled.spectrum()
        pairs = zip(spectrum.within, spectrum.beyond or spectrum.within, strict=True)
        fields = {
            "channels": self._dim,
            "interleaved": style == "gptj",
            "vision_start": start,
            "vision_length": length,
            "trained_length": spectrum.trained_length or _NEVER,
            "magnitude": spectrum.magnitude,
            "dynamic_factor": spectrum.dynamic_factor,
            "frequencies": [{"within": a / math.tau, "beyond": b / math.tau} for a, b in pairs],
        }
        self._packed, self._share = ROPE.pack(fields), scaled.rotary_share()
        self.text = self._packed.rstrip(b"\0").hex() + (f"/{self._share}" if self._share else "")
        """The form that a custom op takes."""

    @classmethod
    @lru_cache(maxsize=64)
    def from_text(cls, text: str) -> "Rope":
        rope = cls.__new__(cls)
        packed, _, share = text.partition("/")
        try:
            rope._packed = bytes.fromhex(packed).ljust(ROPE.size, b"\0")
            rope.text, rope._share = text, float(share) if share else None
        except ValueError:
            raise UsageError(f"{text[:20]!r} does not start the text of a Rope") from None
        (channels,) = struct.unpack_from("<i", rope._packed, ROPE.offsets["channels"])
        rope._dim = integer("Rope's dim", channels, 2, 2 * _MAX_PAIRS)
        return rope

    @property
    def dim(self) -> int:
        return self._dim

    def require_fit(self, head_dim: int) -> None:
        """Raise UsageError unless it is meant for heads of this size."""
        if self._dim > head_dim:
            raise UsageError(f"rope has {self._dim} channels, and a head only {head_dim}")
        if self._share and self._dim != (wanted := int(head_dim * self._share)):
            raise UsageError(
                f"rope's partial_rotary_factor of {self._share} rotates {wanted} of a head's "
                f"{head_dim} channels, so its dim must be {wanted}, not {self._dim}"
            )

    def __bytes__(self) -> bytes:
        return self._packed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rope) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"<Rope over {self._dim} channels>"


class RopeKind(Kind):
    schema = "str"

    def check(self, name: str, value: Any) -> Any:
        if not isinstance(value, Rope):
            raise UsageError(f"{name} must be a jitcache.ops.Rope, not {type_name(value)}")
        return value

    def to_schema(self, value: Any) -> Any:
        return self.check("rope", value).text

    def from_schema(self, value: Any) -> Any:
        return Rope.from_text(value)


def _checked_span(span: object) -> tuple[int, int]:
    if span is None:
        return _NEVER, 0
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise UsageError(f"vision_span must be (start, length), not {span!r}")
    start, length = (integer("each of vision_span", value, 0) for value in span)
    return start, length
