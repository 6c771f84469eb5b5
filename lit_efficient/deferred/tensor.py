"""The deferred tensor: a tensor subclass of the plain shape, which sends each operation to a rule or computes itself.

It is a real node of the autograd graph, so a use that passes ``__torch_function__`` by, as a custom autograd function
or ``torch.func`` does, gets the right values and gradients too.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import ambient, tree
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import DeferredError
from lit_efficient.deferred import late_gradients
from lit_efficient.deferred.index import Index
from lit_efficient.deferred.recipe import Call, Held, Recipe, View, gradients_of, refusal, view_of
from lit_efficient.deferred.terms import Rows, Term
from lit_efficient.deferred.values import Values

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""A rule gets a torch function and its arguments, and returns the result, or ``None`` if it needs a whole tensor."""

AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[Any, Rule] = {}
_PROPERTIES = ["shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_mps", "is_meta"]
_PROPERTIES += ["is_sparse", "is_nested", "is_quantized", "itemsize", "nbytes"]
_FACTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.stride, Tensor.is_contiguous, Tensor.element_size),
    *(Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point, torch.is_complex, torch.numel),
}


def spellings(*names: str) -> set[Any]:
    """The methods, operators and functions of these names."""
    owners = ((Tensor, "{}"), (Tensor, "__{}__"), (Tensor, "__r{}__"), (torch, "{}"), (F, "{}"))
    found = (getattr(owner, form.format(name), None) for name in names for owner, form in owners)
    return {each for each in found if callable(each) and not isinstance(each, type)}


def rule(functions: Iterable[Any]) -> Callable[[AnyRule], AnyRule]:
    """A decorator that makes a function the rule for these torch functions."""

    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(functions, function))
        return function

    return register


