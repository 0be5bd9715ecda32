"""The keys of a build. docs/cache.md says what each covers, and why that is enough."""

from collections.abc import Mapping

from ..cubin import Cubin, Problem, problem_key
from ..variant import Variant, digest
from .probe import PROBE_SOURCE
from .sources import Sources
from .std_headers import REPLACEMENTS, STD_HEADERS
from .toolchain import Toolchain
from .worker.snapshot import Reading

_REVISION = 2  # raise it when a change here makes the same job give another cubin or description
_OWN_HEADERS = digest(_REVISION, PROBE_SOURCE, sorted((STD_HEADERS | REPLACEMENTS).items()))


def request_key(variant: Variant, sources: Sources) -> str:
    """The digest of all that is known before a compile, whichever compiler builds it."""
    return digest(variant.recipe, *sources.outline)


def winner_key(problem: Problem, sources: Sources) -> str:
    """The request key of a problem's winner."""
    return problem_key(problem, *sources.outline)


def build_key(request: str, toolchain: Toolchain) -> str:
    """The digest of a request as this toolchain builds it."""
    return digest(request, toolchain.description, _OWN_HEADERS)


def with_keys(
    cubin: Cubin,
    readings: Mapping[str, Reading],
    variant: Variant,
    sources: Sources,
    toolchain: Toolchain,
) -> Cubin | None:
    """Complete a new cubin by what its compile read. Return None if the files are otherwise."""
    files, search = sources.summarise(readings)
    request = request_key(variant, sources)
    key = build_key(request, toolchain)
    if search or len(files) > 1:
        key = digest(key, [*files.items()], [*search.items()])
    cubin = cubin._replace(key=key, request=request, files=files, search=search)
    return cubin if sources.match(cubin) else None
