"""Cheap evidence that a block did the same twice, and wrote to nothing that it shares with its second run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.techniques.checkpointing.store import is_plain

_SAMPLED_VALUES = 4096
_GLIMPSED_VALUES = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class OutputSample:
    """Values from all over a block's outputs, and glimpses of its activations."""

    def __init__(self, output: Any, glimpses: list[Tensor], device: torch.device) -> None:
        self._values = _sample(output) + glimpses
        is_half = torch.is_autocast_enabled(device.type) or any(each.itemsize < 4 for each in self._values)
        # An accelerator's atomic sums come out a little differently each time, and 16 bits magnify any rounding.
        self._tolerance = 2e-2 if is_half else 1e-5 if device.type == "cpu" else 1e-3

    def matches(self, output: Any, glimpses: list[Tensor]) -> bool:
        values = _sample(output) + glimpses
        if [each.shape for each in values] != [each.shape for each in self._values]:
            return False
        pairs = zip(map(_finite, values), map(_finite, self._values), strict=True)
        return all((found - expected).norm() <= self._tolerance * expected.norm() for found, expected in pairs)


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """Sums of the bits, which also notice a write through ``.data``."""
    plain = [tensor.detach() for tensor in tensors if is_plain(tensor) and tensor.itemsize in _INTEGERS]
    bits = [tensor.view(_INTEGERS[tensor.itemsize]) for tensor in plain]
    return torch.tensor([int(each.sum(dtype=each.dtype)) for each in bits], device="cpu")


def glimpse(tensor: Tensor, count: int = _GLIMPSED_VALUES) -> Tensor:
    # An odd step does not stay in one column.
    return tensor.detach().flatten()[:: tensor.numel() // count | 1].clone()


def _sample(output: Any) -> list[Tensor]:
    tensors = [each for each in tree.leaves(output).values() if is_plain(each) and each.requires_grad]
    return [glimpse(each, _SAMPLED_VALUES) for each in tensors]


def _finite(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(0, 0, 0)
