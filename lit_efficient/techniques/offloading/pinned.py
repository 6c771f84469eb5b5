"""Allocates pinned host memory, which a CUDA device can read and write while the host goes on.

torch rounds each pinned allocation up to a power of two, which would waste a third. So tensors get parts of a few
large slabs. Each part is a storage of its own, so that a checkpoint holds only what it names.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_efficient.core.aligned_sizes import power_of_two
from lit_efficient.techniques.recomputation.store import pinned_bytes

_LARGEST_SLAB, _ALIGNMENT = 2**32, 512


class Slot:
    """Reserves a part of a pinned slab for one tensor with the shape, dtype and layout of ``like``."""

    def __init__(self, slab: torch.UntypedStorage, start: int, like: Tensor) -> None:
        self._slab, self._start, self._like = slab, start, torch.empty_like(like, device="meta")
        self._in_use: weakref.ref[torch.UntypedStorage] | None = None

    def take(self) -> Tensor | None:
        """Return a tensor in this memory, or ``None`` while an earlier tensor still uses it."""
        if self._in_use is not None and self._in_use() is not None:
            return None
        storage, like = self._slab[self._start : self._start + self._like.nbytes], self._like
        self._in_use = weakref.ref(storage)
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, like.shape, like.stride())


def slots_for(tensors: Sequence[Tensor]) -> list[Slot]:
    """Allocate a pinned slot for each tensor. The largest are placed first, each in the first slab that has room."""
    sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
    left, slots = sum(sizes), {}
    used: list[tuple[torch.UntypedStorage, int]] = []
    for at in sorted(range(len(tensors)), key=sizes.__getitem__, reverse=True):
        size = sizes[at]
        which = next((index for index, (slab, end) in enumerate(used) if end + size <= slab.nbytes()), len(used))
        if which == len(used):
            capacity = max(pinned_bytes(size), min(_LARGEST_SLAB, power_of_two(left)))
            used.append((torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage(), 0))
        slab, end = used[which]
        slots[at], used[which], left = Slot(slab, end, tensors[at]), (slab, end + size), left - size
    return [slots[at] for at in range(len(tensors))]
