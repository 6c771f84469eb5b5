"""Finds what an object holds in its attributes, however deep, notices changes to that, and puts it back."""

import operator
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.weak import WeakIdKeyDictionary

from lit_efficient.core import private
from lit_efficient.core.sites import is_library
from lit_efficient.core.variables import ABSENT, ATOMS, OF_EVERY_LAYER, Variable, is_own
from lit_efficient.trials.iterators import Rewindable, is_stream

Undo = Callable[[], Any]
Place = tuple[object, str]
"""An object, and the attribute of it under which something was found."""

_DEPTH = 5
# A longer container is data, such as a vocabulary. It is put back itself, but its items are not looked into.
_MOST_ITEMS, _MOST_ITEMS_AT_EVERY_STEP = 256, 32
_LARGEST_ARRAY, _LARGEST_ARRAY_IN_A_TRIAL = 2**16, 2**24
_RUN_OF_ITS_OWN = (Trainer, Logger, Callback, LightningDataModule, DataLoader, Dataset, Sampler, type)
_RECORDS = (SimpleNamespace, Namespace, Rewindable, Tensor, nn.Module, dict, list)
"""What a variable may hold of another package's objects, and still be looked into."""
_OF_EVERY_LAYER = OF_EVERY_LAYER - {"training"}

_written_arrays = WeakIdKeyDictionary()
"""The large ones that a trial has seen a step write to."""


