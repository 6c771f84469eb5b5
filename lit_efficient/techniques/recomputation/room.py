"""Counts a step's activations as they come, and drops the oldest when room runs short.

On CUDA the allocator does the counting, and is asked between layers. On a CPU a dispatch mode counts, and is asked
before each operator. If dropping all is not enough, the layer's call is stopped as if an allocation had failed, and
``ladder`` makes it again with further means.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import ambient, tree
from lit_efficient.core.meter import MemoryMeter
from lit_efficient.core.steps import Room
from lit_efficient.techniques.recomputation.call import RecomputedCall, bytes_held_by
from lit_efficient.techniques.recomputation.store import Group

# What a layer's backward needs beside what it has saved, in multiples of its largest tensor.
GRADIENTS_IN_FLIGHT = 3
_aten = torch.ops.aten
# The results of these can dwarf their inputs, so their size is worked out before they run.
_GROWING = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution, _aten.embedding, _aten.index_select}
_GROWING |= {_aten.cat, _aten.stack, _aten.repeat, _aten.upsample_nearest2d, _aten.upsample_bilinear2d}
_GROWING |= {_aten.new_empty, _aten.new_zeros, _aten.empty, _aten.zeros, _aten.ones, _aten.full, _aten.randn}
# The results of these are mostly small beside their first input. They are counted once they exist.
_SHRINKING = {_aten.new_full, _aten.gather, _aten.sum, _aten.mean, _aten.amax, _aten.argmax, _aten.mv, _aten.any}


class Means(NamedTuple):
    """Says how the layers inside one call save memory. Each rung of the ``Ladder`` is one of these."""

    recomputes: bool = True
    """Whether blocks may be recomputed."""
    at_once: bool = False
    """Whether each drops its activations when it returns, and not only when room runs short."""
    tiles: bool = False
    slice_share: float | None = None
    """The share of the free room that one slice of rows may take. With ``None`` there are no slices."""
    tilings: dict[Hashable, Any] | None = None
    """How layers have been tiled in this call, so that its recomputation does the same."""


means: list[Means] = []
"""A stack whose last entry holds for the running layer. It is part of the layer's context, so recomputation sees it."""


class ShortageError(torch.OutOfMemoryError):
    """The next operation would pass the limit."""


class _Held(NamedTuple):
    """Refers to a call whose activations can still be dropped, and gives their size in bytes."""

    call: weakref.ref[RecomputedCall]
    size: int
    is_block: bool


class CountedRoom(Room):
    """Keeps the activations of one step within ``total`` bytes, by dropping those that can be recomputed.

    When no means is left, ``give_up`` is called with the bytes that are needed, and may raise.
    """

    def __init__(self, device: torch.device, total: float, give_up: Callable[[float], None]) -> None:
        self.total, self._device, self._give_up = total, device, give_up
        self.meter = _Meter(device, self) if device.type != "cuda" else None
        self._before = torch.cuda.memory_allocated(device) if self.meter is None else 0
        self._held: deque[_Held] = deque()
        self._to_park: deque[weakref.ref[Group]] = deque()
        self._reserved = self._in_flight = self._last_saved = 0.0
        self.uncounted = 0.0
        """What the step is taken to hold from before the counting began."""
        self.for_checks = 0.0
        """More room while a block is checked: that of gradients and optimizer state which do not exist yet."""
        self.recomputes_from = 0.0
        """The bytes of activations from which blocks are called so that they can be dropped."""
        self.can_call_again: Callable[[], bool] | None = None
        """Says whether the running layer's call could still be undone, if it were stopped now."""
        self.is_paused = False
        self.largest = 0
        """The largest tensor since the last layer has ended."""
        self.peak = self.least = self.dropped_bytes = 0.0
        """The most that was needed, the part of that which could not have been dropped, and what has been dropped."""
        self.dropped_blocks = self.blocks = self.parked = self.layers = 0

    @property
    def live(self) -> float:
        if self.meter is None:
            return torch.cuda.memory_allocated(self._device) - self._before
        return self.meter.live + self.uncounted

    @property
    def free(self) -> float:
        """The bytes that would be free if all activations that can be recomputed were dropped."""
        return self.total - self.live + sum(each.size for each in self._held if each.call() is not None)

    def hold(self, call: RecomputedCall, size: int, *, is_block: bool, at_once: bool = False) -> None:
        """Keep what a call has saved for as long as there is room, or drop it ``at_once``."""
        self._held.append(_Held(weakref.ref(call), size, is_block))
        self.blocks += is_block
        if at_once:
            self.drop_all()

    def may_park(self, group: Group) -> None:
        """Note the inputs of a block that has dropped all else. On CUDA they go to the host if room runs short."""
        if self.meter is None:
            self._to_park.append(weakref.ref(group))

    def start_again(self, least: float) -> None:
        """Reset the counts after a layer's call was stopped, and what it held was freed."""
        self._held = deque(each for each in self._held if each.call() is not None)
        self.least, self.largest, self._in_flight = least, 0, 0.0
        self.blocks, self.dropped_blocks, self.parked = sum(each.is_block for each in self._held), 0, 0

    def drop_all(self) -> None:
        while self._held:
            self._drop_oldest()

    def make(self, size: float, *, is_certain: bool = True, may_stop: bool = True) -> None:
        """Make room for ``size`` more bytes. A need that is only a guess (not ``is_certain``) never ends the run."""
        total = self.total + self.for_checks * bool(ambient.checks)
        while (need := self.live + size) > total and (self._held or self._to_park):
            self._drop_oldest() if self._held else self._park_oldest()
        if need > total and may_stop and (ambient.checks or (self.can_call_again and self.can_call_again())):
            raise ShortageError("out of memory: the layer would pass the limit")
        if not ambient.checks:
            self.peak = max(self.peak, need)
            if need > total and is_certain:
                self.least = max(self.least, need)
                self._give_up(need)

    def reserve_for_backward(self, size: float) -> None:
        self._reserved = max(self._reserved, size)

    def before_layer(self) -> None:
        """On CUDA, where operators are not watched, make room for as much as the previous layer has saved."""
        self.largest = 0
        if self.meter is None:
            self.make(self._last_saved + self._in_flight, is_certain=False, may_stop=False)

    def after_layer(self, saved: list[Tensor]) -> None:
        """Make room for the layer's backward, which needs all that is live now, and the gradients on their way."""
        if self.meter is not None:
            self.meter.add(saved)  # compiled code allocates past the meter
        else:
            self.largest, self._last_saved = max((each.nbytes for each in saved), default=0), bytes_held_by(saved)
        self.layers += 1
        largest, self.largest = self.largest, 0
        self._in_flight = GRADIENTS_IN_FLIGHT * largest
        self.make(self._in_flight, is_certain=False)
        self.make(largest)

    def before_backward(self) -> None:
        """Make room for backward. This is called when the step returns, or starts a backward itself."""
        self.make(max(self._reserved, self._in_flight, 2 * self.largest), is_certain=False, may_stop=False)

    def close(self) -> None:
        if self.meter is not None:
            self.meter.close()
        self.meter = None

    def _drop_oldest(self) -> None:
        held = self._held.popleft()
        if (call := held.call()) is not None:
            call.drop()
            self.dropped_bytes, self.dropped_blocks = (
                self.dropped_bytes + held.size,
                self.dropped_blocks + held.is_block,
            )
            if held.is_block:
                self.may_park(call.group)

    def _park_oldest(self) -> None:
        if (group := self._to_park.popleft()()) is not None:
            self.parked += group.park(at_once=True)


