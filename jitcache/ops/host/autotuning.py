"""Lets the autotuner choose among an operator's candidates, by timing the call in hand."""

from collections.abc import Mapping, Sequence

from ...arch import compatible_archs
from ...cache.registry import default_registry
from ...cubin import Problem
from ...runtime import driver
from ...tuning.candidates import space_digest
from ...tuning.search import Search
from ...tuning.trials import Settings
from ...variant import canonical_params
from .shipped import Build
from .symbols import now, varies

# An operator only writes its results, and the tests hold each of its candidates to a reference.
# In a model, the other layers empty the L2 cache between two calls.
_SETTINGS = Settings(cold_l2=True, check=False, rtol=None, atol=None)


def search_among(builds: Sequence[Build], sizes: Mapping[str, int], device: int) -> Search:
    """`builds` are variants of one kernel, and the first is the default."""
    (template,) = {build.kernel.template for build in builds}
    rows = [canonical_params(build.params) for build in builds]
    common = {name: it for name, it in rows[0].items() if all(row[name] == it for row in rows)}
    candidates = [{name: row[name] for name in row if name not in common} for row in rows]
    problem = Problem(
        space=space_digest(template, candidates, *_SETTINGS),
        params=common,
        key=canonical_params({name: _bucket(size) for name, size in sizes.items()}),
        gpu=driver.model(device),
    )
    archs = compatible_archs(*driver.capability(device))
    return Search(template, candidates, _SETTINGS, problem, archs, default_registry())


def _bucket(size: int) -> int:
    """Round a size that varies up to a power of two, and leave the plan a guard for that range."""
    if not varies(size):
        return int(size)
    bound: int = 1 << max(now(size) - 1, 0).bit_length()
    bool(bound // 2 < size <= bound)
    return bound