class Holdings:
    """``restore`` puts containers, attributes and generators back. The values in ``tensors`` are left to the caller.

    Unless ``is_thorough``, it is cheap enough for every step: it passes over most items of data.
    """

    def __init__(
        self, *, of_optimizer: bool = False, apart_from: Iterable[object] = (), is_thorough: bool = True
    ) -> None:
        self.tensors: list[Tensor] = []
        self.places: dict[int, Place] = {}
        """Of each tensor, by its ``id``."""
        self.optimizers: list[Optimizer] = []
        self._of_optimizer, self._is_thorough = of_optimizer, is_thorough
        self._seen = set(map(id, apart_from))
        self._owners: list[tuple[object, dict[str, Any]]] = []
        self._containers: list[tuple[Place, Any, Any]] = []
        self._variables: list[tuple[Variable, Any]] = []
        self._hooks: list[tuple[Any, Any]] = []
        self._others: list[tuple[Place, Undo, Callable[[], bool]]] = []

    def add(self, owner: object) -> "Holdings":
        """For a layer, this includes the layers inside it."""
        self.optimizers += [owner] if isinstance(owner, Optimizer) else []
        if isinstance(owner, dict):
            self._owners.append((owner, dict(owner)))
            for name, value in owner.items():
                if name != "params" or self._is_thorough:  # an optimizer's weights are no setting
                    self._visit(value, (owner, name), 1)
            return self
        return self.add_each(owner.modules() if isinstance(owner, nn.Module) else [owner])

    def add_each(self, owners: Iterable[object]) -> "Holdings":
        """With their classes, where those are the user's."""
        owners = list(owners)
        self._seen.update(map(id, owners))
        kinds = {base for kind in set(map(type, owners)) for base in kind.__mro__ if not is_library(base.__module__)}
        for owner in (*owners, *kinds):
            attributes = _attributes(owner).copy()
            self._owners.append((owner, attributes))
            if isinstance(owner, nn.Module) and not self._is_thorough:  # a model may install them at its first call
                self._hooks += [(table, dict(table)) for table in private.forward_hook_tables(owner)]
            for name in attributes.keys() if self._is_thorough else attributes.keys() - _OF_EVERY_LAYER:
                if type(attributes[name]) not in ATOMS:
                    if not isinstance(owner, type) and is_stream(attributes[name]):
                        attributes[name] = Rewindable(Variable(vars(owner), name))
                    self._visit(attributes[name], (owner, name), 1)
        return self

    def add_variables(self, variables: Iterable[Variable]) -> "Holdings":
        for variable in variables:
            value = Rewindable(variable) if is_stream(variable.get()) else variable.get()
            self._variables.append((variable, value))
            if not _is_plain_object(value) or isinstance(value, _RECORDS) or is_own(type(value).__module__):
                self._visit(value, (variable, variable.name), 2)
        return self

    def restore(self) -> None:
        for variable, value in self._variables:
            variable.set(value)
        for owner, attributes in self._owners:
            if not isinstance(owner, type):
                refill(_attributes(owner), attributes)
                continue
            for name in _rebound(_attributes(owner), attributes):
                setattr(owner, name, attributes[name]) if name in attributes else delattr(owner, name)
        for *_, container, contents in (*self._containers, *self._hooks):
            refill(container, contents)
        for _, undo, _ in self._others:
            undo()

    def is_current(self) -> bool:
        """Whether ``restore`` would have nothing to do."""
        owners = all(_is_same(_attributes(owner), attributes) for owner, attributes in self._owners)
        tables = (each[-2:] for each in (*self._containers, *self._hooks) if each[-2] or each[-1])
        owners = owners and all(variable.get() is value for variable, value in self._variables)
        return owners and not self._others and all(_is_same(*pair) for pair in tables)

    def changes(self) -> Iterator[Place]:
        """Functions do not count: techniques put theirs in front of methods."""
        for owner, attributes in self._owners:
            now = _attributes(owner)
            for name in () if _is_same(now, attributes) else _rebound(now, attributes):
                if _has_changed(now.get(name, ABSENT), attributes.get(name, ABSENT)):
                    yield owner, name
        yield from ((each, each.name) for each, value in self._variables if _has_changed(each.get(), value))
        yield from (place for place, container, contents in self._containers if not _is_same(container, contents))
        yield from (place for place, _, has_changed in self._others if has_changed())

    def _visit(self, node: Any, place: Place, depth: int) -> None:
        if type(node) in ATOMS or id(node) in self._seen or depth > _DEPTH:
            return
        self._seen.add(id(node))
        if isinstance(node, Tensor):
            if not nn.parameter.is_lazy(node):
                self.tensors.append(node)
                self.places[id(node)] = place
        elif isinstance(node, dict | list | set | deque | tuple):
            is_looked_into = self._of_optimizer or len(node) <= (
                _MOST_ITEMS if self._is_thorough else _MOST_ITEMS_AT_EVERY_STEP
            )
            if is_looked_into and isinstance(node, dict | list):
                _make_rewindable(node)
            if not isinstance(node, tuple) and (self._is_thorough or depth == 1 or len(node) <= _LARGEST_ARRAY // 16):
                self._containers.append((place, node, dict(node) if isinstance(node, dict) else list(node)))
            elif isinstance(node, list):  # a long history only grows
                end = len(node)
                self._others.append((place, partial(node.__delitem__, slice(end, None)), lambda: len(node) != end))
            if is_looked_into:
                for item in list(node.values() if isinstance(node, dict) else node):
                    self._visit(item, place, depth + 1)
        elif isinstance(node, np.ndarray):
            largest = _LARGEST_ARRAY_IN_A_TRIAL if self._is_thorough or node in _written_arrays else _LARGEST_ARRAY
            if node.size <= largest and node.flags.writeable and not isinstance(node, np.memmap):
                copy = node.copy()
                self._others.append((place, partial(_restore_array, node, copy), partial(_differs, node, copy)))
        elif isinstance(node, Rewindable):
            position = node.position
            self._others.append((place, node.mark(), lambda: node.position != position))
        elif (generator := _read_and_write(node)) is not None:
            (read, write), state = generator, generator[0]()
            self._others.append((place, partial(write, state), lambda: not _is_same_state(read(), state)))
        elif isinstance(node, nn.Module | Optimizer):
            if isinstance(node, Optimizer) == self._of_optimizer:
                self.add(node)
        elif _is_plain_object(node):
            self._seen.add(id(vars(node)))
            if type(node).__module__.startswith("lit_efficient."):  # a technique's own figures are no state of the step
                place = (node, "")
            _make_rewindable(vars(node))
            self._containers.append((place, vars(node), vars(node).copy()))
            for item in list(vars(node).values()):
                self._visit(item, place, depth + 1)


def own_values(layer: nn.Module, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """(name, value) for what the author stored on a layer, and for what small dicts and lists among that hold."""
    for name, value in vars(layer).items():
        if name not in _OF_EVERY_LAYER:
            yield from _within(name, value, depth)


def _within(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    if depth and isinstance(value, dict | list) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list | nn.Module):
                yield from _within(f"{name}[{key!r}]", item, depth - 1)


def held_values(module: nn.Module) -> dict[str, Any]:
    """The tensors and numbers that the layers hold in attributes, and at the ends of containers there, by name."""
    found: dict[str, Any] = {}
    for prefix, layer in module.named_modules():
        for name, value in own_values(layer, depth=0):
            found.update(_numbers_in(f"{prefix}.{name}".lstrip("."), value, 3))
    return found


def _numbers_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray | int | float):
        yield name, value
    elif depth and isinstance(value, dict | list | tuple | deque):
        keys = reversed(value) if isinstance(value, dict) else reversed(range(len(value)))
        for key in islice(keys, _MOST_ITEMS):
            yield from _numbers_in(f"{name}[{key!r}]", value[key], depth - 1)


def refill(container: Any, contents: Any) -> None:
    if _is_same(container, contents):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _make_rewindable(container: dict[Any, Any] | list[Any]) -> None:
    for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if type(item) not in ATOMS and is_stream(item):
            Rewindable(Variable(container, key))


def _differs(array: np.ndarray, copy: np.ndarray) -> bool:
    return array.tobytes() != copy.tobytes()


def _restore_array(array: np.ndarray, copy: np.ndarray) -> None:
    if _differs(array, copy):
        _written_arrays[array] = None
        np.copyto(array, copy)


def _attributes(owner: object) -> dict[str, Any]:
    if isinstance(owner, type):
        return {name: value for name, value in vars(owner).items() if not (name[:2] == "__" or callable(value))}
    return owner if isinstance(owner, dict) else vars(owner)


def _has_changed(value: Any, before: Any) -> bool:
    is_equal = value is before or (type(value) in ATOMS and type(value) is type(before) and value == before)
    return not (is_equal or callable(value) or callable(before))


def _rebound(now: dict[str, Any], before: dict[str, Any]) -> list[str]:
    return [name for name in now | before if now.get(name, ABSENT) is not before.get(name, ABSENT)]


def _is_same(container: Any, contents: Any) -> bool:
    is_same = len(container) == len(contents) and all(map(operator.is_, container, contents))
    return is_same and (
        not isinstance(container, dict) or all(map(operator.is_, container.values(), contents.values()))
    )


def _is_plain_object(node: object) -> bool:
    """Not the standard library's, whose queues and loggers other threads use."""
    package = str(type(node).__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and not isinstance(node, SimpleNamespace | Namespace)
    return not is_standard and not isinstance(node, _RUN_OF_ITS_OWN) and type(getattr(node, "__dict__", None)) is dict


def _read_and_write(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """For the state of a random generator."""
    if type(value) in (torch.Generator, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return partial(getattr, value.bit_generator, "state"), partial(setattr, value.bit_generator, "state")
    return (value.getstate, value.setstate) if type(value) is random.Random else None


def _is_same_state(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else pickle.dumps(first) == pickle.dumps(second)
