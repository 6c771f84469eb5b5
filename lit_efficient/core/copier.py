"""Makes throwaway copies of a layer's attributes and arguments, for a call that must leave no trace.

Checks of blocks and recomputation both run a layer on such copies, so that whatever it writes there is lost.
"""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.tables import ATOMS, OF_EVERY_LAYER, SHORT_CONTAINER, plain_base

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_FLAT = _MAPPINGS | {set}
_OF_A_CALL = private.TABLES_OF_A_CALL | set(private.CALL_HOOKS)
_OUTSIDE_A_CALL = OF_EVERY_LAYER - _OF_A_CALL - {"_non_persistent_buffers_set"}


class Placeholder:
    """Stands for a tensor in a copy, and is converted like one when that copy is copied."""

    __slots__ = ()


def swap_attributes(attachments: Attachments, attributes: Mapping[nn.Module, dict[str, Any]]) -> None:
    """Give each layer this dictionary of attributes in the place of its own, until the attachments close."""
    attachments.callback(_set_attributes, {layer: vars(layer) for layer in attributes})
    _set_attributes(attributes)


def _set_attributes(attributes: Mapping[nn.Module, dict[str, Any]]) -> None:
    for layer, table in attributes.items():
        object.__setattr__(layer, "__dict__", table)


class Copier:
    """Copies containers and plain objects, the latter ``depth`` levels deep, and converts the tensors in them.

    Long containers are shared. What is appended to those is removed when ``undoing`` closes.
    """

    def __init__(
        self, convert: Callable[[Any, int], Any], seen: dict[int, Any], undoing: Attachments | None = None
    ) -> None:
        self._convert, self._seen, self._undoing = convert, seen, undoing

    def attributes(self, attributes: dict[Any, Any], depth: int) -> dict[Any, Any]:
        return {key: item if type(item) in ATOMS else self.copy(item, depth) for key, item in attributes.items()}

    def attributes_of_layer(self, attributes: dict[str, Any], depth: int) -> dict[str, Any]:
        """The same, but quick with the many tables of a module that are empty or that no call changes."""
        copied = attributes.copy()
        for key, item in attributes.items():
            if key not in _OUTSIDE_A_CALL and type(item) not in ATOMS:
                is_flat = key in OF_EVERY_LAYER and type(item) in _FLAT and (not item or key == "_modules")
                copied[key] = item.copy() if is_flat else self.copy(item, depth)
        return copied

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._seen:
            self._seen[id(value)] = value  # for a container that holds itself
            self._seen[id(value)] = self._copy(value, depth)
        return self._seen[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if kind in _MAPPINGS and len(value) <= SHORT_CONTAINER:
            mapping = value.copy()
            for key, item in self.attributes(value, depth).items() if value else ():
                mapping[key] = item
            return mapping
        if isinstance(value, Tensor | Placeholder):
            return self._convert(value, depth)
        if kind in (list, tuple, deque) or (isinstance(value, tuple) and hasattr(value, "_make")):
            if len(value) > SHORT_CONTAINER:
                if self._undoing is not None:
                    self._undoing.callback(_shorten, value, len(value))
                return value
            items = [self.copy(item, depth) for item in value]
            return deque(items, value.maxlen) if kind is deque else getattr(kind, "_make", kind)(items)
        if kind is set and len(value) <= SHORT_CONTAINER:
            return value.copy()
        if kind is torch.Generator:
            return value.clone_state()
        if kind in GENERATORS:
            return copy.deepcopy(value)
        base = plain_base(kind)
        if base is object:
            has_state = getattr(value, "__dict__", None) or _slots_of(kind)
            return self._with_fields(kind.__new__(kind), value, depth - 1) if depth and has_state else value
        if base is not None and base.__len__(value) <= SHORT_CONTAINER:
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
        for slot in _slots_of(kind):
            with suppress(AttributeError):  # it was never set
                slot.__set__(twin, self.copy(slot.__get__(value), depth))
        return twin


def _shorten(items: Any, length: int) -> None:
    while len(items) > length:
        items.pop()


@cache
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) or base is defaultdict]
    return [each for base in bases for each in vars(base).values() if isinstance(each, MemberDescriptorType)]
