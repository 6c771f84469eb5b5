"""Counts the bytes of the tensors that some work makes, on any device.

It is a dispatch mode rather than the profiler, since a profiler inside the user's own would empty theirs. Compiled
code stays compiled under it, and of that code it sees only the calls of libraries.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core.devices import is_synchronous
from lit_efficient.core.scratch import hidden_copies

_ADD = torch.ops.aten.add.Tensor


class MemoryMeter(private.PassiveMode):
    """Counts the tensors made while it is entered: ``live`` is their bytes now, and ``peak`` the most so far."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._counts_scratch = device, is_synchronous(device)
        self._sizes: dict[int, int] = {}
        self._watches: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.live = self.peak = 0

    def add(self, tensors: Iterable[Any]) -> None:
        """Count tensors that were made elsewhere, from now until they are freed."""
        for storage in storages(tensors):
            self._count(storage)
        self.peak = max(self.peak, self.live)

    def close(self) -> None:
        """Stop watching the tensors that are still alive, which would keep this meter alive too."""
        self._watches.clear()

    def before_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Called before each operator that is not a view. A subclass may free memory here."""

    def after_allocation(self, tensor: Tensor, size: int) -> None:
        """Called for each result that has taken ``size`` bytes of new memory."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_higher_order(func):  # such as `flex_attention`, of which only the results show
            self.add([result := func(*args, **kwargs)])
            return result
        if torch.is_inference_mode_enabled():
            # Without autograd, composite operators arrive whole, and would hide what they make inside.
            with self:
                result = private.call_composite(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        self.before_operator(func, args, kwargs)
        result = func(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        self._count_results(results, [] if "out" in kwargs else [*args, *kwargs.values()])
        # Under a mode autograd sums two gradients into a third, where it otherwise reuses one of them.
        if not (func is _ADD and private.in_backward()):
            copies = hidden_copies(func.name(), args, results) if self._counts_scratch else ()
            self.peak = max(self.peak, self.live + int(sum(times * tensor.nbytes for tensor, times in copies)))
        return result

    def _count_results(self, results: Sequence[Any], operands: list[Any]) -> None:
        for tensor in results:
            for storage in storages([tensor]):
                is_operand = id(storage) not in self._sizes and any(storage is each for each in storages(operands))
                if not is_operand and (size := self._count(storage)):
                    self.after_allocation(tensor, size)

    def _count(self, storage: torch.UntypedStorage) -> int:
        """Start counting ``storage``, and return the bytes that were not counted before."""
        if storage.device.type != self._device.type:
            return 0
        key = id(storage)
        if key not in self._sizes:
            self._watches[key] = weakref.ref(storage, lambda _: self._free(key))
        more = max(0, storage.nbytes() - self._sizes.setdefault(key, 0))
        self._sizes[key] += more
        self.live += more
        return more

    def _free(self, key: int) -> None:
        self._watches.pop(key, None)
        self.live -= self._sizes.pop(key)


def bytes_of(tensors: Iterable[Any], device: torch.device) -> int:
    """The memory that the tensors among ``tensors`` take on ``device``, each counted once."""
    found = {
        id(tensor): tensor
        for tensor in tensors
        if isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
    }
    here = [tensor for tensor in found.values() if tensor.device.type == device.type]
    return sum(tensor.nbytes for tensor in here if tensor.layout == torch.strided and not tensor.is_nested)


def storages(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    """The storages of the ordinary tensors among ``values``, and in the lists among them."""
    for value in values:
        if type(value) in (Tensor, torch.nn.Parameter):
            if value.layout == torch.strided:
                yield value.untyped_storage()
        elif isinstance(value, list | tuple):
            yield from storages(value)
