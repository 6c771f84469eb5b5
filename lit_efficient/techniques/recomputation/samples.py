"""Samples a few values of the tensors that a layer saves and returns, to compare its recomputation with its forward."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.tree import is_plain
from lit_efficient.deferred.tensor import Deferred

_OUTPUT_VALUES = 4096
_ACTIVATION_VALUES = 32


def is_telling(saved: Tensor) -> bool:
    """Whether a saved tensor is an activation, and not a kernel's workspace, which may hold any values."""
    # Compiled code saves matrices without a graph.
    is_activation = saved.grad_fn is not None or (saved.ndim == 2 and not saved.requires_grad)
    return is_activation and saved.is_floating_point() and is_plain(saved) and saved.ndim > 0 and saved.numel() > 0


def diagonal(tensor: Tensor) -> Tensor:
    """Return a view of a few values along the tensor's diagonal, whatever its strides."""
    return tensor.as_strided(*_diagonal_layout(tensor.shape, tensor.stride()))


@lru_cache(maxsize=256)
def _diagonal_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    count = min(_ACTIVATION_VALUES, max(shape))
    return (count,), (sum(stride for size, stride in zip(shape, strides, strict=True) if size >= count),)


def spread_over(output: Any) -> list[Tensor]:
    leaves: list[Any] = [each.contents.rows if type(each) is Deferred else each for each in tree.tensors(output)]
    tensors = [each for each in leaves if is_plain(each) and each.requires_grad]
    # An odd step does not stay in one column.
    return [each.detach().flatten()[:: each.numel() // _OUTPUT_VALUES | 1] for each in tensors]


class Sample:
    """Holds values from a forward pass. ``saved`` has views of the saved tensors, keyed by the order of saving."""

    def __init__(self, saved: Mapping[int, Tensor], of_output: list[Tensor], device: torch.device) -> None:
        views = [*saved.values(), *of_output]
        self.places, self._device, self._values = set(saved), device, _joined(views, device)
        is_half = torch.is_autocast_enabled(device.type) or any(each.itemsize < 4 for each in views)
        # An accelerator's atomic sums come out a little differently each time, and 16 bits magnify any rounding.
        self._tolerance = 2e-2 if is_half else 1e-5 if device.type == "cpu" else 1e-3

    def differs(self, views: list[Tensor]) -> Tensor:
        """Whether ``views`` differ from the sample by more than rounding. It is a tensor, so the host need not wait."""
        values = _joined(views, self._device)
        if values.shape != self._values.shape:
            return torch.tensor(True)
        both = torch.stack([values, self._values])
        now, first = both.where(both.abs() < 1e4, 0)  # a mask's huge values would drown the others
        return torch.dist(now, first) > self._tolerance * torch.linalg.vector_norm(first)


def _joined(views: list[Tensor], device: torch.device) -> Tensor:
    # `cat` does not promote float8, and copies one tensor at a time if their types differ.
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for each in views:
        if each.is_cpu == (device.type == "cpu"):
            by_type.setdefault(each.dtype, []).append(each)
    with torch.autocast(device.type, enabled=False):
        parts = [torch.cat(each).float() for each in by_type.values()]
        return torch.cat(parts) if parts else torch.zeros(0, device=device)
