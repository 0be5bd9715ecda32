"""The structs of kernels_src/moe/layer."""

from ....runtime.layout import Layout
from ..formats.widened import ARRANGE_PARAMS

ROUTING = Layout(
    "jc::moe::Routing",
    **dict.fromkeys(("experts", "weights", "expert_map", "row_of_pair"), "pointer"),
    **dict.fromkeys(("pairs", "top_k", "all_experts", "local_experts"), "int32"),
    **dict.fromkeys(("experts_are_64_bit", "weights_are_float32"), "int32"),
)

SORT_PARAMS = Layout(
    "jc::moe::SortParams",
    routing=ROUTING,
    **dict.fromkeys(("route_map", "row_weights", "bands", "row_tiles", "counters"), "pointer"),
    **dict.fromkeys(("counter_count", "token_tile", "tile_height"), "int32"),
)

DISPATCH_PARAMS = Layout(
    "jc::moe::DispatchParams", sort=SORT_PARAMS, tokens=ARRANGE_PARAMS, scales="pointer"
)

COMBINE_PARAMS = Layout(
    "jc::moe::CombineParams",
    routing=ROUTING,
    rows="pointer",
    out="pointer",
    out_stride="int64",
    hidden="int32",
    weight_on_input="int32",
)
