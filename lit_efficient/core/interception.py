"""Puts a function in front of a layer's ``forward``, without changing its class, its keys or its hooks."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from lit_efficient.core.ambient import Context
from lit_efficient.core.attach import Attachments
from lit_efficient.core.order import Stage

Forward = Callable[..., Any]
Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the ``forward`` that it stands in front of, and the arguments of the call."""

# Where a transformers layer keeps the function that checkpoints it.
OWN_CHECKPOINT = "_gradient_checkpointing_func"
_CHECKPOINTING_LAYER = "GradientCheckpointingLayer"


@dataclass(frozen=True)
class _Interception:
    handlers: dict[Stage, Handler]
    original: Forward
    was_a_method: bool


def _hand_over(handler: Handler, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return handler(forward, args, kwargs)


def _interception_of(layer: nn.Module) -> _Interception | None:
    forward = vars(layer).get("forward")
    return getattr(forward, "interception", None) if getattr(forward, "owner", None) is layer else None


def handlers_of(layer: nn.Module) -> dict[Stage, Handler]:
    found = _interception_of(layer)
    return {} if found is None else found.handlers


def intercept(attachments: Attachments, layer: nn.Module, stage: Stage, handler: Handler) -> None:
    """The handler of an earlier stage gets the call first, whichever was attached first."""
    earlier = _interception_of(layer) or _Interception({}, layer.forward, "forward" not in vars(layer))
    handlers, call = earlier.handlers | {stage: handler}, earlier.original
    for each in sorted(handlers, reverse=True):
        call = partial(_hand_over, handlers[each], call)

    # A method, which the compiler guards by its code. Any other new object would have it compile again at every step.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if self is layer else type(self).forward(self, *args, **kwargs)  # on a copy

    interception = _Interception(handlers, earlier.original, earlier.was_a_method)
    vars(forward).update(interception=interception, owner=layer, __wrapped__=type(layer).forward)
    attachments.set(layer, "forward", MethodType(forward, layer))


def step_aside(attachments: Attachments, layer: nn.Module, stage: Stage) -> None:
    """Take the handler of ``stage`` away from ``layer``, if it is the only one, until the attachments close."""
    found = _interception_of(layer)
    if found is not None and list(found.handlers) == [stage]:
        attachments.set(layer, "forward", found.original)
        if found.was_a_method:  # the compiler tells a method of the class from one on the instance
            del vars(layer)["forward"]


def checkpoints_itself(layer: nn.Module) -> bool:
    """Whether transformers' gradient checkpointing is switched on in ``layer``."""
    return vars(layer).get("gradient_checkpointing") is True and OWN_CHECKPOINT in vars(layer)


def checkpoints_whole_call(layer: nn.Module) -> bool:
    """The models around such layers have the same switch, but checkpoint only parts of themselves, or nothing."""
    return checkpoints_itself(layer) and any(base.__name__ == _CHECKPOINTING_LAYER for base in type(layer).__mro__)


def checkpoints_in_forward(layer: nn.Module) -> bool:
    """Older transformers checkpoints in ``__call__``, and so before an intercepted ``forward`` is reached."""
    return checkpoints_whole_call(layer) and type(layer).__call__ is nn.Module.__call__


def is_cache(value: Any) -> bool:
    """Whether an argument of a layer is a key-value cache of transformers."""
    utilities = sys.modules.get("transformers.cache_utils")
    return utilities is not None and isinstance(value, utilities.Cache)


def no_checkpoint(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's own checkpointing. Its flag stays on, as that also decides what the model caches."""
    return function(*args, **kwargs)


def checkpoint_within(context: Context, checkpoint: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a layer's own checkpointing, whose second run would else lack the context of the first."""

    def in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return checkpoint(in_context, *args, **kwargs)
