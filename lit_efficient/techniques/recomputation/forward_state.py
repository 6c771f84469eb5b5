"""Everything that a call of a block starts from, so that it can be run again without leaving a trace.

The second run works on throwaway copies of the block's attributes, variables and arguments. It thus reads what the
first read, and whatever it writes (running statistics, counters, a key-value cache) is lost.
"""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lit_efficient.core import packages, private
from lit_efficient.core.attach import Attachments
from lit_efficient.techniques.recomputation.store import Group, Kept, is_plain
from lit_efficient.techniques.recomputation.surroundings import Surroundings
from lit_efficient.core.variables import ATOMS, OF_EVERY_LAYER, slots_of, variables_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Larger tensors are nearly always constants (masks, tables), and so are longer containers (vocabularies).
_SMALL_TENSOR = 2**16
_SHORT_CONTAINER = 1024
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_TABLES = frozenset({dict, OrderedDict, set})
_SHARED_PACKAGES = packages.NAMES | {"builtins", "lit_efficient", "logging", "queue", "threading", "torch"}
# An encoder-decoder cache holds caches, which hold layers.
_ARGUMENT_DEPTH = 3


@dataclass(frozen=True, slots=True)
class _Held:
    """A tensor without its graph, which would form a cycle with the graph that holds this."""

    value: Tensor | Kept | int
    """An integer numbers an input, which torch keeps."""
    requires_grad: bool = False
    is_private: bool = False
    """Each run gets its own copy, and may write to it."""

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        value = inputs[self.value] if isinstance(self.value, int) else self.value
        value = value.get() if isinstance(value, Kept) else value
        if not self.is_private:
            return value.detach().requires_grad_(self.requires_grad)
        value = Kept(value).get().detach()
        return _Tracked.apply(value, torch.empty(0, requires_grad=True)) if self.requires_grad else value


