"""The attention operators in plain PyTorch, for an engine with no GPU."""

import itertools

import pytest
import torch

from jitcache import Registry, UsageError, ops, set_default_registry
from jitcache.ops.host.planning import Call
from support import latent_cases
from support.fake_gpu import FakeGpu
from support.prefill_cases import attend

_USED_IN = {
    "layer": ("append_kv", "paged_attention"),
    "latent.layer": ("append_latent", "latent_attention"),
    "latent.prompts": ("prefill_attention",),
}


def identity(variant):
    return variant.template.name, *sorted(variant.params.items())


class References:
    """Each call is first put to the real operator, as far as that goes with no GPU."""

    def __init__(self):
        self.steps = []  # each attention call's (queries, length) for every request
        self.prompts = []  # the same for each request that went to prefill
        # The tensors that describe steps, by address. They are kept, so that none is reused.
        self.buffers = {"slots": {}, "step": {}}
        self.variants = set()

    def install(self, monkeypatch):
        for module, names in _USED_IN.items():
            for name in names:
                target = f"jitcache.integrations.vllm.{module}.{name}"
                monkeypatch.setattr(target, getattr(self, name))

        def load(call, build, real=Call.load):
            self.variants.add(identity(build.kernel.template.variant("sm_90a", build.params)))
            return real(call, build)

        monkeypatch.setattr(Call, "load", load)
        return self

    def rehearse(self, operator, *args, **options):
        """An operator checks the device last, once it has chosen a variant."""
        with pytest.raises(UsageError, match="must be on a GPU"):
            operator(*args, **options)

    def append_kv(self, k, v, cache, slots, **scales):
        self.rehearse(ops.append_kv, k, v, cache, slots, **scales)
        self.buffers["slots"][slots.data_ptr()] = slots
        rows = [x / _per_head(scales, name) for x, name in ((k, "k_scale"), (v, "v_scale"))]
        rows, slots = torch.cat(rows, -1)[slots >= 0], slots[slots >= 0]
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = rows.to(cache.dtype)

    def paged_attention(self, q, cache, *step, out, **options):
        self.rehearse(ops.paged_attention, q, cache, *step, out=out, **options)
        self._note(*step)
        bounds, lengths, table = step
        requests = zip(itertools.pairwise(bounds.tolist()), lengths.tolist(), table, strict=True)
        for (begin, end), length, pages in requests:
            if begin < end:
                tokens = torch.arange(_first_key(length - (end - begin), options), length)
                page = cache.shape[2]
                k, v = cache[pages[tokens // page], :, tokens % page].float().chunk(2, -1)
                k, v = k * _per_head(options, "k_scale"), v * _per_head(options, "v_scale")
                out[begin:end] = attend(q[begin:end], k, v, None, options, torch.float32)[0]

    def append_latent(self, latent, rotated, cache, slots, kv_scale):
        self.rehearse(ops.append_latent, latent, rotated, cache, slots, kv_scale=kv_scale)
        self.buffers["slots"][slots.data_ptr()] = slots
        tokens, slots = torch.cat([latent, rotated], -1)[slots >= 0], slots[slots >= 0]
        page = cache.shape[1]
        cache[slots // page, slots % page] = latent_cases.encode(
            tokens, cache.dtype, float(kv_scale)
        )

    def latent_attention(self, q, cache, *, scale, kv_scale, **keys):
        self.rehearse(ops.latent_attention, q, cache, scale=scale, kv_scale=kv_scale, **keys)
        if "indices" not in keys:
            self._note(keys["cu_seqlens"], keys["seq_lens"], keys["page_table"])
        scales = {"scale": scale, "kv_scale": kv_scale}
        results = latent_cases.reference(q, cache, dtype=torch.float32, **scales, **keys)
        return torch.cat([out for out, _ in results]).to(q[0].dtype)

    def prefill_attention(self, q, kv, **options):
        self.rehearse(ops.prefill_attention, q, kv, **options)
        if "out" not in options:  # the call only loads the kernel
            return
        bounds = itertools.pairwise(options["cu_seqlens"].tolist())
        keys = itertools.pairwise(options["cu_kv_seqlens"].tolist()), options["kv_lens"].tolist()
        for (begin, end), (first, last), length in zip(bounds, *keys, strict=True):
            self.prompts.append((end - begin, length))
            assert first + length <= last
            k, v = (it[first : first + length] for it in kv)
            options["out"][begin:end] = attend(q[begin:end], k, v, None, options, torch.float32)[0]

    def _note(self, *step):
        self.buffers["step"][tuple(it.data_ptr() for it in step)] = step
        bounds, lengths, _ = step
        self.steps.append(list(zip(bounds.diff().tolist(), lengths.tolist(), strict=True)))


class FrozenReferences(References):
    """The real operators go as far as the launch, with no cubins but those of a bundle."""

    def __init__(self, bundle, empty_cache):
        super().__init__()
        self.gpu, self.registry = FakeGpu(), Registry(empty_cache, bundles=[bundle], frozen=True)

    def rehearse(self, operator, *args, **options):
        with pytest.MonkeyPatch.context() as patch, self.gpu.installed(patch):
            set_default_registry(self.registry)
            operator(*args, **options)


def _per_head(options, name):
    return torch.as_tensor(options.get(name, 1.0)).reshape(-1, 1)


def _first_key(position, options):
    """The pages before a window may have gone to another request."""
    window = options.get("window", (-1, -1))
    left = window[0] if isinstance(window, tuple) else window - 1
    return 0 if left < 0 else max(0, position - left)
