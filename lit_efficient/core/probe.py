"""Notices that weights were written through ``.data``, which leaves their versions as they were."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import private, tree

_PROBED_VALUES = 8


class Probe:
    """Takes a few values of each tensor, on the device that the first is on."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        plain = [each for each in tensors if tree.is_plain(each) and each.numel() and each.itemsize > 1]
        self._tensors = [each for each in plain if each.device == plain[0].device]
        self._addresses: list[int] = []

    def read(self) -> Tensor:
        """In one kernel launch."""
        if not self._tensors:
            return torch.zeros(0)
        with private.unseen_by_modes(), torch.autocast(self._tensors[0].device.type, enabled=False):
            if (addresses := list(map(Tensor.data_ptr, self._tensors))) != self._addresses:
                self._addresses, self._views = addresses, list(map(_few_values, self._tensors))
            return torch.cat(self._views)

    def differs(self, earlier: Tensor) -> Tensor:
        """A flag on the device."""
        now = self.read()
        with private.unseen_by_modes():
            return (now.nan_to_num() != earlier.nan_to_num()).any()


def _few_values(tensor: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    count = min(_PROBED_VALUES, span)
    return tensor.detach().as_strided((count,), ((span - 1) // max(1, count - 1),))
