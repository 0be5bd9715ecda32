"""Runs a decode case, and judges all that it wrote against float64."""

import math
import struct

import torch

from jitcache.ops import decode_attention, generation_step
from support.decode_cases import E4M3, NOWHERE


def spectrum(rope, length):
    """Each pair's radians for a position, and the magnitude, in a request of this length."""
    dim, _, _, _, trained, magnitude, factor, *turns = struct.unpack("<5ifd256d", bytes(rope))
    radians = math.tau * torch.tensor(turns[length > trained : dim : 2], dtype=torch.float64)
    if factor and length > trained:
        growth = (factor * length / trained - factor + 1) ** (dim / (dim - 2))
        radians *= growth ** (-torch.arange(0, dim, 2).double() / dim)
    return radians, magnitude


def rotate(x, positions, rope, length):
    """`x` is [tokens, heads, D]."""
    if rope is None:
        return x
    dim, adjacent, start, span = struct.unpack_from("<4i", bytes(rope))
    after = torch.where(positions <= start + span, start + 1, positions - span + 1)
    positions = torch.where(positions <= start, positions, after)
    radians, magnitude = spectrum(rope, length)
    angles = positions[:, None, None] * radians.to(x.device)
    cos, sin = magnitude * angles.cos(), magnitude * angles.sin()
    channels = torch.arange(dim)
    a, b = channels.view(-1, 2).T if adjacent else channels.view(2, -1)
    turned = x.clone()
    turned[..., a] = x[..., a] * cos - x[..., b] * sin
    turned[..., b] = x[..., b] * cos + x[..., a] * sin
    return turned


def assert_accurate(result, exact, plain):
    """The largest error may be twice plain PyTorch's, plus a unit in the last place."""
    if not exact.numel():
        return
    info = torch.finfo(plain.dtype)
    unit = exact.abs().max().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    bound = 2 * (plain.double() - exact).abs().max() + unit
    if result.dtype is E4M3:
        exact = exact.clamp(-448, 448)
        bound = bound + half_step(exact.abs() + bound, E4M3)
    error = (result.double() - exact).abs()
    assert (error <= bound).all(), f"error {error.max():.3g}, bound {bound.max():.3g}"


def half_step(x, dtype):
    if dtype is torch.int8:
        return 0.5
    info = torch.finfo(dtype)
    return x.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps / 2


