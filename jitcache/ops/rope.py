"""Rotary position embedding, as kernels_src/common/rope.cuh reads it."""

import itertools
import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ..errors import UsageError
from .rules import integer, positive, require_known

_MOST_PAIRS = 128
_ROPE = struct.Struct(f"<5ifd{2 * _MOST_PAIRS}d")
_NEVER = 2**31 - 1

NO_ROPE = _ROPE.pack(0, 0, _NEVER, 0, _NEVER, 1, 0, *[0] * 2 * _MOST_PAIRS)


class Rope:
    """How Q and K turn with their position. Make one for a model, and pass it to every call.

    Args:
        dim: How many of a head's channels rotate, from the first.
        base: Pair i turns by `base ** (-2 * i / dim)` for each position. By default it is the
            `rope_theta` in `scaling`, or else 10,000.
        style: "neox" pairs channels i and i + dim / 2; "gptj" pairs neighbours.
        scaling: A Hugging Face config's `rope_scaling` or `rope_parameters`, of the type linear,
            dynamic, llama3, yarn or longrope.
        max_positions: That config's `max_position_embeddings`, which some scalings need.
        vision_span: (v, n) gives the n tokens after position v one position between them.
    """

    __slots__ = ("_dim", "_packed", "text")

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
        self._dim = integer("Rope's dim", dim, 2, 2 * _MOST_PAIRS)
        if dim % 2:
            raise UsageError(f"Rope's dim must be even, not {dim}")
        require_known([str(style)], ("neox", "gptj"), "RoPE style")
        if not isinstance(scaling, Mapping | None):
            raise UsageError(f"Rope's scaling must be a dictionary, not {scaling!r}")
        start, length = _checked_span(vision_span)

        spectrum = _Scaling(dim, base, scaling or {}, max_positions).spectrum()
        pairs = zip(spectrum.within, spectrum.beyond or spectrum.within, strict=True)
        turns = [radians / math.tau for radians in itertools.chain(*pairs)]
        self._packed = _ROPE.pack(
            dim,
            style == "gptj",
            start,
            length,
            spectrum.trained_length,
            spectrum.magnitude,
            spectrum.dynamic_factor,
            *turns,
            *[0] * (2 * _MOST_PAIRS - dim),
        )
        self.text = self._packed.rstrip(b"\0").hex()
        """The form that a custom op takes."""

    @classmethod
    @lru_cache(maxsize=64)
    def from_text(cls, text: str) -> "Rope":
        rope = cls.__new__(cls)
        rope.text, rope._packed = text, bytes.fromhex(text).ljust(_ROPE.size, b"\0")
        rope._dim = integer("Rope's dim", _ROPE.unpack(rope._packed)[0], 2, 2 * _MOST_PAIRS)
        return rope

    @property
    def dim(self) -> int:
        return self._dim

    def __bytes__(self) -> bytes:
        return self._packed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rope) and self._packed == other._packed

    def __hash__(self) -> int:
        return hash(self._packed)

    def __repr__(self) -> str:
        return f"<Rope over {self._dim} channels>"


def _checked_span(span: object) -> tuple[int, int]:
    if span is None:
        return _NEVER, 0
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise UsageError(f"vision_span must be (start, length), not {span!r}")
    start, length = (integer("each of vision_span", value, 0) for value in span)
    return start, length


class _Spectrum(NamedTuple):
    """Each pair's radians for a position, in a request within the trained length and beyond it."""

    within: list[float]
    beyond: list[float] | None = None
    trained_length: int = _NEVER
    magnitude: float = 1
    dynamic_factor: float = 0


class _Scaling:
    """Works a Hugging Face scaling out. Each type is the method of its name."""

    _TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")

    def __init__(
        self, dim: int, base: float | None, fields: Mapping[str, Any], max_positions: int | None
    ) -> None:
        self.fields = {name: value for name, value in fields.items() if value is not None}
        self.dim, self.max_positions = dim, max_positions
        self.base = self.number("rope_theta", 1e4) if base is None else positive("base", base)
        if self.base <= 1:
            raise UsageError(f"Rope's base must be above 1, not {self.base}")
        self.plain = [self.base ** (-2 * pair / dim) for pair in range(dim // 2)]

    def spectrum(self) -> _Spectrum:
        kind = self.fields.get("rope_type", self.fields.get("type"))
        if kind is None and self.fields.keys() - {"rope_theta", "partial_rotary_factor"}:
            raise UsageError("Rope's scaling needs a rope_type")
        require_known([str(kind or "default")], self._TYPES, "RoPE scaling")
        spectrum: _Spectrum = getattr(self, kind or "default")()
        return spectrum

    def default(self) -> _Spectrum:
        return _Spectrum(self.plain)

    def linear(self) -> _Spectrum:
        return _Spectrum(self.slowed([1] * len(self.plain), self.number("factor")))

    def dynamic(self) -> _Spectrum:
        integer("the dim of a dynamic Rope", self.dim, 4, 2 * _MOST_PAIRS)
        limit = self.limit() if self.max_positions else self.trained_length()
        return _Spectrum(self.plain, trained_length=limit, dynamic_factor=self.number("factor"))

    def llama3(self) -> _Spectrum:
        low, high = self.number("low_freq_factor"), self.number("high_freq_factor")
        turns = [self.trained_length() * radians / math.tau for radians in self.plain]
        shares = [1 - _ramp(count, low, high) for count in turns]
        return _Spectrum(self.slowed(shares, self.number("factor")))

    def yarn(self) -> _Spectrum:
        def pair_that_makes(turns: float) -> float:  # over the trained length
            return self.dim / 2 * math.log(self.trained_length() / (turns * math.tau), self.base)

        def boost(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        factor = self.extension()
        low = pair_that_makes(self.number("beta_fast", 32))
        high = pair_that_makes(self.number("beta_slow", 1))
        if self.fields.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        shares = [_ramp(i, max(low, 0), min(high, self.dim - 1)) for i in range(len(self.plain))]
        magnitude = boost(1)
        if self.fields.get("mscale") and self.fields.get("mscale_all_dim"):
            magnitude = boost(self.number("mscale")) / boost(self.number("mscale_all_dim"))
        magnitude = self.number("attention_factor", magnitude)
        return _Spectrum(self.slowed(shares, factor), magnitude=magnitude)

    def longrope(self) -> _Spectrum:
        trained = self.trained_length()
        if "attention_factor" in self.fields:
            magnitude = self.number("attention_factor")
        else:
            magnitude = math.sqrt(1 + math.log(max(self.extension(), 1), trained))
        within, beyond = self.divided("short_factor"), self.divided("long_factor")
        return _Spectrum(within, beyond, trained, magnitude)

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
