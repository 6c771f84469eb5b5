"""Contexts that belong to a layer's call, so that whoever runs the layer again in backward can bring them back."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

Context = Callable[[], AbstractContextManager[Any]]

active: list[Context] = []
"""For all threads, because backward has a thread of its own."""

slices: list[tuple[range, int] | None] = []
"""The last is the rows that the running layers have, and how many there are in all. ``None``: rows of a check."""


class Graphs(NamedTuple):
    have_fixed_shapes: bool
    are_captured: bool
    """As CUDA graphs, whose replay no mode sees."""


graphs: list[Graphs] = []
"""Has an entry while blocks are compiled."""

can_be_undone = [True]
"""The last is false once a step that optimizes by hand has changed gradients or weights."""


@contextmanager
def entered(context: Context) -> Iterator[None]:
    active.append(context)
    try:
        with context():
            yield
    finally:
        active.pop()


@contextmanager
def rows_in_play(rows: tuple[range, int] | None) -> Iterator[None]:
    slices.append(rows)
    try:
        yield
    finally:
        slices.pop()
