"""Notices that tensors were written through ``.data``, which leaves their versions as they were.

A layer that is about to run a second time is vouched for by ``checksum``, which reads every value. ``Probe`` is for
what happens in every step: it reads a few values, and so notices a swap of all weights, as for their average.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import ambient, tree

_PROBED_VALUES = 8
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensors: Iterable[Any]) -> Tensor:
    """Sum each tensor's values into an integer, to compare with ``differs``. Only the first tensor's device counts."""
    plain = _probed(each for each in tensors if id(each) not in ambient.offloaded)
    plain = [each for each in plain if each.device == plain[0].device]
    with private.unseen_by_modes(), torch.no_grad():
        # A sum for each would take a launch for each.
        if plain and plain[0].is_cuda and (floats := [each for each in plain if each.is_floating_point()]):
            return private.absolute_sums(floats).view(torch.int64)
        bits = [each.detach().view(_INTEGERS[each.itemsize]) for each in plain if each.itemsize in _INTEGERS]
        return torch.stack([each.sum(dtype=each.dtype) for each in bits]) if bits else torch.zeros(0)


def differs(earlier: Tensor, now: Tensor) -> Tensor:
    """Compares two checksums, or two readings of a probe. The flag stays on their device."""
    with private.unseen_by_modes():
        return (now.nan_to_num() != earlier.nan_to_num() if now.is_floating_point() else now != earlier).any()


class Probe:
    """Reads a few fixed values of each tensor, so that a later reading shows cheaply whether they were swapped."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._tensors = _probed(tensors)
        self._addresses: list[int] = []

    def read(self) -> Tensor:
        """Read the values, in one kernel launch, plus one copy if some of the tensors are offloaded."""
        if not self._tensors:
            return torch.zeros(0)
        if (addresses := list(map(Tensor.data_ptr, self._tensors))) != self._addresses:
            with private.unseen_by_modes():
                self._addresses, views = addresses, list(map(_few_values, self._tensors))
            self._on_host, self._views = [each for each in views if each.is_cpu], [v for v in views if not v.is_cpu]
        return private.joined_on_device(self._views, self._on_host)

    def differs(self, earlier: Tensor) -> Tensor:
        return differs(earlier, self.read())


def _probed(tensors: Iterable[Any]) -> list[Tensor]:
    """The tensors worth reading. Masks and quantized weights, with a byte for each value, are never trained."""
    return [each for each in tensors if tree.is_plain(each) and each.numel() and each.itemsize > 1]


def _few_values(tensor: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    count = min(_PROBED_VALUES, span)
    return tensor.detach().as_strided((count,), ((span - 1) // max(1, count - 1),))
