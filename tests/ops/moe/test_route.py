"""Routing, against float64 and against the routers of transformers' models."""

import pytest
import torch

from jitcache import UsageError
from jitcache.ops import route
from support import moe_reference as reference

DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
FLOAT32_NOISE = 1e-6  # in a sum of scores and biases


def make_logits(tokens, experts, dtype=torch.float32):
    """Each row is followed by NaN."""
    torch.manual_seed(0)
    logits = torch.full((tokens, experts + 3), torch.nan, dtype=dtype, device="cuda")
    return logits[:, :experts].normal_(0, 2)


def make_bias(experts):
    return 0.2 * torch.randn(experts, device="cuda")


def run(logits, top_k, **options):
    """Call the operator on poisoned outputs, of which it must leave the last row alone."""
    weights = torch.full((len(logits) + 1, top_k), torch.nan, device="cuda")
    experts = torch.full_like(weights, -7, dtype=torch.int32)
    route(logits, top_k, out=(weights[:-1], experts[:-1]), **options)
    assert weights[-1].isnan().all() and (experts[-1] == -7).all()
    assert (experts[:-1] >= 0).all() and (experts < logits.shape[1]).all()
    assert experts[:-1].sort().values.diff().all()
    return weights[:-1], experts[:-1]


def assert_routed(logits, top_k, **options):
    """With a bias, float32 may order scores that all but tie the other way."""
    weights, experts = run(logits, top_k, **options)
    exact_weights, exact_experts = reference.route(logits, top_k, **options)
    agree = (experts == exact_experts).all(1)
    torch.testing.assert_close(weights[agree].double(), exact_weights[agree], rtol=4e-6, atol=1e-30)
    if options.get("bias") is None:
        assert agree.all()
        return
    choice = reference.scores_of(logits, options.get("scoring", "softmax")) + options["bias"]
    ours, exact = (choice.gather(1, it.long()) for it in (experts, exact_experts))
    excused = ((ours - exact).abs() < FLOAT32_NOISE).all(1)
    if (top_groups := options.get("top_groups", 0)) < options.get("groups", 0):
        best = reference.group_scores(choice, options["groups"], True).sort(descending=True).values
        excused |= best[:, top_groups - 1] - best[:, top_groups] < FLOAT32_NOISE
    assert excused.all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (8, 2), (32, 32), (60, 4), (128, 8), (384, 8), (1024, 12)]
)
def test_sizes(experts, top_k, dtype):
    for tokens in (0, 1, 7, 1000):
        assert_routed(make_logits(tokens, experts, dtype), top_k)


@pytest.mark.gpu
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups"),
    [(256, 1, 1), (256, 8, 4), (160, 8, 3), (72, 3, 2), (64, 32, 5), (130, 2, 1), (64, 4, 4)],
)
def test_options(experts, groups, top_groups, biased, scoring):
    logits, bias = make_logits(500, experts), make_bias(experts) if biased else None
    options = {"scoring": scoring, "bias": bias, "groups": groups, "top_groups": top_groups}
    assert_routed(logits, 6, **options)
    assert_routed(logits, 6, renormalize=False, scale=torch.tensor(2.5, device="cuda"), **options)


@pytest.mark.gpu
def test_a_large_batch_repeats_bit_for_bit():
    logits, options = make_logits(32768, 256), DEEPSEEK | {"bias": make_bias(256)}
    assert_routed(logits, 8, **options)
    first, second = (route(logits, 8, pdl=pdl, **options) for pdl in (True, False))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("options", [{}, DEEPSEEK], ids=["softmax", "groups"])
