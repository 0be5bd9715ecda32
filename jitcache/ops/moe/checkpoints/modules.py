"""Says whether a quantisation config's list of modules takes in a layer's routed experts."""

import fnmatch
import itertools
import re
from collections.abc import Iterator

from ....errors import UsageError

# How the model families name the path to their experts.
_PREFIXES = ("model", "model.language_model", "language_model.model", "backbone")
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
# The expert has a number that no layer has, so that a pattern for one layer does not match it.
_WEIGHTS = ("", ".down_proj", ".999.down_proj", ".999.w2")

# A name in full, or a part of one, that holds experts: a layer, its block, or what is in them.
_NAME = re.compile(
    rf"""(?!.*vis(ual|ion))
    (.*\blayers\.(?P<layer>\d+)\.?)?
    (({"|".join(_BLOCKS)})\.?)?
    (experts(\..*)?)?""",
    re.VERBOSE,
)


class Modules:
    """Each entry is a name, a glob, or a regular expression after "re:"."""

    def __init__(self, key: str, entries: object) -> None:
        entries = entries or []
        if not isinstance(entries, list) or not all(isinstance(it, str) for it in entries):
            raise UsageError(f"{key} must be a list of modules' names, not {entries!r}")
        self._layers: set[str | None] = set()  # None for a name that is in every layer
        self._patterns: list[re.Pattern[str]] = []
        for entry in filter(None, entries):
            if entry.startswith("re:") or "*" in entry:
                self._patterns.append(_compile(key, entry))
            elif match := _NAME.fullmatch(entry):
                self._layers.add(match["layer"])

    def cover(self, layer: int) -> bool:
        if self._layers & {None, str(layer)}:
            return True
        return any(it.match(name) for name in _names(layer) for it in self._patterns)


def _compile(key: str, entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
    except re.error as error:
        raise UsageError(f"{key} has {entry!r}, which is no regular expression: {error}") from None


def _names(layer: int) -> Iterator[str]:
    for prefix, block, weight in itertools.product(_PREFIXES, _BLOCKS, _WEIGHTS):
        yield f"{prefix}.layers.{layer}.{block}.experts{weight}"
