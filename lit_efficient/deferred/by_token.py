"""The rules for operations that treat each token by itself: arithmetic, casts, norms, linear layers and reductions.

Each runs the user's own function on the rows of the real tokens. If a mask decides all of the padding, as in
``hidden * mask``, the result is a plain tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.deferred.index import PADDING, Index
from lit_efficient.deferred.recipe import Recipe, memory_order
from lit_efficient.deferred.tensor import RULES, Deferred, call_of, deferred, rule, spellings
from lit_efficient.deferred.terms import Applied, Linear, Rows, Term, applied, in_chunks

_ARITHMETIC = ["add", "sub", "mul", "div", "truediv", "true_divide", "neg", "pow", "square", "sqrt", "rsqrt", "abs"]
_ARITHMETIC += ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "reciprocal", "relu", "xlogy", "addcmul"]
_ARITHMETIC += ["clamp", "clamp_min", "clamp_max", "clip", "masked_fill", "nan_to_num", "lerp"]
_ELEMENTWISE = spellings(*_ARITHMETIC, "rsub", "where", "maximum", "minimum", "logaddexp", "isnan", "isinf", "isfinite")
_ELEMENTWISE |= spellings("gelu", "silu", "mish", "elu", "leaky_relu", "softplus", "logsigmoid", "hardtanh", "clone")
_ELEMENTWISE |= spellings("eq", "ne", "gt", "ge", "lt", "le", "and", "or", "invert", "logical_and", "logical_not")
_CASTS = {Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16}
_CASTS |= {Tensor.long, Tensor.int, Tensor.bool}
_IN_PLACE = {own: getattr(Tensor, name) for name in _ARITHMETIC if (own := getattr(Tensor, f"{name}_", None))}
_IN_PLACE |= {getattr(Tensor, f"__i{name}__"): getattr(Tensor, name) for name in ("add", "sub", "mul", "div", "pow")}
_IN_PLACE[Tensor.__itruediv__] = Tensor.div
_PRODUCTS, _CHOICES = spellings("mul", "and", "logical_and"), spellings("masked_fill", "where")
_SCALINGS = spellings("mul", "div", "truediv") - {Tensor.__rtruediv__, Tensor.__rdiv__}
_TANH, _SUMS, _CLONES = spellings("tanh"), spellings("add"), spellings("clone")

_SOFTMAXES, _LOG_SOFTMAXES, _TOP = spellings("softmax"), spellings("log_softmax"), spellings("topk")
_TOTALS = spellings("sum", "mean")
_REDUCTIONS = _TOTALS | spellings(
    "logsumexp", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all", "var", "std"
)


class Tokens:
    """Lines up the operands of one operation on the tokens that all have, and wraps its result as deferred."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        own = [each.tokens for each in operands if type(each) is Deferred]
        self._shapes = [each.like.shape if type(each) is Deferred else each.shape for each in operands]
        axes, ndim = {axis for _, axis, _ in own} - {None}, max(map(len, self._shapes))
        if not axes and all(index.rows.shape[-1] == 1 for index, _, _ in own):
            axes = {-1}  # a value for each token may meet a plain tensor's features
        self.axis: int | None = next(iter(axes), None)
        self.is_valid = len(axes) < 2 and all(type(each) is Deferred or tree.is_plain(each) for each in operands)
        self.is_valid &= self.axis is None or all(index.rows.shape[self.axis :][:1] == (1,) for index, _, _ in own)
        self.index: Index = own[0][0]
        shape = np.broadcast_shapes(*map(self._of_tokens, self._shapes))
        self._is_shared = shape == self.index.rows.shape and all(index is self.index for index, _, _ in own)
        if not self._is_shared and self.is_valid:
            is_known = np.logical_and.reduce([np.broadcast_to(index.rows, shape) >= 0 for index, _, _ in own])
            self.index = Index.of_known(is_known, self.index.device)
            self.is_valid = len(self.index.known) > 0 and len(shape) == ndim

    def _of_tokens(self, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = list(shape)
        if self.axis is not None and len(sizes) >= -self.axis:
            sizes[self.axis] = 1
        return tuple(sizes)

    def rows_of(self, operand: Tensor, *, is_kept: bool = False) -> Rows:
        """The operand as (tokens, features), or as one row if all tokens share it. ``is_kept`` asks for a copy."""
        if type(operand) is Deferred:
            if self._is_shared:
                return operand.rows()
            rows = np.where(self.index.rows >= 0, operand.tokens[0].rows, PADDING)
            return operand.rows(Index(rows, self.index.device))
        if max(self._of_tokens(operand.shape), default=1) > 1:
            return self.index.gathered(operand, self.axis, copies=is_kept)
        shared = operand.reshape(-1) if operand.ndim else operand
        return shared.clone() if is_kept else shared

    def result(self, rows: Rows, call: Any, order: Tensor | None = None, **options: Any) -> Tensor:
        """Wrap ``rows`` as the result, laid out in memory like ``order``. ``keepdim=False`` drops the feature axis."""
        rows = rows[:, None] if isinstance(rows, Tensor) and rows.ndim == 1 else rows
        index, axis, shape = self.index.in_order, self.axis, list(self.index.rows.shape)
        if not options.get("keepdim", True) and axis is not None:
            index, axis = Index(index.rows.squeeze(axis), index.device), None
            shape = list(index.rows.shape)
        elif axis is not None:
            shape[axis] = rows.shape[1] if isinstance(rows, Tensor) else rows.width
        like = private.meta_tensor(shape, _strides(shape, order, axis), rows.dtype)
        return deferred(rows, index, axis, Recipe(call, like, pick=options.get("pick")), index.device)


def _strides(shape: list[int], order: Tensor | None, axis: int | None) -> list[int] | None:
    """Dense strides with the axes ordered as in ``order`` and the features innermost. ``None`` means contiguous."""
    if axis in (None, -1) and (order is None or order.is_contiguous()):
        return None
    has_order = order is not None and list(order.shape) == shape and 0 not in order.stride()
    axes = memory_order(order) if order is not None and has_order else list(range(len(shape)))
    strides, size = [0] * len(shape), 1
    features = [] if axis is None else [axis % len(shape)]
    for at in dict.fromkeys([*features, *reversed(axes)]):
        strides[at], size = size, size * shape[at]
    return strides


def on_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """``func`` as a function of the tensors among its arguments."""
    form = tree.refilled((args, kwargs), repeat(Ellipsis))

    def call(*tensors: Tensor) -> Any:
        own_args, own_kwargs = tree.refilled(form, tensors, type(Ellipsis))
        return func(*own_args, **own_kwargs)

    return call


@rule(_ELEMENTWISE)
def elementwise(func: Any, args: Any, kwargs: dict[str, Any], *, is_kept: bool = True) -> Tensor | None:
    if kwargs.get("inplace"):
        return _in_place(func, args, kwargs | {"inplace": False})
    operands: list[Tensor] = tree.found_in((args, kwargs))
    if kwargs.get("memory_format") or (func in _CHOICES and len(args) + len(kwargs) < 3):
        return None
    if not (tokens := Tokens(operands)).is_valid:
        return None
    is_lazy = any([isinstance(each.contents.rows, Term) for each in operands if type(each) is Deferred])  # noqa: C419
    if not is_lazy and (func in _PRODUCTS or func in _CHOICES) and _hides_padding(func, args, tokens):
        return func(*tree.mapped(_with_zeros, args, Deferred), **kwargs)
    rows = tuple([tokens.rows_of(each, is_kept=is_lazy and is_kept) for each in operands])
    function = on_rows(func, args, kwargs)
    if any([isinstance(each, Term) for each in rows]):  # noqa: C419
        result: Rows = _folded(func, args, kwargs, rows) or applied(function, rows)
        result = in_chunks(result) if isinstance(result, Applied) and result.width == 1 else result
    else:
        result = function(*rows)
    first = next((each for each in operands if each.ndim == tokens.index.rows.ndim), operands[0])
    order = first.like if type(first) is Deferred else first
    return tokens.result(result, call_of(func, args, kwargs, tokens.index.device), order)


def _hides_padding(func: Any, args: Any, tokens: Tokens) -> bool:
    """Whether a plain mask among the arguments decides the result wherever a deferred one has no value."""
    kinds = [type(each) is Deferred for each in args]
    if func in _PRODUCTS:
        mask, hiding = args[kinds.index(False)] if False in kinds else None, False
    elif func is torch.where:
        mask, hiding = args[0] if len(args) == 3 and sum(kinds) == 1 else None, kinds[-1]
    else:
        mask, hiding = args[1] if kinds[0] and len(args) > 1 and sum(kinds) == 1 else None, func is not Tensor.where
    if type(mask) is not Tensor or mask.requires_grad or max(tokens._of_tokens(mask.shape), default=1) == 1:
        return False
    return not (tokens.index.padding_on_device & (mask.ne(0) != hiding)).any()


def _with_zeros(tensor: Deferred) -> Tensor:
    index, axis, _ = tensor.tokens
    rows, shape = tensor.rows(), index.rows.shape
    assert isinstance(rows, Tensor)
    whole = rows.new_zeros(index.rows.size, rows.shape[1]).index_copy_(0, index.known_on_device, rows)
    return whole.view(shape) if axis is None else whole.view(*shape, -1).transpose(axis - 1, -1).squeeze(-1)


def _folded(func: Any, args: Any, kwargs: dict[str, Any], rows: tuple[Rows, ...]) -> Linear | None:
    """A temperature, a soft cap or a bias becomes part of the head's own term, and so keeps its fast loss."""
    logits = rows[0]
    if kwargs or not isinstance(logits, Linear) or type(args[0]) is not Deferred:
        return None
    if func in _CLONES:
        return logits
    if func in _TANH or (func in _SCALINGS and type(args[1]) in (int, float)):
        rest = args[1:]
        return replace(logits, pointwise=(*logits.pointwise, lambda values: func(values, *rest)))
    bias = rows[-1]
    if func in _SUMS and len(args) == 2 and isinstance(bias, Tensor) and bias.shape == (logits.width,):
        dtype = torch.promote_types(logits.dtype, bias.dtype)
        if not logits.pointwise and dtype in (logits.dtype, torch.float32):
            return replace(logits, bias=bias.to(dtype) if logits.bias is None else logits.bias + bias, dtype=dtype)
    return None


@rule(_IN_PLACE)
def _in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Compute out of place, and assign the result to the target's ``Values``, so that all its views see it."""
    target = args[0]
    if type(target) is not Deferred:
        return None
    values, like = target.contents, target.like
    is_all = like.numel() == values.like.numel() and 0 not in like.stride() and values.buffer is None
    is_tracked = values.recipe.handle is None or (torch.is_grad_enabled() and not target.is_detached)
    if not (is_all and is_tracked) or values.like.is_inference() != torch.is_inference_mode_enabled():
        return None
    result = elementwise(_IN_PLACE.get(func, func), args, kwargs)
    if result is None or result.shape != like.shape or result.dtype != like.dtype:
        return None
    if type(result) is not Deferred:  # a mask has decided the padding
        values.overwrite(result.permute(memory_order(like)).contiguous().view(-1, values.width))
        target.reconnect(target.whole(""), like)
    elif result.contents.width == values.width and _lie_alike(result.like, like):
        values.assign(result.contents.rows, result.contents.index, result.contents.recipe)
        target.reconnect(values.recipe.handle, values.like)
    else:
        return None
    return target


def _lie_alike(first: Tensor, second: Tensor) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.stride(), second.stride(), strict=True))


