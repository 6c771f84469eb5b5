"""Holds the tensors that recomputation starts from: on the device, or parked in pinned host memory."""

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_efficient.compat import private
from lit_efficient.core import limits

# For less, a transfer costs more in launches than it frees.
_SMALLEST_PARKED = 2**16
_SHARE_OF_THE_HOST = 0.8


def can_offload(device: torch.device) -> bool:
    return device.type == "cuda"


def pinned_bytes(size: int) -> int:
    """Return what torch really takes for a pinned allocation: the next power of two."""
    return 1 << (size - 1).bit_length()


class Link:
    """Copies between a CUDA device and the host on a side stream, while the main stream computes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._side = device, torch.cuda.Stream(device)

    def to_host(self, source: Tensor, target: Tensor | None = None) -> tuple[Tensor, Any]:
        """Start a copy to the host. Return the copy (``target``, if given) and the CUDA event that marks its end."""
        if target is None:
            target = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        return target, self._start(target, source)

    def to_device(self, source: Tensor) -> tuple[Tensor, Any]:
        target = torch.empty_like(source, device=self.device)
        target.record_stream(self._side)  # it may be freed unused, while the copy still writes to it
        return target, self._start(target, source)

    def wait(self, done: Any) -> None:
        """Hold the main stream, not the host, until a copy is done."""
        torch.cuda.current_stream(self.device).wait_event(done)

    def wait_on_host(self, done: Any) -> None:
        """Hold the host until a copy is done, so that the memory which it fills can be used."""
        done.synchronize()

    def _start(self, target: Tensor, source: Tensor) -> Any:
        self._side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._side):
            target.copy_(source, non_blocking=True)
        return self._side.record_event()


class Kept:
    """Holds a private copy of a tensor, with its strides, which decide what kernels and compiled graphs are chosen."""

    def __init__(self, tensor: Tensor) -> None:
        self._layout = (tensor.shape, tensor.stride())
        span = 1 + sum((size - 1) * stride for size, stride in zip(*self._layout, strict=True))
        self._here: Tensor | None = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,)).clone()
        self.bytes, self.device = self._here.nbytes, tensor.device
        self._parked: Tensor | None = None
        self._transfer: tuple[Link, Any] | None = None

    def get(self) -> Tensor:
        self.prefetch()
        assert self._here is not None
        if self._transfer is not None:
            link, done = self._transfer
            link.wait(done)
        return self._here.as_strided(*self._layout)

    def park(self, link: Link, store: "Store") -> bool:
        """Start the copy to the host, if it is worth one and fits there. Return whether the host has a copy."""
        if self._here is not None and self._parked is None and self.bytes >= _SMALLEST_PARKED and store.reserve(self):
            self._parked, done = link.to_host(self._here)
            self._transfer = (link, done)
        return self._parked is not None

    def leave_device(self) -> None:
        if self._here is not None and self._transfer is not None:
            link, done = self._transfer
            link.wait(done)
            self._here = None

    def prefetch(self) -> None:
        if self._here is None and self._parked is not None and self._transfer is not None:
            link, parked = self._transfer
            link.wait_on_host(parked)
            self._here, done = link.to_device(self._parked)
            self._transfer = (link, done)


class Store:
    """Lets blocks share copies of their inputs. It holds them weakly, so a failed step's copies go with its graph."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.link = Link(device) if can_offload(device) else None
        self.latest: weakref.ref[Group] | None = None
        self._copies = WeakIdKeyDictionary()
        self._on_host: weakref.WeakKeyDictionary[Kept, int] = weakref.WeakKeyDictionary()

    @cached_property
    def _host_room(self) -> float:
        """Measured only once, since torch holds on to pinned memory that has been freed."""
        return _SHARE_OF_THE_HOST * limits.free_memory(torch.device("cpu"))

    def reserve(self, kept: Kept) -> bool:
        """Reserve host memory for a copy, and return whether it fits. A full host would kill the process."""
        size = pinned_bytes(kept.bytes)
        if fits := sum(self._on_host.values()) + size <= self._host_room:
            self._on_host[kept] = size
        return fits

    def new_group(self) -> "Group":
        return Group(self)

    def copy_once(self, tensor: Tensor) -> tuple[Kept, bool]:
        """Return the copy of a tensor, which all blocks that get the tensor share, and whether the copy is new."""
        version, reference = self._copies.get(tensor, (None, None))
        kept = reference() if version == private.version(tensor) else None
        if kept is not None:
            return kept, False
        kept = Kept(tensor)
        self._copies[tensor] = (private.version(tensor), weakref.ref(kept))
        return kept, True


class Group:
    """Gathers the copies that one call of a block keeps. If parked, they return to the device one block early."""

    def __init__(self, store: Store) -> None:
        self.device, self._store = store.device, store
        self._members: weakref.WeakSet[Kept] = weakref.WeakSet()
        self._earlier: weakref.ref[Group] | None = None
        self.bytes = 0

    def keep_input(self, tensor: Tensor) -> Kept:
        """Keep a copy of an input, since the block or its caller may change it in place, as in ``x += block(x)``."""
        kept, is_new = self._store.copy_once(tensor)
        self.add(kept, counts=is_new)
        return kept

    def add(self, kept: Kept, *, counts: bool = True) -> None:
        self._members.add(kept)
        self.bytes += kept.bytes * counts

    def park(self, *, at_once: bool = False) -> bool:
        """Move it to host memory, and return whether any of it has gone there.

        Unless ``at_once``, the copy overlaps with the next block, which frees the memory.
        """
        if (link := self._store.link) is None:
            return False
        self._earlier, self._store.latest = self._store.latest, weakref.ref(self)
        parked = [kept.park(link, self._store) for kept in self._members if kept.device.type == self.device.type]
        for kept in self._members if at_once else set(self._earlier_members()).difference(self._members):
            kept.leave_device()
        return any(parked)

    def prefetch(self) -> None:
        for kept in (*self._members, *self._earlier_members()):
            kept.prefetch()

    def _earlier_members(self) -> list[Kept]:
        earlier = None if self._earlier is None else self._earlier()
        return [] if earlier is None else list(earlier._members)
