"""Launching on a GPU: arrays of every kind, streams, launch features, threads and contexts."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jitcache import DriverError, Kernel, UsageError
from support import EXAMPLES

pytestmark = pytest.mark.gpu

SCALE = Kernel(EXAMPLES / "scale.cu", "scale<{T}, {BLOCK}>")
N, SHAPE = 1000, {"grid": 8, "block": 128}
SLOW = 200_000_000  # cycles that hold a stream up, so that work on a wrong one overtakes it


def function(source, **keywords):
    return Kernel.from_source(source, "k", **keywords).specialize()


@pytest.fixture
def scale():
    return SCALE.specialize(T=torch.float32, BLOCK=128)


@pytest.fixture
def x():
    return torch.randn(N, device="cuda")


@pytest.fixture
def y():
    return torch.zeros(N, device="cuda")


class DLPackOnly:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class InterfaceOnly:
    def __init__(self, tensor, **more):
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, **more}


def as_cupy(tensor):
    return pytest.importorskip("cupy").asarray(tensor)


ARRAYS = [torch.Tensor.detach, torch.nn.Parameter, as_cupy, DLPackOnly, InterfaceOnly]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float8_e4m3fn, torch.double])
def test_dtypes(dtype, x):
    x = x.to(dtype)
    y = torch.empty_like(x)
    SCALE.specialize(T=dtype, BLOCK=128)(y, x, 2.0, N, **SHAPE)
    assert torch.equal(y.float(), 2 * x.float())


@pytest.mark.parametrize("wrap", [*ARRAYS[:1], *ARRAYS[2:], torch.Tensor.data_ptr])
def test_array_kinds(wrap, scale, x, y):
    scale(wrap(y[4:]), wrap(x[4:]), 2, N - 4, **SHAPE)
    assert torch.equal(y[4:], 2 * x[4:]) and not y[:4].any()


@pytest.mark.parametrize("wrap", ARRAYS)
def test_wrong_data_is_refused(wrap, x):
    with pytest.raises(UsageError, match=r"argument 2 \(const __half\*\).*float32.*float16"):
        SCALE.specialize(T="half", BLOCK=128)(x.half(), wrap(x), 2.0, N, **SHAPE)


def test_host_memory_and_misalignment_are_refused(scale, x, y):
    interface = InterfaceOnly(x, data=(x.cpu().data_ptr(), False))
    for host in (x.cpu(), x.cpu().pin_memory(), interface):
        with pytest.raises(UsageError, match="host memory"):
            scale(y, host, 2.0, N, **SHAPE)
    with pytest.raises(UsageError, match="aligned to 16"):
        function("__global__ void k(float4*) {}")(x[1:], grid=1, block=1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"grid": 0}, "grid=0 must lie between"),
        ({"grid": (1, 70000)}, "grid=.* must lie between"),
        ({"grid": 1.5}, "grid must be one to three integers"),
        ({"block": None}, "block must be one to three integers"),
        ({"block": 256}, "256 threads, and it allows at most 128"),
        ({"smem": 2**20}, "smem=1048576 must be 0 to 232448"),
        ({"cluster": 3}, "multiple of the cluster"),
        ({"stream": "main"}, "stream='main'"),
    ],
)
def test_wrong_shapes_are_refused(shape, message, scale, x, y):
    with pytest.raises(UsageError, match=message):
        scale(y, x, 2.0, N, **{**SHAPE, **shape})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y, x: (y, x, 2.0, 2**40), "argument 4 .*outside the range"),
        (lambda y, x: (y, x, 1e40, N), "argument 3 .*too large"),
        (lambda y, x: (y, x, 2.0, 1.0), "argument 4 .*expected an integer"),
        (lambda y, x: (y, x, 2.0), "takes 4 arguments, and got 3"),
        (lambda y, x: (y.cpu(), x.cpu(), 2.0, N), "argument 1 .*host memory"),
        (lambda y, x: (y, x.double(), 2.0, N), "argument 2 .*float64"),
    ],
)
def test_a_call_after_a_good_one_is_checked_as_well(change, message, scale, x, y):
    scale(y, x, 2.0, N, **SHAPE)
    with pytest.raises(UsageError, match=message):
        scale(*change(y, x), **SHAPE)


def test_a_cubin_for_another_gpu_is_refused(x):
    with pytest.raises(UsageError, match="for sm_80 cannot run on device 0, an sm_90"):
        SCALE.specialize(arch="sm_80", T="float", BLOCK=128)(x, x, 1, N, **SHAPE)


def test_structs_scalars_and_dimensions():
    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_byte), ("b", ctypes.c_double))

    k = function("""
        struct Pair { signed char a; double b; };
        __global__ void k(bool flag, Pair pair, long long big, double* out) {
          out[0] = flag, out[1] = pair.a, out[2] = pair.b, out[3] = big;
          out[4] = gridDim.x * 100 + gridDim.y * 10 + gridDim.z, out[5] = blockDim.y;
        }""")
    out = torch.zeros(6, dtype=torch.double, device="cuda")
    k(True, Pair(-3, 0.1), 2**40, out, grid=[2, 3, 4], block=(1, 5))
    assert out.tolist() == [1, -3, 0.1, 2**40, 234, 5]
    function("__global__ void k() {}")(grid=1, block=1)


@pytest.mark.parametrize("how", ["current", "addresses", "object", "handle", "bound"])
def test_the_launch_goes_to_the_right_torch_stream(how, scale, x, y):
    side, bound = torch.cuda.Stream(), scale.bind(y, x, 2.0, N, **SHAPE)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        x.fill_(3)
        if how == "current":
            scale(y, x, 2.0, N, **SHAPE)
        elif how == "addresses":
            scale(y.data_ptr(), x.data_ptr(), 2.0, N, **SHAPE)
        elif how == "bound":
            bound()
    if how in ("object", "handle"):
        scale(y, x, 2.0, N, **SHAPE, stream=side if how == "object" else side.cuda_stream)
    torch.cuda.synchronize()
    assert (y == 6).all()


def test_cupy_arrays_go_to_the_current_cupy_stream(scale, x, y):
    cupy = pytest.importorskip("cupy")
    arrays = as_cupy(y), as_cupy(x)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(SLOW)
            x.fill_(3)
        scale(*arrays, 2.0, N, **SHAPE)
    torch.cuda.synchronize()
    assert (y == 6).all()


@pytest.mark.parametrize("bound", [False, True])
def test_an_arrays_own_stream_is_waited_for(bound, scale, x, y):
    side = torch.cuda.Stream()
    arguments = (y, InterfaceOnly(x, version=3, stream=side.cuda_stream), 2.0, N)
    launch = scale.bind(*arguments, **SHAPE) if bound else lambda: scale(*arguments, **SHAPE)
    launch()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        x.fill_(3)
    launch()
    assert (y == 6).all()


def test_a_bound_launch_keeps_its_arguments(scale, y):
    launch = scale.bind(y, torch.ones(N, device="cuda"), 2.0, N, **SHAPE)
    gc.collect()
    scale(y, torch.full((N,), 7.0, device="cuda"), 1.0, N, **SHAPE)
    launch()
    assert (y == 2).all()


def test_graph_capture(scale, x, y):
    bound, graph = scale.bind(y, y, 3.0, N, **SHAPE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        SCALE.specialize(T="float", BLOCK=500)(y, x, 2.0, N, grid=2, block=500)  # a cold miss
        bound()
    assert not y.any()
    x.fill_(1)
    graph.replay()
    assert (y == 6).all()


def test_large_shared_memory_as_the_kernel_states_it():
    source = """
        constexpr int count = 50000;
        __global__ void k(int* out) {
          extern __shared__ int s[];
          for (int i = threadIdx.x; i < count; i += blockDim.x) s[i] = i;
          __syncthreads();
          *out = s[count - 1] + blockDim.x;
        }"""
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    function(source, constants={"smem": "4 * count", "block": "96"})(out, grid=1)
    assert out.item() == 49999 + 96


@pytest.mark.parametrize("size", [2, 16])
def test_clusters(size):
    k = function("""__global__ void k(int* out) {
        asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
    }""")
    out = torch.zeros(32, dtype=torch.int32, device="cuda")
    k(out, grid=32, block=1, cluster=size)
    assert out.tolist() == [block % size for block in range(32)]


def test_dependent_launch_starts_early_and_waits():
    k = function("""__global__ void k(long long* times, int* flag, int second) {
        const auto now = [] {
          long long time;
          asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
          return time;
        };
        asm volatile("griddepcontrol.launch_dependents;");
        const long long start = times[2 * second] = now();
        asm volatile("griddepcontrol.wait;" ::: "memory");
        while (!second && now() - start < 200000000) {}
        *flag = *flag * 10 + second + 1;
        times[2 * second + 1] = now();
    }""")
    times, flag = torch.zeros(4, dtype=torch.long).cuda(), torch.zeros(1, dtype=torch.int).cuda()
    launches = [k.bind(times, flag, second, grid=1, block=1, pdl=second == 1) for second in (0, 1)]
    for launch in launches:
        launch()
    assert flag.item() == 12 and times[2] < times[1]


def test_cooperative_launch():
    k = function("""#include <cooperative_groups.h>
        __global__ void k(int* counts) {
          atomicAdd(counts, 1);
          cooperative_groups::this_grid().sync();
          counts[1 + blockIdx.x] = counts[0];
        }""")
    counts = torch.zeros(101, dtype=torch.int32, device="cuda")
    k(counts, grid=100, block=32, cooperative=True)
    assert (counts == 3200).all()
    with pytest.raises(DriverError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        k(counts, grid=10**6, block=32, cooperative=True)


def test_threads_that_have_no_context(scale, x):
    out = torch.zeros(8, 200, N, device="cuda")
    bound = scale.bind(out[0, 0], x, 0.0, N, **SHAPE)
    rows = [list(block) for block in out]

    def work(thread):
        if thread % 2:
            bound()
        for i, row in enumerate(rows[thread]):
            SCALE.specialize(T="float", BLOCK=125)(row, x, thread * 200 + i, N, grid=8, block=125)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert torch.equal(out.view(-1, N), torch.arange(1600).cuda()[:, None] * x)


def test_one_function_in_several_contexts(python):
    script = """
