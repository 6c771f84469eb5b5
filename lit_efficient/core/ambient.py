"""Contexts that belong to a layer's call, so that whoever runs the layer again in backward can bring them back."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

Context = Callable[[], AbstractContextManager[Any]]

active: list[Context] = []
"""For all threads, because backward has a thread of its own."""


@contextmanager
def entered(context: Context) -> Iterator[None]:
    active.append(context)
    try:
        with context():
            yield
    finally:
        active.pop()
