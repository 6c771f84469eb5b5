"""Guesses which dimensions of a block's arguments are rows and sequence axes. The block's check tests the guess."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.aside import sent
from lit_efficient.core.interception import Arguments
from lit_efficient.core.tables import ATOMS
from lit_efficient.deferred.index import Index
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.packing.tokens import Tokens

if TYPE_CHECKING:
    from lit_efficient.techniques.packing.batch import Axis, PackedBatch

_MASK_NAMES = ("mask", "bias", "alibi")
_TABLE_NAMES = ("position_emb", "pos_emb", "cos", "sin", "freq", "rope", "rotary")


class Role(NamedTuple):
    """How one tensor among a block's arguments relates to the batch's rows and columns."""

    is_mask: bool = False
    """Whether it says what attention may see, or is added to the scores. A mask is never packed."""
    row_dim: int | None = None
    """The dimension of the batch's rows, if it has one. It may have several entries a row, as for attention heads."""
    axes: tuple[tuple[int, "Axis"], ...] = ()
    """Its sequence axes, each as (dimension, axis)."""


@dataclass(frozen=True)
class BlockCall:
    """One call of a block, with a ``Role`` for each of its ``tensors``. ``tensors[hidden]`` is the hidden state."""

    arguments: Arguments
    tensors: list[Tensor]
    batch: "PackedBatch"
    roles: tuple[Role, ...]
    hidden: int
    axes: tuple["Axis", ...]
    """The hidden state's sequence axis, followed by any that it attends to, such as an encoder's."""
    form: Hashable
    """A key that is equal for calls that a block can be expected to treat alike, so that one check serves them."""

    @property
    def tokens(self) -> Tokens:
        return self.batch[self.axes[0]]

    def rows_first(self, tensor: Tensor) -> Tensor:
        """Swap the first two dimensions if the block takes its rows second. The same swap converts back."""
        return tensor.transpose(0, 1) if self.roles[self.hidden].row_dim else tensor

    def given(self, tensors: Sequence[Tensor]) -> Arguments:
        """The arguments with other tensors."""
        return tree.refilled(self.arguments, tensors)

    def on(self, arguments: Arguments) -> "BlockCall":
        """The same call, on copies of its arguments."""
        return replace(self, arguments=arguments, tensors=tree.found_in(arguments))

    def packed(self, at: int, tokens: Tokens) -> Tensor:
        """``tensors[at]`` as a single row of ``tokens``. A deferred one is computed only if it lacks some of them."""
        tensor, row_dim, ((dim, _),) = self.tensors[at], self.roles[at].row_dim, self.roles[at].axes
        if type(tensor) is Deferred:
            if row_dim is not None and (rows := _rows_of(tensor, tokens.unfilled or tokens, row_dim, dim)) is not None:
                row = rows.unsqueeze(row_dim)
                if tokens.unfilled is None:
                    return row
                sizes = [tokens.count - tokens.real if at == dim else size for at, size in enumerate(row.shape)]
                return torch.cat([row, row.detach().narrow(dim, 0, 1).expand(sizes)], dim)
            tensor = tensor.whole("a block that takes other tokens")
        if row_dim is None:
            return tensor.index_select(dim, tokens.places[1])
        return tokens.pack(tensor.movedim((row_dim, dim), (0, 1)))[None].movedim((0, 1), (row_dim, dim))

    def padded(self, at: int) -> Tensor:
        """``tensors[at]`` as a plain padded tensor. The padding of a deferred one is filled with arbitrary values."""
        tensor, role = self.tensors[at], self.roles[at]
        if type(tensor) is not Deferred:
            return tensor
        if tensor.contents.parts is not None and not tensor.contents.is_computed:
            return tensor.contents.parts.joined()
        if role.is_mask or len(role.axes) != 1 or role.row_dim is None or tensor.ndim != 3:
            return tensor.whole("a block that takes it as a mask")
        tokens = self.batch[role.axes[0][1]]
        return tokens.unpack(self.packed(at, tokens).squeeze(role.row_dim)).transpose(0, role.row_dim)

    def of_rows(self, at: int, tensor: Tensor, rows: Tensor) -> Tensor:
        """Some rows of a tensor that has the role at ``at``."""
        if (dim := self.roles[at].row_dim) is None:
            return tensor
        return tensor.unflatten(dim, (self.batch.rows, -1)).index_select(dim, rows).flatten(dim, dim + 1)

    def sample(self, rows: Sequence[int]) -> "BlockCall":
        """The call on plain copies of some rows."""
        index = sent(np.array(rows), np.int64, self.batch.device)
        tensors = [self.of_rows(at, self.padded(at), index) for at in range(len(self.tensors))]
        return replace(self, arguments=self.given(tensors), tensors=tensors, batch=self.batch.of_rows(rows))


def _rows_of(tensor: Deferred, tokens: Tokens, row_dim: int, dim: int) -> Tensor | None:
    if not tensor.has_plain_rows or tensor.like.ndim != 3 or row_dim + dim != 1:
        return None
    index, axis, _ = tensor.tokens
    if index is tokens.indices[row_dim] and not tensor.is_detached:
        return tensor.contents.current_rows()  # type: ignore[return-value]
    wanted = index.rows.swapaxes(0, row_dim)[tokens.row_of, tokens.column_of, 0]
    return tensor.rows(Index(wanted, tokens.device)) if axis == -1 and wanted.min() >= 0 else None  # type: ignore[return-value]


