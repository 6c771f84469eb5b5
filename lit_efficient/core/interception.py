"""Puts a function in front of a layer's ``forward``, without changing its class, its keys or its hooks.

Every technique that acts on layers comes through here. A handler is bound once, and stays until the run ends.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, steps
from lit_efficient.core.ambient import Context
from lit_efficient.core.order import Stage

Forward = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""A handler gets the next ``forward`` and the call's ``args`` and ``kwargs``, and returns the layer's output."""

# Where a transformers layer keeps the function that checkpoints it.
OWN_CHECKPOINT = "_gradient_checkpointing_func"
_CHECKPOINTING_LAYER = "GradientCheckpointingLayer"


class _Interception:
    """Replaces one layer's ``forward`` with a chain of handlers, and restores it when the last is removed."""

    def __init__(self, layer: nn.Module) -> None:
        self.original = self.call = layer.forward
        self._links: dict[Stage, Forward] = {}
        self._attachments = Attachments()

        # A method, which the compiler guards by its code, and which a copy of the layer binds to itself.
        def forward(own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs) if own is layer else type(own).forward(own, *args, **kwargs)

        vars(forward).update(interception=self, owner=layer, __wrapped__=type(layer).forward)
        self._attachments.set(layer, "forward", MethodType(forward, layer))

    def set(self, stage: Stage, link: Forward | None) -> None:
        self._links = {each: own for each, own in (self._links | {stage: link}).items() if own is not None}
        self.call = self.original
        for each in sorted(self._links, reverse=True):
            self.call = partial(self._links[each], self.call)
        if not self._links:
            self._attachments.close()


def intercept(
    attachments: Attachments, layer: nn.Module, stage: Stage, handler: Handler, *, always: bool = False
) -> None:
    """Put ``handler`` in front of ``layer`` until ``attachments`` close. An earlier stage gets the call first.

    The handler acts only on eager calls in a step or its backward. With ``always`` it also gets those between steps, in
    a check, and in code that is being compiled.
    """
    interception = _interception_of(layer) or _Interception(layer)
    link = partial(_always, handler) if always else partial(_in_steps, private.never_compiled(partial(handler)))
    interception.set(stage, link)
    attachments.callback(interception.set, stage, None)


def _always(handler: Handler, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return handler(forward, args, kwargs)


def _in_steps(handler: Handler, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or ambient.checks or not (steps.running or private.in_backward()):
        return forward(*args, **kwargs)
    return handler(forward, args, kwargs)


def _interception_of(layer: nn.Module) -> _Interception | None:
    forward = vars(layer).get("forward")
    return getattr(forward, "interception", None) if getattr(forward, "owner", None) is layer else None


def own_forward(layer: nn.Module) -> Forward:
    """The layer's ``forward`` with no handler in front of it."""
    found = _interception_of(layer)
    return layer.forward if found is None else found.original


def has_own_forward(layer: nn.Module) -> bool:
    """Whether someone else has given this one instance a ``forward``."""
    return getattr(own_forward(layer), "__func__", None) is not type(layer).forward


def checkpoints_itself(layer: nn.Module) -> bool:
    """Whether transformers' gradient checkpointing is switched on in ``layer``."""
    return vars(layer).get("gradient_checkpointing") is True and OWN_CHECKPOINT in vars(layer)


def checkpoints_whole_call(layer: nn.Module) -> bool:
    """Whether transformers checkpoints the layer's whole call. Whole models have the same flag, but never do that."""
    return checkpoints_itself(layer) and any(base.__name__ == _CHECKPOINTING_LAYER for base in type(layer).__mro__)


def checkpoints_in_forward(layer: nn.Module) -> bool:
    """Whether that checkpoint is inside ``forward``. Older transformers has it in ``__call__``, before our handlers."""
    return checkpoints_whole_call(layer) and type(layer).__call__ is nn.Module.__call__


def is_cache(value: Any) -> bool:
    """Whether an argument of a layer is a key-value cache of transformers."""
    return bool(caches_in((value,), {}))


def caches_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[tuple[Any, ...], Any]:
    """The key-value caches of transformers among a call's arguments, by their paths in ``(args, kwargs)``."""
    kind, sides = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()), (enumerate(args), kwargs.items())
    return {(side, key): each for side, items in enumerate(sides) for key, each in items if isinstance(each, kind)}


def no_checkpoint(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's own checkpointing. Its flag stays on, as that also decides what the model caches."""
    return function(*args, **kwargs)


def checkpoint_within(context: Context, checkpoint: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer's own checkpointing so that its recomputation runs inside ``context`` too."""

    def in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return checkpoint(in_context, *args, **kwargs)
