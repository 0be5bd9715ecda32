"""From a Hugging Face config's `rope_parameters` to the frequencies that they stand for."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import UsageError
from ..host.checks import integer, positive, require_known

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")

# As in transformers, a type ignores those of these keys that belong to other types.
_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "alpha"),
    *("max_position_embeddings", "original_max_position_embeddings", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)

_MSCALES = (
    "the magnitude cannot change with the length; "
    "where short_mscale and long_mscale are equal, pass that as attention_factor instead"
)
_REFUSED = {
    "short_mscale": _MSCALES,
    "long_mscale": _MSCALES,
    "llama_4_scaling_beta": "it scales Q by its position; scale Q yourself, and drop the key",
    "mrope_section": "a token has one position here, not three",
}


class Spectrum(NamedTuple):
    """Each pair's radians for a position, in a request within the trained length and beyond it."""

    within: list[float]
    beyond: list[float] | None = None
    trained_length: int | None = None
    magnitude: float = 1
    dynamic_factor: float = 0


class Scaling:
    """Works a Hugging Face scaling out. Each type is the method of its name."""

    def __init__(
        self, dim: int, base: float | None, fields: Mapping[str, Any], max_positions: int | None
    ) -> None:
        self.fields = {name: value for name, value in fields.items() if value is not None}
        self.truncates = fields.get("truncate", True)
        self.dim, self.max_positions = dim, max_positions
        self.base = self.number("rope_theta", 1e4) if base is None else positive("base", base)
        if self.base <= 1:
            raise UsageError(f"Rope's base must be above 1, not {self.base}")
        self.plain = self.powers(self.base)

    def spectrum(self) -> Spectrum:
        kind = self.fields.get("rope_type", self.fields.get("type"))
        if kind is None and self.fields.keys() - {"rope_theta", "partial_rotary_factor"}:
            raise UsageError("Rope's scaling needs a rope_type")
        require_known([str(kind or "default")], _TYPES, "RoPE scaling")
        for key, reason in _REFUSED.items():
            if key in self.fields:
                raise UsageError(f"Rope does not serve the scaling's {key}: {reason}")
        require_known(map(str, self.fields), _KEYS, "RoPE scaling key")
        if "alpha" in self.fields and kind != "dynamic":
            raise UsageError(f"the scaling's alpha goes with the type dynamic, not {kind}")
        spectrum: Spectrum = getattr(self, kind or "default")()
        return spectrum

    def rotary_share(self) -> float | None:
        """Return the share of a head's channels that rotate, if the config names one."""
        name = "partial_rotary_factor"
        return self.number(name) if name in self.fields else None

    def default(self) -> Spectrum:
        return Spectrum(self.plain)

    def linear(self) -> Spectrum:
        return Spectrum(self.slowed([1] * len(self.plain), self.number("factor")))

    def dynamic(self) -> Spectrum:
        integer("the dim of a dynamic Rope", self.dim, 4)
        if self.fields.get("alpha"):  # HunYuan's: one larger base, whatever the length
            return Spectrum(
                self.powers(self.base * self.number("alpha") ** (self.dim / (self.dim - 2)))
            )
        limit = self.limit() if self.max_positions else self.trained_length()
        return Spectrum(self.plain, trained_length=limit, dynamic_factor=self.number("factor"))

    def llama3(self) -> Spectrum:
        low, high = self.number("low_freq_factor"), self.number("high_freq_factor")
        turns = [self.trained_length() * radians / math.tau for radians in self.plain]
        shares = [1 - _ramp(count, low, high) for count in turns]
        return Spectrum(self.slowed(shares, self.number("factor")))

    def yarn(self) -> Spectrum:
        def pair_that_makes(turns: float) -> float:  # over the trained length
            return self.dim / 2 * math.log(self.trained_length() / (turns * math.tau), self.base)

        def boost(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        factor = self.extension()
        low = pair_that_makes(self.number("beta_fast", 32))
        high = pair_that_makes(self.number("beta_slow", 1))
        if self.truncates:
            low, high = math.floor(low), math.ceil(high)
        shares = [_ramp(i, max(low, 0), min(high, self.dim - 1)) for i in range(len(self.plain))]
        magnitude = boost(1)
        if self.fields.get("mscale") and self.fields.get("mscale_all_dim"):
            magnitude = boost(self.number("mscale")) / boost(self.number("mscale_all_dim"))
        magnitude = self.number("attention_factor", magnitude)
        return Spectrum(self.slowed(shares, factor), magnitude=magnitude)

    def longrope(self) -> Spectrum:
        trained = self.trained_length()
        if "attention_factor" in self.fields:
            magnitude = self.number("attention_factor")
        else:
            magnitude = math.sqrt(1 + math.log(max(self.extension(), 1), trained))
        within, beyond = self.divided("short_factor"), self.divided("long_factor")
        return Spectrum(within, beyond, trained, magnitude)

    def powers(self, base: float) -> list[float]:
        return [base ** (-2 * pair / self.dim) for pair in range(self.dim // 2)]

    def slowed(self, shares: list[float], factor: float) -> list[float]:
        """Move each frequency its share of the way to `factor` times slower."""
        pairs = zip(self.plain, shares, strict=True)
        return [radians * (1 - share + share / factor) for radians, share in pairs]

    def divided(self, name: str) -> list[float]:
        factors = self.fields.get(name)
        if not isinstance(factors, list | tuple) or len(factors) != len(self.plain):
            raise UsageError(f"the scaling's {name} must list {len(self.plain)} numbers")
        pairs = zip(self.plain, factors, strict=True)
        return [radians / positive(f"each {name}", factor) for radians, factor in pairs]

    def number(self, name: str, default: float | None = None) -> float:
        return positive(f"the scaling's {name}", self.fields.get(name, default))

    def limit(self) -> int:
        return integer("max_positions, which this scaling needs,", self.max_positions, 2)

    def trained_length(self) -> int:
        name = "original_max_position_embeddings"
        return integer(name, self.fields[name], 2) if name in self.fields else self.limit()

    def extension(self) -> float:
        given = "factor" in self.fields
        return self.number("factor") if given else self.limit() / self.trained_length()


def _ramp(x: float, low: float, high: float) -> float:
    return min(max((x - low) / (high - low or 0.001), 0), 1)
