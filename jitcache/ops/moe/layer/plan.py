"""The checks of a layer, and its launches: dispatch, the two projections, and combine."""

from typing import Any

from ....errors import UsageError
from ...host import Call
from ...host.shipped import DEFAULT_ARCH
from ...host.specs import Spec
from ...host.symbols import ceil_div, minimum
from ..formats import format_of
from ..formats.block_fp8 import BLOCK, BlockFp8
from ..formats.plain import values_of
from ..formats.widened import ARRANGED_CHANNELS, arrange_fields
from ..gemm.config import has_tokens_on_n
from ..gemm.projection import OUT_TILE_ROWS, Projection
from ..gemm.table import ACTIVATIONS
from . import config
from .table import COMBINE_PARAMS, DISPATCH_PARAMS
from .workspace import Workspace, take_rows

MAX_PASS_PAIRS = 65536  # of a token and an expert. It bounds the temporary memory.
_MAX_TOP_K = 32


def plan_layer(call: Call) -> None:
    x = call.x
    x.require(x.rank == 2, "be [tokens, H]")
    x.vary(0)
    layer = _Layer(call)
    (out,) = call.results()
    out.require_aligned_rows()

    tokens = x.shape[0]
    passes = int(ceil_div(tokens, MAX_PASS_PAIRS // layer.top_k))
    if passes > 1:
        in_place = out.is_apart_from(x) or (out.address, out.strides) == (x.address, x.strides)
        out.require(in_place, "be x itself, or lie apart from it")
    size = ceil_div(tokens, max(passes, 1))
    layer.prepare(size)
    for number in range(passes):
        first = number * size
        layer.launch(out, first, size if number < passes - 1 else tokens - first)


class _Layer:
    """Making one checks the call."""

    def __init__(self, call: Call) -> None:
        self._call, self._format, x = call, format_of(call.w_up), call.x
        self._activation = call.activation or "silu"
        self._problem = {
            "dtype": x.dtype,
            "format": self._format.name,
            "activation": self._activation,
        }
        call.choose(**self._problem)  # refuses a dtype or a GPU
        self._check_weights()
        self._check_routing()
        x.require_aligned_rows()

    def _check_weights(self) -> None:
        call, x = self._call, self._call.x
        if (other := format_of(call.w_down)) is not self._format:
            raise UsageError(
                f"w_up and w_down must have one format, not {self._format.name} and {other.name}"
            )
        up, down = values_of(call.w_up), values_of(call.w_down)
        for values in (up, down):
            values.require(values.rank == 3 and 0 not in values.shape, "be [experts, F, K]")
        multiplied, _ = self._format.model_dtypes(x.dtype)
        self._up = Projection(call.w_up, multiplied, self._gate())
        self._down = Projection(call.w_down, multiplied, None)
        hidden, inner = self._up.k, self._up.halves.features
        x.require(x.shape[1] == hidden, f"have w_up's K of {hidden}")
        down.require(
            (*down.shape[:2], self._down.k) == (up.shape[0], hidden, inner),
            f"have {up.shape[0]} experts, an F of {hidden} and a K of {inner}, to go with w_up "
            f"and {self._activation}",
        )
        for bias, values in ((call.up_bias, up), (call.down_bias, down)):
            if bias:
                bias.require_dense(x.dtype, *values.shape[:2])

    def _gate(self) -> str | None:
        gate: str | None = self._call.gate
        if self._activation != "relu2":
            return gate or ("alternating" if self._activation == "gpt_oss" else "first")
        if gate:
            raise UsageError("relu2 has no gate, so gate must be None")
        return None

    def _check_routing(self) -> None:
        call, experts, weights = self._call, self._call.experts, self._call.weights
        experts.require(
            experts.dtype in ("int32", "int64")
            and experts.rank == 2
            and 1 <= experts.shape[1] <= _MAX_TOP_K,
            f"be int32 or int64 [tokens, top_k], with a top_k of 1 to {_MAX_TOP_K}",
        )
        self.top_k = int(experts.shape[1])
        experts.require_dense(experts.dtype, call.x.shape[0], self.top_k)
        weights.require(weights.dtype in ("float32", call.x.dtype), "be float32, or have x's dtype")
        weights.require_dense(weights.dtype, call.x.shape[0], self.top_k)
        self._all_experts = self._up.experts
        if expert_map := call.expert_map:
            expert_map.require(
                expert_map.dtype == "int32" and expert_map.rank == 1 and expert_map.shape[0] > 0,
                "be int32, with an entry for each of the router's experts",
            )
            expert_map.require_contiguous()
            self._all_experts = expert_map.shape[0]

    def prepare(self, tokens: int) -> None:
        """Choose the variants and make room, for passes of up to this many tokens."""
        call, form, pairs = self._call, self._format.token_form, tokens * self.top_k
        problem = self._problem | {"mean_tokens": pairs / self._all_experts}
        self._builds = config.stages(problem, DEFAULT_ARCH)
        call.load(self._builds.dispatch[0])

        # Padding lets every warp store its rows through TMA.
        self._token_tile = 1 if has_tokens_on_n(self._builds.up[0]) else OUT_TILE_ROWS
        rows = pairs + minimum(self._up.experts, pairs) * (self._token_tile - 1)
        dtype, hidden, space = call.x.dtype, self._up.k, Workspace()
        self._counts = space.tensor("int32", self._up.experts)
        self._row_of_pair = space.tensor("int32", pairs)
        self._route_map = space.tensor("int32", rows)
        self._row_weights = space.tensor("float32", rows) if call.weight_on_input else None
        self._tokens = None if form == "plain" else space.activations(form, dtype, tokens, hidden)
        self._inner = space.activations(form, dtype, rows, self._down.k)
        self._rows = space.tensor(dtype, rows, hidden)
        space.allocate(call)

    def launch(self, out: Spec, first: int, count: int) -> None:
        """State the launches of one pass, over `count` tokens from `first` on."""
        call = self._call
        routing = {
            "experts": call.experts.advance(0, first),
            "weights": call.weights.advance(0, first),
            "expert_map": call.expert_map,
            "row_of_pair": self._row_of_pair,
            "pairs": count * self.top_k,
            "top_k": self.top_k,
            "all_experts": self._all_experts,
            "local_experts": self._up.experts,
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
                "counts": self._counts,
                "route_map": self._route_map,
                "row_weights": self._row_weights,
                "token_tile": self._token_tile,
            },
            tokens=arrange_fields(x, values_of(tokens)),
            scales=tokens.scales if isinstance(tokens, BlockFp8) else None,
        )
        kernel = call.load(self._builds.dispatch[0])
        block = kernel.constants["block"]
        blocks = ceil_div(routing["pairs"], block) + ceil_div(count * threads, block)
        call.launch(kernel, params, grid=blocks)
        return tokens

    def _project(self, tokens: Any) -> None:
        call = self._call
        shared = {
            "sizes": self._counts,
            "token_tile": self._token_tile,
            "owns_padding": True,
            "bias_is_f16": call.x.dtype == "float16",
        }
        self._up.launch(
            *(call, self._builds.up[0], tokens, self._inner, self._route_map),
            bias=call.up_bias,
            row_weights=self._row_weights,
            activation=ACTIVATIONS.index(self._activation),
            arranges_output=self._format.token_form == "arranged",
            **shared,
        )
        self._down.launch(
            *(call, self._builds.down[0], self._inner, self._rows, None),
            bias=call.down_bias,
            only_x_is_recent=True,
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
