"""The rules for operations that only choose or rearrange tokens: views, indexing, copies and ``torch.cat``."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.deferred.index import PADDING, Index
from lit_efficient.deferred.recipe import Recipe
from lit_efficient.deferred.tensor import Deferred, call_of, deferred, rule, spellings, tokens_in, view

_VIEWS = spellings("view", "view_as", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "swapaxes", "t")
_VIEWS |= spellings("narrow", "select", "unbind", "split", "chunk", "expand", "expand_as", "unflatten")
_VIEWS |= {Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_RESHAPES = spellings("reshape", "reshape_as", "flatten")


@rule(_VIEWS | _RESHAPES)
def viewed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call on the meta tensor ``like``. The strides of its result show which tokens the new view has."""
    tensor = args[0]
    if type(tensor) is not Deferred:
        return None
    others, kwargs_of_like = tree.mapped(
        lambda each: private.meta_tensor(each.shape, None, each.dtype), (args[1:], kwargs)
    )
    result = func(tensor.like, *others, **kwargs_of_like)
    parts = [result] if isinstance(result, Tensor) else result
    if parts[0].untyped_storage() is not tensor.like.untyped_storage():  # the tokens have to be copied first
        return func(tensor.contiguous(), *args[1:], **kwargs) if func in _RESHAPES else None
    found = [tokens_in(tensor.contents, each) if each.dtype == tensor.like.dtype else None for each in parts]
    if None in found:
        return None
    views = [_view(tensor, like, tokens) for like, tokens in zip(parts, found, strict=True)]
    return views[0] if isinstance(result, Tensor) else tuple(views)


def _view(tensor: Deferred, like: Tensor, tokens: Any) -> Tensor:
    values, is_detached = tensor.contents, tensor.is_detached or not torch.is_grad_enabled()
    if tokens[0].has_padding or not isinstance(values.rows, Tensor):
        return view(values, like, tokens, is_detached=is_detached)
    values.was_used |= not is_detached
    return values.as_tensor(values.expose().detach() if is_detached else values.expose(), like)


@rule(spellings("detach"))
def _detached(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    return view(args[0].contents, args[0].like, args[0].tokens, is_detached=True)


@rule(spellings("contiguous"))
def _contiguous(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    (tensor,), (index, axis, _) = args, args[0].tokens
    if kwargs or tensor.like.is_contiguous():
        return None if kwargs else tensor
    return _chosen(func, args, {}, index) if axis in (None, -1) else None


@rule([Tensor.__getitem__])
def _indexed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, key = args[0], args[1] if type(args[1]) is tuple else (args[1],)
    if type(tensor) is not Deferred or tree.found_in(key, Deferred):
        return None
    if all(each is None or each is Ellipsis or type(each) in (int, slice) for each in key):
        return viewed(func, args, kwargs)
    # To torch, an integer tensor without axes is a number.
    if any(isinstance(each, Tensor) and not each.ndim and each.dtype != torch.bool for each in key):
        return tensor[tuple(int(each) if isinstance(each, Tensor) and not each.ndim else each for each in key)]
    index, axis, _ = tensor.tokens
    if axis is not None and not (axis == -1 and _spares_last_axis(key, tensor.like.ndim)):
        return _of_each_token(tensor, key) if axis == -1 else None
    rows = torch.from_numpy(np.array(index.rows))[tree.mapped(Tensor.cpu, key)].numpy()
    return _chosen(func, args, kwargs, Index(rows, index.device)) if rows.size and rows.ndim else None


def _of_each_token(tensor: Deferred, key: tuple[Any, ...]) -> Tensor | None:
    """Turn indexing such as ``log_probs[torch.arange(len(labels)), labels]`` into a ``gather``, which has a rule."""
    if len(key) != tensor.like.ndim or not all(type(each) is Tensor and each.dtype == torch.int64 for each in key):
        return None
    *positions, columns = torch.broadcast_tensors(*(each.to(tensor.device) for each in key))
    columns = torch.where(columns < 0, columns + tensor.shape[-1], columns)
    return tensor[tuple(positions)].gather(-1, columns.unsqueeze(-1)).squeeze(-1) if positions else None


def _spares_last_axis(key: tuple[Any, ...], ndim: int) -> bool:
    is_mask = [isinstance(each, Tensor) and each.dtype in (torch.bool, torch.uint8) for each in key]
    if not all(each is None or each is Ellipsis or type(each) in (int, slice, Tensor) for each in key):
        return False
    used = sum(
        each.ndim if mask else each is not None and each is not Ellipsis
        for each, mask in zip(key, is_mask, strict=True)
    )
    if used < ndim and not any(each is Ellipsis for each in key[:-1]):
        return key[-1] is not None or not any(each is Ellipsis for each in key)
    return type(key[-1]) is slice and key[-1] == slice(None)


def _chosen(func: Any, args: Any, kwargs: dict[str, Any], index: Index) -> Tensor:
    """A contiguous copy of some tokens of ``args[0]``, with its features last."""
    tensor, axis = args[0], args[0].tokens[1]
    shape = index.rows.shape if axis is None else (*index.rows.shape[:-1], tensor.like.shape[-1])
    recipe = Recipe(call_of(func, args, kwargs, index.device), private.meta_tensor(shape, None, tensor.like.dtype))
    rows = tensor.rows(index)
    # Rows that become a plain tensor as they are must not be those of another.
    is_shared = isinstance(rows, Tensor) and not index.has_padding and index.is_in_order
    return deferred(rows.clone() if is_shared else rows, index.in_order, axis, recipe, index.device)


@rule(spellings("cat", "concat"))
def _joined(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Concatenate along the first axis, as the slices of a batch are joined. A part without padding may be plain."""
    parts, dim = args[0], kwargs.get("dim", args[1] if len(args) > 1 else 0)
    first: Deferred = next(each for each in parts if type(each) is Deferred)
    (index, axis, _), like = first.tokens, first.like
    if dim % like.ndim or axis not in (None, -1) or like.ndim < 2:
        return None
    rows, indices = [], []
    for part in parts:
        is_deferred = type(part) is Deferred
        if part.shape[1:] != like.shape[1:] or part.dtype != like.dtype or not (is_deferred or tree.is_plain(part)):
            return None
        if is_deferred and (part.tokens[1] != axis or not isinstance(part.contents.rows, Tensor)):
            return None
        indices.append(part.tokens[0].rows if is_deferred else np.zeros((len(part), *index.rows.shape[1:]), int))
        rows.append(part.rows() if is_deferred else part.reshape(-1, 1 if axis is None else like.shape[-1]))
    shape = (sum(map(len, parts)), *like.shape[1:])
    recipe = Recipe(call_of(func, args, kwargs, index.device), private.meta_tensor(shape, None, like.dtype))
    joined = Index.of_known(np.concatenate(indices) != PADDING, index.device)
    return deferred(torch.cat(rows), joined, axis, recipe, index.device)
