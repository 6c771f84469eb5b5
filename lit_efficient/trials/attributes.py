"""Finds what an object holds in its attributes, however deep, and remembers how to put it back."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

Undo = Callable[[], Any]

_DEPTH = 5
# A longer container is data, such as a vocabulary. It is put back itself, but its items are not looked into.
_MOST_ITEMS = 256
_LARGEST_ARRAY = 2**16
_RUN_OF_ITS_OWN = (Trainer, Logger, Callback, LightningDataModule, DataLoader, Dataset, Sampler, type)
_OF_EVERY_LAYER = frozenset(vars(nn.Module()))


class Holdings:
    """``undo`` puts containers, attributes and generators back. The values in ``tensors`` are left to the caller."""

    def __init__(self, *, of_optimizer: bool = False, apart_from: Iterable[object] = ()) -> None:
        self.undo: list[Undo] = []
        self.tensors: list[Tensor] = []
        self.optimizers: list[Optimizer] = []
        self._of_optimizer = of_optimizer
        self._seen = set(map(id, apart_from))

    def add(self, owner: object) -> "Holdings":
        """For a layer, this includes the layers inside it."""
        self.optimizers += [owner] if isinstance(owner, Optimizer) else []
        for each in owner.modules() if isinstance(owner, nn.Module) else [owner]:
            self._seen.add(id(each))
            self._visit(each if isinstance(each, dict) else vars(each), 0)
        return self

    def _visit(self, node: Any, depth: int) -> None:
        if node is None or isinstance(node, str | int | float) or id(node) in self._seen or depth > _DEPTH:
            return
        self._seen.add(id(node))
        if isinstance(node, Tensor):
            self.tensors += [] if nn.parameter.is_lazy(node) else [node]
        elif isinstance(node, dict | list | set | deque | tuple):
            if not isinstance(node, tuple):
                self.undo.append(partial(refill, node, dict(node) if isinstance(node, dict) else list(node)))
            if self._of_optimizer or not depth or len(node) <= _MOST_ITEMS:
                for item in list(node.values() if isinstance(node, dict) else node):
                    self._visit(item, depth + 1)
        elif isinstance(node, np.ndarray):
            if node.size <= _LARGEST_ARRAY and node.flags.writeable:
                self.undo.append(partial(np.copyto, node, node.copy()))
        elif (undo := _remember_generator(node)) is not None:
            self.undo.append(undo)
        elif isinstance(node, nn.Module | Optimizer):
            if isinstance(node, Optimizer) == self._of_optimizer:
                self.add(node)
        elif _is_plain_object(node):
            self._visit(vars(node), depth + 1)


def own_values(layer: nn.Module, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """(name, value) for what the author stored on a layer, and for what small dicts and lists among that hold."""

    def within(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield name, value
        if depth and isinstance(value, dict | list) and len(value) <= _MOST_ITEMS:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, dict | list | nn.Module):
                    yield from within(f"{name}[{key!r}]", item, depth - 1)

    for name, value in vars(layer).items():
        if name not in _OF_EVERY_LAYER:
            yield from within(name, value, depth)


def held_values(module: nn.Module) -> dict[str, Any]:
    """The tensors and numbers that the layers hold in attributes, and at the ends of containers there, by name."""
    found: dict[str, Any] = {}

    def visit(name: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor | np.ndarray | int | float):
            found[name] = value
        elif depth and isinstance(value, dict | list | tuple | deque):
            keys = reversed(value) if isinstance(value, dict) else reversed(range(len(value)))
            for key in islice(keys, _MOST_ITEMS):
                visit(f"{name}[{key!r}]", value[key], depth - 1)

    for prefix, layer in module.named_modules():
        for name, value in own_values(layer, depth=0):
            visit(f"{prefix}.{name}".lstrip("."), value, 3)
    return found


def _is_plain_object(node: object) -> bool:
    """Not the standard library's, whose queues and loggers other threads use."""
    package = str(type(node).__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and type(node).__name__ not in ("SimpleNamespace", "Namespace")
    return not is_standard and not isinstance(node, _RUN_OF_ITS_OWN) and type(getattr(node, "__dict__", None)) is dict


def _remember_generator(value: Any) -> Undo | None:
    if type(value) in (torch.Generator, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def refill(container: Any, contents: Any) -> None:
    is_same = len(container) == len(contents) and all(map(operator.is_, container, contents))
    if is_same and (not isinstance(container, dict) or all(map(operator.is_, container.values(), contents.values()))):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
