"""The grouped GEMM and its quantisers on the GPU, against float64."""

import random

import pytest
import torch

from jitcache.ops import Mxfp4, grouped_gemm, quantize_fp8, quantize_nvfp4
from support import EXAMPLES
from support.decode_cases import E4M3
from support.decode_reference import assert_accurate, half_step
from support.gemm_cases import KINDS, NVFP4_VALUES, check, make_case, real, run
from support.layer_cases import make_weights
from support.pairwise import pairwise

pytestmark = pytest.mark.gpu

FAMILIES = pytest.mark.parametrize("kind", ["bf16", "block_fp8", "nvfp4"])
COUNTS = {
    "one token": [0, 1, 0],
    "all empty": [0] * 4,
    "few": [3, 40, 0, 7, 0, 0, 1, 2],
    "some": [16, 33, 0, 20],
    "more": [70, 1, 0, 64],
    "many": [128, 255, 32],
    "skewed": [3, 4500, 0, 300],
    "256 experts": random.Random(0).choices(range(12), k=256),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", COUNTS)
def test_types_and_counts(counts, kind):
    run(make_case(COUNTS[counts], kind=kind))


@FAMILIES
@pytest.mark.parametrize("counts", ["few", "many", "skewed"])
@pytest.mark.parametrize("gate", ["first", "second"])
def test_routed_and_gated_to_e4m3(gate, counts, kind):
    features = {"routed": True, "scaled": True, "gate": gate, "out_dtype": E4M3}
    run(make_case(COUNTS[counts], 256, kind=kind, **features))


@pytest.mark.parametrize("format", ["channel_fp8", "mxfp4", "int4", "int4_zero_points"])
@pytest.mark.parametrize("counts", ["few", "skewed"])
@pytest.mark.parametrize("fused", [{}, {"routed": True, "gate": "second"}], ids=["plain", "fused"])
def test_formats_of_weights_alone(fused, counts, format):
    case = make_case(COUNTS[counts], kind="block_fp8" if "fp8" in format else "bf16", **fused)
    case.arguments["w"] = make_weights(format, len(case.spans), 544 if fused else 272, 352)
    run(case)


def test_mxfp4_is_exact_over_its_range_of_scales_and_loud_above_it():
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").repeat(1, 144, 1)
    scales = torch.arange(66, 210, device="cuda").byte()[None, :, None].expand(1, 144, 16)
    w, x = Mxfp4.from_checkpoint(codes, scales), torch.eye(512, device="cuda").bfloat16()
    out = grouped_gemm(x, w, counts=[512])
    assert torch.equal(out[:, :127].double(), real(w)[0, :127].T)
    assert not out[:, 127:].isfinite().any()


@FAMILIES
@pytest.mark.parametrize("counts", [[0, 2, 1], [1] * 70], ids=["one wave", "the last wave"])
def test_tiles_that_are_split_along_k(counts, kind):
    case = make_case(counts, 500, 4128, kind, routed=True)
    out = run(case)[:-5]
    assert all(torch.equal(grouped_gemm(**case.arguments)[:-5], out) for _ in range(10))


SWEEP = {
    "kind": KINDS,
    "counts": ["few", "some", "more", "many", "skewed"],
    "features": [7, 128, 200, 384],
    "k": [32, 416, 1280],
    "sizes": ["offsets", "counts", "host offsets", "host counts"],
    "token_tile": [None, 8, 128],
    "routed": [None, True],
    "gate": [None, "first", "second"],
    "out_dtype": [None, torch.half, torch.float32, E4M3],
    "transpose_out": [None, True],
    "orientation": [None, "tokens_on_m", "tokens_on_n"],
    "pdl": [False, True],
}


def allowed(row):
    if row["kind"] == "block_fp8" and row["gate"] and row["features"] % 128:
        return False
    return not (row["kind"].startswith("nvfp4") and row["orientation"] == "tokens_on_m")


@pytest.mark.parametrize("row", pairwise(SWEEP, allowed))
def test_in_pairs(row):
    run(make_case(**row | {"counts": COUNTS[row["counts"]]}, scaled=True))


@pytest.mark.parametrize("kind", ["bf16", "block_fp8"])
def test_both_orientations_give_the_same_bits(kind):
    case = make_case(kind=kind)
    on_m, on_n = (grouped_gemm(**case.arguments, orientation=f"tokens_on_{side}") for side in "mn")
    assert torch.equal(on_m[:-5], on_n[:-5])


@FAMILIES
@pytest.mark.parametrize("counts", [[20] * 40, [2600, 1100, 129]], ids=["few", "many"])
def test_many_tiles_for_each_block_repeat_bit_for_bit(counts, kind):
    case = make_case(counts, 3072, 1024, kind, routed=True)
    out = run(case)[:-5]
    assert all(torch.equal(grouped_gemm(**case.arguments)[:-5], out) for _ in range(10))


def test_a_misaligned_output_is_stored_directly():
    case = make_case([200, 300], 256)
    whole = torch.full((505, 264), 7, dtype=torch.bfloat16, device="cuda")
    check(case, grouped_gemm(**case.arguments, out=whole[:, 1:257]))
    assert (whole[:, 0] == 7).all() and (whole[:, 257:] == 7).all()


def test_counts_past_the_rows_are_cut():
    case = make_case([100, 200], sizes="counts")
    case.arguments["counts"][1] = 2**31 - 1
    whole = torch.full((400, 272), 7, dtype=torch.bfloat16, device="cuda")
    check(case, grouped_gemm(**case.arguments, out=whole[:305]))
    assert (whole[305:] == 7).all()


@pytest.mark.parametrize("transpose_out", [False, True])
def test_an_output_past_two_to_the_31_elements(transpose_out):
    x, w = (torch.randn(size, device="cuda").half() for size in ((270_001, 32), (2, 8192, 32)))
    out = grouped_gemm(x, w, counts=[70_000, 200_001], transpose_out=transpose_out)
    last = (out.T if transpose_out else out)[-300:]
    assert_accurate(last, x[-300:].double() @ w[1].double().T, x[-300:] @ w[1].T)


@pytest.mark.parametrize("shape", [(37, 400), (3, 200, 400)], ids=["tokens", "weights"])
def test_the_fp8_quantiser(shape):
    x = torch.randn(shape, device="cuda").bfloat16()
    x[..., 128:256] = 0
    result = quantize_fp8(x)
    padded = torch.nn.functional.pad(x.float().abs(), (0, 112, 0, 56 if len(shape) == 3 else 0))
    largest = padded.unflatten(-1, (-1, 128)).amax(-1)
    largest = largest.T if len(shape) == 2 else largest.unflatten(1, (-1, 128)).amax(2)
    torch.testing.assert_close(result.scales, largest / 448, rtol=1e-6, atol=1e-29)
    steps = real(result._replace(values=torch.ones_like(x)))
    error = (result.values.double() - x / steps).abs()
    assert (steps > 0).all() and (error <= half_step(x / steps, E4M3) + 1e-4).all()


@pytest.mark.parametrize("shape", [(37, 416), (3, 20, 96)], ids=["tokens", "weights"])
def test_the_nvfp4_quantiser(shape):
    x = torch.randn(shape, device="cuda").half()
    x[..., 16:32] = 0
    result = quantize_nvfp4(x)
    whole = 448 * 6 / x.double().abs().max()
    torch.testing.assert_close(result.global_scale.double(), whole, rtol=1e-6, atol=0)
    wanted = x.double().abs().unflatten(-1, (-1, 16)).amax(-1) / 6 * whole
    assert ((result.scales.double() - wanted).abs() <= half_step(wanted, E4M3) + 1e-3).all()
    steps = result.scales.double().repeat_interleave(16, -1) / whole
    choices = steps[..., None] * steps.new_tensor(NVFP4_VALUES)
    nearest = (choices - x[..., None]).abs().amin(-1)
    assert ((real(result) - x).abs() <= nearest + 1e-5).all()


def test_nvfp4_ties_go_to_the_even_code():
    ties = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    x = torch.tensor([[*ties, *(-tie for tie in ties)] * 2], device="cuda").half()
    assert real(quantize_nvfp4(x, 1.0))[0, :10].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, 0]


def test_the_moe_example(python):
    assert python(EXAMPLES / "moe.py").stdout.count("ok") == 3
