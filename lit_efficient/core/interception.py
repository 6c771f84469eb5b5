"""Puts a function in front of a layer's ``forward``, without changing its class, its keys or its hooks."""

from collections.abc import Callable
from typing import Any

from torch import nn

from lit_efficient.core.attach import Attachments

Forward = Callable[..., Any]
Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the ``forward`` that it stands in front of, and the arguments of the call."""

# Where a transformers layer keeps the function that checkpoints it.
OWN_CHECKPOINT = "_gradient_checkpointing_func"
_CHECKPOINTING_LAYER = "GradientCheckpointingLayer"


class _Intercepted:
    def __init__(self, layer: nn.Module, handler: Handler) -> None:
        self._layer, self.handler = layer, handler
        self.was_a_method = "forward" not in vars(layer)
        self.__wrapped__ = layer.forward  # the name by which `inspect.signature` finds it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the layer gets its own plain method.
        return getattr, (self._layer, "forward")


def intercept(attachments: Attachments, layer: nn.Module, handler: Handler) -> None:
    attachments.set(layer, "forward", _Intercepted(layer, handler))


def step_aside(attachments: Attachments, layer: nn.Module, handler: Handler) -> None:
    """Take ``handler`` away from ``layer`` until the attachments close."""
    forward = vars(layer).get("forward")
    if isinstance(forward, _Intercepted) and forward.handler == handler:
        attachments.set(layer, "forward", forward.__wrapped__)
        if forward.was_a_method:  # the compiler tells a method of the class from one on the instance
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


def no_checkpoint(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's own checkpointing. Its flag stays on, as that also decides what the model caches."""
    return function(*args, **kwargs)
