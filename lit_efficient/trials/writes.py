"""Which tensors a torch function is about to write to."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    targets = kwargs.get("out") if kwargs else None
    if func is F.embedding and kwargs.get("max_norm") is not None:
        targets = args[1]
    elif _writes_to_first(getattr(func, "__name__", "")) or func == _SET_DATA:
        targets = args[0] if args else kwargs.get("tensor")
    if targets is None:
        return []
    return [each for each in (targets if isinstance(targets, list | tuple) else [targets]) if isinstance(each, Tensor)]


@cache
def _writes_to_first(name: str) -> bool:
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def address_of(tensor: Tensor) -> int | None:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    try:
        return tensor.untyped_storage().data_ptr() if has_storage else None
    except NotImplementedError:  # inside vmap and other transforms
        return None