import ctypes, jitcache
from cuda.bindings import driver as cu

def ok(result):
    assert not result[0], result
    return result[-1]

source = "__global__ void k(int* p, int v) { extern __shared__ int s[]; s[v * v] = *p = v; }"
k = jitcache.Kernel.from_source(source, "k").specialize()
create = ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2
for value in (1, 2, 3):
    context, result = ctypes.c_void_p(), ctypes.c_int()
    assert create(ctypes.byref(context), 0, 0) == 0
    memory = ok(cu.cuMemAlloc(4))
    for launch in (
        lambda: k(memory, value, grid=1, block=1, smem=100000),
        k.bind(memory, -value, grid=1, block=1, smem=100000),
    ):
        launch()
        ok(cu.cuMemcpyDtoH(ctypes.addressof(result), memory, 4))
        print(result.value)
    if value > 1:
        ok(cu.cuCtxDestroy(context.value))
"""
    assert python("-c", script).stdout.split() == ["1", "-1", "2", "-2", "3", "-3"]


def test_a_launch_under_another_context_is_redirected(scale, x, y):
    from cuda.bindings import driver

    bound, context = scale.bind(y, y, 3.0, N, **SHAPE), ctypes.c_void_p()
    x.fill_(1)
    torch.cuda.synchronize()
    assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    try:
        scale(y, x, 2.0, N, **SHAPE)
        bound()
        assert not driver.cuCtxSynchronize()[0]
    finally:
        driver.cuCtxDestroy(context.value)
    assert (y == 6).all()


def test_one_function_on_two_devices(scale, y):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(N, device="cuda:1")
    with pytest.raises(UsageError, match="on GPU 1, and the launch on GPU 0"):
        scale(y, x, 2.0, N, **SHAPE)
    scale(x, x, 2.0, N, **SHAPE)
    scale.bind(x, x, 3.0, N, **SHAPE)()
    assert (x == 6).all() and torch.cuda.current_device() == 0
