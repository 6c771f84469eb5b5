"""Saves what a call may change, so that it can be made again after it has run out of memory.

It does not search for state. It covers the random generators, buffers, metrics, and the attributes of the objects that
it is given, one container deep. That costs one batched copy of the small tensors, and a few shallow ones.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torchmetrics import Metric

from lit_efficient.core import private
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.probe import Probe

OF_EVERY_LAYER = frozenset(vars(nn.Module()))
# A layer may register hooks or children in its first call, and note in an attribute that it has.
_NOT_STATE = OF_EVERY_LAYER - private.TABLES_OF_A_CALL
SMALL_TENSOR, SHORT_CONTAINER = 2**16, 1024
"""Larger tensors are nearly always constants, such as masks and tables, and so are longer containers."""
_CONTAINERS = frozenset({list, dict, set, deque, OrderedDict, defaultdict, Counter})


class Contents:
    """The tables and objects of a module that hold its state. They are found once, and then serve many calls."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = private.layers_of(module)
        self.weights = private.weights_of(module)
        self.probe = Probe(self.weights)
        self.buffers = [table for table in map(private.buffer_table, self.layers) if table]
        self.lazy = [layer for layer in self.layers if isinstance(layer, LazyModuleMixin)]
        self.metrics = [layer for layer in self.layers if isinstance(layer, Metric)]


class SavedState:
    """``owners`` have their attributes saved. ``watched`` tensors are not copied, and only checked for changes."""

    def __init__(
        self, contents: Contents, owners: Iterable[object], device: torch.device, watched: Iterable[Tensor] = ()
    ) -> None:
        self._restore_generators = remember_generators(device)
        self._containers: list[tuple[Any, Any]] = [(table, table.copy()) for table in contents.buffers]
        self._lengths: list[tuple[list[Any], int]] = []
        # A lazy layer keeps the shape and the weights that it gets, and loses its statistics.
        self._unbuilt = [layer for layer in contents.lazy if isinstance(layer, LazyModuleMixin)]
        weights = filterfalse(nn.parameter.is_lazy, contents.weights) if self._unbuilt else contents.weights
        owners = [each for each in owners if not isinstance(each, LazyModuleMixin)] if self._unbuilt else owners
        small: list[Tensor] = []
        large = [*weights, *watched]
        for tensor in [each for table in contents.buffers for each in table.values() if type(each) is Tensor]:
            (small if tensor.numel() <= SMALL_TENSOR else large).append(tensor)
        for owner in {id(each): each for each in (*owners, *contents.metrics)}.values():
            attributes = vars(owner)
            self._containers.append((attributes, attributes.copy()))
            for name in attributes.keys() - _NOT_STATE:
                value = attributes[name]
                if type(value) is Tensor:
                    (small if value.numel() <= SMALL_TENSOR or isinstance(owner, Metric) else large).append(value)
                elif type(value) in _CONTAINERS and len(value) <= SHORT_CONTAINER:
                    self._containers.append((value, value.copy()))
                elif type(value) is list:  # a long history only grows
                    self._lengths.append((value, len(value)))

        self._watched, self._versions = large, private.versions(large)
        self._probe, self._probed = contents.probe, contents.probe.read()
        by_kind: dict[object, list[Tensor]] = {}
        for tensor in small:
            if tensor.layout == torch.strided and not tensor.is_nested:
                by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        self._copies = [(tensors, private.joined_copy(tensors)) for tensors in by_kind.values()]

    @property
    def is_complete(self) -> bool:
        """False if the call has written to a weight or another tensor of which there is no copy."""
        with private.unseen_by_modes():  # it is asked when room has run out, and a meter would stop it too
            return private.versions(self._watched) == self._versions and not self._probe.differs(self._probed)

    def restore(self) -> None:
        """It can be called again later."""
        self._restore_generators()
        for container, contents in self._containers:
            # What stands in front of a layer's `forward` is bound once, perhaps during the call.
            bound = {"forward": container["forward"]} if type(container) is dict and "forward" in container else {}
            container.clear()
            container.extend(contents) if isinstance(container, list | deque) else container.update(contents)
            if bound and callable(bound["forward"]):
                container.update(bound)
        for layer in self._unbuilt:
            if hasattr(layer, "reset_running_stats") and not isinstance(layer, LazyModuleMixin):
                layer.reset_running_stats()
        for items, length in self._lengths:
            del items[length:]
        for tensors, joined in self._copies:
            for tensor, values in zip(tensors, joined.split([each.numel() for each in tensors]), strict=True):
                if not torch.equal(tensor.flatten(), values):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(values.view(tensor.shape))
