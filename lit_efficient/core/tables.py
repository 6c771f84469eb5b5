"""Finds the dictionaries, lists and sets that hold the state of some layers.

They are the layers' attributes, and whatever short containers and plain objects can be reached from those. A block's
fingerprint compares them, a check looks for writes to them, and a call that is made again has them put back first.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import nn

from lit_efficient.compat import packages, private

ATOMS = frozenset({bool, int, float, str, type(None)})
OF_EVERY_LAYER = frozenset(vars(nn.Module()))
SMALL_TENSOR, SHORT_CONTAINER = 2**16, 1024
"""Larger tensors are nearly always constants, such as masks and tables, and so are longer containers."""
# A layer may register hooks or children in its first call, and note in an attribute that it has.
_NOT_STATE = OF_EVERY_LAYER - private.TABLES_OF_A_CALL
_SHARED_PACKAGES = packages.NAMES | {"builtins", "lit_efficient", "logging", "queue", "threading", "torch"}
_CONTAINERS = (dict, list, set, deque)
# A tokenizer or a dataset may hold any number of them. The shallowest are taken.
_MOST_NESTED = 256


class Tables:
    """Walks the attributes of ``owners``, and sorts what it reaches into short containers, long ones and the rest."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self.short: list[tuple[Any, str, Any]] = []
        """Each short container as (owner, attribute that leads to it, container). An owner's ``vars`` has no name."""
        self.long: list[Any] = []
        """The containers that are too long to copy or to compare."""
        self.others: list[Any] = []
        """The tensors and other objects that the short ones hold, apart from weights, buffers and children."""
        self._seen: set[int] = set()
        nested: deque[tuple[Any, str, Any]] = deque()
        for owner in {id(each): each for each in owners}.values():
            self.short.append((owner, "", attributes := vars(owner)))
            for name, value in attributes.items():
                if name in private.TABLES_OF_A_CALL:
                    self.short.append((owner, name, value))
                elif type(value) not in ATOMS and name not in _NOT_STATE:
                    nested += self._take(owner, name, value)
        most = len(self.short) + _MOST_NESTED
        while nested and len(self.short) < most:
            nested += self._take(*nested.popleft())

    def _take(self, owner: Any, name: str, value: Any) -> list[tuple[Any, str, Any]]:
        """Sort ``value`` into one of the three lists, and return its items that still have to be visited."""
        if id(value) in self._seen:
            return []
        self._seen.add(id(value))
        if not isinstance(value, (*_CONTAINERS, tuple)):
            if plain_base(type(value)) is not object or not hasattr(value, "__dict__"):  # type: ignore[arg-type]
                self.others.append(value)
                return []
            value = vars(value)
        if len(value) > SHORT_CONTAINER:
            self.long.append(value)
            return []
        self.short += [] if isinstance(value, tuple) else [(owner, name, value)]
        items = dict.values(value) if isinstance(value, dict) else value
        return (
            []
            if ATOMS.issuperset(map(type, items))
            else [(owner, name, each) for each in items if type(each) not in ATOMS]
        )


@cache
def plain_base(kind: Any) -> Any:
    """The built-in class whose contents, with attributes, are all that there is to an instance; else ``None``."""
    if kind is SimpleNamespace:
        return object
    base = next(each for each in (OrderedDict, dict, list, object) if issubclass(kind, each))
    if kind.__new__ is not base.__new__ or issubclass(kind, nn.Module | Enum) or hasattr(kind, "__del__"):
        return None
    packages = {each.__module__.partition(".")[0] for each in kind.__mro__[:-1]}
    return None if base is object and packages & _SHARED_PACKAGES else base
