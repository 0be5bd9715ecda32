"""Stored: a checkpoint's tensors for one projection, of which a conversion must use every one."""

from collections.abc import Mapping, Sequence

from ....errors import UsageError
from ...host.kinds import Tensor

# Activations stay in 16 bits, or get their scales at run time.
_NOT_NEEDED = ("input_scale", "input_global_scale")


class Stored:
    """The tensors by name, with those of several parts joined along `row_axis`."""

    def __init__(self, parts: Sequence[Mapping[str, Tensor]], row_axis: int) -> None:
        import torch

        if not parts or not all(isinstance(it, Mapping) for it in parts):
            raise UsageError(
                "give a dict of a checkpoint's tensors, or one for each of gate and up"
            )
        if any(it.keys() != parts[0].keys() for it in parts):
            raise UsageError(f"the parts must have the same names, not {[[*it] for it in parts]}")
        self.parts = len(parts)
        self._left: dict[str, Tensor] = {}
        for name in parts[0].keys() - {*_NOT_NEEDED}:
            own = [part[name] for part in parts]
            if not all(isinstance(it, torch.Tensor) and it.dim() for it in own):
                raise UsageError(f"{name} must be a torch tensor, stacked over the experts")
            if len({(it.dtype, it.shape, it.device) for it in own}) > 1:
                raise UsageError(f"{name} must have the same dtype, shape and device in each part")
            own = [it.detach()[:, None] if it.dim() == 1 else it.detach() for it in own]
            axis = min(row_axis, own[0].dim() - 1)
            self._left[name] = torch.cat(own, axis) if len(own) > 1 else own[0]

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *dtypes: str, ranks: Sequence[int] = (3,)) -> Tensor:
        """A tensor that had one number for each expert is `[experts, parts]`."""
        if name not in self._left:
            raise UsageError(f"{name} is missing from the checkpoint's tensors")
        tensor = self._left.pop(name)
        require(name, tensor, dtype_of(tensor) in dtypes, f"be {' or '.join(dtypes)}")
        rule = f"have {' or '.join(map(str, ranks))} dimensions, the first for the experts"
        require(name, tensor, tensor.dim() in ranks, rule)
        return tensor

    def require_all_taken(self) -> None:
        if self._left:
            raise UsageError(f"this format has no use for {', '.join(sorted(self._left))}")


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def require(name: str, tensor: Tensor, holds: object, rule: str) -> None:
    if not holds:
        raise UsageError(f"{name} must {rule}; it is {dtype_of(tensor)} {list(tensor.shape)}")
