"""Lets an engine choose between these kernels and one of its own."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ....arch import parse_arch
from ....errors import DriverError, UsageError
from ....runtime.driver import device_attribute
from ....runtime.frameworks import current_archs, current_device
from ...host.checks import integer, require_known
from ...host.shipped import DEFAULT_ARCH
from ..kv_cache import require_page_size
from . import DECODE


@dataclass(frozen=True)
class Answer:
    """True, or false with the `reason`."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def supports(*, arch: str | None = None, page_size: int | None = None, **problem: Any) -> Answer:
    """Say whether `decode_attention` and `generation_step` can serve a model.

    It needs no GPU and no torch, and compiles nothing.

    Args:
        arch: The target; by default the current GPU, if there is one.
        page_size: Tokens in a page; None for a linear cache.
        problem: The fields of a manifest's row, of which `dtype` and `head_dim` are required.
    """
    require_known(problem, DECODE.fields, "field")
    if arch is None:
        with suppress(DriverError):
            arch = current_archs()[0]
    target = DEFAULT_ARCH if arch is None else parse_arch(arch)
    try:
        DECODE.choose(problem, target)
        if page_size is not None:
            require_page_size(page_size)
    except UsageError as error:
        return Answer(str(error))
    return Answer()


def should_use(
    *,
    requests: int | None = None,
    kv_heads: int | None = None,
    history: int | None = None,
    multi_block: bool = True,
    forced: bool = False,
    sm_count: int | None = None,
    arch: str | None = None,
    page_size: int | None = None,
    **problem: Any,
) -> Answer:
    """Say whether a batch is supported, and has the work to fill the GPU.

    At build time, with no `requests`, this is `supports`.

    Args:
        requests: The batch size.
        kv_heads: On this GPU.
        history: The longest request's length.
        multi_block: Count a piece of work for each 128 tokens of a history, not just one.
        forced: Take the batch however small it is.
        sm_count: By default the current GPU's.
    """
    answer = supports(arch=arch, page_size=page_size, **problem)
    if not answer or requests is None or forced or (problem.get("max_q") or 1) > 1:
        return answer
    pieces = integer("requests", requests, 0) * integer("kv_heads", kv_heads)
    if multi_block:
        pieces *= max(1, integer("history", history, 0) // 128)
    if sm_count is None:
        sm_count = device_attribute(current_device(), "MULTIPROCESSOR_COUNT")
    if 4 * pieces < integer("sm_count", sm_count):
        return Answer(f"{pieces} pieces of work fill less than a quarter of {sm_count} SMs")
    return answer