class Deferred(Tensor):
    """A tensor that has the full shape but no memory of its own, and computes only what the step reads.

    It is a view of ``contents``, which it shares with its other views. ``like`` is a meta tensor with its shape,
    strides and offset. A "row" in this package is the features of one token, not a row of the batch.
    """

    contents: Values
    like: Tensor
    is_detached: bool
    _tokens: tuple[int, Index, int | None, slice | None]
    _whole: Tensor | None = None
    _node: tuple[tuple[int, int], int]
    """The version of ``contents`` that its autograd node stands for, and the tensor's own version at that time."""

    @property
    def tokens(self) -> tuple[Index, int | None, slice | None]:
        """Its index, the axis of its features counted from the end, and the part of each row that it shows."""
        if self._tokens[0] != self.contents.writes:
            found = tokens_in(self.contents, self.like)
            assert found is not None
            self._tokens = (self.contents.writes, *found)
        return self._tokens[1:]

    @property
    def has_plain_rows(self) -> bool:
        """Whether a layer can work on its real tokens alone, here and now."""
        values = self.contents
        return isinstance(values.rows, Tensor) and not values.is_computed and values.may_stay_deferred

    def rows(self, index: Index | None = None) -> Rows:
        """The (tokens, features) of the tokens that it holds, or of those that ``index`` picks among them."""
        own, _, columns = self.tokens
        index, rows = index or own, self.contents.current_rows()
        if columns is not None:
            rows = rows.narrowed(columns) if isinstance(rows, Term) else rows[:, columns]
        if not (index.is_in_order and len(index.known) == len(rows)):
            rows = selected(rows, index.rows_on_device)
        return rows.detach() if self.is_detached or not torch.is_grad_enabled() else rows

    def operand(self) -> View | Held:
        """Return what stands for this tensor among the arguments of a recipe."""
        if self.contents.is_computed:
            return Held(self.whole(""))
        return View(self.contents.current_recipe(), self.like, self.is_detached)

    def whole(self, use: str) -> Tensor:
        """Compute and return the plain tensor. ``use`` names the operation that needs it, for the report."""
        buffer = self.contents.compute(use)
        if self._whole is None:
            with self.contents.recipe.modes.entered(), torch.set_grad_enabled(not buffer.is_inference()):
                self._whole = self.contents.as_tensor(buffer.detach() if self.is_detached else buffer, self.like)
        return self._whole

    def reconnect(self, source: Tensor | None, own: Tensor) -> None:
        """After a change in place, point its autograd node at ``source``, which is laid out in memory like ``own``."""
        if self._node[0] == self.contents.version:
            return
        if source is not None and source.requires_grad and not self.is_detached and torch.is_grad_enabled():
            private.call_as_plain_tensor(Tensor.detach_, self)
            private.call_as_plain_tensor(_Node.apply, self.like, own, self.contents.device, source, self)
        self._node = self.contents.version, private.call_as_plain_tensor(private.version, self)

    @classmethod
    @private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTS and args and type(args[0]) is Deferred and args[0]._whole is None:
            return private.call_as_plain_tensor(func, *args, **kwargs)
        if private.is_transformed():
            return _past_the_rules(func, args, kwargs)
        found: list[Deferred] = tree.found_in((args, kwargs), Deferred)
        waiting = [each for each in found if not each.contents.is_computed]
        if func in RULES and waiting and "out" not in kwargs and not ambient.checks:
            if len(waiting) < len(found):
                args, kwargs = tree.mapped(_unless_waiting, (args, kwargs), Deferred)
            if all([each.contents.may_stay_deferred for each in waiting]):  # noqa: C419
                try:
                    if (result := RULES[func](func, args, kwargs)) is not None:
                        return result
                except Exception as error:  # if the call itself is at fault, torch raises its own error below
                    if is_out_of_memory(error) or isinstance(error, DeferredError):
                        raise
        if (
            func in late_gradients.WATCHING
            and (result := late_gradients.watch(func, args, kwargs)) is not NotImplemented
        ):
            return result
        return _on_whole_tensors(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[0] if func is torch.ops.aten.detach_.default else _past_the_rules(func, args, kwargs or {})


def deferred(rows: Rows | None, index: Index | None, axis: int | None, recipe: Recipe, device: torch.device) -> Tensor:
    """Make a deferred tensor from its rows and recipe, or a plain one if the rows are computed and complete."""
    values = Values(rows, index, recipe, device)
    if isinstance(rows, Tensor) and index is not None and not index.has_padding:
        values.is_computed = True
        return values.as_tensor(values.expose(), values.like)
    if torch.is_grad_enabled() and (rows is None or rows.requires_grad):
        recipe.connect()
    return view(values, values.like, (index, axis if values.width > 1 else None, None))


def view(values: Values, like: Tensor, tokens: Any, *, is_detached: bool = False) -> Deferred:
    source = values.recipe.handle if values.buffer is None else values.current_recipe().handle
    if source is not None and not is_detached:
        made = _Node.apply(like, values.like, values.device, source, None)
    else:
        made = private.tensor_without_storage(Deferred, like, values.device)
    made.__dict__.update(
        contents=values, like=like, is_detached=is_detached, _tokens=(values.writes, *tokens), _node=(values.version, 0)
    )
    return made


def tokens_in(values: Values, like: Tensor) -> tuple[Index, int | None, slice | None] | None:
    """Work out ``Deferred.tokens`` for a view from its strides. ``None`` if an axis mixes tokens with features."""
    width, sizes = values.width, list(like.shape)
    strides = [stride * (size > 1) for size, stride in zip(sizes, like.stride(), strict=True)]
    first_token, first_column = divmod(int(like.storage_offset()), width)
    axes = [at for at, stride in enumerate(strides) if stride % width]
    count, step = (sizes[axes[0]], strides[axes[0]]) if axes else (1, 1)
    columns = slice(first_column, first_column + (count - 1) * step + 1, step)
    if len(axes) > 1 or columns.stop > width or not like.numel() or not like.ndim:
        return None
    for at in axes:
        sizes[at] = 1
    flat = values.in_memory.rows[first_token:]
    rows = np.lib.stride_tricks.as_strided(flat, sizes, [stride // width * flat.itemsize for stride in strides])
    return Index(rows, values.device), axes[0] - like.ndim if axes else None, None if count == width else columns


def selected(rows: Rows, which: Tensor) -> Rows:
    if isinstance(rows, Tensor):
        return rows.index_select(0, which)
    return rows.changed(lambda each: each.index_select(0, which))


def call_of(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Call:
    """Record a call for a recipe, with each tensor replaced by a ``View`` or a ``Held``."""
    arguments = tree.mapped(lambda each: each.operand() if type(each) is Deferred else Held(each), (args, kwargs))
    return Call(func, arguments, device)


def plain(node: Any, use: str) -> Any:
    """``node`` with each deferred tensor in it computed."""
    found = {path: leaf.whole(use) for path, leaf in tree.leaves(node).items() if type(leaf) is Deferred}
    return tree.replace(node, found) if found else node


def _unless_waiting(tensor: Deferred) -> Tensor:
    return tensor.whole("") if tensor.contents.is_computed else tensor


def _on_whole_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = [each for each in tree.leaves((args, kwargs)).values() if type(each) is Deferred]
    if not found:  # it hides where only torch itself finds it
        return private.call_as_plain_tensor(func, *args, **kwargs)
    if any(each._node[1] != private.call_as_plain_tensor(private.version, each) for each in found):
        raise refusal("an autograd function has changed a layer's result in place", late_gradients.cause_of(found[0]))
    args, kwargs = plain((args, kwargs), _name_of(func))
    result = func(*args, **kwargs)
    for each in found:
        each.reconnect(each._whole, each.like)
    return result


def _past_the_rules(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation that has bypassed the rules, as in a custom autograd function, on the whole tensors."""
    found = [each for each in tree.leaves((args, kwargs)).values() if type(each) is Deferred]
    for each in found:
        is_trained = each.whole(_name_of(func)).requires_grad
        if is_trained and each._node[0] != each.contents.version and not private.in_backward():
            what = "an autograd function or a transform gets a tensor that was changed in place through another view"
            raise refusal(what, late_gradients.cause_of(each))
        each.contents.was_passed_by |= is_trained
    if not found:
        return private.call_as_plain_tensor(func, *args, **kwargs)
    args, kwargs = plain((args, kwargs), "")
    return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    name = getattr(getattr(func, "__self__", func), "__name__", "") if func.__name__ == "__get__" else func.__name__
    return f"`{name}`"


class _Node(torch.autograd.Function):
    """Gives a deferred tensor, or the existing ``target``, its place in the graph: as a view of ``source``."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, own: Tensor, device: torch.device, source: Tensor, target: Any) -> Tensor:
        ctx.like, ctx.own = like, own
        if target is None:
            return private.tensor_without_storage(Deferred, like, device)
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.like is not ctx.own:
            with torch.enable_grad():
                source = gradient.new_zeros(ctx.own.shape).requires_grad_()
                seen = view_of(source, ctx.own, ctx.like)
            gradient = gradients_of(seen, [source], gradient)[0]  # type: ignore[assignment]
        return None, None, None, gradient, None
