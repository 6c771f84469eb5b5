"""Cheap evidence that a layer did the same twice, and wrote to nothing that it shares with its second run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.tree import is_plain
from lit_efficient.deferred.tensor import Deferred

_OUTPUT_VALUES = 4096
_ACTIVATION_VALUES = 32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_telling(saved: Tensor) -> bool:
    """Any other may be a kernel's workspace, with any values in it. Compiled code saves matrices without a graph."""
    has_values = is_plain(saved) and saved.is_floating_point() and saved.ndim > 0 and saved.numel() > 0
    return has_values and (saved.grad_fn is not None or (saved.ndim == 2 and not saved.requires_grad))


def diagonal(tensor: Tensor) -> Tensor:
    """A view of a few values, whatever the strides."""
    count = min(_ACTIVATION_VALUES, max(tensor.shape))
    stride = sum(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size >= count)
    return tensor.detach().as_strided((count,), (stride,))


def spread_over(output: Any) -> list[Tensor]:
    leaves: list[Any] = [each.contents.rows if type(each) is Deferred else each for each in tree.tensors(output)]
    tensors = [each for each in leaves if is_plain(each) and each.requires_grad]
    # An odd step does not stay in one column.
    return [each.detach().flatten()[:: each.numel() // _OUTPUT_VALUES | 1] for each in tensors]


class Sample:
    """Values of one run, to compare another with."""

    def __init__(self, views: list[Tensor], device: torch.device) -> None:
        self._device, self._values = device, _joined(views, device)
        is_half = torch.is_autocast_enabled(device.type) or any(each.itemsize < 4 for each in views)
        # An accelerator's atomic sums come out a little differently each time, and 16 bits magnify any rounding.
        self._tolerance = 2e-2 if is_half else 1e-5 if device.type == "cpu" else 1e-3

    def differs(self, views: list[Tensor]) -> Tensor:
        """A flag on the device."""
        values = _joined(views, self._device)
        if values.shape != self._values.shape:
            return torch.tensor(True)
        return (values - self._values).norm() > self._tolerance * self._values.norm()


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """Sums of the bits, which also notice a write through ``.data``."""
    plain = [tensor.detach() for tensor in tensors if is_plain(tensor) and tensor.itemsize in _INTEGERS]
    bits = [tensor.view(_INTEGERS[tensor.itemsize]) for tensor in plain]
    return torch.tensor([int(each.sum(dtype=each.dtype)) for each in bits], device="cpu")


def _joined(views: list[Tensor], device: torch.device) -> Tensor:
    # `cat` does not promote float8.
    here = [each.float() if each.itemsize == 1 else each for each in views if each.device.type == device.type]
    with torch.autocast(device.type, enabled=False):
        values = torch.cat([torch.zeros(1, device=device), *here])
    # A mask's huge values would drown the others.
    return torch.where(values.abs() < 1e4, values, 0)
