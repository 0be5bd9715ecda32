"""Which cubin a device gets, and which streams a launch waits for, on a fake driver."""

import pytest

import jitcache
from jitcache import CompileError, Kernel, TensorMap, UsageError
from jitcache.arch import compatible_archs

EMPTY = "__global__ void k() {}"


def test_a_function_is_remembered_with_the_kind_of_device(fake_gpu):
    kernel = Kernel.from_source(EMPTY, "k", name="for_two_gpus", constants={"at": "__CUDA_ARCH__"})
    for find in (kernel.specialize, lambda: jitcache.lookup("for_two_gpus")):
        for fake_gpu.device, expected in ((1, 800), (0, 900), (1, 800)):
            assert find().cubin.constants == {"at": expected}


def test_parameters_that_differ_between_devices_are_refused(fake_gpu):
    source = "struct S { char bytes[__CUDA_ARCH__]; }; __global__ void k(S) {}"
    function = Kernel.from_source(source, "k").specialize()
    with pytest.raises(UsageError, match="other parameters for sm_80 than for sm_90a"):
        function(bytes(900), grid=1, block=1, device=1)


def test_a_compile_takes_the_best_target_that_nvrtc_has(fake_gpu, new_registry, nvrtc):
    fake_gpu.capabilities[0] = (9, 1)  # a chip that is newer than the compiler
    cubins = [
        Kernel.from_source(EMPTY, "k", registry=new_registry(nvrtc=nvrtc)).compile()
        for _ in range(2)
    ]
    assert [(it.arch, it.origin) for it in cubins] == [("sm_90", "compiled"), ("sm_90", "disk")]
    fake_gpu.capabilities[0] = (19, 0)
    with pytest.raises(CompileError, match="does not support sm_190"):
        Kernel.from_source(EMPTY, "k", registry=new_registry(nvrtc=nvrtc)).compile()


def test_tegra_and_desktop_chips_share_no_cubin():
    assert compatible_archs(8, 7) == ("sm_87",)
    assert "sm_86" in compatible_archs(8, 9) and "sm_87" not in compatible_archs(8, 9)


class OnItsOwnStream:
    def __init__(self, stream):
        described = {"shape": (8, 8), "typestr": "<f4", "data": (4096, False), "version": 3}
        self.__cuda_array_interface__ = described | {"stream": stream}


@pytest.mark.parametrize("bound", [False, True])
def test_each_launch_waits_for_arrays_and_for_those_of_tensor_maps(bound, fake_gpu):
    source = "struct Map { char bytes[128]; }; __global__ void k(float*, Map) {}"
    function = Kernel.from_source(source, "k").specialize()
    arguments = OnItsOwnStream(70), TensorMap(OnItsOwnStream(80), (8, 8))
    shape = {"grid": 1, "block": 1}
    launch = function.bind(*arguments, **shape)
    for stream in (5, 5, 6):
        fake_gpu.waits.clear()
        launch(stream=stream) if bound else function(*arguments, **shape, stream=stream)
        assert fake_gpu.waits == [(70, stream), (80, stream)]
        assert fake_gpu.launches[-1].stream == stream


def test_a_captured_bound_launch_waits_for_nothing(fake_gpu):
    function = Kernel.from_source("__global__ void k(float*) {}", "k").specialize()
    launch = function.bind(OnItsOwnStream(70), grid=1, block=1)
    fake_gpu.waits, fake_gpu.capturing = [], True
    launch(stream=5)
    assert fake_gpu.launches and not fake_gpu.waits
