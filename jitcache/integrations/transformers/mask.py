"""The mask that a model gets from this implementation, and hands to each layer's attention."""

from typing import Any, NoReturn

import torch

from ...ops.attention.prefill.packed_mask import PackedMask
from .refusals import refuse_own_attention


class Mask:
    """The keywords of `prefill_attention` that say which keys each query sees.

    It is no tensor on purpose. Code that would add it to its own scores, or read it in any other
    way, gets a `UsageError` where a tensor of another meaning would give it wrong results.

    Args:
        family: The model's `model_type`, for errors.
        shape: That of the dense mask which this stands for: (requests, 1, queries, keys).
        options: With `cu_seqlens`, the requests are to be joined into one ragged batch. With one
            query, `kv_lens` and `kv_starts` are the only ones, and `decode_attention` takes them.
    """

    ndim = 4

    def __init__(self, family: str, shape: tuple[int, ...], options: dict[str, Any]) -> None:
        self.family, self.shape, self.options = family, shape, options

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def to(self, device: Any = None, *, non_blocking: bool = False, **others: Any) -> "Mask":
        """A model that is spread over several GPUs moves its mask from one to the next."""
        if others or not isinstance(device, (torch.device, str, int)):
            self._refuse()
        moved = {name: _move(value, device) for name, value in self.options.items()}
        return Mask(self.family, self.shape, moved)

    def _refuse(self, *_: Any) -> NoReturn:
        refuse_own_attention(self.family, "reads the attention mask itself")

    __getitem__ = __setitem__ = __iter__ = __bool__ = __invert__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        arguments = (*args, *(kwargs or {}).values())
        lists = (it if isinstance(it, (list, tuple)) else [it] for it in arguments)
        next(it for each in lists for it in each if isinstance(it, Mask))._refuse()


def _move(value: Any, device: Any) -> Any:
    if isinstance(value, PackedMask):
        return PackedMask(*(it.to(device) for it in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value
