"""Remembers what a training step can change, other than weights and gradients, and puts it back."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lit_efficient.core import private
from lit_efficient.core.generators import remember_generators
from lit_efficient.trials.attributes import Holdings, Undo, own_values, refill

# Larger tensors are nearly always constants (masks, tables), and copying them every step would cost too much.
_SMALL_TENSOR = 2**16


class Snapshot:
    """The random generators, buffers, attributes and metrics of a module, and the ends of the lists that it appends to.

    Cheap enough to take at every step. ``changing`` names large buffers that a step is known to write.
    """

    def __init__(self, module: nn.Module, device: torch.device, changing: Iterable[str] = ()) -> None:
        self._undo: list[Undo] = [remember_generators(device)]
        self._buffers: dict[str, tuple[nn.Module, str, Tensor, Tensor | None]] = {}
        changing = set(changing)
        layers = dict(module.named_modules())
        for prefix, layer in layers.items():
            for name, buffer in private.own_buffers(layer):
                full_name = f"{prefix}.{name}" if prefix else name
                self._undo.append(partial(setattr, layer, name, buffer))
                is_copied = not nn.parameter.is_lazy(buffer) and (
                    full_name in changing or buffer.numel() <= _SMALL_TENSOR
                )
                self._buffers[full_name] = (layer, name, buffer, self._remember_values(buffer) if is_copied else None)
        self._remember_attributes(module, layers.values())

    def restore(self) -> None:
        """Put everything back. Can be called again later."""
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _remember_attributes(self, module: nn.Module, layers: Iterable[nn.Module]) -> None:
        self._undo.append(
            partial(_truncate_nested, module, {id(each): len(each) for each in lists_of(module).values()})
        )
        for layer in layers:
            self._undo.append(partial(refill, vars(layer), vars(layer).copy()))
            values = [value for _, value in own_values(layer)] if layer is module else list(vars(layer).values())
            # `isinstance` of an abstract class is slow, and a layer has a dozen tables of hooks.
            for metric in [each for each in (layer, *values) if Metric in type(each).__mro__]:
                self._undo += Holdings().add(metric).undo
                for state in (each for each in vars(metric).values() if isinstance(each, Tensor)):
                    self._remember_values(state)
            if layer is not module and Metric not in type(layer).__mro__:
                self._undo += [partial(_truncate, items, len(items)) for items in values if type(items) is list]

    def _remember_values(self, tensor: Tensor) -> Tensor:
        # Large copies go to the host, so that a snapshot does not double what is on the device.
        values = tensor.detach().clone() if tensor.numel() <= _SMALL_TENSOR else tensor.detach().to("cpu", copy=True)
        self._undo.append(partial(_write, tensor, values))
        return values


class FullSnapshot(Snapshot):
    """Also every attribute and training mode, and what ``others`` hold: for trials, which must leave nothing behind.

    The caller has to watch for writes to the tensors in ``uncopied``.
    """

    def __init__(self, module: nn.Module, device: torch.device, others: Iterable[object] = ()) -> None:
        self._holdings = Holdings().add(module)
        for other in others:
            self._holdings.add(other)
        super().__init__(module, device)
        self.uncopied = self._holdings.tensors

    def _remember_attributes(self, module: nn.Module, layers: Iterable[nn.Module]) -> None:
        self._undo += self._holdings.undo
        for layer in layers:  # kernels such as `batch_norm` write to small tensors unseen
            for value in vars(layer).values():
                if isinstance(value, Tensor) and value.numel() <= _SMALL_TENSOR:
                    self._remember_values(value)

    def changed_buffers(self, written: Iterable[Tensor]) -> dict[str, Tensor]:
        """The buffers of the ``state_dict`` that differ from the snapshot, as they are now."""
        changed: dict[str, Tensor] = {}
        written_ids = set(map(id, written))
        for full_name, (layer, name, buffer, values) in self._buffers.items():
            now = getattr(layer, name, None)
            if isinstance(now, Tensor) and private.is_persistent(layer, name) and not nn.parameter.is_lazy(now):
                if values is None:
                    has_changed = id(buffer) in written_ids or (now is not buffer and not _equal(now, buffer))
                else:
                    has_changed = not _equal(now, values)
                changed |= {full_name: now} if has_changed else {}
        return changed


def lists_of(module: nn.Module) -> dict[str, list[Any]]:
    """The lists that a step of ``module`` might append to, by name."""
    return {name: value for name, value in own_values(module) if type(value) is list}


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


def _truncate_nested(module: nn.Module, lengths: dict[int, int]) -> None:
    """A list that a ``defaultdict`` made since starts empty again."""
    made_on_demand = {
        id(each) for _, value in own_values(module) if isinstance(value, defaultdict) for each in value.values()
    }
    for items in lists_of(module).values():
        _truncate(items, lengths.get(id(items), 0 if id(items) in made_on_demand else len(items)))