class _Tracked(torch.autograd.Function):
    """Makes a tensor need gradients without making it a leaf, which could not be changed in place."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(value)
        return value


def parents_of(module: nn.Module, name: str) -> list[nn.Module]:
    path = name.split(".")
    return [module.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


class Stateless:
    """Layers that are known to write nothing, as they are now. It serves many calls, at the cost of one."""

    def __init__(self, block: nn.Module) -> None:
        self.tensors = [*private.weights_of(block), *block.buffers()]
        self.attributes = {
            layer: {key: item.copy() if type(item) in _TABLES and item else item for key, item in vars(layer).items()}
            for layer in private.layers_of(block)
        }


class ForwardState:
    """A ``Stateless`` block also shares the inputs that need no gradient: they are the batch, which stays alive."""

    def __init__(
        self, block: nn.Module | Stateless, parents: list[nn.Module], arguments: Arguments, group: Group
    ) -> None:
        self._group, self._stateless = group, block if isinstance(block, Stateless) else None
        self.is_stateless = self._stateless is not None
        self._surroundings = Surroundings(group.device)
        self._inputs: list[Tensor] = []
        self._uncopied: list[tuple[Tensor, int, bool]] = []
        self._copied: list[Tensor] = []
        seen: dict[int, Any] = {}
        self._arguments = _Copier(self._hold_argument, seen).copy(arguments, _ARGUMENT_DEPTH)
        inside, outside = _Copier(self._hold_attribute, seen), _Copier(_hold_as_it_is, seen)
        # Blocks and their hooks often report to a list or a dictionary of the model around them.
        self._attributes = [(layer, outside.attributes_of_layer(vars(layer), 0), 0) for layer in parents]
        variables = [] if isinstance(block, Stateless) else variables_of(private.layers_of(block))
        self._variables = [(each, inside.copy(each.get(), 0)) for each in variables]
        if isinstance(block, Stateless):
            for tensor in block.tensors:
                self._share(tensor)
        else:
            self._attributes[:0] = [
                (each, inside.attributes_of_layer(vars(each), 1), 1) for each in private.layers_of(block)
            ]

    def take_inputs(self) -> list[Tensor]:
        """The tensors among the arguments that ``restored`` will need copies of."""
        inputs, self._inputs = self._inputs, []
        return inputs

    def uncopied(self) -> list[Tensor]:
        """The weights and other tensors that a second run shares with the first."""
        return [tensor for tensor, _, _ in self._uncopied]

    def copied_memory(self) -> set[int]:
        """The addresses of the buffers and attributes that a second run gets copies of."""
        return {tensor.untyped_storage().data_ptr() for tensor in self._copied}

    def was_written(self) -> bool:
        return any(private.version(tensor) != version for tensor, version, _ in self._uncopied)

    @contextmanager
    def restored(self, inputs: Sequence[Tensor]) -> Iterator[Arguments]:
        """Go back to this state for a while. Gives the arguments for the block."""
        self._group.prefetch()
        with Attachments() as attachments:
            copier = _Copier(partial(_release, inputs), {})
            layers = {layer: copier.attributes_of_layer(held, depth) for layer, held, depth in self._attributes}
            layers |= (
                {layer: held.copy() for layer, held in self._stateless.attributes.items()} if self._stateless else {}
            )
            for layer, attributes in layers.items():
                attributes.update(dict.fromkeys(_reporting_methods(layer), _report_nothing))
                attachments.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__dict__", attributes)
            for variable, held in self._variables:
                attachments.callback(variable.set, variable.get())
                variable.set(copier.copy(held, 0))
            for tensor, _, requires_grad in self._uncopied:
                if tensor.requires_grad != requires_grad:  # frozen for the length of the forward only
                    attachments.callback(tensor.requires_grad_, tensor.requires_grad)
                    tensor.requires_grad_(requires_grad)
            arguments = copier.copy(self._arguments, _ARGUMENT_DEPTH)
            self._surroundings.enter(attachments)
            yield arguments

    def _hold_argument(self, tensor: Tensor, depth: int) -> Any:
        # What lies in a cache stays alive there, so a copy would double it.
        is_input = depth == _ARGUMENT_DEPTH and (self._stateless is None or tensor.requires_grad)
        if not is_input or type(tensor) is not Tensor or not is_plain(tensor):
            return self._share(tensor)
        self._inputs.append(tensor)
        return _Held(len(self._inputs) - 1, tensor.requires_grad, is_private=True)

    def _hold_attribute(self, tensor: Tensor, depth: int) -> Any:
        if type(tensor) is Tensor and is_plain(tensor) and not tensor.requires_grad and tensor.numel() <= _SMALL_TENSOR:
            self._copied.append(tensor)
            return _Held(Kept(tensor), is_private=True)
        return self._share(tensor)

    def _share(self, tensor: Tensor) -> Any:
        held = _hold_as_it_is(tensor, 0)
        shared: Any = held.value if isinstance(held, _Held) else tensor
        self._uncopied.append((shared, private.version(shared), shared.requires_grad))
        return held


class _Copier:
    """Copies containers and plain objects, the latter ``depth`` levels deep, and converts the tensors in them."""

    def __init__(self, convert: Callable[[Any, int], Any], seen: dict[int, Any]) -> None:
        self._convert, self._seen = convert, seen

    def attributes(self, attributes: dict[Any, Any], depth: int) -> dict[Any, Any]:
        return {key: item if type(item) in ATOMS else self.copy(item, depth) for key, item in attributes.items()}

    def attributes_of_layer(self, attributes: dict[str, Any], depth: int) -> dict[str, Any]:
        """The same, but quick with the many tables of a module that are empty or hold only its children."""
        copied = attributes.copy()
        for key, item in attributes.items():
            if type(item) in _TABLES and key in OF_EVERY_LAYER and (not item or key == "_modules"):
                copied[key] = item.copy()
            elif type(item) not in ATOMS:
                copied[key] = self.copy(item, depth)
        return copied

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._seen:
            self._seen[id(value)] = value  # for a container that holds itself
            self._seen[id(value)] = self._copy(value, depth)
        return self._seen[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if kind in _MAPPINGS and len(value) <= _SHORT_CONTAINER:
            mapping = value.copy()
            for key, item in self.attributes(value, depth).items() if value else ():
                mapping[key] = item
            return mapping
        if kind is _Held or isinstance(value, Tensor):
            return self._convert(value, depth)
        if kind in (list, tuple, deque) or (isinstance(value, tuple) and hasattr(value, "_make")):
            if len(value) > _SHORT_CONTAINER:
                return copy.copy(value)
            items = [self.copy(item, depth) for item in value]
            return deque(items, value.maxlen) if kind is deque else getattr(kind, "_make", kind)(items)
        if kind is set:
            return value.copy()
        if kind is torch.Generator:
            return value.clone_state()
        if kind in (random.Random, np.random.Generator, np.random.RandomState):
            return copy.deepcopy(value)
        base = _plain_base(kind)
        if base is object:
            has_state = getattr(value, "__dict__", None) or slots_of(kind)
            return self._with_fields(kind.__new__(kind), value, depth - 1) if depth and has_state else value
        if base is not None and base.__len__(value) <= _SHORT_CONTAINER:
            return self._with_fields(self._with_items(base, value, depth), value, max(depth - 1, 0))
        return value

    def _with_items(self, base: Any, value: Any, depth: int) -> Any:
        """Filled through the built-in class, since a subclass may refuse, convert or count what it is given."""
        twin = base.__new__(type(value))
        if base is list:
            list.extend(twin, [self.copy(item, depth) for item in list.__iter__(value)])
        else:
            for key, item in base.items(value):
                base.__setitem__(twin, key, self.copy(item, depth))
        return twin

    def _with_fields(self, twin: Any, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        fields = vars(value) if kind.__dictoffset__ else {}
        if fields is value:  # a dictionary that is its own attributes
            object.__setattr__(twin, "__dict__", twin)
        elif fields:
            vars(twin).update(self.attributes(fields, depth))
        for slot in slots_of(kind):
            with suppress(AttributeError):  # it was never set
                slot.__set__(twin, self.copy(slot.__get__(value), depth))
        return twin


@cache
def _plain_base(kind: Any) -> Any:
    """The built-in class whose contents, with attributes, are all that there is to an instance; else ``None``."""
    if kind is SimpleNamespace:
        return object
    base = next(each for each in (OrderedDict, dict, list, object) if issubclass(kind, each))
    if kind.__new__ is not base.__new__ or issubclass(kind, nn.Module | Enum) or hasattr(kind, "__del__"):
        return None
    packages = {each.__module__.partition(".")[0] for each in kind.__mro__[:-1]}
    return None if base is object and packages & _SHARED_PACKAGES else base


def _hold_as_it_is(tensor: Tensor, depth: int) -> Any:
    return tensor if tensor.grad_fn is None else _Held(tensor.detach(), requires_grad=True)


def _release(inputs: Sequence[Tensor], held: Tensor | _Held, depth: int) -> Tensor:
    return held.tensor(inputs) if isinstance(held, _Held) else held


def _reporting_methods(layer: nn.Module) -> tuple[str, ...]:
    if packages.is_a(layer, LightningModule):
        return "log", "log_dict"
    return ("forward", "update") if isinstance(layer, Metric) else ()


def _report_nothing(*args: Any, **kwargs: Any) -> None:
    pass
