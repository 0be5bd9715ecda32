"""Builds decode inputs in every layout, with NaN or rubbish wherever no valid input is."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

E4M3 = torch.float8_e4m3fn
LAYOUTS = ["NHD", "HND", "NHD in one", "HND in one", "pool", "linear", "linear NHD pair"]
AWKWARD = [1, 0, 2, 15, 17, 63, 64, 65, 0, 127, 129, 300, 1000, 5000]
NOWHERE = 2**30
CACHES = pytest.mark.parametrize("kv_dtype", [None, E4M3, torch.int8], ids=["same", "e4m3", "int8"])


@dataclass
class Request:
    length: int
    sees: torch.Tensor  # [drafts, drafts]; a plain request has one draft
    depths: torch.Tensor  # [drafts]
    tokens: torch.Tensor = None  # that it may read
    pages: torch.Tensor = None  # [2, tokens]: where their K and V are
    offsets: torch.Tensor = None  # [tokens], in those pages

    @property
    def first_new(self):
        return self.length - len(self.depths)


@dataclass
class Case:
    arguments: dict
    requests: list
    store: torch.Tensor  # the cache seen as [2, pages, page, kv_heads, head_dim]
    shape: tuple  # of the output

    @property
    def q(self):
        return self.arguments["q"]

    def cached(self, request, half):
        """K (0) or V (1) of the request's tokens, as stored."""
        bits = self.store.view(torch.uint8)[half, request.pages[half], request.offsets]
        return bits.view(self.store.dtype)

    def truncated(self, lengths):
        requests = [
            replace(r, length=n, tokens=r.tokens[:n], pages=r.pages[:, :n], offsets=r.offsets[:n])
            for r, n in zip(self.requests, lengths, strict=True)
        ]
        return replace(self, requests=requests)


def make_case(
    lengths,
    heads=(8, 2),
    head_dim=128,
    dtype=torch.bfloat16,
    kv_dtype=None,
    layout="NHD",
    page=16,
    device="cuda",
    *,
    step=False,
    drafts=None,
    beams=1,
    **arguments,
):
    """`drafts` is (max_q, "causal" or "ragged causal" or "tree" or "any"). `bias` and `sinks` may
    be True, for random ones. All other keywords go to the operator as they are."""
    torch.manual_seed(0)
    lengths = [length for length in lengths for _ in range(beams)]
    requests, speculation = _speculate(lengths, *drafts or (1, None))
    arguments |= speculation
    arguments["seq_lens"] = torch.tensor([request.length for request in requests]).int()
    if beams > 1:
        arguments["indirection"] = _indirection(requests, beams)
    if kv_dtype is torch.int8:
        arguments = {"k_scale": 1 / 40, "v_scale": 1 / 32, **arguments}
    if arguments.get("sinks") is True:
        arguments["sinks"] = 4 * torch.randn(heads[0])

    tokens = sum(len(request.depths) for request in requests)
    width = heads[0] + 2 * heads[1] * step
    q = torch.full((tokens + 3 * ("q_lens" in arguments), width, head_dim), torch.nan, dtype=dtype)
    q[:tokens] = torch.randn(tokens, width, head_dim)
    q[:, : heads[0]] *= 2
    arguments |= {"qkv": q.flatten(1)} if step else {"q": q}
    if arguments.get("bias") is True:
        arguments["bias"] = torch.randn(width * head_dim).to(dtype) / 2

    table, pages, page = _place(requests, layout, page, beams, arguments)
    for name, value in arguments.items():
        arguments[name] = value.to(device) if isinstance(value, torch.Tensor) else value
    for request in requests:
        for name in ("sees", "depths", "tokens", "pages", "offsets"):
            setattr(request, name, getattr(request, name).to(device))
    store = _fill(requests, (2, pages, page, heads[1], head_dim), kv_dtype or dtype, step, device)
    store, cache = _lay_out(store, table.to(device), layout, beams)
    return Case(arguments | cache, requests, store, (len(q), heads[0], head_dim))


def random_tree(count, rng):
    """Return who sees whom, and each one's depth."""
    sees = torch.eye(count, dtype=torch.bool)
    for child in range(1, count):
        sees[child] |= sees[rng.randrange(max(0, child - 4), child)]
    return sees, sees.sum(1) - 1