def test_a_tie_goes_to_the_lower_index(options, biased):
    logits = make_logits(300, 256).clamp(-1, 0.4).round()  # -1, -0 and 0
    logits[0] = 3
    options = options | {"bias": torch.zeros(256, device="cuda") if biased else None}
    _, experts = run(logits, 8, **options)
    assert experts[0].tolist() == list(range(8))
    assert torch.equal(experts, reference.route(logits, 8, **options)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_that_round_to_0_or_1_keep_their_order(scoring):
    logits = torch.tensor([[-torch.inf, -900, 30, 300, -800, 200]], device="cuda")
    weights, experts = run(logits, 6, scoring=scoring)
    assert experts.tolist() == [[3, 5, 2, 4, 1, 0]]
    torch.testing.assert_close(weights, reference.route(logits, 6, scoring)[0].float())


@pytest.mark.gpu
def test_scores_that_are_all_0_give_weights_of_0():
    weights, _ = run(torch.full((1, 8), -torch.inf, device="cuda"), 2, scoring="sigmoid")
    assert weights.tolist() == [[0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("options", [{}, DEEPSEEK], ids=["softmax", "groups"])
def test_nan_shows_in_its_own_rows_weights_alone(options, biased):
    logits = make_logits(64, 256)
    options = options | {"bias": make_bias(256) if biased else None}
    clean = run(logits, 8, **options)
    logits[1], logits[2, 77], logits[3, 255] = torch.nan, torch.nan, -torch.nan
    logits[4], logits[5], logits[6, 9] = torch.inf, -torch.inf, torch.inf
    logits[7] = torch.randint(-(2**31), 2**31, (256,)).int().view(torch.float32)
    weights, experts = run(logits, 8, **options)
    assert weights[1:4].isnan().all()
    assert torch.equal(weights[8:], clean[0][8:]) and torch.equal(experts[8:], clean[1][8:])


@pytest.mark.gpu
def test_a_graph_reads_what_the_kernel_before_it_wrote():
    x, router = make_logits(5, 4096).contiguous(), torch.randn(4096, 128, device="cuda") / 64
    route(x @ router, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = x @ router
        _, experts = route(logits, 8)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(experts, reference.route(logits, 8)[1])


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (torch.zeros(8), {}, r"logits must be \[tokens, experts\]"),
        (torch.zeros(8, 3).T, {}, "logits must have a contiguous last dimension"),
        (torch.zeros(3, 8).double(), {}, "dtype must be float16, bfloat16 or float32"),
        (torch.zeros(3, 1025), {}, "number of experts must be an integer from 1 to 1,024"),
        (torch.zeros(3, 64), {"top_k": 33}, "top_k must be an integer from 1 to 32"),
        (torch.zeros(3, 1), {}, "top_k is 2, but only 1 experts can be chosen"),
        (torch.zeros(3, 8), {"groups": 8, "top_groups": 1}, "only 1 experts can be chosen"),
        (torch.zeros(3, 8), {"groups": 2}, "give both or neither"),
        (torch.zeros(3, 8), {"groups": 3, "top_groups": 1}, "groups must divide the 8 experts"),
        (torch.zeros(3, 8), {"groups": 2, "top_groups": 3}, "top_groups must be .* 1 to 2"),
        (torch.zeros(3, 8), {"groups": 8, "top_groups": 2, "bias": torch.zeros(8)}, "two best"),
        (torch.zeros(3, 8), {"bias": torch.zeros(8).half()}, r"bias must be float32 \[8\]"),
        (torch.zeros(3, 8), {"scoring": "sigmod"}, "did you mean sigmoid"),
        (torch.zeros(3, 8), {"out": (torch.zeros(3, 2),) * 2}, "out's experts must be int32"),
        (torch.zeros(3, 8), {}, "must be on a GPU"),
    ],
)
def test_refusals(logits, options, message):
    with pytest.raises(UsageError, match=message):
        route(logits, **{"top_k": 2} | options)


def test_one_plan_serves_every_token_count(fake_gpu):
    for tokens in (5, 1, 32768):
        route(torch.zeros(tokens, 64), 8, bias=torch.zeros(64), **DEEPSEEK)
    assert fake_gpu.plans == 1 and [it.grid[0] for it in fake_gpu.launches] == [2, 1, 8192]
