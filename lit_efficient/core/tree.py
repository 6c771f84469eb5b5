"""Walks and rebuilds the containers that batches and step outputs are made of."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Hashable, ...]

# A transformers BatchEncoding keeps one tokenizer result a row beside its items.
_ENCODINGS = "<encodings>"
_NESTING = frozenset({tuple, list, dict})
_USUAL_LEAVES = (Tensor, int, float, str)


def is_plain(value: Any) -> bool:
    """Whether ``value`` is an ordinary dense tensor, whose memory can be copied as it lies."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_meta or value.is_conj() or value.is_neg())


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, index or field name; ``None`` for anything else."""
    if node is None or isinstance(node, _USUAL_LEAVES):  # which the checks below are slow to rule out
        return None
    if type(node) is dict:
        return node.copy()
    if type(node) is tuple:
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        encodings = getattr(node, "encodings", None) if isinstance(node, UserDict) else None
        return {**node, _ENCODINGS: encodings} if encodings else dict(node)
    if isinstance(node, list | tuple) and not isinstance(node, PackedSequence):
        return dict(enumerate(node))
    if isinstance(node, SimpleNamespace):
        return dict(vars(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    """A container of the type of ``node`` that holds ``parts``. ``node`` stays as it is."""
    if _ENCODINGS in parts:
        items = {key: part for key, part in parts.items() if key != _ENCODINGS}
        return type(node)(items, encoding=parts[_ENCODINGS], n_sequences=parts[_ENCODINGS][0].n_sequences)
    if isinstance(node, dict | UserDict):
        mapping = copy.copy(node)
        for key, part in parts.items():
            mapping[key] = part
        return mapping
    if isinstance(node, Mapping):
        try:
            return type(node)(parts)  # type: ignore[call-arg]
        except TypeError:
            return parts
    if isinstance(node, list | tuple):
        return type(node)(*parts.values()) if hasattr(node, "_fields") else type(node)(parts.values())
    record = copy.copy(node)
    for name, part in parts.items():
        object.__setattr__(record, name, part)  # also on frozen dataclasses
    return record


def leaves(node: Any, is_leaf: Callable[[Any], bool] | None = None, path: Path = ()) -> dict[Path, Any]:
    """Everything in ``node`` that is not a container, or that ``is_leaf`` claims, by its path."""
    parts = None if is_leaf is not None and is_leaf(node) else children(node)
    if parts is None:
        return {path: node}
    return {at: leaf for key, part in parts.items() for at, leaf in leaves(part, is_leaf, (*path, key)).items()}


def tensors(node: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(node).values() if isinstance(leaf, Tensor)]


def mapped(change: Callable[[Any], Any], node: Any, kind: type | tuple[type, ...] = Tensor) -> Any:
    """``node`` with ``change`` applied to each leaf of ``kind``. It is quick, and enters only what operators take."""
    if isinstance(node, kind):
        return change(node)
    if type(node) not in _NESTING:
        return node
    parts = []
    for each in node.values() if type(node) is dict else node:
        if isinstance(each, kind):
            parts.append(change(each))
        elif type(each) in _NESTING:
            parts.append(mapped(change, each, kind) if each else type(each)())
        else:
            parts.append(each)
    return dict(zip(node, parts, strict=True)) if type(node) is dict else type(node)(parts)


def refilled(node: Any, values: Iterable[Any], kind: type | tuple[type, ...] = Tensor) -> Any:
    """``node`` with these values in the place of those that ``found_in`` gives."""
    return mapped(partial(next, iter(values)), node, kind)


def found_in(node: Any, kind: type | tuple[type, ...] = Tensor) -> list[Any]:
    """The leaves that ``mapped`` would change, in its order."""
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if isinstance(node, kind):
            found.append(node)
        elif type(node) in _NESTING:
            pending += reversed(node.values() if type(node) is dict else node)
    return found


def replace(node: Any, new: Mapping[Path, Any], path: Path = ()) -> Any:
    """``node`` with other values at the paths in ``new``. Only the containers around those are copied."""
    if path in new:
        return new[path]
    parts = children(node)
    if parts is None:
        return node
    replaced = {key: replace(part, new, (*path, key)) for key, part in parts.items()}
    return node if all(replaced[key] is part for key, part in parts.items()) else rebuild(node, replaced)


def fresh(node: Any) -> Any:
    """A copy that shares no container or array with ``node``, so that a step may change one of the two in place."""
    if isinstance(node, Tensor):
        return node if node.requires_grad else node.clone()
    if isinstance(node, np.ndarray):
        return node.copy()
    parts = children(node)
    if parts is not None:
        return rebuild(node, {key: fresh(part) for key, part in parts.items()})
    # An object of the user's own, such as a graph. What else it refers to may be large, and stays shared.
    arrays = {
        name: part for name, part in getattr(node, "__dict__", {}).items() if isinstance(part, Tensor | np.ndarray)
    }
    return rebuild(node, fresh(arrays)) if arrays and not isinstance(node, type) else node


def get(node: Any, path: Path) -> Any:
    """The value at ``path``, or ``None`` if there is none."""
    for key in path:
        node = (children(node) or {}).get(key)
    return node


def name_of(path: Path) -> str:
    """``path`` as a user would write it."""
    if len(path) == 1 and isinstance(path[0], str):
        return path[0]
    return "batch" + "".join(f"[{key!r}]" for key in path)
