"""``EfficientMixin``, through which a module declares its own techniques."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lit_efficient.compat import packages
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.technique import Technique, callbacks_of, is_covered
from lit_efficient.techniques.experts import converting
from lit_efficient.techniques.lora import frozen

Method = TypeVar("Method", bound=Callable[..., Any])


def _placeholder(method: Method) -> Method:
    method.is_placeholder = True  # type: ignore[attr-defined]
    return method


class EfficientMixin:
    """Lets a ``LightningModule`` declare its techniques in its class, before or after it among the bases.

    With it, ``load_from_checkpoint`` also rebuilds the experts of a checkpoint that ``MixtureOfExperts`` trained.

    Example::

        class Model(EfficientMixin, LightningModule):
            def configure_efficiency(self):
                return [MicroBatching(size=8), ChunkedLoss()]
    """

    def configure_efficiency(self) -> Callback | Sequence[Callback] | None:
        """Return the callbacks to train with. One of the same class in the Trainer's ``callbacks`` wins."""
        return None

    @_placeholder
    def efficient_loss_weight(self, batch: Any) -> float | Tensor:
        """Return the denominator of the loss of a micro-batch. Without this method it is inferred."""
        raise NotImplementedError

    @_placeholder
    def efficient_split_batch(self, batch: Any, size: int) -> Sequence[Any]:
        """Return ``batch`` as consecutive batches of at most ``size`` rows. Without this, its parts are sliced."""
        raise NotImplementedError

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Overriding `configure_callbacks` here would lose to a base listed earlier, and to the user's own.
        super().__init_subclass__(**kwargs)
        configure_callbacks = getattr(cls, "configure_callbacks", None)
        if configure_callbacks is not None and not hasattr(configure_callbacks, "adds_techniques"):
            cls.configure_callbacks = _adding_techniques(configure_callbacks)  # type: ignore[attr-defined]
        load_state_dict = getattr(cls, "load_state_dict", None)
        if load_state_dict is not None and not hasattr(load_state_dict, "adds_experts"):
            cls.load_state_dict = _adding_experts(load_state_dict)  # type: ignore[attr-defined]


def _adding_experts(load_state_dict: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load_state_dict)
    def with_experts(module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if frozen.NOTICE in state_dict:
            raise SettingsError(frozen.NOTICE)
        mixture = converting.mixture_of(state_dict)
        if mixture is not None and not converting.routers_in(module):
            if _is_being_fitted(module):  # it would train without the balancing loss
                raise SettingsError(f"The checkpoint has {mixture}. To resume it, list `MixtureOfExperts` again.")
            converting.convert(module, mixture)
        return load_state_dict(module, state_dict, *args, **kwargs)

    with_experts.adds_experts = True  # type: ignore[attr-defined]
    return with_experts


def _adding_techniques(configure_callbacks: Callable[[Any], Any]) -> Callable[[Any], list[Callback]]:
    @wraps(configure_callbacks)
    def with_techniques(module: Any) -> list[Callback]:
        callbacks = _as_list(configure_callbacks(module))
        trainer = _trainer_of(module)
        given = [] if trainer is None else callbacks_of(trainer)
        listed = [each for each in given if getattr(each, "_origin", "user") == "user"]
        for callback in _as_list(module.configure_efficiency()):
            if not packages.is_a(callback, Callback):
                raise SettingsError(
                    f"`configure_efficiency` must return callbacks, such as `[MicroBatching()]`, not {callback!r}."
                )
            others = [each for each in (*listed, *callbacks) if each is not callback]
            is_replaced = (
                is_covered(callback, others) if isinstance(callback, Technique) else type(callback) in map(type, others)
            )
            if not is_replaced and callback not in callbacks:
                if isinstance(callback, Technique):
                    callback._origin = "module"
                callbacks.append(callback)
        return callbacks

    with_techniques.adds_techniques = True  # type: ignore[attr-defined]
    return with_techniques


def _as_list(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, Sequence) else [] if callbacks is None else [callbacks]


def _is_being_fitted(module: Any) -> bool:
    trainer = _trainer_of(module)
    return trainer is not None and trainer.state.fn == TrainerFn.FITTING and not trainer.state.stopped


def _trainer_of(module: Any) -> Trainer | None:
    try:
        return module.trainer
    except RuntimeError:  # not attached to one
        return None
