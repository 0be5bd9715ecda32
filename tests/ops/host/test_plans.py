"""Plans, on a fake driver: one serves every count, and none lets through what a new one refuses."""

import gc
import json
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import jitcache
from jitcache import UsageError, ops
from jitcache.ops.attention.decode.table import PARAMS as DECODE_PARAMS
from jitcache.ops.attention.kv_cache import KV_CACHE
from jitcache.ops.catalog import OPERATORS
from jitcache.runtime import torch_internals
from support import traced_calls
from support.traced_calls import CALLS, inputs


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def floats(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def operator_calls(call, tensors, monkeypatch):
    """Return the operator calls that `call` makes, with all of their arguments."""
    made = []

    def recording(function, *args, **options):
        made.append(partial(function, *args, **options))
        return made[-1]()

    with monkeypatch.context() as patch:
        for name in OPERATORS:
            patch.setattr(ops, name, partial(recording, getattr(ops, name)))
        call(**tensors)
    return made


def outcome(call, gpu):
    """Return what was launched and the results' forms, or else the refusal."""
    gpu.take_launches()
    try:
        results = [it for it in tree_leaves(call()) if isinstance(it, torch.Tensor)]
    except UsageError as error:
        assert not gpu.launches
        return str(error)
    return gpu.take_launches(), [(it.shape, it.stride(), it.dtype) for it in results]


def with_no_plans(call, gpu):
    """Another thread has none."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(outcome, call, gpu).result()


def ragged_prefill(q, k, v, lens, **_):
    starts = lens.new_tensor(range(len(lens) + 1)) * q.shape[1]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return ops.prefill_attention(q, (k, v), cu_seqlens=starts, cu_kv_seqlens=starts, window=7)


def paged_prefill(q, pool, lens, table, **_):
    lengths = {"cu_seqlens": ints(len(lens) + 1), "kv_lens": lens}
    return ops.prefill_attention(q.flatten(0, 1), POOL, **lengths, page_table=table, layout="NHD")


def paged_step_with_drafts(qkv, lens, table, tree, drafts, **_):
    speculation = {"mask": tree, "q_lens": drafts, "stats": True}
    return ops.generation_step(qkv.repeat(4, 1), POOL, lens, table, layout="NHD", **speculation)


def paged_decode(q, lens, table, **_):
    out = floats(len(q), 4, 64)
    return ops.decode_attention(out + 1, POOL, lens, table, layout="NHD", out=out)


def gemm_in_nvfp4(x, w, ends, **_):
    return ops.grouped_gemm(ops.quantize_nvfp4(x, 2.0), ops.quantize_nvfp4(w, 3.0), ends)


POOL = floats(9, 2, 16, 2, 64)

# Those of CALLS whose caches keep their size from batch to batch, as an engine's do, and some more.
STEADY = [
    *(ragged_prefill, paged_prefill, paged_step_with_drafts, paged_decode, gemm_in_nvfp4),
    *(traced_calls.prefill, traced_calls.prefill_with_a_mask, traced_calls.prefill_quantised),
    *(traced_calls.tree_mask, traced_calls.gemm, traced_calls.gemm_in_fp8),
    traced_calls.gemm_with_host_counts,
]


@pytest.mark.parametrize("call", STEADY)
def test_new_counts_make_no_plan(call, fake_gpu):
    call(**inputs("cpu", 3, 100))
    plans = fake_gpu.plans
    for sizes in [(1, 101), (2, 128), (9, 129), (40, 191)]:
        call(**inputs("cpu", *sizes))
    assert fake_gpu.plans == plans


@pytest.mark.parametrize(
    "call", [it for it in dict.fromkeys(CALLS + STEADY) if it is not traced_calls.gemm_in_nvfp4]
)
def test_an_earlier_plan_launches_what_a_new_one_would(call, fake_gpu, monkeypatch):
    for requests, tokens in [(3, 40), (5, 23), (1, 8), (70, 300), (3, 40)]:
        fake_gpu.stream = tokens % 3
        for one in operator_calls(call, inputs("cpu", requests, tokens), monkeypatch):
            launches, _ = found = outcome(one, fake_gpu)
            assert found == with_no_plans(one, fake_gpu)
            assert {it.stream for it in launches} == {fake_gpu.stream}


def wrong_values(right):
    yield from (True, 0, -1, 1.5, float("nan"), 2**70, "x", b"x", {}, [], [1.0], (None, None))
    yield from (object(), np.ones(3), torch.float64, torch.ones(()), ints(2, 2).to_sparse())
    yield from (torch.ones(2, 2, 2, 2, dtype=torch.complex64), ints(0), (ints(1), 2))
    if isinstance(right, torch.Tensor) and right.dim():
        yield from (right[None], right[0], right[:0], right[..., :0], right[1:], right[..., 1:])
        yield from (right.double(), right.transpose(0, -1), right[:1].expand_as(right))
    if isinstance(right, tuple):
        rebuild = getattr(right, "_make", tuple)
        for place, member in enumerate(right):
            is_array = place < 2 and isinstance(member, torch.Tensor)
            for wrong in (None, "x", 1.0, *([member[0], member[..., :0]] if is_array else [])):
                yield rebuild([*right[:place], wrong, *right[place + 1 :]])


@pytest.mark.parametrize("call", [*CALLS, ragged_prefill, paged_step_with_drafts])
def test_any_argument_is_served_or_refused_whatever_came_before(call, fake_gpu, monkeypatch):
    """Nothing but UsageError may be raised, and a plan for the right value changes nothing."""
    for one in operator_calls(call, inputs("cpu"), monkeypatch):
        operator = OPERATORS[one.func.__name__]
        arguments = operator.bind(one.args, one.keywords)
        right = partial(one.func, **arguments)
        if one.func is ops.quantize_nvfp4:  # or each call would have a scale of its own
            right.keywords["global_scale"] = 1.0
        for name in operator.table:
            for wrong in wrong_values(arguments.get(name)):
                right()
                changed = partial(right, **{name: wrong})
                assert outcome(changed, fake_gpu) == with_no_plans(changed, fake_gpu), name


def test_true_is_no_window_even_after_one(fake_gpu):
    attend = partial(ops.prefill_attention, floats(1, 4, 4, 64), kv_heads=1)
    attend(window=1)
    with pytest.raises(UsageError, match=r"window must be an integer .* not True"):
        attend(window=True)


def test_a_plan_checks_each_calls_addresses_and_numbers(fake_gpu):
    q = floats(3 * 4 * 64 + 1)
    attend = partial(ops.decode_attention, kv_cache=floats(3, 2, 2, 16, 64), seq_lens=ints(3))
    aligned, shifted = q[:-1].view(3, 4, 64), q[1:].view(3, 4, 64)
    for scale in (0.5, 2.0):
        attend(aligned, k_scale=scale)
        packed = fake_gpu.launches[-1].arguments[1]
        assert struct.unpack_from("<Qf", packed, DECODE_PARAMS.offsets["k_scale"]) == (0, scale)
    assert fake_gpu.plans == 1
    with pytest.raises(UsageError, match="q must be aligned to 16 bytes"):
        attend(shifted, k_scale=0.5)
    with pytest.raises(UsageError, match="k_scale must be a finite number"):
        attend(aligned, k_scale=float("inf"))


def test_a_tensor_that_is_passed_twice_is_planned_once(fake_gpu):
    q, lens = floats(2, 8, 2, 64), ints(2)
    for _ in range(3):
        ops.prefill_attention(q, (q, q), q_lens=lens, kv_lens=lens)
    assert fake_gpu.plans == 1
    distinct = partial(ops.prefill_attention, q, (q, q.clone()), q_lens=lens, kv_lens=lens + 1)
    assert outcome(distinct, fake_gpu) == with_no_plans(distinct, fake_gpu)


def test_planning_keeps_no_tensor_alive(fake_gpu):
    tensors = inputs("cpu")
    references = [weakref.ref(it) for it in tensors.values()]
    gc.disable()
    try:
        for call in CALLS:
            call(**tensors)
        tensors.clear()
        assert not any(it() is not None for it in references)
    finally:
        gc.enable()


def test_each_kind_of_gpu_gets_its_own_plan(fake_gpu):
    for fake_gpu.device, arch in ((1, "sm_80"), (0, "sm_90a"), (1, "sm_80")):
        tensors = inputs("cpu")  # on the CPU, which is all that torch's own guards would see
        (launch,), _ = with_no_plans(partial(traced_calls.decode, **tensors), fake_gpu)
        k_map = launch.field(0, KV_CACHE, "k_map")
        assert (launch.cubin.arch, k_map) == (arch, tensors["pool"].data_ptr() * (arch != "sm_80"))


def test_the_quantisers_run_on_ampere_and_prefill_does_not(fake_gpu):
    fake_gpu.device, x = 1, floats(1, 8, 2, 64)
    ops.quantize_fp8(x[0]), ops.quantize_nvfp4(x[0]), ops.quantize_blocks(x, torch.int8, 64)
    assert [it.cubin.arch for it in fake_gpu.launches] == ["sm_80"] * 3
    with pytest.raises(UsageError, match=r"needs a Hopper GPU .* not sm_80"):
        ops.prefill_attention(x, (x, x))


def test_a_step_keeps_its_rotated_q_in_the_output_unless_that_lies_in_qkv(fake_gpu):
    qkv = floats(3, 8 * 64)
    for out, shared in ((floats(3, 4, 64), True), (qkv.flatten()[:768].view(3, 4, 64), False)):
        ops.generation_step(qkv, POOL, ints(3), ints(3, 1), layout="NHD", out=out)
        assert (fake_gpu.launches[-1].field(1, DECODE_PARAMS, "q") == out.data_ptr()) == shared


def test_a_size_that_no_field_holds_is_refused(fake_gpu, monkeypatch):
    """No kernel runs here, so the results need not be as large as they claim."""
    monkeypatch.setattr(torch_internals, "empty_strided", lambda *_: ints(4))
    seen = torch.ones(1, 1, 1, dtype=torch.bool)
    ops.pack_mask(seen.expand(1, 2**31 - 1, 1))
    with pytest.raises(UsageError, match="pack_mask's tensors are too large"):
        ops.pack_mask(seen.expand(1, 2**31, 1))


def test_a_record_sees_a_call_that_was_planned_before_it(fake_gpu, tmp_path):
    tensors = inputs("cpu")
    traced_calls.merge(**tensors)
    with jitcache.record(tmp_path / "run"):
        traced_calls.merge(**tensors)
    assert json.loads((tmp_path / "run").read_text())["name"] == "helix_merge"


def test_the_public_stand_in_for_torchs_guards_tells_the_same_calls_apart(fake_gpu, monkeypatch):
    monkeypatch.setattr(torch_internals, "TensorGuards", torch_internals._TensorGuards)
    for sizes in [(3, 40), (5, 23)]:
        (call,) = operator_calls(ragged_prefill, inputs("cpu", *sizes), monkeypatch)
    assert fake_gpu.plans == 1
    q, kv = call.args
    for other in (q, q.half(), q[:, :2], q.repeat(1, 1, 2)[..., :64], q[None], None):
        changed = partial(call.func, other, kv, **call.keywords)
        assert outcome(changed, fake_gpu) == with_no_plans(changed, fake_gpu)


@pytest.mark.gpu
def test_the_other_public_stand_ins_agree_with_torchs_private_names():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        streams = torch_internals.current_stream(0), torch_internals._current_stream(0)
    assert streams == (side.cuda_stream,) * 2
    for allocate in (torch_internals.empty_strided, torch_internals._empty_strided):
        tensor = allocate((2, 3), (8, 1), torch.half)
        assert (tensor.shape, tensor.stride(), tensor.is_cuda) == ((2, 3), (8, 1), True)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [*CALLS, ragged_prefill])
def test_an_earlier_plan_gives_the_bits_of_a_new_one(call):
    def run(*sizes):
        results = tree_leaves(call(**inputs("cuda", *sizes)))
        return [it.contiguous().view(torch.uint8).cpu() for it in results]

    run(3, 40)
    for sizes in [(5, 23), (2, 47)]:
        with ThreadPoolExecutor(1) as pool:
            expected = pool.submit(run, *sizes).result()
        assert all(map(torch.equal, run(*sizes), expected))
