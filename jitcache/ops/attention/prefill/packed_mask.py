"""`pack_mask`: from booleans to the bits that prefill attention reads."""

from typing import NamedTuple

from ....runtime.layout import Layout
from ...host import Build, Call, Operator, Result, ShippedKernel
from ...host.checks import MAX_TOKENS
from ...host.kinds import Outs, Tensor
from ...host.shipped import AMPERE_OR_LATER
from ...host.symbols import ceil_div, maximum
from ..ragged import LENGTHS, length_fields

PACK_MASK = ShippedKernel(
    "attention/prefill/pack_mask.cu",
    "jc::prefill::pack_mask",
    AMPERE_OR_LATER,
    constants={"block": "jc::warpgroup_threads"},
)

PARAMS = Layout(
    "jc::prefill::MaskParams",
    **dict.fromkeys(("mask", "bits", "rows"), "pointer"),
    q=LENGTHS,
    kv=LENGTHS,
    **dict.fromkeys(("request_stride", "query_stride", "key_stride"), "int64"),
    **dict.fromkeys(("requests", "queries", "keys"), "int32"),
)


class PackedMask(NamedTuple):
    bits: Tensor  # int32 [rows / 64, columns / 64, 128]
    rows: Tensor  # int32 [requests + 1]: where each request's rows start


def _results(call: Call) -> list[Result]:
    mask = call.mask
    mask.require(mask.dtype == "bool" and mask.rank == 3, "be bool [requests, queries, keys]")
    requests, queries, keys = mask.shape
    height, width = 2 * maximum(ceil_div(queries, 128), 1), 4 * maximum(ceil_div(keys, 256), 1)
    bits = Result("bits", (requests * height, width, 128), "int32")
    return [bits, Result("rows", (requests + 1,), "int32")]


def _plan(call: Call) -> None:
    mask = call.mask
    mask.vary(0, 1, 2)
    bits, rows = call.results()
    bits.require_contiguous()
    rows.require_contiguous()
    requests, queries, keys = mask.shape
    mask.require(keys <= 2**21, "have at most 2^21 keys")
    params = call.fill(
        PARAMS,
        q=length_fields(call.cu_seqlens, call.q_lens, requests, MAX_TOKENS),
        kv=length_fields(call.cu_kv_seqlens, call.kv_lens, requests, MAX_TOKENS),
        request_stride=mask.strides[0],
        query_stride=mask.strides[1],
        key_stride=mask.strides[2],
        requests=requests,
        queries=queries,
        keys=keys,
    )
    if not call.launch(call.load(call.choose()), params, grid=(bits.shape[0], bits.shape[1])):
        call.zero(rows)


@Operator(
    plan=_plan,
    results=_results,
    returns=PackedMask,
    candidates=lambda problem, arch: [Build(PACK_MASK, {})],
).declare
def pack_mask(
    mask: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    q_lens: Tensor | None = None,
    cu_kv_seqlens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    out: Outs | None = None,
) -> PackedMask:
    """Pack a custom mask for `prefill_attention`. docs/prefill.md has the layout.

    Args:
        mask: bool `[requests, queries, keys]` of any strides; True lets the query see the key.
        cu_seqlens: With the next three, the lengths as `prefill_attention` takes them. Entries past
            them are not read. By default a request has all of its queries and keys.
        out: An earlier result for a mask of this shape, to write to.
    """
