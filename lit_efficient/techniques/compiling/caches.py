"""Keeps a transformers key-value cache out of a block's graph.

By default a decoder fills a cache even in training. Each block picks its part by its own index, which would give each
its own graph. Switching the cache off is no cure: a step may read it, and it changes how masks are made.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

# While they are empty, these return the keys and values that they are given.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def indices_in(block: nn.Module) -> set[int]:
    return {index for layer in block.modules() if isinstance(index := vars(layer).get("layer_idx"), int)}


def deferred(real: Any, indices: set[int]) -> Any:
    """Return a stand-in that writes to ``real`` only in ``finish``, or ``None`` if the block could notice that."""
    if len(indices) > 1:
        return real  # a whole stack is one graph anyway
    if type(real).__name__ != "DynamicCache" or real.offloading or not indices:
        return None
    for layer in (real.layers[index] for index in indices if index < len(real.layers)):
        if type(layer).__name__ not in _PLAIN_LAYERS or layer.get_seq_length():
            return None
    stand_in: Any = object.__new__(_stand_in_class(real.__class__))
    vars(stand_in).update(_real=real, _held=[], _is_open=[True])
    return stand_in


def finish(stand_in: Any) -> None:
    if isinstance(stand_in, _StandIn):
        stand_in._flush()


class _StandIn:
    """Stands in for a cache, and holds back its first update. Any other use applies that, and goes to the cache."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._held or not self._is_open:
            return self._flush().update(keys, values, *args, **kwargs)
        self._held.append(((keys, values, *args), kwargs))
        return keys, values

    def _flush(self) -> Any:
        self._is_open.clear()
        if self._held:
            args, kwargs = self._held.pop()
            self._real.update(*args, **kwargs)
        return self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flush(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._flush(), name, value)


@cache
def _stand_in_class(real: type) -> type:
    return type(real.__name__, (_StandIn, real), {})
