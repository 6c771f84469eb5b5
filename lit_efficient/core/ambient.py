"""Global stacks that tell a layer's handler about the call that it is in: a check, a slice, or compiled code.

These are plain lists for all threads, because on an accelerator backward runs on a thread of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeVar

Context = Callable[[], AbstractContextManager[Any]]
Item = TypeVar("Item")

active: list[Context] = []
"""The contexts that belong to the running layer's call. Whoever runs the layer again in backward enters them again."""

trials: list[None] = []
"""Has an entry while ``techniques/batching`` runs a step whose results it will throw away."""

checks: list[None] = []
"""Has an entry while a block is checked alone. No technique acts on the layers inside it then."""

offloaded: set[int] = set()
"""The identities of the weights that lie on the host. Layers work on copies of those, and so cannot write to them."""


@dataclass(frozen=True, eq=False)
class Slice:
    """The rows that a layer is running on, out of the ``total`` that it was called with."""

    rows: range
    total: int
    decisions: dict[object, Any] = field(default_factory=dict)
    """What techniques have decided in the slice's forward, so that its recomputation does the same."""


slices: list[Slice] = []


class Shapes(Enum):
    """What compiled blocks have to pay for an input of a new shape. Packing rounds its sizes accordingly."""

    FREE = "nothing"
    RECORDED = "a CUDA graph"
    COMPILED = "a compilation"


class Graphs(NamedTuple):
    """How blocks are being compiled in the running step."""

    shapes: Shapes
    are_captured: bool
    """Whether they run as CUDA graphs, whose replay no dispatch mode sees."""
    fuse: Callable[..., Any] | None = None
    """``fuse(function, *args)`` calls a function of this library as compiled code."""


graphs: list[Graphs] = []
"""Has an entry while blocks are compiled."""


@contextmanager
def entered(context: Context) -> Iterator[None]:
    """Enter ``context`` now, and again in any recomputation of what runs inside."""
    active.append(context)
    try:
        with context():
            yield
    finally:
        active.pop()


@contextmanager
def pushed(stack: list[Item], item: Item) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()
