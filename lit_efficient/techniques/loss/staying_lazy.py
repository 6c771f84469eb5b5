"""The operations whose result on lazy logits can be lazy too."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.techniques.loss.terms import Applied, Formula, Given, Term


def spellings(*names: str) -> set[Any]:
    """The methods, operators and functions of these names."""
    owners = ((Tensor, "{}"), (Tensor, "__{}__"), (Tensor, "__r{}__"), (torch, "{}"), (F, "{}"))
    return {getattr(owner, form.format(name), None) for name in names for owner, form in owners} - {None}


def operands_in(node: Any) -> dict[tree.Path, Any]:
    return tree.leaves(node, lambda each: isinstance(each, Term))


_RESHAPES = spellings("view", "reshape", "flatten", "squeeze", "unsqueeze")
_PERMUTATIONS = spellings("transpose", "permute", "movedim", "swapaxes")
_COPIES = spellings("contiguous", "clone", "detach")
_CASTS = {Tensor.float, Tensor.to}
_SCALINGS = spellings("mul", "div", "truediv") - {Tensor.__rtruediv__, Tensor.__rdiv__}
_TANH, _SUMS = spellings("tanh"), spellings("add")
_ELEMENTWISE = spellings("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "abs", "exp", "log", "tanh")
_ELEMENTWISE |= spellings("clamp", "clamp_min", "masked_fill", "where", "logaddexp", "xlogy", "nan_to_num")
_SOFTMAXES = {each: name for name in ("softmax", "log_softmax") for each in spellings(name)}


def next_term(func: Any, args: Any, kwargs: dict[str, Any]) -> Term | None:
    """Of ``func(*args, **kwargs)``, in which terms stand for the lazy tensors."""
    if "out" in kwargs:
        return None
    term, others = args[0] if args else None, operands_in((args[1:], kwargs)).values()
    if isinstance(term, Term) and not any(isinstance(each, Term) for each in others):
        found = _rearranged(func, term, args[1:], kwargs)
        found = found or (_next_formula(func, term, args[1:], kwargs) if isinstance(term, Formula) else None)
        if found is not None:
            return found
        if func in _SOFTMAXES and is_class_axis(term, args[1] if len(args) > 1 else kwargs.get("dim")):
            options = {name: value for name, value in kwargs.items() if name != "dim"}
            return applied(lambda rows: func(rows, -1, *args[2:], **options), (term,), _SOFTMAXES[func])
    is_elementwise = func in _ELEMENTWISE or (func is F.kl_div and kwargs["reduction"] == "none")
    return elementwise(func, args, kwargs, copies=True) if is_elementwise else None


def is_class_axis(term: Term, dim: object) -> bool:
    return type(dim) is int and dim in (term.class_axis, term.class_axis - len(term.shape))


def elementwise(func: Any, args: Any, kwargs: dict[str, Any], *, copies: bool) -> Applied | None:
    """It ``copies`` the real tensors if it will be computed later, when the step may have changed them."""
    found = {path: each for path, each in operands_in((args, kwargs)).items() if isinstance(each, Term | Tensor)}
    first = next(each for each in found.values() if isinstance(each, Term))
    operands = [_operand(each, first, copies) for each in found.values()]
    if not first.has_classes_last or any(each is None for each in operands):
        return None
    form = tree.replace((args, kwargs), dict.fromkeys(found))
    return applied(partial(_call, func, form, list(found)), tuple(each for each in operands if each is not None))


def _call(func: Any, form: Any, paths: list[tree.Path], *values: Tensor) -> Any:
    args, kwargs = tree.replace(form, dict(zip(paths, values, strict=True)))
    return func(*args, **kwargs)


def _operand(value: Term | Tensor, first: Term, copies: bool) -> Term | Tensor | None:
    shape = first.shape
    if isinstance(value, Term):
        return value if value.shape == shape and value.has_classes_last else None
    broadcasts = all(size in (1, own) for size, own in zip(value.shape[::-1], shape[::-1], strict=False))
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    if value.ndim > len(shape) or not broadcasts:
        return None
    if value.shape[:-1].numel() == 1:
        return value.reshape(value.shape[-1:]).clone()
    if value.shape[-1] > 1 and value.numel() < shape.numel():
        return None
    return Given((value.clone() if copies else value).expand(*shape[:-1], -1), first.class_axis)


def applied(
    function: Callable[..., Any], operands: tuple[Term | Tensor, ...], normalizes: str | None = None
) -> Applied:
    """Under the autocast of now. A call on no rows shows the type, and raises what the real call would."""
    term = next(each for each in operands if isinstance(each, Term) and not isinstance(each, Given))
    device = term.rows[0].device.type
    function = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))(function)
    with torch.no_grad():
        result = function(*(_without_rows(each) if isinstance(each, Term) else each for each in operands))
    dtype = result.dtype if isinstance(result, Tensor) else term.dtype
    return Applied(function, operands, dtype, term.class_axis, term.shape[term.class_axis], normalizes)


def _without_rows(term: Term) -> Tensor:
    like = term.rows[0]
    return like.new_empty(0, term.shape[term.class_axis], dtype=like.dtype if isinstance(term, Given) else term.dtype)


def _rearranged(func: Any, term: Term, args: Any, kwargs: dict[str, Any]) -> Term | None:
    ndim = len(term.shape)
    if func in _COPIES:
        return term
    if func in _CASTS:
        cast = func(empty := _without_rows(term), *args, **kwargs)
        if cast.device != empty.device or not cast.is_floating_point():
            return None
        if cast.dtype == term.dtype:
            return term
        if isinstance(term, Formula) and cast.dtype == torch.float32 and term.dtype != torch.float64:
            return replace(term, dtype=cast.dtype)
        return applied(partial(Tensor.to, dtype=cast.dtype), (term,)) if term.has_softmax else None
    if func in _RESHAPES and term.has_classes_last and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = func(torch.empty((), device="cpu").expand(term.shape), *args, **kwargs).shape
        if shape[-1:] == term.shape[-1:]:
            return term.changed(lambda rows: rows.reshape(*shape[:-1], rows.shape[-1]), class_axis=len(shape) - 1)
    if func in _PERMUTATIONS:
        marked = torch.empty([2 if axis == term.class_axis else 1 for axis in range(ndim)], device="cpu")
        class_axis = func(marked, *args, **kwargs).shape.index(2)
        return term.changed(lambda rows: func(rows, *args, **kwargs), class_axis=class_axis)
    if func is Tensor.__getitem__ and term.has_classes_last and _spares_last_axis(args[0], ndim):
        chosen = term.changed(lambda rows: rows[args[0]])
        return chosen.changed(lambda rows: rows, class_axis=chosen.rows[0].ndim - 1)
    return None


def _next_formula(func: Any, formula: Formula, args: Any, kwargs: dict[str, Any]) -> Formula | None:
    if kwargs:
        return None
    if func in _TANH or (func in _SCALINGS and isinstance(args[0], int | float)):
        return replace(formula, pointwise=(*formula.pointwise, lambda logits: func(logits, *args)))
    if func in _SUMS and len(args) == 1 and isinstance(args[0], Tensor) and formula.has_classes_last:
        bias, dtype = _operand(args[0], formula, True), torch.promote_types(formula.dtype, args[0].dtype)
        is_bias = isinstance(bias, Tensor) and bias.shape == formula.shape[-1:] and not formula.pointwise
        if is_bias and dtype in (formula.dtype, torch.float32) and isinstance(bias, Tensor):
            return replace(formula, bias=bias.to(dtype) if formula.bias is None else formula.bias + bias, dtype=dtype)
    return None


def _spares_last_axis(index: Any, ndim: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not all(item is None or item is Ellipsis or type(item) in (int, slice, Tensor) for item in items):
        return False
    is_mask = [isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) for item in items]
    used = sum(
        item.ndim if mask else item is not None and item is not Ellipsis
        for item, mask in zip(items, is_mask, strict=True)
    )
    has_ellipsis = any(item is Ellipsis for item in items[:-1])
    if not items or (used < ndim and not has_ellipsis):
        return True
    return isinstance(items[-1], slice) and items[-1] == slice(None)
