"""Remembers what a training step can change, other than weights and gradients, and puts it back."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lit_efficient.core import private

Undo = Callable[[], Any]

# Larger tensors are nearly always constants (masks, tables), and copying them every step would cost too much.
_SMALL_TENSOR = 2**16


class Snapshot:
    """The random generators, buffers and metrics of a module, and the ends of the lists that it appends to.

    Cheap enough to take at every step. ``changing`` names large buffers that a step is known to write.
    """

    def __init__(self, module: nn.Module, device: torch.device, changing: Iterable[str] = ()) -> None:
        self._undo: list[Undo] = _remember_generators(device)
        self._buffers: dict[str, tuple[nn.Module, str, Tensor]] = {}
        self._changing = set(changing)
        for prefix, layer in module.named_modules():
            self._remember_layer(f"{prefix}." if prefix else "", layer)

    def restore(self) -> None:
        """Put everything back. Can be called again later."""
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _remember_layer(self, prefix: str, layer: nn.Module) -> None:
        if isinstance(layer, Metric):
            self._undo += remember_attributes(layer)
        else:
            lists = [value for value in vars(layer).values() if type(value) is list]
            self._undo += [partial(_truncate, items, len(items)) for items in lists]
        for name, buffer in layer.named_buffers(recurse=False):
            self._undo.append(partial(setattr, layer, name, buffer))
            if self._worth_copying(prefix + name, buffer):
                self._buffers[prefix + name] = (layer, name, self._remember_values(buffer))

    def _worth_copying(self, name: str, buffer: Tensor) -> bool:
        return not nn.parameter.is_lazy(buffer) and (name in self._changing or buffer.numel() <= _SMALL_TENSOR)

    def _remember_values(self, tensor: Tensor) -> Tensor:
        values = _copy_of(tensor)
        self._undo.append(partial(_write, tensor, values))
        return values


class FullSnapshot(Snapshot):
    """Also every attribute and training mode of every layer: for trial steps, which must leave nothing behind."""

    def _remember_layer(self, prefix: str, layer: nn.Module) -> None:
        self._undo += remember_attributes(layer)
        for name, buffer in layer.named_buffers(recurse=False):
            self._buffers[prefix + name] = (layer, name, self._remember_values(buffer))

    def changed_buffers(self) -> dict[str, Tensor]:
        """The buffers of the ``state_dict`` that differ from the snapshot, as they are now."""
        changed = {}
        for full_name, (layer, name, before) in self._buffers.items():
            now = getattr(layer, name, None)
            if isinstance(now, Tensor) and private.is_persistent(layer, name) and not _equal(now, before):
                changed[full_name] = now
        return changed


def remember_attributes(owner: object) -> list[Undo]:
    """What puts back the attributes of ``owner``, and the contents of those that are containers or small tensors."""
    undo: list[Undo] = [partial(_refill, vars(owner), dict(vars(owner)))]
    for value in vars(owner).values():
        if isinstance(value, dict):
            undo.append(partial(_refill, value, dict(value)))
        elif isinstance(value, list | set | deque):
            undo.append(partial(_refill, value, list(value)))
        elif isinstance(value, Tensor) and (isinstance(owner, Metric) or value.numel() <= _SMALL_TENSOR):
            undo.append(partial(_write, value, _copy_of(value)))
        else:
            undo += _remember_generator(value)
    return undo


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for undo in _remember_generators(device):
            stack.callback(undo)
        yield


def _copy_of(tensor: Tensor) -> Tensor:
    # Large copies go to the host, so that a snapshot does not double what is on the device.
    return tensor.detach().clone() if tensor.numel() <= _SMALL_TENSOR else tensor.detach().to("cpu", copy=True)


def _remember_generators(device: torch.device) -> list[Undo]:
    undo: list[Undo] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        undo.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return undo


def _remember_generator(value: Any) -> list[Undo]:
    if type(value) in (torch.Generator, np.random.RandomState):
        return [partial(value.set_state, value.get_state())]
    if isinstance(value, np.random.Generator):
        return [partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
    if type(value) is random.Random:
        return [partial(value.setstate, value.getstate())]
    return []


def _equal(now: Tensor, before: Tensor) -> bool:
    if now.layout != torch.strided:
        return True
    return now.shape == before.shape and torch.equal(now.to(before).nan_to_num(), before.nan_to_num())


def _write(tensor: Tensor, values: Tensor) -> None:
    if (tensor.is_inference() and not torch.is_inference_mode_enabled()) or 0 in tensor.stride():
        return  # a step cannot have written to it either
    if tensor.shape != values.shape:
        tensor.resize_(values.shape)
    tensor.data.copy_(values)


def _truncate(items: list[Any], length: int) -> None:
    del items[length:]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
