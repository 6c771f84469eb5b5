"""Finds the rows and the sequence axes in the arguments of a block. The gradient check shows whether that was right."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core import private, tree
from lit_efficient.techniques.packing.tokens import Tokens

TokensAt = Callable[[int], Tokens | None]
"""The real tokens of a sequence axis of that width, if the batch has one."""

_MASK_NAMES = ("mask", "bias", "alibi")
_TABLE_NAMES = ("position_emb", "pos_emb", "cos", "sin", "freq", "rope", "rotary")


@dataclass(frozen=True)
class Argument:
    tensor: Tensor
    name: str
    is_mask: bool
    """It says what attention sees, or adds to its scores. Any other has a value for each token."""
    row_dim: int | None
    """It may hold several entries a row, such as one for each head."""
    axes: dict[int, Tokens]
    """By dimension."""


@dataclass(frozen=True)
class BlockCall:
    """The first of ``arguments`` is the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arguments: dict[tree.Path, Argument]

    @property
    def hidden(self) -> Argument:
        return next(iter(self.arguments.values()))

    @property
    def tokens(self) -> Tokens:
        return next(iter(self.hidden.axes.values()))

    @property
    def axes(self) -> list[Tokens]:
        """The hidden state's, and then any that it attends to."""
        found = [tokens for each in self.arguments.values() if not each.is_mask for tokens in each.axes.values()]
        return list(dict.fromkeys(found))

    @property
    def form(self) -> Hashable:
        """Differs where a size that happens to equal the width has made an argument look like another."""
        return tuple(
            (path, each.tensor.ndim, () if each.is_mask else tuple(each.axes)) for path, each in self.arguments.items()
        )

    def rows_first(self, tensor: Tensor) -> Tensor:
        """Between the block's order of rows and columns and ours, either way."""
        return tensor.transpose(0, 1) if self.hidden.row_dim == 1 else tensor

    def run(self, forward: Callable[..., Any], replaced: dict[tree.Path, Tensor]) -> Any:
        args, kwargs = tree.replace((self.args, self.kwargs), replaced)
        return forward(*args, **kwargs)


def read_call(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int, tokens_at: TokensAt, whole: TokensAt
) -> BlockCall | None:
    """``None`` unless the hidden state is a padded batch. ``whole`` gives the tokens of an axis without padding."""
    # Only tuples can be rebuilt: the block may add to a list or a dictionary that its caller reads afterwards.
    leaves = tree.leaves((args, kwargs), lambda node: node is not kwargs and type(node) is not tuple)
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor) and leaf.ndim}
    if any(each.is_nested or each.layout != torch.strided for each in tensors.values()):
        return None
    first = next((path for path, each in tensors.items() if each.ndim == 3 and each.is_floating_point()), None)
    if first is None:
        return None
    hidden = tensors.pop(first)
    attention = next((each for each in private.layers_of(block) if isinstance(each, nn.MultiheadAttention)), None)
    is_time_first = attention is not None and not attention.batch_first
    row_dim = int(hidden.shape[0] != rows or (is_time_first and hidden.shape[1] == rows))
    tokens = tokens_at(hidden.shape[1 - row_dim]) if hidden.shape[row_dim] == rows else None
    if tokens is None or not tokens.has_padding:
        return None
    found, names = (
        {first: Argument(hidden, "hidden", False, row_dim, {1 - row_dim: tokens})},
        _names(type(block).forward),
    )
    for path, tensor in tensors.items():
        name = str(path[1] if path[0] or path[1] not in range(len(names)) else names[path[1]]).lower()  # type: ignore[call-overload]
        found[path] = _read_argument(tensor, name, tokens, row_dim, tokens_at, whole)
    return BlockCall(args, kwargs, found)


def _read_argument(
    tensor: Tensor, name: str, tokens: Tokens, row_dim: int, tokens_at: TokensAt, whole: TokensAt
) -> Argument:
    rows, shape = tokens.rows, tensor.shape
    if _is_mask(tensor, name, tokens.width):
        is_square = tensor.ndim == 2 and shape[0] == tokens.width and "padding" not in name and "attention" not in name
        has_rows = tensor.ndim > 1 and shape[0] % rows == 0 and not is_square
        dims = range(max(has_rows, tensor.ndim - 2), tensor.ndim)
        axes = {dim: axis for dim in dims if shape[dim] > 1 and (axis := tokens_at(shape[dim])) is not None}
        return Argument(tensor, name, True, 0 if has_rows else None, axes)
    is_state = tensor.ndim == 3 and tensor.is_floating_point() and not any(part in name for part in _TABLE_NAMES)
    if is_state and shape[row_dim] == rows and shape[1 - row_dim] > 1:  # another sequence, as in cross-attention
        axis = tokens_at(shape[1 - row_dim]) or whole(shape[1 - row_dim])
        return Argument(tensor, name, False, row_dim, {} if axis is None else {1 - row_dim: axis})
    has_first = shape[0] in (1, rows) and tensor.ndim > (2 if tensor.is_floating_point() or tensor.is_complex() else 1)
    dim = next(
        (dim for dim in range(has_first, max(tensor.ndim - 1, has_first + 1)) if shape[dim] == tokens.width), None
    )
    has_rows = shape[0] == rows and dim != 0 and not isinstance(tensor, nn.Parameter)
    return Argument(tensor, name, False, 0 if has_rows else None, {} if dim is None else {dim: tokens})


def _is_mask(tensor: Tensor, name: str, width: int) -> bool:
    if tensor.dtype == torch.bool or any(part in name for part in _MASK_NAMES):
        return True
    is_square = tensor.shape[-2:] == (width, width) and (tensor.ndim != 2 or tensor.is_floating_point())
    return is_square and not any(part in name for part in _TABLE_NAMES)


@cache
def _names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
