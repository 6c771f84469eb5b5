"""Copies batches to the device on a stream of their own, so that a copy runs beside the step before it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import tree


@dataclass(frozen=True)
class _Copy:
    source: Tensor
    version: int
    on_device: Tensor
    done: Any


class Transfer:
    """The loader still yields batches on the host. Their copies take over where Lightning would move them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = torch.get_device_module(device)
        self._stream: Any = None
        self._early: deque[dict[int, _Copy]] = deque(maxlen=2)  # the batch being delivered, and the one after it

    def start(self, batch: Any) -> None:
        """Begin to copy a batch that is due after the next step."""
        self._early.append({id(tensor): self._copy(tensor) for tensor in _host_tensors(batch).values()})

    def to_device(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps ``batch_to_device``, which is left with the tensors that only it knows how to move."""
        arrived = {path: self._finish(tensor) for path, tensor in _host_tensors(batch).items()}
        return move(tree.replace(batch, arrived), *args, **kwargs)

    def forget(self) -> None:
        self._early.clear()

    def _copy(self, tensor: Tensor) -> _Copy:
        self._stream = self._stream or self._backend.Stream()  # once the strategy has set this process's device
        source = tensor if self._device.type == "cpu" or tensor.is_pinned() else tensor.pin_memory()
        with self._backend.stream(self._stream):
            on_device, done = source.to(self._device, non_blocking=True, copy=True), self._backend.Event()
            done.record(self._stream)
        return _Copy(tensor, private.version(tensor), on_device, done)

    def _finish(self, tensor: Tensor) -> Tensor:
        copy = next((copies.pop(id(tensor)) for copies in self._early if id(tensor) in copies), None)
        if copy is None or copy.version != private.version(tensor):
            copy = self._copy(tensor)
        stream = self._backend.current_stream(self._device)
        copy.done.wait(stream)
        if self._device.type != "cpu":
            copy.on_device.record_stream(stream)  # or the allocator could reuse it while the step still reads it
        return copy.on_device


class ToPin:
    """Collates in a worker. A loader's pinning thread then gives the batch itself, pinned."""

    def __init__(self, collate: Callable[[Any], Any], samples: Any) -> None:
        self._batch = collate(samples)

    def pin_memory(self) -> Any:
        """torch's own pinning fails on an expanded tensor, and in some releases makes lists of tuples."""
        tensors = _host_tensors(self._batch)
        return tree.replace(self._batch, {path: tensor.pin_memory() for path, tensor in tensors.items()})


def _host_tensors(batch: Any) -> dict[tree.Path, Tensor]:
    return {
        path: leaf
        for path, leaf in tree.leaves(batch, _may_keep_tensors_on_the_host).items()
        if type(leaf) is Tensor and leaf.is_cpu and _can_be_pinned(leaf)
    }


def _may_keep_tensors_on_the_host(node: Any) -> bool:
    """Lightning leaves a batch with a ``to`` of its own to that, and does not look into a namespace."""
    moves_all = type(node).__module__.startswith("transformers.")
    return isinstance(node, SimpleNamespace) or (hasattr(type(node), "to") and not moves_all)


def _can_be_pinned(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.requires_grad)
    return is_plain and 0 not in tensor.stride()
