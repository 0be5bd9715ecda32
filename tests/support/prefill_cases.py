"""Builds prefill inputs in every layout, with NaN wherever no valid input is, and judges them."""

import itertools
from dataclasses import dataclass

import torch

from jitcache.ops import pack_mask, prefill_attention
from support.decode_cases import E4M3, NOWHERE
from support.decode_reference import assert_accurate, half_step

# (q_len, kv_len)
AWKWARD = [(1, 1), (0, 5), (127, 127), (129, 129), (3, 0), (70, 333), (200, 65), (400, 400)]
PACKED = ["packed", "packed and padded"]
PAGED = ["NHD", "HND in one", "pool", "vLLM", "vLLM with tokens outermost"]
LAYOUTS = [
    *PACKED,
    *("ragged", "ragged in one", "ragged with unused tokens", "padded", "padded HND", "linear"),
    *PAGED,
]

# The bound on each row's relative L2 error where the weights are rounded to e4m3.
E4M3_WEIGHTS_ERROR = 0.05


@dataclass
class Case:
    arguments: dict
    requests: list  # (q, k, v) as [tokens, heads, D] in float64, with their scales
    masks: torch.Tensor | None
    dtype: torch.dtype  # of plain PyTorch, and by default of the output
    shape: tuple
    narrow_weights: bool


def make_case(
    lengths=AWKWARD,
    heads=(4, 2),
    head_dim=128,
    dtypes=(torch.bfloat16,) * 3,
    layout="ragged",
    page=16,
    device="cuda",
    value_dim=None,
    **arguments,
):
    """`mask`, `sinks`, `slopes` and `head_scales` may be True, for random ones."""
    torch.manual_seed(0)
    if arguments.pop("head_scales", False):
        arguments |= {f"{name}_scale": (0.5 + torch.rand(heads[1])) for name in "qkv"}
    lengths = [(q_len, q_len) for q_len, _ in lengths] if layout in PACKED else lengths
    q_lens, kv_lens = map(list, zip(*lengths, strict=True))
    shapes = [(heads[0], head_dim), (heads[1], head_dim), (heads[1], value_dim or head_dim)]
    stored, real = [], []
    for name, lens, shape, dtype in zip(
        "qkv", (q_lens, kv_lens, kv_lens), shapes, dtypes, strict=True
    ):
        pair = _make_input(name, lens, shape, dtype, arguments)
        stored.append(pair[0]), real.append([x.to(device) for x in pair[1]])

    firsts = [_first_key(kv_len - q_len, arguments) for q_len, kv_len in lengths]
    for half, (i, first) in itertools.product(stored[1:], enumerate(firsts)):
        half[i][:first] = torch.nan
    tensors = _lay_out(stored, firsts, layout, page)
    cast = [
        None if x is None else _cast(x.to(device), dtype)
        for x, dtype in zip(tensors.pop("qkv"), dtypes, strict=True)
    ]
    arguments |= tensors | {"q": cast[0], "kv": cast[1] if cast[2] is None else tuple(cast[1:])}
    if arguments.get("sinks") is True:
        arguments["sinks"] = 4 * torch.randn(heads[0])
    if arguments.pop("slopes", False):
        arguments["alibi"] = torch.rand(heads[0]) / 20
    arguments = {
        k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()
    }

    masks = None
    if arguments.get("mask") is True:
        masks = (torch.rand(len(lengths), max(q_lens), max(kv_lens)) < 0.5).to(device)
        masks[:, 5:7] = False
        lens = {"q_lens": _ints(q_lens).to(device), "kv_lens": _ints(kv_lens).to(device)}
        arguments["mask"] = pack_mask(masks, **lens)
    narrow = dtypes[0].itemsize == 1
    return Case(
        arguments,
        list(zip(*real, strict=True)),
        masks,
        torch.bfloat16 if narrow else dtypes[0],
        (*cast[0].shape[:-2], heads[0], value_dim or head_dim),
        narrow and dtypes[2] is E4M3,
    )


