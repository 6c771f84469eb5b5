"""The one place where techniques learn that a step begins and ends.

``Steps`` wraps the strategy's four steps once for a run. It calls the user's step exactly once, inside the wrappers
that techniques have added, and publishes it in ``running`` for the code in front of the layers.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.order import Stage

TRAINING = "training_step"
STEPS = (TRAINING, "validation_step", "test_step", "predict_step")


class Room:
    """The memory that a step may fill with activations. Techniques ask it before they allocate much.

    This base class counts and frees nothing. A step that may not fit gets a ``CountedRoom`` instead.
    """

    freed_for_backward = 0.0
    """The bytes of the last step's gradients, which Lightning clears between forward and backward."""

    def __init__(self, total: float = math.inf) -> None:
        self.total = total

    @property
    def free(self) -> float:
        return self.total

    def make(self, size: float) -> None:
        """Free what it takes for ``size`` more bytes, if anything can be freed."""

    def reserve_for_backward(self, size: float) -> None:
        """Keep ``size`` bytes free at the end of the forward pass."""


@dataclass(eq=False, slots=True)
class Step:
    """One call of ``training_step`` or of another of ``STEPS``. Handlers find the current one in ``running[-1]``."""

    module: LightningModule
    hook: str
    batch: Any
    real_share: Callable[[], float] = lambda: 1.0
    """Gives the share of the batch's positions that its blocks compute, which is less than all if they are packed."""
    room: Room = Room()  # noqa: RUF009


Wrapper = Callable[[Step, Callable[[], Any]], Any]
"""A wrapper gets the step and the function that runs it. It calls that function once, and returns its output."""

running: list[Step] = []


class Steps:
    """Holds the wrappers that techniques have put around a run's steps, and calls the user's step inside them."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._wrappers: list[tuple[Stage, Wrapper]] = []

    def attach(self, strategy: Strategy, attachments: Attachments) -> None:
        for hook in STEPS:
            attachments.wrap(strategy, hook, partial(self._run, hook))

    def add(self, attachments: Attachments, stage: Stage, wrapper: Wrapper) -> None:
        """The wrapper of an earlier stage goes around that of a later one."""
        self._wrappers.append((stage, wrapper))
        self._wrappers.sort(key=lambda each: each[0], reverse=True)
        attachments.callback(self._wrappers.remove, (stage, wrapper))

    def _run(self, hook: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step, call = Step(self._module, hook, args[0] if args else None), partial(original, *args, **kwargs)
        for _, wrapper in self._wrappers:
            call = partial(wrapper, step, call)
        running.append(step)
        try:
            return call()
        finally:
            running.pop()


def loss_of(output: Any) -> Tensor | None:
    """The loss in what ``training_step`` returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not isinstance(loss, Tensor):
        raise SettingsError(
            "`training_step` must return a tensor, a dict with a tensor under 'loss', or None to skip the step."
        )
    return loss


def index_arguments(step: Callable[..., Any]) -> tuple[int, ...]:
    """What Lightning passes to one of the module's steps after the first batch: its index, if the step takes one."""
    return (0,) if is_param_in_hook_signature(step, "batch_idx", min_args=2) else ()


def takes_batches(module: LightningModule, hook: str) -> bool:
    """False for a step that takes ``dataloader_iter``, and so fetches its batches itself."""
    step = getattr(module, hook, None)
    return step is not None and "dataloader_iter" not in inspect.signature(step).parameters
