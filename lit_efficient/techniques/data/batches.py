"""Compares and weighs batches of any make."""

import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core import log, tree

_MOST_DEPTH = 8


def same_batch(one: Any, other: Any) -> bool:
    """Whether two batches are equal but for the last bits of floats, which depend on the number of threads."""
    ours, theirs = _leaves(one), _leaves(other)
    return ours.keys() == theirs.keys() and all(_same_leaf(ours[path], theirs[path]) for path in ours)


def batch_bytes(batch: Any) -> int:
    """What a batch takes in shared memory: a view brings all of its storage."""
    tensors = [leaf for leaf in _leaves(batch).values() if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def unsendable(batch: Any) -> str | None:
    """Why a worker could not make this batch."""
    for path, leaf in _leaves(batch).items():
        if isinstance(leaf, Tensor) and (leaf.device.type != "cpu" or leaf.requires_grad):
            return f"{tree.name_of(path)} {'needs a gradient' if leaf.requires_grad else f'is made on {leaf.device}'}"
        try:
            pickle.dumps(None if isinstance(leaf, Tensor | np.ndarray) else leaf)
        except Exception as error:  # in a worker, torch would print it and wait for ever
            return f"{tree.name_of(path)} cannot be pickled ({log.summary(error)})"
    return None


def _leaves(node: Any, path: tree.Path = ()) -> dict[tree.Path, Any]:
    """``tree.leaves`` that also looks into the user's own objects."""
    found: dict[tree.Path, Any] = {}
    for at, leaf in tree.leaves(node, path=path).items():
        is_opened = not isinstance(leaf, Tensor | type) and getattr(leaf, "__dict__", None) and len(at) < _MOST_DEPTH
        found |= _leaves(vars(leaf), at) if is_opened else {at: leaf}
    return found


def _same_leaf(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor | np.ndarray | float):
        try:
            torch.testing.assert_close(one, other, equal_nan=True)
        except AssertionError:
            return False
        except (TypeError, ValueError, RuntimeError):  # such as arrays of text
            return repr(one) == repr(other)
        return True
    return type(one).__eq__ is object.__eq__ or one == other