class _Meter(MemoryMeter):
    """Counts tensors on a device other than CUDA, and has the ``CountedRoom`` make room before each operator."""

    def __init__(self, device: torch.device, room: CountedRoom) -> None:
        super().__init__(device)
        self._room, self._was_in_backward = room, False

    @private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Gradients and optimizer state are in the budget already.
        is_backward = private.in_backward() and not ambient.checks
        if is_backward and not self._was_in_backward:
            self._room.before_backward()
        self._was_in_backward = is_backward
        if is_backward or self._room.is_paused:
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def before_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        # The inputs of another library's operator, such as oneDNN's matrix product, say nothing of its result's size.
        is_foreign = operator.namespace != "aten"
        if is_foreign or private.writes_to_arguments(operator) or operator.overloadpacket in _SHRINKING:
            return
        if operator.overloadpacket in _GROWING:
            size = _size_of_result(operator, args, kwargs)
            self._room.make(size * (2 if operator.overloadpacket is _aten.convolution else 1))  # oneDNN's own copy
        else:
            sizes = [each.shape for each in args if type(each) is Tensor and not each.is_nested and each.is_cpu]
            is_pointwise = len(sizes) > 1 and torch.Tag.pointwise in operator.tags
            values = _broadcast(sizes) if is_pointwise else sizes[0].numel() if sizes else 0
            widths = [each.itemsize for each in args if type(each) is Tensor] or [4]  # `where` starts with a mask
            self._room.make(values * (max(widths) if is_pointwise else widths[0]), is_certain=False)

    def after_allocation(self, tensor: Tensor, size: int) -> None:
        if not ambient.checks:
            self._room.largest = max(self._room.largest, size * tensor.is_floating_point())
        self._room.make(0)


def _broadcast(shapes: list[torch.Size]) -> int:
    ndim = max(map(len, shapes))
    return math.prod(map(max, zip(*((1,) * (ndim - len(each)) + tuple(each) for each in shapes), strict=True)))


def _size_of_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> int:
    if operator.overloadpacket in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm):
        return 0 if args[-1].is_nested else args[-2].shape[:-1].numel() * args[-1].shape[-1] * args[-1].itemsize
    if not all(map(tree.is_plain, given := tree.found_in((args, kwargs)))) or str(kwargs.get("device", "cpu")) != "cpu":
        return 0
    blank = tree.mapped(lambda each: private.meta_tensor(each.shape, None, each.dtype), args)
    options = {name: each for name, each in kwargs.items() if name != "pin_memory"}
    try:
        return operator(*blank, **options | ({"device": "meta"} if "device" in kwargs or not given else {})).nbytes
    except (RuntimeError, TypeError, IndexError):  # the real call has the error for it
        return 0
