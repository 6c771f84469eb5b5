"""Notices a block that counts positions by itself, which in a packed row would run on from one row to the next.

A check on a few rows may pass all the same: rotary positions are relative. But a whole batch would run past the
block's tables, or round otherwise.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_efficient.core import private, tree
from lit_efficient.techniques.packing.tokens import UnpackableError

_SAME_EVERYWHERE = (
    "zeros",
    "ones",
    "empty",
    "full",
    "rand",
    "new_",
    "as_strided",
)  # checkpointing takes its samples so


class PositionWatch(private.Bystander):
    """Refuses floats with an axis of ``count`` that come neither from the tokens nor from a constant."""

    def __init__(self, count: int, tokens: list[Tensor]) -> None:
        super().__init__()
        self._count = count
        self._from_tokens = WeakIdKeyDictionary(dict.fromkeys(tokens))
        self._counted = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = (tree.tensors(side) for side in ((args, kwargs), result))
        if any(each in self._from_tokens for each in inputs) or func.__name__.startswith(_SAME_EVERYWHERE):
            self._from_tokens.update(dict.fromkeys(outputs))
        elif any(each in self._counted for each in inputs) or not any(self._count in each.shape for each in inputs):
            counted = [each for each in outputs if self._count in each.shape]
            self._counted.update(dict.fromkeys(counted))
            if any(each.is_floating_point() or each.is_complex() for each in counted):
                raise UnpackableError("it counts positions by itself")
        return result
