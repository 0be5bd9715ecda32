"""`append_latent`: writes a step's new tokens into a latent cache."""

from typing import Annotated, Any

from ....errors import UsageError
from ....runtime.layout import Layout
from ...host import Build, Call, Operator, Problem, ShippedKernel
from ...host.kinds import Pdl, Scale, Tensor, Tensors, require_tensor
from ...host.shipped import AMPERE_OR_LATER
from .cache import CACHE, LATENT, ROTATED, cache_fields, find_types, model_rows

APPEND = ShippedKernel(
    "attention/latent/append.cu",
    "jc::latent::append<{dtype}, {kv_dtype}>",
    AMPERE_OR_LATER,
    name="append_latent",
    constants={"block": "jc::latent::append_threads"},
)

PARAMS = Layout(
    "jc::latent::AppendParams",
    cache=CACHE,
    latent="pointer",
    rotated="pointer",
    latent_stride="int64",
    rotated_stride="int64",
    slots="pointer",
    slots_are_64bit="int32",
)


class _Written(Tensors):
    """One tensor, which the operator changes."""

    def __init__(self) -> None:
        super().__init__(written=True)

    def check(self, name: str, value: Any) -> Any:
        return require_tensor(name, value)


def _candidates(problem: Problem, arch: str) -> list[Build]:
    return [Build(APPEND, find_types(problem, "latent"))]


def _plan(call: Call) -> None:
    latent, rotated, slots = call.latent, call.rotated, call.slots
    latent.require(latent.rank == 2 and latent.shape[1] == LATENT, f"be [tokens, {LATENT}]")
    latent.vary(0)
    tokens = latent.shape[0]
    rotated.require_shape(latent.dtype, tokens, ROTATED)
    for part in (latent, rotated):
        part.require_aligned_rows()
    slots.require(slots.dtype in ("int32", "int64"), "be int32 or int64")
    slots.require_dense(slots.dtype, tokens)
    cache = cache_fields(call.kv_cache, call.kv_scale)
    call.kv_cache.require_no_overlap()
    if call.kv_scale == 0:
        raise UsageError("kv_scale must not be zero: the cache holds values divided by it")
    build = call.choose(dtype=latent.dtype, kv_dtype=call.kv_cache.dtype)

    params = call.fill(
        PARAMS,
        cache=cache,
        latent_stride=latent.strides[0],
        rotated_stride=rotated.strides[0],
        slots_are_64bit=slots.dtype == "int64",
    )
    call.launch(call.load(build), params, grid=tokens)


@Operator(
    plan=_plan,
    candidates=_candidates,
    required=("dtype",),
    fields=("kv_dtype",),
    for_model=model_rows,
).declare
def append_latent(
    latent: Tensor,
    rotated: Tensor,
    kv_cache: Annotated[Tensor, _Written()],
    slots: Tensor,
    *,
    kv_scale: Scale = 1.0,
    pdl: Pdl = True,
) -> None:
    """Write token t to page `slots[t] // P` of a latent cache, at place `slots[t] % P`.

    Args:
        latent: float16 or bfloat16 `[tokens, 512]`, with any stride between its rows.
        rotated: The rotated part of the key, `[tokens, 64]`, likewise.
        kv_cache: As `latent_attention` takes it. Its dtype says in which format to write.
        slots: int32 or int64 `[tokens]`. A negative one, or one past the cache, is skipped.
        kv_scale: What is stored is the token over this: a number, or one float32 on the GPU.
        pdl: Let the kernel set itself up while the one before it finishes.
    """
