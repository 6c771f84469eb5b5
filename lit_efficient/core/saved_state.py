"""Saves what a call may change, so that it can be made again after it has run out of memory.

It covers the random generators, buffers, metrics, and the attributes of the objects that it is given, with the short
containers and plain objects in those. That costs one batched copy of the small tensors, and a few shallow ones.
"""

import operator
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torchmetrics import Metric, MetricCollection

from lit_efficient.compat import private
from lit_efficient.core import probe
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.tables import SMALL_TENSOR, Tables


class Contents:
    """The tables and objects of a module that hold its state. They are found once, and then serve many calls.

    With ``reads_all`` a write through ``.data`` is looked for in every value of the weights, and not only in a few.
    """

    def __init__(self, module: nn.Module, *, reads_all: bool = False) -> None:
        self.layers = private.layers_of(module)
        self.weights = private.weights_of(module)
        self.read_weights = partial(probe.checksum, self.weights) if reads_all else probe.Probe(self.weights).read
        self.buffers = [table for table in map(private.buffer_table, self.layers) if table]
        self.lazy = [layer for layer in self.layers if isinstance(layer, LazyModuleMixin)]
        self.metrics = [layer for layer in self.layers if isinstance(layer, Metric)]


class SavedState:
    """The state from before one call, which ``restore`` puts back so that the call can be made again.

    The attributes of ``owners`` are saved. Weights and ``watched`` tensors are not copied, only checked for changes.
    """

    def __init__(
        self, contents: Contents, owners: Iterable[object], device: torch.device, watched: Iterable[Tensor] = ()
    ) -> None:
        self._restore_generators = remember_generators(device)
        # A lazy layer keeps the shape and the weights that it gets, and loses its statistics.
        self._unbuilt = [layer for layer in contents.lazy if isinstance(layer, LazyModuleMixin)]
        weights = filterfalse(nn.parameter.is_lazy, contents.weights) if self._unbuilt else contents.weights
        owners = [each for each in owners if not (self._unbuilt and isinstance(each, LazyModuleMixin))]
        tables = Tables([*owners, *contents.metrics])
        # A metric in a dictionary or a list is no child of the module.
        loose = [
            each for held in tables.others if isinstance(held, Metric | MetricCollection) for each in held.modules()
        ]
        tables = Tables([*owners, *contents.metrics, *loose]) if loose else tables
        containers = [*contents.buffers, *(table for _, _, table in tables.short)]
        self._containers = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers]
        self._lengths = [(each, len(each)) for each in tables.long]
        of_metrics = {id(each) for metric in (*contents.metrics, *loose) for each in vars(metric).values()}
        small: list[Tensor] = []
        large = [*weights, *watched]
        for held in (*(each for table in contents.buffers for each in table.values()), *tables.others):
            if type(held) is Tensor:
                (small if held.numel() <= SMALL_TENSOR or id(held) in of_metrics else large).append(held)

        self._watched, self._versions = large, private.versions(large)
        self._read_weights, self._weights = contents.read_weights, contents.read_weights()
        by_kind: dict[object, list[Tensor]] = {}
        for tensor in small:
            if tensor.layout == torch.strided and not tensor.is_nested:
                by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        self._copies = [(tensors, private.joined_copy(tensors)) for tensors in by_kind.values()]

    @property
    def is_complete(self) -> bool:
        """False if the call has written to a weight, or to something else of which there is no copy."""
        # A long list is a history, which only grows.
        if any(len(each) < length or (len(each) > length and type(each) is not list) for each, length in self._lengths):
            return False
        with private.unseen_by_modes():  # it is asked when room has run out, and a meter would stop it too
            is_same = private.versions(self._watched) == self._versions
            return is_same and not probe.differs(self._weights, self._read_weights())

    def restore(self) -> None:
        """Put the saved state back. This may be done more than once."""
        self._restore_generators()
        for container, contents in self._containers:
            _refill(container, contents)
        for layer in self._unbuilt:
            if hasattr(layer, "reset_running_stats") and not isinstance(layer, LazyModuleMixin):
                layer.reset_running_stats()
        for items, length in self._lengths:
            if type(items) is list:
                del items[length:]
        for tensors, joined in self._copies:
            for tensor, values in zip(tensors, joined.split([each.numel() for each in tensors]), strict=True):
                if not torch.equal(tensor.flatten(), values):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(values.view(tensor.shape))


def _refill(container: Any, contents: Any) -> None:
    """One that is unchanged is not touched, as its class may refuse writes."""
    now, before = ([*each, *each.values()] if isinstance(each, dict) else each for each in (container, contents))
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    # What stands in front of a layer's `forward` is bound once, perhaps during the call.
    bound = container.get("forward") if type(container) is dict else None
    container.clear()
    container.extend(contents) if isinstance(container, list | deque) else container.update(contents)
    if callable(bound):
        container["forward"] = bound
