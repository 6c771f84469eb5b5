"""Lets a step's reading of an iterator be undone, as in ``next(self.unlabelled_batches)``."""

import copy
from collections.abc import Callable, Iterator
from itertools import tee
from typing import Any
from weakref import WeakSet

from lit_efficient.core.variables import Variable

_PACKAGES = ("builtins", "itertools", "torch.utils.data.dataloader")
_installed: WeakSet["Rewindable"] = WeakSet()


class Rewindable:
    """Stands in a variable for an iterator. It keeps an item for as long as a mark before that is alive."""

    def __init__(self, home: Variable) -> None:
        self._source, self._home = home.get(), home
        self._items, self.position, self._furthest = tee(self._source, 1)[0], 0, 0
        home.set(self)
        _installed.add(self)

    def __iter__(self) -> "Rewindable":
        return self

    def __next__(self) -> Any:
        item = next(self._items)
        self.position += 1
        self._furthest = max(self._furthest, self.position)
        return item

    def __getattr__(self, name: str) -> Any:
        if name == "_source":  # while it is copied
            raise AttributeError(name)
        return getattr(self._source, name)

    def mark(self) -> Callable[[], None]:
        """Gives a function that goes back to here."""
        items, position = copy.copy(self._items), self.position
        return lambda: vars(self).update(_items=copy.copy(items), position=position)


def is_stream(value: object) -> bool:
    """Other classes may do more than give items. The user's keep their place in attributes, which are restored."""
    return type(value).__module__ in _PACKAGES and isinstance(value, Iterator)


def release_iterators() -> None:
    """Put back the originals of those that owe no items."""
    for each in list(_installed):
        if each.position == each._furthest and each._home.get() is each:
            each._home.set(each._source)