class Reference:
    """One request's attention. `rows` are its rows of q, or of qkv."""

    def __init__(self, case, request, rows):
        self.case, self.request, self.get = case, request, case.arguments.get
        self.k_scale, self.v_scale = (float(self.get(name, 1)) for name in ("k_scale", "v_scale"))
        self.new = request.tokens >= request.first_new
        self.q_positions = request.first_new + request.depths
        self.k_positions = request.tokens.clone()
        self.k_positions[self.new] = self.q_positions[: int(self.new.sum())]

        self.q, self.appended = rows.double(), None
        if "qkv" in case.arguments:
            _, heads, head_dim = case.shape
            packed = (self.q + self.get("bias", 0)).unflatten(1, (-1, head_dim))
            q, k, v = packed.split([heads, *[case.store.shape[3]] * 2], dim=1)
            self.q = self.rotated(q, self.q_positions)
            k = k if self.get("position_shift") else self.rotated(k, self.q_positions)
            self.appended = (k / self.k_scale, v / self.v_scale)

    def rotated(self, x, positions):
        length = self.request.length
        if self.get("position_shift"):
            gap = max(0, length - self.get("cyclic_window"))
            positions = positions - gap * (positions >= self.get("sink_tokens", 0))
            length -= gap
        return rotate(x, positions, self.get("rope"), length)

    def attend(self, dtype):
        """Plain PyTorch in `dtype`. Returns the output, and the logits with one more of -inf."""
        k, v = (self.case.cached(self.request, half).double() for half in (0, 1))
        k = self.rotated(k, self.k_positions) if self.get("position_shift") else k
        k, v = (k * self.k_scale).to(dtype), (v * self.v_scale).to(dtype)
        q = self.q.to(dtype).unflatten(1, (k.shape[1], -1))
        logits = torch.einsum("thgd,lhd->thgl", q, k) * self.get("scale", q.shape[-1] ** -0.5)
        if cap := self.get("softcap"):
            logits = cap * (logits / cap).tanh()
        seen = self.k_positions > self.q_positions[:, None] - self.get("window", NOWHERE)
        seen[:, self.new] &= self.request.sees[:, : int(self.new.sum())]
        logits = logits.where(seen[:, None, None], -torch.inf)

        sinks = self.get("sinks", q.new_full(self.q.shape[1:2], -torch.inf))
        sinks = sinks.to(dtype).view(*q.shape[1:3], 1).expand(len(q), -1, -1, -1)
        weights = torch.cat([logits, sinks], -1).softmax(-1)[..., :-1].nan_to_num()
        out = torch.einsum("thgl,lhd->thgd", weights, v) * float(self.get("out_scale", 1))
        logits = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)
        return out.flatten(1, 2), logits.flatten(1, 2).double()

    def check(self, out, stats, dtype):
        if self.appended and self.request.length:
            self.check_appended()
        (exact, logits), (plain, plain_logits) = self.attend(torch.float64), self.attend(dtype)
        assert_accurate(out, exact, plain)
        if stats is not None:
            slack = 1e-3
            if self.appended or self.get("position_shift"):  # Q or K is rounded on the way
                slack += 2 * float((plain_logits - logits).nan_to_num().abs().max())
            largest = logits.amax(-1)
            total = (logits - largest[..., None]).exp().nan_to_num().sum(-1)
            torch.testing.assert_close(stats[..., 0].double(), largest, atol=slack, rtol=0)
            torch.testing.assert_close(stats[..., 1].double(), total, atol=0, rtol=2 * slack)

    def check_appended(self):
        """Stored values are the nearest, but for float32's own rounding."""
        dtype = self.case.store.dtype
        info = torch.iinfo(dtype) if dtype is torch.int8 else torch.finfo(dtype)
        for half, exact in enumerate(self.appended):
            stored = self.case.cached(self.request, half).double()[self.new]
            bound = half_step(exact, dtype) + 1e-6 * exact.abs().max()
            assert ((stored - exact.clamp(info.min, info.max)).abs() <= bound).all()


def check(case, out, stats=None):
    rows = case.arguments.get("qkv", case.arguments.get("q"))
    first = 0
    for request in case.requests:
        own = slice(first, first := first + len(request.depths))
        if request.depths.numel():
            reference = Reference(case, request, rows[own])
            reference.check(out[own], None if stats is None else stats[own], rows.dtype)
    return first


def run(case):
    """Call the operator on poisoned outputs, and check the result and the cache."""
    step = "qkv" in case.arguments
    arguments, rows = dict(case.arguments), case.arguments["qkv" if step else "q"]
    out = torch.full(case.shape, torch.nan, device=rows.device)
    out, stats = out.to(arguments.get("out_dtype", rows.dtype)), None
    if arguments.get("stats"):
        stats = arguments["stats"] = torch.full((*case.shape[:2], 2), torch.nan, device=rows.device)
    before = case.store.view(torch.uint8).clone()

    result = (generation_step if step else decode_attention)(**arguments, out=out)

    assert result is out if stats is None else (result[0] is out and result[1] is stats)
    written = check(case, out, stats)
    assert out[written:].float().isnan().all()
    changed = (case.store.view(torch.uint8) != before).flatten(3).any(3)
    for request in case.requests if step else ():
        new = request.tokens >= request.first_new
        for half in (0, 1):
            changed[half, request.pages[half, new], request.offsets[new]] = False
    assert not changed.any()
    return out
