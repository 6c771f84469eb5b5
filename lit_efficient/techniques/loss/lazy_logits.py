"""Logits that are not computed until something needs them.

The head returns a tensor that remembers the head's input. Reshaping it reshapes that input, and arithmetic on it is
noted. A loss, or anything else that leaves few values a position, is computed in chunks. Any other use computes the
real logits, with the autograd graph that they would have had.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import private, tree
from lit_efficient.techniques.loss.reductions import RANKINGS, Head, reduced
from lit_efficient.techniques.loss.staying_lazy import is_class_axis, next_term, spellings
from lit_efficient.techniques.loss.terms import Term

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_sparse")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.is_complex),
    *(torch.is_floating_point, torch.is_complex, torch.numel),
}
_UNBINDING, _SPLITTING, _DETACHING = spellings("unbind"), spellings("chunk", "split"), spellings("detach")


@dataclass(eq=False)
class Family:
    """The logits of one call of the head, and all lazy tensors made from them."""

    head: Head
    is_computed: bool = False
    members: list[weakref.ref["LazyLogits"]] = field(default_factory=list)

    def compute(self, use: str) -> None:
        """Compute all members in use, at once: one that stayed lazy would miss a later change in place."""
        alive = [lazy for member in self.members if (lazy := member()) is not None]
        if alive and not self.is_computed:
            self.is_computed = True
            self.head.note_computed(use)
            for lazy in alive:
                lazy.value()


def lazy_tensor(families: list[Family], term: Term, make: Callable[[], Tensor]) -> "LazyLogits":
    """``make`` computes the tensor as the user's code would have, so that views share memory as they should."""
    lazy: LazyLogits = _Placeholder.apply(term, *term.tensors)
    lazy.families, lazy.term, lazy.value = families, term, _Deferred(make, lazy.device)
    for family in families:
        family.members.append(weakref.ref(lazy))
    return lazy


class _Deferred:
    """Calls a function once, later, but in the gradient mode and the autocast of now."""

    def __init__(self, make: Callable[[], Tensor], device: torch.device) -> None:
        self._source: Callable[[], Tensor] | Tensor = make
        self._with_grad, kind = torch.is_grad_enabled(), device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def __call__(self) -> Tensor:
        if not isinstance(self._source, Tensor):
            with torch.set_grad_enabled(self._with_grad), torch.autocast(*self._autocast):
                self._source = self._source()
        return self._source


class LazyLogits(Tensor):
    families: list[Family]
    """Several if it is made from several heads, as a student's and a teacher's."""
    term: Term
    value: _Deferred

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return private.call_as_plain_tensor(func, *args, **kwargs)
        # A custom function gives its result a graph afterwards, which a lazy result would not know of.
        if not private.inside_custom_function() and (result := _without_computing(func, args, kwargs)) is not None:
            return result
        args, kwargs = with_real_logits((args, kwargs), getattr(func, "__name__", "an operation"))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = with_real_logits((args, kwargs or {}), str(func))
        return func(*args, **kwargs)


def with_real_logits(node: Any, use: str) -> Any:
    """``node`` with every lazy tensor in it computed."""
    lazy = _lazy_in(node)
    for family in (family for leaf in lazy.values() for family in leaf.families):
        family.compute(use)
    return tree.replace(node, {path: leaf.value() for path, leaf in lazy.items()}) if lazy else node


def _lazy_in(node: Any) -> dict[tree.Path, LazyLogits]:
    return {path: leaf for path, leaf in tree.leaves(node).items() if isinstance(leaf, LazyLogits)}


class _Placeholder(torch.autograd.Function):
    """Gives lazy logits a place in the graph, for custom autograd functions, which skip ``__torch_function__``."""

    @staticmethod
    def forward(ctx: Any, term: Term, *sources: Tensor) -> Tensor:
        ctx.term = term
        return private.tensor_without_storage(LazyLogits, term.shape, term.dtype, term.rows[0].device)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            term = ctx.term.detached(track=True)
            return None, *term.gradients(term.compute(), incoming)


def _without_computing(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of the call, if it can be had without the full logits."""
    found = _lazy_in((args, kwargs))
    lazy = {path: each for path, each in found.items() if not any(family.is_computed for family in each.families)}
    if not lazy:
        return None
    if func in _UNBINDING | _SPLITTING and args and isinstance(args[0], LazyLogits):
        return _parts(func, args[0], args[1:], kwargs)
    real = {path: with_real_logits(each, "an operation") for path, each in found.items() if path not in lazy}
    families = list(dict.fromkeys(family for each in lazy.values() for family in each.families))
    if any(family.is_computed for family in families):
        return None
    call = tree.replace((args, kwargs), real | {path: each.term for path, each in lazy.items()})
    if (result := reduced(families[0].head, func, *call)) is not None:
        for family in families if func not in RANKINGS else ():
            family.head.reached_loss = True
        return result
    if (term := next_term(func, *call)) is None:
        return None
    term = term.detached() if func in _DETACHING or not torch.is_grad_enabled() else term
    others = tree.leaves((args[1:], kwargs)).values()
    if func is not Tensor.__getitem__ and (
        not isinstance(args[0], LazyLogits) or any(isinstance(each, Tensor) for each in others)
    ):
        return lazy_tensor(families, term, term.compute)  # no view, and from its own copies of the other operands
    source, rest = args[0].value, args[1:]
    return lazy_tensor(families, term, lambda: func(source(), *rest, **kwargs))


def _parts(func: Any, lazy: LazyLogits, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
    at = int(func in _SPLITTING)
    dim = args[at] if len(args) > at else kwargs.get("dim", 0)
    if is_class_axis(lazy.term, dim) or not lazy.term.has_classes_last:
        return None
    parts, before = (
        func(torch.empty((), device="cpu").expand(lazy.shape), *args, **kwargs),
        (slice(None),) * (dim % lazy.ndim),
    )
    if func in _UNBINDING:
        return tuple(lazy[(*before, index)] for index in range(len(parts)))
    stops = list(accumulate(part.shape[dim] for part in parts))
    return tuple(lazy[(*before, slice(start, stop))] for start, stop in zip([0, *stops], stops, strict=False))
