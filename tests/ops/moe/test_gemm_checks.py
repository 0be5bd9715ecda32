"""The grouped GEMM's choice of tiles and its argument checks, which need no GPU."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import BlockFp8, Nvfp4, grouped_gemm, quantize_fp8, quantize_nvfp4
from jitcache.ops.catalog import OPERATORS
from support.decode_cases import E4M3
from support.gemm_cases import KINDS, make_case

X, W = torch.zeros(9, 256).half(), torch.zeros(2, 384, 256).half()
X8, W8 = BlockFp8(X.to(E4M3), torch.ones(2, 9)), BlockFp8(W.to(E4M3), torch.ones(2, 3, 2))
W4 = Nvfp4(W[..., :128].byte(), W[..., :16].to(E4M3), 1.0)


@pytest.mark.parametrize("orientation", ["auto", "tokens_on_m", "tokens_on_n"])
def test_prebuilding_covers_every_token_count(orientation):
    row = {"dtype": "bf16", "gated": True, "orientation": orientation}
    gemm = OPERATORS["grouped_gemm"]
    chosen = {str(gemm.choose(row | {"mean_tokens": n / 4}, "sm_90a")) for n in range(2000)}
    assert chosen == set(map(str, gemm.builds(row)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_is_understood(kind):
    with pytest.raises(UsageError, match="must be on a GPU"):
        grouped_gemm(**make_case([3, 4], kind=kind, device="cpu").arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": None}, "pass either offsets or counts"),
        ({"offsets": [4, 9]}, "pass either offsets or counts"),
        ({"x": X[None]}, r"x must be \[tokens, K\]"),
        ({"x": X[:, :128]}, "x must have w's K of 256"),
        ({"x": X.bfloat16()}, "w must have x's dtype"),
        ({"x": X.float(), "w": W.float()}, "x's dtype must be float16, bfloat16 or"),
        ({"x": X[:, :12], "w": W[..., :12]}, "rows that are a multiple of 16 bytes"),
        ({"w": W.mT}, "w must have K contiguous"),
        ({"w": W[:1].expand(513, -1, -1)}, "with 1 to 512 experts"),
        ({"route_map": torch.zeros(5).long()}, r"route_map must be int32 \[5\]"),
        ({"token_tile": 0}, "token_tile must be an integer from 1"),
        ({"gate": True}, "no gate True; choose from first, second"),
        ({"orientation": "n"}, "no orientation n"),
        ({"out": torch.zeros(9, 384).half(), "gate": "first"}, r"out must be float16 \[9, 192\]"),
        ({"out_dtype": torch.int8}, "the output's dtype must be"),
        ({"x": X8}, "x is BlockFp8, so w must be too"),
        ({"w": W8}, "must both be BlockFp8"),
        ({"x": X8._replace(scales=torch.ones(9, 2)), "w": W8}, r"scales must be float32 \[2, 9\]"),
        ({"x": X8, "w": W8, "gate": "first"}, "a multiple of 256, to be gated"),
        ({"x": X8, "w": W8, "out": torch.zeros(9, 384).to(E4M3)}, "such as a BlockFp8"),
        ({"w": W4, "orientation": "tokens_on_m"}, "need tokens_on_n"),
        ({"w": W4._replace(global_scale=0)}, "global_scale must be a positive number"),
        ({"x": Nvfp4(*(it[0] for it in W4[:2]), 1.0)}, "x is Nvfp4, so w must be too"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(UsageError, match=message):
        grouped_gemm(**{"x": X, "w": W, "counts": [4, 5], **change})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"counts": [4]}, "a number for each of 2 experts"),
        ({"counts": [4, -1]}, "each of counts must be an integer from 0"),
        ({"counts": [4, 5], "token_tile": 8}, "counts needs 13 rows, and there are 9"),
        ({"offsets": [4, 3]}, "offsets must not decrease"),
        ({"counts": [4, 5], "scale": torch.ones(3)}, "scale must be a number, or 1 or 2 float32"),
    ],
)
def test_wrong_numbers_are_named(sizes, message):
    with pytest.raises(UsageError, match=message):
        grouped_gemm(X, W, **sizes)


@pytest.mark.parametrize("quantize", [quantize_fp8, quantize_nvfp4])
def test_the_quantisers_name_wrong_arguments(quantize):
    for x, message in [(X.float(), "dtype must be"), (X[:, :24], "K a multiple of"), (X, "a GPU")]:
        with pytest.raises(UsageError, match=message):
            quantize(x)
