"""A layer's launches: dispatch, the two projections, and combine."""

from typing import Any

from ...host import Call
from ...host.shipped import DEFAULT_ARCH
from ...host.specs import Spec
from ...host.symbols import ceil_div, minimum
from ..formats.block_fp8 import BLOCK, BlockFp8
from ..formats.plain import values_of
from ..formats.widened import ARRANGED_CHANNELS, arrange_fields
from ..gemm.config import has_tokens_on_n
from ..gemm.projection import OUT_TILE_ROWS, partial_sum_bytes
from ..gemm.table import ACTIVATIONS
from . import config
from .checks import Layer, check_layer
from .table import COMBINE_PARAMS, DISPATCH_PARAMS
from .workspace import Workspace, take_rows

MAX_PASS_PAIRS = 65536  # of a token and an expert. It bounds the temporary memory.
_CONSUMER_WARPS = 8


def plan_layer(call: Call) -> None:
    x, layer = call.x, check_layer(call)
    (out,) = call.results()
    out.require_aligned_rows()

    tokens = x.shape[0]
    count = int(ceil_div(tokens, MAX_PASS_PAIRS // layer.top_k))
    if count > 1:
        safe = out.is_apart_from(x) or (out.address, out.strides) == (x.address, x.strides)
        out.require(safe, "be x itself, or lie apart from it")
    size = ceil_div(tokens, max(count, 1))
    passes = _Passes(call, layer, size)
    for number in range(count):
        first = number * size
        passes.launch(out, first, size if number < count - 1 else tokens - first)


class _Passes:
    """The variants and the temporary memory for passes of up to this many tokens."""

    def __init__(self, call: Call, layer: Layer, tokens: int) -> None:
        self._call, self._layer = call, layer
        pairs, experts = tokens * layer.top_k, layer.up.experts
        problem = {**layer.problem, "mean_tokens": pairs / layer.all_experts}
        self._builds = config.stages(problem, DEFAULT_ARCH)
        call.load(self._builds.dispatch[0])

        # Padding lets every warp store its rows through TMA.
        self._token_tile = 1 if has_tokens_on_n(self._builds.up[0]) else OUT_TILE_ROWS
        rows = pairs + minimum(experts, pairs) * (self._token_tile - 1)
        form, dtype, hidden, space = layer.format.token_form, call.x.dtype, layer.up.k, Workspace()
        height = self._builds.up[0].params["tokens"]
        self._max_row_tiles = pairs // height + minimum(experts, pairs)
        self._row_tiles = space.tensor("int32", 1)
        self._bands = space.tensor("int32", self._max_row_tiles, 4)
        # Each projection's own, and then one for each row tile.
        self._counters = space.tensor("int32", 2 * call.sm_count + self._max_row_tiles)
        self._partial_sums = space.tensor("uint8", 2, partial_sum_bytes(call, height))
        self._row_of_pair = space.tensor("int32", pairs)
        self._route_map = space.tensor("int32", rows)
        self._row_weights = space.tensor("float32", rows) if call.weight_on_input else None
        self._tokens = None if form == "plain" else space.activations(form, dtype, tokens, hidden)
        self._inner = space.activations(form, dtype, rows, layer.down.k)
        self._rows = space.tensor(dtype, rows, hidden)
        space.allocate(call)

    def launch(self, out: Spec, first: int, count: int) -> None:
        """State the launches of one pass, over `count` tokens from `first` on."""
        call, layer = self._call, self._layer
        routing = {
            "experts": call.experts.advance(0, first),
            "weights": call.weights.advance(0, first),
            "expert_map": call.expert_map,
            "row_of_pair": self._row_of_pair,
            "pairs": count * layer.top_k,
            "top_k": layer.top_k,
            "all_experts": layer.all_experts,
            "local_experts": layer.up.experts,
            "experts_are_64_bit": call.experts.dtype == "int64",
            "weights_are_float32": call.weights.dtype == "float32",
        }
        tokens = self._dispatch(routing, take_rows(call.x, first, count))
        self._project(tokens)
        self._combine(routing, take_rows(out, first, count))

    def _dispatch(self, routing: dict[str, Any], x: Spec) -> Any:
        """Return the tokens in the form that the weights' format multiplies."""
        call, (count, hidden) = self._call, x.shape
        tokens: Any = take_rows(self._tokens, 0, count) if self._tokens else x
        if isinstance(tokens, BlockFp8):
            threads = ceil_div(hidden, BLOCK) * BLOCK // 8
        else:
            threads = tokens.shape[1] // ARRANGED_CHANNELS if self._tokens else 0
        params = call.fill(
            DISPATCH_PARAMS,
            sort={
                "routing": routing,
                "bands": self._bands,
                "row_tiles": self._row_tiles,
                "counters": self._counters,
                "counter_count": self._counters.shape[0],
                "tile_height": self._builds.up[0].params["tokens"],
                "route_map": self._route_map,
                "row_weights": self._row_weights,
                "token_tile": self._token_tile,
            },
            tokens=arrange_fields(x, values_of(tokens)),
            scales=tokens.scales if isinstance(tokens, BlockFp8) else None,
        )
        kernel = call.load(self._builds.dispatch[0])
        sorting = ceil_div(routing["pairs"], kernel.constants["block"])
        converting = ceil_div(count * threads, kernel.constants["token_threads"])
        call.launch(kernel, params, grid=sorting + converting)
        return tokens

    def _project(self, tokens: Any) -> None:
        call, layer = self._call, self._layer
        up, down = self._builds.up[0], self._builds.down[0]
        handoff = self._counters.advance(0, 2 * call.sm_count) if has_tokens_on_n(up) else None
        shared = {
            "bands": self._bands,
            "row_tiles": self._row_tiles,
            "max_row_tiles": self._max_row_tiles,
            "token_tile": self._token_tile,
            "owns_padding": True,
            "bias_is_f16": call.x.dtype == "float16",
        }
        layer.up.launch(
            *(call, up, tokens, self._inner, self._route_map),
            bias=call.up_bias,
            row_weights=self._row_weights,
            activation=ACTIVATIONS.index(layer.problem["activation"]),
            arranges_output=layer.format.token_form == "arranged",
            partial_sums=self._partial_sums,
            counters=self._counters,
            stored_warps=handoff,
            **shared,
        )
        layer.down.launch(
            *(call, down, self._inner, self._rows, None),
            bias=call.down_bias,
            partial_sums=self._partial_sums.advance(0, 1),
            counters=self._counters.advance(0, call.sm_count),
            awaited_warps=handoff,
            warps_of_row_tile=layer.up.tiles_across(call, up) * _CONSUMER_WARPS,
            **shared,
        )

    def _combine(self, routing: dict[str, Any], out: Spec) -> None:
        call, (count, hidden) = self._call, out.shape
        params = call.fill(
            COMBINE_PARAMS,
            routing=routing,
            rows=self._rows,
            out=out,
            out_stride=out.byte_strides[0],
            hidden=hidden,
        )
        kernel = call.load(self._builds.combine[0])
        call.launch(kernel, params, grid=count * ceil_div(hidden, 8 * kernel.constants["block"]))
