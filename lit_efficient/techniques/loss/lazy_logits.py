"""Logits that are not computed until something needs them.

The head returns a tensor that remembers the head's input. Reshaping it reshapes that input; ``F.cross_entropy`` turns
it into the chunked loss; any other use computes the real logits, with the autograd graph that they would have had.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.core import private, tree
from lit_efficient.techniques.loss.chunked_cross_entropy import Pointwise

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_sparse")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.is_complex),
    *(torch.is_floating_point, torch.is_complex, torch.numel),
}
_RESHAPES = {
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
}
_PERMUTATIONS = {Tensor.transpose, Tensor.permute, Tensor.movedim, Tensor.swapaxes, torch.transpose, torch.permute}
_COPIES = {Tensor.contiguous, Tensor.clone, torch.clone, Tensor.detach}
_CASTS = {Tensor.float, Tensor.to}
_SCALINGS = {Tensor.mul, Tensor.div, Tensor.__mul__, Tensor.__rmul__, Tensor.__truediv__, torch.mul, torch.div}
_TANH = {Tensor.tanh, torch.tanh}


class Head(Protocol):
    """What lazy logits need of the layer that they came from."""

    chunk_tokens: int

    def loss(self, logits: "Formula", target: Tensor, **options: Any) -> Tensor | None:
        """The cross-entropy, or ``None`` if it has to be computed the plain way."""

    def note_computed(self, use: str) -> None: ...


@dataclass(frozen=True)
class Formula:
    """``pointwise(linear(hidden))``, where ``hidden`` has its features in the place of the classes."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    matmul_dtype: torch.dtype
    dtype: torch.dtype
    class_axis: int
    pointwise: tuple[Pointwise, ...] = ()

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden.shape)
        sizes[self.class_axis] = len(self.weight)
        return torch.Size(sizes)

    def as_rows(self) -> "Formula":
        """The same logits, shaped (positions, classes)."""
        hidden = self.hidden.movedim(self.class_axis, -1).reshape(-1, self.weight.shape[1])
        return replace(self, hidden=hidden, class_axis=1)

    def detached(self, *, track: bool = False) -> "Formula":
        """Cut off from the model's graph; ``track`` starts a new one for the tensors that needed gradients."""
        tensors = {"hidden": self.hidden, "weight": self.weight, "bias": self.bias}
        cut: dict[str, Any] = {
            name: tensor.detach().requires_grad_(track and tensor.requires_grad)
            for name, tensor in tensors.items()
            if tensor is not None
        }
        return replace(self, **cut)

    def compute(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            hidden, weight = self.hidden.to(self.matmul_dtype), self.weight.to(self.matmul_dtype)
            bias = None if self.bias is None else self.bias.to(self.matmul_dtype)
            logits = F.linear(hidden.movedim(self.class_axis, -1), weight, bias).to(self.dtype)
            for operation in self.pointwise:
                logits = operation(logits)
            return logits.movedim(-1, self.class_axis)

    def gradients(self, output: Tensor, incoming: Tensor | None = None) -> list[Tensor | None]:
        """The gradients of ``output`` for hidden, weight and bias; ``None`` for those that need none."""
        tensors = (self.hidden, self.weight, self.bias)
        tracked = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
        found = iter(torch.autograd.grad(output, tracked, incoming))
        return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in tensors]


@dataclass
class Family:
    """The logits of one call of the head, and all lazy tensors made from them."""

    head: Head
    is_computed: bool = False
    _members: list[weakref.ref["LazyLogits"]] = field(default_factory=list)

    def add(self, formula: Formula, make: Callable[[], Tensor]) -> "LazyLogits":
        """``make`` computes the tensor as the user's code would have, so that views share memory as they should."""
        lazy: LazyLogits = _Placeholder.apply(formula, formula.hidden, formula.weight, formula.bias)
        lazy.family, lazy.formula, lazy.value = self, formula, _Deferred(make, formula.hidden.device)
        self._members.append(weakref.ref(lazy))
        return lazy

    def compute(self, use: str) -> None:
        """Compute all members in use, at once: one that stayed lazy would miss a later change in place."""
        alive = [lazy for member in self._members if (lazy := member()) is not None]
        if alive and not self.is_computed:
            self.is_computed = True
            self.head.note_computed(use)
            for lazy in alive:
                lazy.value()


class _Deferred:
    """Calls a function once, later, but in the gradient mode of now."""

    def __init__(self, make: Callable[[], Tensor], device: torch.device) -> None:
        self._source: Callable[[], Tensor] | Tensor = make
        self._device, self._with_grad = device, torch.is_grad_enabled()

    def __call__(self) -> Tensor:
        if not isinstance(self._source, Tensor):
            with torch.set_grad_enabled(self._with_grad), torch.autocast(self._device.type, enabled=False):
                self._source = self._source()
        return self._source