@rule([Tensor.__setitem__])
def _filled(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """As in ``log_probs[~mask] = 0``."""
    target, mask, value = args
    if type(mask) is not Tensor or mask.dtype != torch.bool or mask.shape != target.shape[: mask.ndim]:
        return None
    mask = mask[(..., *[None] * (target.ndim - mask.ndim))]
    return _in_place(Tensor.masked_fill_, (target, mask, value), {}) if type(value) in (int, float) else None


@rule(_CASTS)
def _cast(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Only the type and the device of any other tensor matter here."""
    others, kwargs = tree.mapped(lambda each: torch.empty(0, dtype=each.dtype, device=each.device), (args[1:], kwargs))
    if type(tensor := args[0]) is not Deferred:
        return func(tensor, *others, **kwargs)
    cast = func(empty := torch.empty(0, dtype=tensor.like.dtype, device=tensor.contents.device), *others, **kwargs)
    if cast is empty or not isinstance(cast, Tensor):
        return tensor if cast is empty else cast
    if cast.device != empty.device or kwargs.get("memory_format"):
        return None
    tokens, rows = Tokens([tensor]), tensor.rows()
    if isinstance(rows, Tensor):
        rows = rows.to(cast.dtype, copy=True)
    elif isinstance(rows, Linear) and cast.dtype == torch.float32 and rows.dtype != torch.float64:
        rows = replace(rows, dtype=cast.dtype)
    else:
        rows = applied(lambda values: values.to(cast.dtype), (rows,))
    return tokens.result(rows, call_of(Tensor.to, (tensor, cast.dtype), {}, empty.device), tensor.like)


@rule([F.dropout])
def _dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The mask is drawn for the padding too, so that a later read of that agrees with this one."""
    tensor = args[0]
    if not kwargs["training"] or kwargs["p"] == 0:
        return tensor
    if not isinstance(tensor.contents.rows, Tensor):
        return None
    mask = func(torch.ones_like(tensor.like, device=tensor.device), **kwargs)
    return RULES[Tensor.mul_](Tensor.mul_, (tensor, mask), {}) if kwargs["inplace"] else tensor * mask


@rule([*spellings("matmul") - {Tensor.__rmatmul__}, *spellings("bmm")])
def _matrix_product(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """With a matrix on the right it works by token. A mask on the left pools, as in ``mask[:, None] @ hidden``."""
    if len(args) != 2 or type(tensor := args[1]) is not Deferred:
        return _on_features(func, args, kwargs)
    mask, (index, axis, _) = args[0], tensor.tokens
    if type(mask) is not Tensor or mask.requires_grad or not isinstance(tensor.contents.rows, Tensor):
        return None
    if axis != -1 or mask.ndim < 2 or tensor.like.ndim < 2 or (index.padding_on_device & mask.mT.ne(0)).any():
        return None
    return func(mask, _with_zeros(tensor), **kwargs)


@rule([F.linear, F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm])
def _on_features(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    tensor, others = args[0], tree.found_in((args[1:], kwargs))
    if type(tensor) is not Deferred or not isinstance(tensor.contents.rows, Tensor) or tensor.tokens[1] != -1:
        return None
    is_norm = len(args) > 1 and not isinstance(args[1], Tensor)
    if not all(map(tree.is_plain, others)) or (len(args[1]) != 1 if is_norm else others[0].ndim != 2):
        return None
    rows = func(tensor.rows(), *args[1:], **kwargs)
    return Tokens([tensor]).result(rows, call_of(func, args, kwargs, rows.device))


@rule(_SOFTMAXES | _LOG_SOFTMAXES | _REDUCTIONS | _TOP | {F.normalize})
def _along_features(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, at = args[0], 1 + (func in _TOP)
    if type(tensor) is not Deferred or tree.found_in((args[1:], kwargs)) or (axis := tensor.tokens[1]) is None:
        return None
    if func in _TOTALS and len(args) == 1 and not kwargs and isinstance(tensor.contents.rows, Term):
        return func(func(tensor, axis))
    if len(args) > at:
        dim, rest, options = args[at], (*args[1:at], -1, *args[at + 1 :]), kwargs
    else:
        dim, rest, options = kwargs.get("dim", -1 if func in _TOP else None), args[1:], kwargs | {"dim": -1}
    dim = dim[0] if type(dim) in (tuple, list) and len(dim) == 1 else dim
    is_reduced = func in _REDUCTIONS or func in _TOP
    if type(dim) is not int or dim not in (axis, axis + tensor.like.ndim):
        return None
    if axis != -1 and func not in _REDUCTIONS | _LOG_SOFTMAXES:  # the result would not have its features innermost
        return None
    rows, tokens = tensor.rows(), Tokens([tensor])
    if isinstance(rows, Tensor):
        result = func(rows, *rest, **options)
    else:
        term = applied(lambda values: func(values, *rest, **options), (rows,), is_log_softmax=func in _LOG_SOFTMAXES)
        result = in_chunks(term) if is_reduced else term
    call = call_of(func, args, kwargs, tokens.index.device)
    if isinstance(result, Tensor | Term):
        return tokens.result(result, call, keepdim=not isinstance(result, Tensor) or result.ndim == 2)
    parts = (tokens.result(each, call, keepdim=each.ndim == 2, pick=itemgetter(at)) for at, each in enumerate(result))
    return type(result)(list(parts))
