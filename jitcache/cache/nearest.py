"""Finds, among one kernel's stored variants, those that are most like a request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..cubin import Cubin
from ..variant import Value


class Neighbours:
    """Keeps sets of variants as the bits of an integer, so a search visits none of them."""

    def __init__(self, cubins: Sequence[Cubin]) -> None:
        self._cubins = cubins
        # By a parameter's name and value, by architecture, and by the number of parameters.
        self._with: defaultdict[object, int] = defaultdict(int)
        for position, cubin in enumerate(cubins):
            for feature in (*cubin.params.items(), cubin.arch, len(cubin.params)):
                self._with[feature] |= 1 << position

    def __bool__(self) -> bool:
        return bool(self._cubins)

    def nearest(self, params: Mapping[str, Value], archs: Iterable[str]) -> Iterator[Cubin]:
        """Yield those that share the most values, and of these the ones for `archs`, if any."""
        sharing = [(1 << len(self._cubins)) - 1]  # [n]: those that share at least n of the values
        for item in params.items():
            has_it = self._with.get(item, 0)
            sharing = [
                before | (one_fewer & has_it)
                for before, one_fewer in zip([*sharing, 0], [0, *sharing], strict=True)
            ]
        chosen = next(filter(None, reversed(sharing)), 0)
        chosen = chosen & self._with.get(len(params), 0) or chosen
        chosen = chosen & sum(self._with.get(arch, 0) for arch in set(archs)) or chosen
        while chosen:
            lowest = chosen & -chosen
            yield self._cubins[lowest.bit_length() - 1]
            chosen ^= lowest
