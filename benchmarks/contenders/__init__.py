"""The ways to train that are compared.

A contender is a function that does a `Job`. On the command line it is `name` or `name:size`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

# For each name: its function, and what its size counts.
CONTENDERS = {
    "stock": ("stock.usual", "rows"),
    "stock-tuned": ("stock.tuned", "rows"),
    "trainer": ("trainer.usual", "rows"),
    "trainer-tuned": ("trainer.tuned", "rows"),
    "flattened": ("trainer.flattened", "rows"),
    "flattened-compiled": ("trainer.flattened_and_compiled", "rows"),
    "flash": ("flash.eager", "rows"),
    "flash-compiled": ("flash.compiled", "rows"),
    "hand-written": ("hand_written.eager", "tokens"),
    "hand-compiled": ("hand_written.compiled", "tokens"),
    "efficient": ("efficient.short", None),
    "efficient-long": ("efficient.long", None),
    "efficient-compiled": ("efficient.compiled", None),
    "efficient-mkl": ("efficient.without_onednn", None),
    "efficient-workers": ("efficient.with_workers", None),
    "efficient-under": ("efficient.short", "MiB"),
}


@dataclass(frozen=True)
class Contender:
    name: str
    size: int | None = None
    """Rows or tokens in one forward pass, or a memory limit."""

    def __str__(self) -> str:
        return self.name if self.size is None else f"{self.name}:{self.size}"

    def load(self) -> Callable[..., None]:
        """Import this contender alone, so that a process holds no other's libraries."""
        return pkgutil.resolve_name(f"{__name__}.{CONTENDERS[self.name][0]}")


def parse_contender(text: str, defaults: tuple[str, ...], batch_size: int) -> Contender:
    """Read `name` or `name:size`. A missing size is that of the first default with this name."""
    name, _, size = text.partition(":")
    if name not in CONTENDERS:
        raise ValueError(f"unknown contender {name!r}; choose from {', '.join(CONTENDERS)}")
    unit = CONTENDERS[name][1]
    if unit is None:
        if size:
            raise ValueError(f"{name} chooses its own sizes; leave out ':{size}'")
        return Contender(name)
    size = size or next((default.partition(":")[2] for default in defaults if default.startswith(f"{name}:")), "")
    if not size.isdecimal() or int(size) < 1:
        raise ValueError(f"{name} needs a positive number of {unit}, as in {name}:8")
    if unit == "rows" and batch_size % int(size):
        raise ValueError(f"the rows of {text} must divide the batch of {batch_size}")
    return Contender(name, int(size))
