"""Which variants serve a layer's four launches, a manifest's row and a model."""

from typing import NamedTuple

from ...host import Build, ModelShard, Problem, ShippedKernel
from ...host.checks import DTYPES_16BIT, dtype_among, require_known
from ...host.shipped import HOPPER
from ..formats import format_named
from ..gemm import config as gemm
from ..gemm.table import ACTIVATIONS

DISPATCH = ShippedKernel(
    "moe/layer/dispatch.cu",
    "jc::moe::dispatch<{dtype}, jc::moe::{token_form}>",
    HOPPER,
    name="moe_dispatch",
    constants={
        "block": "jc::moe::sort_threads",
        "token_threads": "jc::moe::token_threads<jc::moe::{token_form}>",
    },
)

COMBINE = ShippedKernel(
    "moe/layer/combine.cu",
    "jc::moe::combine<{dtype}>",
    HOPPER,
    name="moe_combine",
    constants={"block": "jc::moe::combine_threads"},
)


class Stages(NamedTuple):
    """The candidates for each launch, the best first."""

    dispatch: list[Build]
    up: list[Build]
    down: list[Build]
    combine: list[Build]


def stages(problem: Problem, arch: str) -> Stages:
    """Only the projections' tiles depend on the batch, through the problem's "mean_tokens"."""
    weights = format_named(problem.get("format", "plain"))
    dtype = dtype_among("x's dtype", problem["dtype"], *DTYPES_16BIT)
    activation = str(problem.get("activation", "silu"))
    require_known([activation], ACTIVATIONS[1:], "activation")
    inner, _ = weights.model_dtypes(dtype)
    shared = {"dtype": inner, "format": weights.name, "mean_tokens": problem.get("mean_tokens", 0)}
    shared["paired"] = False  # a router's counts are uneven, so many pairs would be half idle
    up = {"Routed"} if activation == "relu2" else {"Routed", "Gated"}
    return Stages(
        [Build(DISPATCH, {"dtype": dtype, "token_form": weights.token_form})],
        gemm.candidates(shared | {"out_dtype": inner, "features": up}, arch),
        gemm.candidates(shared | {"out_dtype": dtype, "features": ()}, arch),
        [Build(COMBINE, {"dtype": dtype})],
    )


def candidates(problem: Problem, arch: str) -> list[Build]:
    return stages(problem, arch).dispatch


def variants(row: Problem, arch: str) -> list[Build]:
    return [build for stage in stages(row, arch) for build in stage]


def model_rows(model: ModelShard) -> list[Problem]:
    row = {"format": model.expert_format, "activation": model.expert_activation}
    return [row | {"dtype": model.dtype}] if model.expert_format else []
