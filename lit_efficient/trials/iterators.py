"""Lets a step's reading of an iterator be undone, as in ``next(self.unlabelled_batches)``."""

import copy
from collections.abc import Callable, Iterator
from itertools import tee
from typing import Any
from weakref import WeakSet

_PACKAGES = ("builtins", "itertools", "torch.utils.data.dataloader")
_installed: WeakSet["Rewindable"] = WeakSet()


class Rewindable:
    """Stands in ``container[key]`` for an iterator. It keeps an item for as long as a mark before that is alive."""

    def __init__(self, container: Any, key: Any) -> None:
        self._source, self._home = container[key], (container, key)
        self._items, self.position, self._furthest = tee(self._source, 1)[0], 0, 0
        container[key] = self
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
        container, key = each._home
        keys = container if isinstance(container, dict) else range(len(container))
        if each.position == each._furthest and key in keys and container[key] is each:
            container[key] = each._source
