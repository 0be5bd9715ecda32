"""The attention operators in plain PyTorch, for transformers with no GPU."""

import itertools
from contextlib import contextmanager

import pytest
import torch

from jitcache import UsageError, ops
from jitcache.integrations.transformers import attention, batching, masking
from jitcache.ops.host.planning import Call
from support.prefill_cases import attend


def identity(variant):
    return variant.template.name, *sorted(variant.params.items())


class References:
    """Each call is first put to the real operator, which checks it and chooses a variant.

    The model may be in float32, which shows far smaller errors. The operator then sees bfloat16.
    """

    NAMES = ("prefill_attention", "decode_attention", "paged_attention", "append_kv", "pack_mask")

    def __init__(self):
        self.variants, self.calls, self._dense = set(), [], {}

    @contextmanager
    def installed(self):
        def load(call, build, real=Call.load):
            self.variants.add(identity(build.kernel.template.variant("sm_90a", build.params)))
            return real(call, build)

        with pytest.MonkeyPatch.context() as patch:
            for module, name in itertools.product((attention, batching, masking), self.NAMES):
                if hasattr(module, name):
                    patch.setattr(module, name, getattr(self, name))
            patch.setattr(Call, "load", load)
            yield self

    def _rehearse(self, name, *args, **options):
        """An operator checks the device last."""
        self.calls.append((name, options))
        try:
            getattr(ops, name)(*map(_in_16_bits, args), **options)
        except UsageError as error:
            if "must be on a GPU" not in str(error):
                raise

    def pack_mask(self, mask):
        self._rehearse("pack_mask", mask)
        requests, queries, keys = mask.shape
        shape = requests * 2 * -(-queries // 128), 4 * -(-keys // 256), 128
        bits = torch.empty(shape, dtype=torch.int32)
        self._dense[bits] = mask
        return bits, torch.empty(requests + 1, dtype=torch.int32)

    def prefill_attention(self, q, kv, **options):
        self._rehearse("prefill_attention", q, kv, **options)
        if q.dim() == 4:
            return self._padded(q, kv, options)
        bounds = options["cu_seqlens"]
        key_bounds = itertools.pairwise(options.get("cu_kv_seqlens", bounds).tolist())
        return _ragged(q, bounds, ([x[slice(*it)] for x in kv] for it in key_bounds), options)

    def decode_attention(self, q, kv, lens, **options):
        self._rehearse("decode_attention", q, kv, lens, **options)
        return self._padded(q[:, None], kv, options | {"kv_lens": lens})[:, 0]

    def paged_attention(self, q, pages, bounds, lens, table, **options):
        self._rehearse("paged_attention", q, pages, bounds, lens, table, **options)
        rows = zip(table, lens, strict=True)
        kvs = ([x[row].flatten(0, 1)[:length] for x in pages] for row, length in rows)
        return _ragged(q, bounds, kvs, options)

    def append_kv(self, k, v, pages, slots, **options):
        self._rehearse("append_kv", k, v, pages, slots, **options)
        for half, rows in zip(pages, (k, v), strict=True):
            half.flatten(0, 1)[slots] = rows

    def _padded(self, q, kv, options):
        assert options["layout"] == "HND"
        requests, keys = len(q), kv[0].shape[2]
        out = q.new_zeros(*q.shape[:3], kv[1].shape[3])
        masks = self._dense[options["mask"][0]] if "mask" in options else [None] * requests
        for row, mask in enumerate(masks):
            start, length, queries = (
                int(options[name][row]) if name in options else default
                for name, default in (("kv_starts", 0), ("kv_lens", keys), ("q_lens", q.shape[1]))
            )
            assert 0 <= start <= start + length <= keys
            k, v = (x[row, :, start : start + length].transpose(0, 1) for x in kv)
            out[row, :queries] = _attend(q[row, :queries], k, v, mask, options)
        return out


def _ragged(q, bounds, kvs, options):
    """Rows that belong to no request are not written."""
    kvs = list(kvs)
    out = q.new_full((*q.shape[:2], kvs[0][1].shape[2]), torch.nan)
    for (begin, end), kv in zip(itertools.pairwise(bounds.tolist()), kvs, strict=True):
        out[begin:end] = _attend(q[begin:end], *kv, None, options)
    return out


def _attend(q, k, v, mask, options):
    given = {name: value for name, value in options.items() if value is not None}
    return attend(q, k, v, mask, given, torch.float32)[0]


def _in_16_bits(x):
    if isinstance(x, tuple):
        return tuple(map(_in_16_bits, x))
    if x.dtype != torch.float32:
        return x
    memory = torch.empty(x.untyped_storage().nbytes() // 4, dtype=torch.bfloat16)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())
