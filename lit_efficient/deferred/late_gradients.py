"""Serves a step that asks for the gradient of a deferred tensor which a loss has used already.

That gradient arrives at the rows and not at the whole tensor. It is zero for the padding, since the loss provably did
not need that. So a hook, ``retain_grad`` and ``autograd.grad`` are moved to the rows. Logits that were never computed
have no gradient to show, and there the step gets an error.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lit_efficient.deferred.recipe import refusal
from lit_efficient.deferred.terms import Term

if TYPE_CHECKING:
    from lit_efficient.deferred.tensor import Deferred

WATCHING = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_USE = "a hook or `autograd.grad`"


def cause_of(tensor: "Deferred") -> str:
    return "ChunkedLoss" if isinstance(tensor.contents.rows, Term) else "SequencePacking"


def watch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes the call, or gives ``NotImplemented`` if the whole tensor will see all of the gradient anyway."""
    if func in (Tensor.register_hook, Tensor.retain_grad):
        if not _is_used(args[0]):
            return NotImplemented
        rows, whole = _rows_of(args[0]), args[0].whole(_USE)
        hook = partial(_retain, whole) if func is Tensor.retain_grad else kwargs.get("hook") or args[1]
        handle = rows.register_hook(partial(_on_rows, args[0].contents, hook))
        return None if func is Tensor.retain_grad else handle
    inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs") or ()
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    used = [_is_used(each) for each in inputs]
    if not any(used):
        return NotImplemented
    if func is not torch.autograd.grad or any(
        each.contents.is_computed for each, late in zip(inputs, used, strict=True) if late
    ):
        raise _too_late(inputs[used.index(True)])
    found = func(args[0], [_rows_of(each) if late else each for each, late in zip(inputs, used, strict=True)], **kwargs)
    return tuple(
        each.contents.as_tensor(each.contents.laid_out(gradient), each.like)
        if late and gradient is not None
        else gradient
        for each, late, gradient in zip(inputs, used, found, strict=True)
    )


def _is_used(tensor: Any) -> bool:
    values = vars(tensor).get("contents") if isinstance(tensor, Tensor) else None
    return values is not None and (values.was_used or values.was_passed_by) and tensor.requires_grad


def _rows_of(tensor: "Deferred") -> Tensor:
    values = tensor.contents
    is_served = tensor.like is values.like and not values.was_passed_by and not values.version[1]
    if not (is_served and isinstance(values.rows, Tensor)):
        raise _too_late(tensor)
    values.tell_sources(_USE)
    values.refuse_gradients_of_padding()
    return values.rows


def _too_late(tensor: "Deferred") -> Exception:
    return refusal("it asks for the gradient of a tensor that a loss has used already", cause_of(tensor))


def _on_rows(values: Any, hook: Callable[[Tensor], Tensor | None], gradient: Tensor) -> Tensor | None:
    changed = hook(values.as_tensor(values.laid_out(gradient), values.like))
    if changed is None:
        return None
    buffer = values.as_buffer(changed)
    if buffer[values.in_memory.padding_on_device].any():
        raise refusal("a hook gives the padding a gradient")
    return values.rows_of(buffer)


def _retain(whole: Tensor, gradient: Tensor) -> None:
    whole.retain_grad()
    whole.grad = gradient if whole.grad is None else whole.grad + gradient