def hidden_in(tensors: list[Tensor]) -> Tensor | None:
    """The first tensor that looks like a hidden state, or its meta tensor ``like`` if it is deferred."""
    for each in tensors:
        like = each.like if type(each) is Deferred else each
        if not like.is_nested and like.ndim == 3 and like.is_floating_point():
            return like
    return None


def read_call(block: nn.Module, arguments: Arguments, tensors: list[Tensor], batch: "PackedBatch") -> BlockCall | None:
    """Find the role of each argument, once for like calls. ``None`` if the hidden state is not the padded batch."""
    likes: list[Tensor] = []
    kinds: list[Any] = [*arguments[1]]
    for each in tensors:
        likes.append(like := each.like if type(each) is Deferred else each)
        if like.is_nested or like.layout != torch.strided:
            return None
        kinds += like.dtype, like is not each and each.contents.parts is not None  # type: ignore[attr-defined]
    for value in (*arguments[0], *arguments[1].values()):
        kinds.append(value if type(value) in ATOMS else type(value) is tuple)
    key = type(block), (settings := tuple(kinds)), *map(Tensor.size, likes)
    if key not in batch.shared:
        batch.shared[key] = _read_roles(block, arguments, likes, batch, has_deferred=Deferred in map(type, tensors))
    if batch.shared[key] is None:
        return None
    roles, hidden, axes, form = batch.shared[key]
    return BlockCall(arguments, tensors, batch, roles, hidden, axes, (form, settings))


def _read_roles(
    block: nn.Module, arguments: Arguments, likes: list[Tensor], batch: "PackedBatch", *, has_deferred: bool
) -> Any:
    hidden, rows = next(at for at, each in enumerate(likes) if each is hidden_in(likes)), batch.rows
    shape = likes[hidden].shape
    attention = next((each for each in private.layers_of(block) if isinstance(each, nn.MultiheadAttention)), None)
    is_time_first = attention is not None and not attention.batch_first
    row_dim = int(shape[0] != rows or (is_time_first and shape[1] == rows))
    # A decoder without padding of its own is still packed, so that it does not read that of its encoder.
    axis = shape[1 - row_dim], has_deferred and batch.find((shape[1 - row_dim], False)) is None
    tokens = batch.find(axis) if shape[row_dim] == rows else None
    if tokens is None or (tokens.real == tokens.is_real.size and not has_deferred):
        return None
    args, kwargs = arguments
    positional = (*_names(type(block).forward), *[""] * len(args))
    named = [*zip(positional, args, strict=False), *kwargs.items()]
    names = [name.lower() for name, value in named for _ in tree.found_in(value)]
    roles = [_role_of(each, name, tokens, row_dim, batch) for each, name in zip(likes, names, strict=True)]
    roles[hidden] = Role(False, row_dim, ((1 - row_dim, axis),))
    axes = tuple(dict.fromkeys([axis, *(own for role in roles if not role.is_mask for _, own in role.axes)]))
    # It differs where a size that happens to equal the width has made an argument look like another.
    form = [
        (each.ndim, role.is_mask or tuple(dim for dim, _ in role.axes)) for each, role in zip(likes, roles, strict=True)
    ]
    return tuple(roles), hidden, axes, (*form, bool(tokens.spans.start.any()))


def _role_of(tensor: Tensor, name: str, tokens: Tokens, row_dim: int, batch: "PackedBatch") -> Role:
    rows, shape = tokens.rows, tensor.shape
    if not tensor.ndim:
        return Role()
    if _is_mask(tensor, name, tokens.width):
        is_square = tensor.ndim == 2 and shape[0] == tokens.width and "padding" not in name and "attention" not in name
        has_rows = tensor.ndim > 1 and shape[0] % rows == 0 and not is_square
        dims = [dim for dim in range(max(has_rows, tensor.ndim - 2), tensor.ndim) if shape[dim] > 1]
        axes = [(dim, (shape[dim], False)) for dim in dims if batch.find((shape[dim], False)) is not None]
        return Role(True, 0 if has_rows else None, tuple(axes))
    is_state = tensor.ndim == 3 and tensor.is_floating_point() and not any(part in name for part in _TABLE_NAMES)
    if is_state and shape[row_dim] == rows and (width := shape[1 - row_dim]) > 1:  # as in cross-attention
        return Role(False, row_dim, ((1 - row_dim, (width, batch.find((width, False)) is None)),))
    has_first = shape[0] in (1, rows) and tensor.ndim > (2 if tensor.is_floating_point() or tensor.is_complex() else 1)
    dims = list(range(has_first, max(tensor.ndim - 1, has_first + 1)))
    dim = next((dim for dim in dims if shape[dim] == tokens.width), None)
    has_rows = shape[0] == rows and dim != 0 and not isinstance(tensor, nn.Parameter)
    return Role(False, 0 if has_rows else None, () if dim is None else ((dim, (tokens.width, False)),))


def _is_mask(tensor: Tensor, name: str, width: int) -> bool:
    if tensor.dtype == torch.bool or any(part in name for part in _MASK_NAMES):
        return True
    is_square = tensor.shape[-2:] == (width, width) and (tensor.ndim != 2 or tensor.is_floating_point())
    return is_square and not any(part in name for part in _TABLE_NAMES)


@cache
def _names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
