"""Keeps an empty key-value cache from packed blocks, which would fill it with packed rows.

transformers makes such a cache even in training, and hardly any step reads it. If one does, that first read makes the
blocks' calls again, padded, and so fills it.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from lit_efficient.core.copier import Copier

_CALLS = "_lit_efficient_calls"
# An encoder-decoder cache holds caches, which hold layers.
_DEPTH = 3


def withhold(own: Any, call_again: Callable[[], None]) -> Callable[[], None] | None:
    """Have the first read of the cache ``own`` run ``call_again``. The first caller gets a function to force that."""
    attributes = object.__getattribute__(own, "__dict__")
    is_first = _CALLS not in attributes
    attributes.setdefault(_CALLS, []).append(call_again)
    if not is_first:
        return None
    own.__class__ = _withheld(own.__class__)
    return partial(_fill_if_alive, weakref.ref(own))


def throwaway_copy(own: Any) -> Any:
    """Copy a cache for a block's check, without that counting as a read."""
    attributes = object.__getattribute__(own, "__dict__")
    kind: Any = type(own).__base__ if _CALLS in attributes else type(own)
    twin = object.__new__(kind)
    vars(twin).update({name: value for name, value in attributes.items() if name != _CALLS})
    return Copier(lambda tensor, depth: tensor.detach().clone(), {}).copy(twin, _DEPTH)


def is_empty(own: Any) -> bool:
    """Whether the cache is still empty: none of its layers holds keys or a recurrent state in a tensor."""
    caches = [own, *(each for each in vars(own).values() if hasattr(each, "layers"))]
    states = [value for each in caches for layer in getattr(each, "layers", ()) for value in vars(layer).values()]
    held = [item for value in states for item in (value.values() if isinstance(value, dict) else [value])]
    return not any([getattr(item, "ndim", 0) > 1 for item in held])  # noqa: C419


@cache
def _withheld(kind: type) -> type:
    def get(own: Any, name: str) -> Any:
        if name != "__class__":
            _fill(own)
        return object.__getattribute__(own, name)

    return type(kind.__name__, (kind,), {"__getattribute__": get})


def _fill(own: Any) -> None:
    if (calls := object.__getattribute__(own, "__dict__").pop(_CALLS, None)) is not None:
        own.__class__ = type(own).__base__
        for call in calls:
            call()


def _fill_if_alive(reference: weakref.ref[Any]) -> None:
    if (own := reference()) is not None:
        _fill(own)
