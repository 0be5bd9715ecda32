"""The operators as torch.library custom ops: traced here, and compiled and run on a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from jitcache import UsageError, ops
from support import traced_calls
from support.traced_calls import CALLS, inputs

each_call = pytest.mark.parametrize("call", CALLS)


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "jitcache":
            self.seen.append((op, args))
        return op(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def shapes_from(call, tensors):
    with FakeTensorMode() as mode:
        return call(**tree_map_only(torch.Tensor, mode.from_tensor, tensors))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("dynamic", [False, True])
@each_call
def test_a_call_is_one_graph_that_reaches_the_operator(call, dynamic):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with pytest.raises(UsageError, match="must be on a GPU"):
        torch.compile(call, backend=backend, fullgraph=True, dynamic=dynamic)(**inputs("cpu"))
    assert len(graphs) == 1 and "torch.ops.jitcache." in graphs[0].code


def test_the_shape_functions():
    expected = {
        traced_calls.decode_with_features: ["bfloat16 3 4 64", "float32 3 4 2"],
        traced_calls.step: ["bfloat16 3 4 64", "bfloat16 9 2 16 2 64"],
        traced_calls.prefill_packed: ["bfloat16 3 40 2 64", "float32 3 40 2 2"],
        traced_calls.prefill_quantised: ["bfloat16 3 40 4 64"],
        traced_calls.merge: ["bfloat16 3 4 64", "float32 3 4 2"],
        traced_calls.gemm: ["bfloat16 128 40"],
        traced_calls.gemm_in_fp8: ["float8_e4m3fn 40 256", "float32 2 40"],
    }
    for call, results in expected.items():
        found = tree_leaves(shapes_from(call, inputs("cpu")))
        assert [" ".join(map(str, (it.dtype, *it.shape)))[6:] for it in found] == results


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.prefill_attention(x, kv_heads=1, windw=4), "has no keyword windw"),
        (lambda x: ops.prefill_attention(x, kv_heads=1, out_dtype="bf16"), "be a torch.dtype"),
        (lambda x: ops.generation_step(x, (x, x), x), r"qkv must be \[tokens, "),
        (lambda x: ops.generation_step(x[0].flatten(1), (x, x), x), "is layout right"),
        (lambda x: ops.grouped_gemm(ops.BlockFp8(x, x), x, [1]), "so w must be too"),
        (lambda x: ops.grouped_gemm((x, x), (x, x), [1]), "a format's own tuple"),
        (lambda x: ops.prefill_attention(x, kv_heads=1, window=True), "window must be an integer"),
        (lambda x: ops.prefill_attention(x, kv_heads=1, scale="1"), "scale must be a number"),
        (lambda x: ops.prefill_attention(x, kv_heads=1, out=3), "out must be a torch tensor"),
        (lambda x: ops.pack_mask(x), "mask must be bool"),
        (lambda x: ops.helix_merge(x), "needs the argument stats"),
    ],
)
def test_a_traced_call_names_what_is_wrong(call, message):
    with FakeTensorMode(), pytest.raises(UsageError, match=message):
        call(torch.empty(1, 8, 3, 64))


def test_defining_them_imports_no_compiler_and_lets_the_process_end(python):
    python(
        "-c", "from jitcache.ops import *; import sys; assert 'torch._dynamo' not in sys.modules"
    )


def test_a_rope_survives_its_text():
    rope = ops.Rope(64, style="gptj", scaling={"rope_type": "linear", "factor": 2})
    assert bytes(ops.Rope.from_text(rope.text)) == bytes(rope)
    partial = ops.Rope.from_text(ops.Rope(64, scaling={"partial_rotary_factor": 0.25}).text)
    with pytest.raises(UsageError, match="must be 32, not 64"):
        partial.require_fit(128)


@pytest.mark.gpu
@each_call
def test_opcheck(call):
    def backend(graph, _):
        def run(*args):
            with calls:
                return graph(*args)

        return run

    calls = OurCalls()
    compiled = torch.compile(call, backend=backend, fullgraph=True)
    assert_same(compiled(**inputs("cuda")), call(**inputs("cuda")))
    assert calls.seen
    for op, args in calls.seen:
        checks = ["test_autograd_registration", "test_faketensor", "test_schema"]
        if any(getattr(it, "dtype", None) == torch.float8_e4m3fn for it in tree_leaves(args)):
            checks.pop()  # it cannot compare float8 inputs
        if call is not traced_calls.tree_mask:  # its spare bits are arbitrary
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(op, args, test_utils=checks)


@pytest.mark.gpu
@each_call
def test_one_compiled_graph_serves_other_sizes(call):
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(5, 40), (7, 23)]:
            assert_same(compiled(**inputs("cuda", *sizes)), call(**inputs("cuda", *sizes)))


@pytest.mark.gpu
def test_a_step_appends_to_views_of_a_dynamic_cache():
    def step(caches, layer, qkv, lens, table, **_):
        ops.generation_step(qkv, (caches[layer, 0], caches[layer, 1]), lens, table, layout="NHD")
        return caches

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    tensors = inputs("cuda")
    for layer in (2, 3):
        ours, theirs = (tensors["qkv"].new_zeros(4, 2, 9, 16, 2, 64) for _ in range(2))
        assert_same(compiled(ours, layer, **tensors), step(theirs, layer, **tensors))


@pytest.mark.gpu
def test_all_of_them_replay_in_cuda_graph_mode():
    def everything(tensors):
        return [call(**tensors) for call in CALLS]

    compiled = torch.compile(everything, fullgraph=True, mode="reduce-overhead")
    ours, theirs = inputs("cuda"), inputs("cuda")
    torch._dynamo.mark_static_address(ours["pool"])
    torch._dynamo.utils.counters.clear()
    for _ in range(5):
        for tensors in (ours, theirs):
            tensors["lens"] -= 3
            tensors["x"] *= -2
        assert_same(compiled(ours), everything(theirs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0).current_node.graph is not None