def pack_mask(sees):
    """[..., n, n] booleans as [..., n, ceil(n / 32)] words."""
    bits = torch.nn.functional.pad(sees.long(), (0, -sees.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (bits << torch.arange(32)).sum(-1).int()


def _speculate(lengths, max_q, kind):
    rng, requests = random.Random(0), []
    ragged = kind not in (None, "causal")
    mask = torch.rand(len(lengths), max_q, max_q) < 0.5
    offsets = torch.full((len(lengths), max_q), -NOWHERE)
    for i, length in enumerate(lengths):
        count = min(length, rng.choice([max_q, rng.randint(0, max_q)])) if ragged else max_q
        sees, depths = torch.ones(count, count).tril().bool(), torch.arange(count)
        if kind == "tree":
            sees, depths = random_tree(count, rng)
        elif kind == "any":
            sees = torch.rand(count, count) < 0.5
        mask[i, :count, :count], offsets[i, :count] = sees, depths
        requests.append(Request(length and max(length, count), sees, depths))

    arguments = {}
    if ragged:
        arguments["q_lens"] = torch.tensor([len(request.depths) for request in requests]).int()
    if kind in ("tree", "any"):
        arguments["mask"] = pack_mask(mask)
    elif kind:
        arguments["max_q"] = max_q
    if kind == "tree":
        arguments["position_offsets"] = offsets.int()
    return requests, arguments


def _indirection(requests, beams):
    longest = max(request.length for request in requests)
    holders = torch.full((len(requests), longest + 5), NOWHERE)
    for i, request in enumerate(requests):
        holders[i, : request.length] = torch.randint(beams, (request.length,))
        holders[i, : request.length // 2] = 0
        holders[i, max(request.length - 1, 0)] = i % beams
    return holders.int().unflatten(0, (-1, beams))


def _place(requests, layout, page, beams, arguments):
    """Give each token that is read a place. Returns the table, the pages and their size."""
    linear = layout.startswith("linear")
    size, sinks = arguments.get("cyclic_window", NOWHERE), arguments.get("sink_tokens", 0)
    bubble = 0 if linear else -sinks % page
    capacity = max(r.length for r in requests) + 3 if size == NOWHERE else size + bubble
    page = capacity if linear else page
    used = torch.zeros(len(requests), -(-capacity // page), dtype=torch.bool)

    places = []
    for i, request in enumerate(requests):
        t = torch.arange(request.length)
        t = t[(t < sinks) | (t >= request.length - size + sinks)]
        request.tokens = t = t[t > request.first_new - arguments.get("window", NOWHERE)]
        slots = torch.where(t < sinks, t, sinks + bubble + (t - sinks) % (size - sinks))
        rows = torch.full_like(t, i)
        if beams > 1:
            rows = i - i % beams + arguments["indirection"].flatten(0, 1)[i, t].long()
        used[rows, slots // page] = True
        places.append((rows, slots))

    pages = len(requests) if linear else int(used.sum()) + 2
    table = torch.full((2, *used.shape), NOWHERE)
    if linear:
        table[:, :, 0] = torch.arange(pages)
    else:
        order = torch.randperm(pages)[2:]
        table[0][used], table[1][used] = order, order.flip(0) if layout == "pool" else order
    for request, (rows, slots) in zip(requests, places, strict=True):
        request.pages, request.offsets = table[:, rows, slots // page], slots % page
    return table.int(), pages, page


def _fill(requests, shape, dtype, without_new, device):
    valid = torch.zeros(shape[:3], dtype=torch.bool, device=device)
    halves = torch.arange(2, device=device)[:, None]
    for request in requests:
        there = request.tokens < (request.first_new if without_new else request.length)
        valid[halves, request.pages, request.offsets] = there
    values, rubbish = torch.randn(shape, device=device), torch.nan
    if dtype is torch.int8:
        values, rubbish = (40 * values).round().clamp(-128, 127), 127
    return values.where(valid[..., None, None], rubbish).to(dtype)


def _lay_out(store, table, layout, beams):
    """Returns the store in the layout's memory order, and the arguments that pass it."""
    order = [0, 1, 2, 3, 4] if "NHD" in layout else [0, 1, 3, 2, 4]
    if layout == "linear" or layout.endswith("in one"):
        order[:2] = 1, 0
    memory = store.permute(order).contiguous()
    arguments = {"kv_cache": memory if order[0] else tuple(memory)}
    if layout == "pool":
        table = torch.stack([table[0], table[1] + store.shape[1]], dim=1).unflatten(0, (-1, beams))
        arguments = {"kv_cache": memory.flatten(0, 1), "page_table": table}
    elif layout == "linear NHD pair":
        arguments["layout"] = "NHD"
    elif layout != "linear":
        arguments |= {"layout": layout[:3], "page_table": table[0]}
    return memory.permute(order), arguments
