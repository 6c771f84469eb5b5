"""Notices when a dataset or collate function changes, since a worker has only a copy of it as it once was."""

import logging
import random
import socket
import sqlite3
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lit_efficient.core import private

# It is taken at every batch, so it looks at what is near the surface, and at the start of long containers.
_MOST_VALUES = 400
_MOST_ITEMS = 8
_MOST_ATTRIBUTES = 64
_SMALL_ARRAY = 2**14
_PLAIN = (bool, int, str, bytes, type(None))
_NOT_ENTERED = (Trainer, DataLoader, ModuleType, type, logging.Logger)
_GLOBAL_GENERATORS = (torch.default_generator, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_CONNECTIONS = (socket.socket, sqlite3.Connection)


@dataclass
class Fingerprint:
    values: dict[str, Hashable] = field(default_factory=dict)
    connection: str | None = None
    """The name of a socket or database, which processes cannot share."""

    def changed_since(self, earlier: "Fingerprint") -> str | None:
        """The name of something that differs."""
        if self.values == earlier.values:
            return None
        names = {**self.values, **earlier.values}
        return next(name for name in names if self.values.get(name, ...) != earlier.values.get(name, ...))


def fingerprint(dataset: Any, collate: Any) -> Fingerprint:
    found, seen = Fingerprint(), set()
    pending = deque([("dataset", dataset), ("collate_fn", collate)])
    while pending and len(found.values) < _MOST_VALUES:
        name, value = pending.popleft()
        found.values[name] = _summary(value)
        if isinstance(value, _CONNECTIONS):
            found.connection = name
        elif not isinstance(value, (*_PLAIN, float, Tensor, *_NOT_ENTERED)) and id(value) not in seen:
            seen.add(id(value))
            pending += ((name + suffix, part) for suffix, part in _parts(value))
    return found


def _summary(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, float | np.generic):
        return repr(value)  # NaN differs from itself
    if isinstance(value, Tensor):
        return id(value), private.version(value)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes()) if value.nbytes <= _SMALL_ARRAY else (id(value), _sampled(value))
    if isinstance(value, list | tuple | dict | set | deque):
        return id(value), len(value)
    return _generator_state(value) or id(value)


def _sampled(array: np.ndarray) -> int | None:
    """Reading from a mapped file could go to the disk."""
    if isinstance(array, np.memmap) or not array.flags.c_contiguous:
        return None
    return hash(array.reshape(-1)[:: array.size // _MOST_ATTRIBUTES or 1].tobytes())


def _generator_state(value: Any) -> Hashable:
    if any(value is each for each in _GLOBAL_GENERATORS):
        return None
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        state: Any = value.get_state()
        return state[1].tobytes(), state[2]
    return hash(value.getstate()) if type(value) is random.Random else None


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict):
        most = _MOST_ATTRIBUTES if len(value) <= _MOST_ATTRIBUTES else _MOST_ITEMS
        return ((f"[{key!r}]", part) for key, part in islice(dict.items(value), most))
    if isinstance(value, list | tuple | deque):
        return ((f"[{index}]", part) for index, part in enumerate(islice(value, _MOST_ITEMS)))
    return ((f".{name}", part) for name, part in islice(_attributes(value).items(), _MOST_ATTRIBUTES))


def _attributes(value: Any) -> Mapping[str, Any]:
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {name: _contents(cell) for name, cell in cells}
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, LightningModule | LightningDataModule):
        # Their bookkeeping changes at every step, and a collate function is often one of their methods.
        is_kept = {name: not name.startswith("_") and name != "training" for name in attributes}
        return {name: part for name, part in attributes.items() if is_kept[name] or name == "_hparams"}
    return attributes


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