def _ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def _make_input(name, lens, shape, dtype, arguments):
    """Return each request's stored values as floats, and what they stand for."""
    spread = 40 if dtype is torch.int8 else 1
    values = spread * torch.randn(sum(lens), *shape)
    values = values.round().clamp(-128, 127) if dtype is torch.int8 else values.to(dtype).float()
    stored = list(values.split(lens))
    scale = (2 if name == "q" else 1) / spread
    if size := arguments.get("block_size"):
        size = size["qkv".index(name)] if isinstance(size, tuple) else size
        scales = scale * (0.2 + torch.rand(len(lens), shape[0], -(-max(lens) // size)))
        arguments[f"{name}_scale"] = scales
        for own, length in zip(scales, lens, strict=True):
            own[:, -(-length // size) :] = torch.nan
        by_token = scales.repeat_interleave(size, 2).mT[..., None].double()
        return stored, [x * own[: len(x)] for x, own in zip(stored, by_token, strict=True)]
    given = arguments.setdefault(f"{name}_scale", scale)
    if isinstance(given, torch.Tensor) and given.dim():  # one for each KV head
        scale = given.div_(spread).double().repeat_interleave(shape[0] // len(given))[:, None]
    else:
        scale = float(given)
    return stored, [x.double() * scale for x in stored]


def _first_key(position, arguments):
    in_chunk = position - position % arguments.get("chunk", NOWHERE) if position > 0 else 0
    return max(in_chunk, position - _sides(arguments)[0])


def _sides(arguments):
    """How many keys a query sees to its left and right."""
    window = arguments.get("window", NOWHERE)
    sides = window if isinstance(window, tuple) else (window - 1, -1)
    return [NOWHERE if side in (-1, None) else side for side in sides]


def _cast(x, dtype):
    """Rows are padded to the 16 bytes that copies need."""
    if x.shape[-1] % 16 == 0:  # so the strides stay
        return (x.nan_to_num(127) if dtype is torch.int8 else x).to(dtype)
    wide = torch.nn.functional.pad(x, (0, -x.shape[-1] % 16), value=torch.nan)
    return (wide.nan_to_num(127) if dtype is torch.int8 else wide).to(dtype)[..., : x.shape[-1]]


def _ragged(parts):
    return torch.cat([*parts, torch.full((3, *parts[0].shape[1:]), torch.nan)])


def _padded(parts, multiple=1):
    longest = max(map(len, parts)) + 3
    shape = (len(parts), longest + -longest % multiple, *parts[0].shape[1:])
    rows = torch.full(shape, torch.nan)
    for row, part in zip(rows, parts, strict=True):
        row[: len(part)] = part
    return rows


def _paged(k, v, firsts, page):
    """Return K and V in shuffled pages, and a table that names only the pages that are needed."""
    pages = [[_padded([part], page)[0].unflatten(0, (-1, page)) for part in it] for it in (k, v)]
    counts = list(map(len, pages[0]))
    order = torch.randperm(sum(counts))
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True)
    starts = torch.arange(max(counts)) * page
    used = (starts < _ints(map(len, k))[:, None]) & (starts + page > _ints(firsts)[:, None])
    return [torch.cat(half)[order.argsort()] for half in pages], table.where(used, NOWHERE).int()


def _lay_out(stored, firsts, layout, page):
    q, k, v = stored
    q_lens, kv_lens = _ints(map(len, q)), _ints(map(len, k))
    bounds, kv_bounds = (_ints([0, *lens.cumsum(0)]) for lens in (q_lens, kv_lens))
    padded_q = "padded" in layout
    join, tensors = (_padded, {"q_lens": q_lens}) if padded_q else (_ragged, {"cu_seqlens": bounds})
    if layout in PACKED:
        qkv = torch.cat([join(q), join(k), join(v)], dim=-2)
        return tensors | {"qkv": (qkv, None, None), "kv_heads": k[0].shape[1]}

    if layout == "ragged with unused tokens":
        q, k, v = ([_ragged([part]) for part in x] for x in stored)
        bounds, kv_bounds = (_ints([0, *(lens + 3).cumsum(0)]) for lens in (q_lens, kv_lens))
        tensors = {"cu_seqlens": bounds, "q_lens": q_lens, "kv_lens": kv_lens}
    if layout.startswith("ragged"):
        tensors["cu_kv_seqlens"], kv = kv_bounds, [_ragged(k), _ragged(v)]
    elif padded_q or layout == "linear":
        tensors["kv_lens"], kv = kv_lens, [_padded(k), _padded(v)]
    else:
        kv, table = _paged(k, v, firsts, page)
        tensors |= {"kv_lens": kv_lens, "page_table": table}
    if "HND" in layout or layout in ("linear", "pool"):
        kv = [half.transpose(1, 2) for half in kv]
    if "HND" in layout or layout == "NHD":
        tensors["layout"] = "NHD" if layout == "NHD" else "HND"
    if layout.startswith("vLLM"):
        both = torch.cat(kv, dim=-1).transpose(1, 2)
        kv = [both if "outermost" in layout else both.contiguous(), None]
    elif layout == "pool":
        table = tensors["page_table"]
        tensors["page_table"] = torch.stack([table, table + len(kv[0])], dim=1)[:, None]
        kv = [torch.cat(kv), None]
    elif layout.endswith("in one") or layout == "linear":
        kv = [torch.stack(kv, dim=1), None]
    return tensors | {"qkv": (join(q), *kv)}


def slopes_of(total):
    n = 1 << total.bit_length() - 1
    exponents = [8 * (h + 1) / n if h < n else 4 * (2 * (h - n) + 1) / n for h in range(total)]
    return torch.tensor(exponents, dtype=torch.float64).neg().exp2()


def attend(q, k, v, custom, arguments, dtype):
    """Plain PyTorch in `dtype`. Returns the output, and the logits with one more of -inf."""
    get, heads = arguments.get, q.shape[1]
    k, v = (x.to(dtype).repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("ihd,jhd->ihj", q.to(dtype), k) * float(get("scale", q.shape[2] ** -0.5))
    if cap := get("softcap"):
        logits = cap * (logits / cap).tanh()
    j = torch.arange(len(k), device=q.device)
    p = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    if (slopes := get("alibi")) is not None:
        if slopes is True:
            slopes = slopes_of(get("total_heads", heads))[get("head_offset", 0) :][:heads]
        logits = logits + (slopes.to(q.device)[:, None] * (j - p)[:, None]).to(dtype)

    (left, right), chunk = _sides(arguments), get("chunk", NOWHERE)
    seen = (j >= p - left) & (j <= p + right) & (j // chunk == p.clamp(min=0) // chunk)
    if get("causal", custom is None and not isinstance(get("window"), tuple)):
        seen &= j <= p
    if custom is not None:
        seen &= custom[: len(q), : len(k)]
    logits = logits.where(seen[:, None], -torch.inf)
    sinks = get("sinks", q.new_full([heads], -torch.inf)).to(dtype)[:, None].expand(len(q), -1, -1)
    weights = torch.cat([logits, sinks], -1).softmax(-1)[..., :-1].nan_to_num()
    out = torch.einsum("ihj,jhd->ihd", weights, v) * float(get("out_scale", 1))
    return out, torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)


def check_request(case, index, out, stats):
    inputs = (*case.requests[index], None if case.masks is None else case.masks[index])
    exact, logits = attend(*inputs, case.arguments, torch.float64)
    if case.narrow_weights:
        bound = E4M3_WEIGHTS_ERROR * exact.norm(dim=-1) + half_step(exact, out.dtype).norm(dim=-1)
        assert ((out.double() - exact).norm(dim=-1) <= bound).all()
    else:
        assert_accurate(out, exact, attend(*inputs, case.arguments, case.dtype)[0])
    if stats is not None:
        slack = 0.02 if case.arguments["q"].dtype is E4M3 else 1e-3  # those sums keep 14 bits
        largest = logits.amax(-1)
        total = (logits - largest[..., None]).exp().nan_to_num().sum(-1)
        if case.arguments.get("lse"):
            torch.testing.assert_close(
                stats.double(), largest + total.log(), atol=3 * slack, rtol=0
            )
            return
        torch.testing.assert_close(stats[..., 0].double(), largest, atol=slack, rtol=0)
        torch.testing.assert_close(stats[..., 1].double(), total, atol=0, rtol=2 * slack)


def run(case, operator=prefill_attention):
    """Call the operator on poisoned outputs, and check all of them."""
    arguments, device = dict(case.arguments), case.arguments["q"].device
    out = torch.full(case.shape, torch.nan, device=device).to(
        arguments.get("out_dtype", case.dtype)
    )
    stats = None
    if arguments.get("stats"):
        shape = case.shape[:-1] if arguments.get("lse") else (*case.shape[:-1], 2)
        stats = arguments["stats"] = torch.full(shape, torch.nan, device=device)

    operator(**arguments, out=out)

    first, padded = 0, out.dim() == 4
    for index, (q, _, _) in enumerate(case.requests):
        own = (index, slice(len(q))) if padded else slice(first, first := first + len(q))
        if len(q):
            check_request(case, index, out[own], None if stats is None else stats[own])
        assert not padded or not out[index, len(q) :].float().any()
        if not padded and "q_lens" in arguments:
            first += 3
            assert not out[first - 3 : first].float().any()
    assert padded or out[first:].float().isnan().all()
    return out
