"""Keeps an empty key-value cache from packed blocks, which would fill it with packed rows."""

from typing import Any

from lit_efficient.core.attach import Attachments
from lit_efficient.core.guard import Guard


def withhold(cache: Any, guard: Guard, attachments: Attachments) -> None:
    """Blocks give the same without it. If the step reads what they would have written, the guard trips."""
    kind = type(cache)

    def tripping(self: Any, name: str) -> Any:
        if not name.startswith("__"):
            guard.trip("the step reads its key-value cache")
        return object.__getattribute__(self, name)

    attachments.callback(setattr, cache, "__class__", kind)
    cache.__class__ = type(kind.__name__, (kind,), {"__getattribute__": tripping})


def is_empty(cache: Any) -> bool:
    """A layer keeps its keys or its recurrent state in tensors, once it has any."""
    caches = [cache, *(each for each in vars(cache).values() if hasattr(each, "layers"))]
    states = (value for each in caches for layer in getattr(each, "layers", ()) for value in vars(layer).values())
    held = (item for value in states for item in (value.values() if isinstance(value, dict) else [value]))
    return not any(getattr(item, "ndim", 0) > 1 for item in held)
