"""Where cubins are kept. Nothing here needs a compiler, a GPU or its driver."""

from typing import NamedTuple

from ..cubin import Cubin


class Found(NamedTuple):
    """A cubin; and for one in a cache, its key there and how long it took to compile."""

    cubin: Cubin
    key: str = ""
    seconds: float = 0.0
    is_latest: bool = False  # known to be what `lookup` finds in the disk cache