class LazyLogits(Tensor):
    family: Family
    formula: Formula
    value: _Deferred

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return private.call_as_plain_tensor(func, *args, **kwargs)
        is_lazy = args and isinstance(args[0], LazyLogits) and not args[0].family.is_computed
        # A custom function gives its result a graph afterwards, which a lazy result would not know of.
        if is_lazy and not private.inside_custom_function():
            result = _without_computing(func, args[0], args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = with_real_logits((args, kwargs), getattr(func, "__name__", "an operation"))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = with_real_logits((args, kwargs or {}), str(func))
        return func(*args, **kwargs)


def with_real_logits(node: Any, use: str) -> Any:
    """``node`` with every lazy tensor in it computed."""
    lazy = {path: leaf for path, leaf in tree.leaves(node).items() if isinstance(leaf, LazyLogits)}
    for leaf in lazy.values():
        leaf.family.compute(use)
    return tree.replace(node, {path: leaf.value() for path, leaf in lazy.items()}) if lazy else node


class _Placeholder(torch.autograd.Function):
    """Gives lazy logits a place in the graph, for custom autograd functions, which skip ``__torch_function__``."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, *sources: Tensor | None) -> Tensor:
        ctx.formula = formula
        return private.tensor_without_storage(LazyLogits, formula.shape, formula.dtype, formula.hidden.device)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            formula = ctx.formula.detached(track=True)
            return None, *formula.gradients(formula.compute(), incoming)


def _without_computing(func: Any, lazy: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of ``func(lazy, ...)`` if it can be had without the full logits."""
    if func is F.cross_entropy:
        return lazy.family.head.loss(lazy.formula, *args, **kwargs)
    if func in (Tensor.argmax, torch.argmax):
        return _argmax(lazy, *args, **kwargs)
    formula = _next_formula(func, lazy.formula, args, kwargs)
    if formula is None:
        return None
    if func is Tensor.detach or not torch.is_grad_enabled():
        formula = formula.detached()
    source = lazy.value
    return lazy.family.add(formula, lambda: func(source(), *args, **kwargs))


def _next_formula(func: Any, formula: Formula, args: Any, kwargs: dict[str, Any]) -> Formula | None:
    hidden, classes_last = formula.hidden, formula.class_axis == formula.hidden.ndim - 1
    if func in _COPIES:
        return formula
    if func in _CASTS:
        cast = func(hidden.new_empty(0, dtype=formula.dtype), *args, **kwargs)
        is_lossless = cast.device == hidden.device and cast.dtype == torch.promote_types(formula.dtype, cast.dtype)
        return (
            replace(formula, dtype=cast.dtype) if is_lossless and cast.dtype in (formula.dtype, torch.float32) else None
        )
    if func in _RESHAPES and classes_last and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = func(torch.empty((), device="cpu").expand(formula.shape), *args, **kwargs).shape
        if shape[-1:] == formula.shape[-1:]:
            return replace(formula, hidden=hidden.reshape(*shape[:-1], hidden.shape[-1]), class_axis=len(shape) - 1)
    if func in _PERMUTATIONS:
        marked = torch.empty([2 if axis == formula.class_axis else 1 for axis in range(hidden.ndim)], device="cpu")
        class_axis = func(marked, *args, **kwargs).shape.index(2)
        return replace(formula, hidden=func(hidden, *args, **kwargs), class_axis=class_axis)
    if func is Tensor.__getitem__ and classes_last and _spares_last_axis(args[0], hidden.ndim):
        chosen = hidden[args[0]]
        return replace(formula, hidden=chosen, class_axis=chosen.ndim - 1)
    if not kwargs and (func in _TANH or (func in _SCALINGS and isinstance(args[0], int | float))):
        return replace(formula, pointwise=(*formula.pointwise, lambda logits: func(logits, *args)))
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


def _argmax(lazy: LazyLogits, dim: int | None = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    formula = lazy.formula
    if others or dim is None or dim % formula.hidden.ndim != formula.class_axis:
        return None
    rows = formula.detached().as_rows()
    best = torch.cat(
        [replace(rows, hidden=chunk).compute().argmax(1) for chunk in rows.hidden.split(lazy.family.head.chunk_tokens)]
    )
    best = best.view(formula.hidden.movedim(dim, -1).shape[:-1])
    return best.unsqueeze(dim) if keepdim else best
