"""``ChannelsLast``."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.core import log, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import Layers, describe
from lit_efficient.core.errors import RedoError
from lit_efficient.core.interception import Forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching.check import Replay
from lit_efficient.techniques.batching.loops import Retrying, TrainingLoop
from lit_efficient.techniques.batching.sampling import unlike_rows
from lit_efficient.core.steps import index_arguments
from lit_efficient.techniques.batching.trial import CommunicatesError

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NEEDS_THE_USUAL_LAYOUT = ("view size is not compatible", "contiguous")


def convolutions_in(module: nn.Module) -> Layers:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _CONVOLUTIONS)}


class ChannelsLast(Technique):
    """Runs convolutions, and so the layers after them, on images whose channels lie side by side in memory.

    Only activations change their layout, so weights, gradients, optimizer state and checkpoints keep theirs. It applies
    to training steps. If the model cannot take the layout, as with some calls of ``view``, it switches itself off.

    Example::

        Trainer(callbacks=[ChannelsLast()])
    """

    _stage = Stage.LAYOUT

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        return [Retrying()]

    @override
    def _apply(self, run: Run) -> Report:
        steps = _Steps(convolutions_in(run.module))
        run.attachments.wrap(run.trainer.strategy, "training_step", steps.step)
        run.attachments.wrap(run.trainer.precision_plugin, "backward", steps.guarded)
        if self._origin != "strategy":  # the planner compares gradients by itself
            run.attachments.wrap(run.trainer.strategy, "on_train_batch_start", partial(steps.check_first, run))
        return partial(self._report, steps)

    def _report(self, steps: "_Steps") -> list[tuple[str, str]]:
        if (obstacle := steps.obstacle or (None if steps.has_acted else "no 2-D or 3-D convolution ran")) is not None:
            self._warn_no_effect(obstacle)
            return [("layout", f"unchanged: {obstacle}")]
        return [Applied(describe(steps.layers), "; ".join(["channels-last", *filter(None, [steps.checked])]))]


class _Steps:
    def __init__(self, layers: Layers) -> None:
        self.layers, self.has_acted = layers, False
        self.obstacle: str | None = None
        self.checked: str | None = None
        self._is_on = True

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.obstacle is not None or not self._is_on:
            return step(*args, **kwargs)
        with Attachments() as attachments:
            for layer in self.layers.values():
                intercept(attachments, layer, Stage.LAYOUT, _convolve)
            self.has_acted = bool(self.layers)
            output = self.guarded(step, *args, **kwargs)
        images = {path: each for path, each in tree.leaves(output).items() if type(each) is Tensor and each.ndim > 3}
        return tree.replace(output, {path: each.contiguous() for path, each in images.items()})

    def guarded(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return work(*args, **kwargs)
        except (RuntimeError, AssertionError) as error:
            if self.obstacle is not None or not any(part in str(error) for part in _NEEDS_THE_USUAL_LAYOUT):
                raise
            self.obstacle = f"the model needs the usual layout ({log.summary(error)})"
            log.info(f"ChannelsLast is off from here on: {self.obstacle}.")
            raise RedoError(f"Remove ChannelsLast: {self.obstacle}.") from error

    def check_first(self, run: Run, hook: Callable[..., None], batch: Any, index: int) -> None:
        """A `reshape` that was a view may be a copy now, which a later write in place would miss."""
        hook(batch, index)
        loop = run.services.get(TrainingLoop)
        if self.checked is not None or loop is None or not self.layers or lockstep_of(run.trainer) is not None:
            return
        if any(map(nn.parameter.is_lazy, run.module.parameters())):
            return
        layout, self.checked = loop.read(batch), "not compared with the usual layout"
        check = loop.planner.check(loop.trial_step(*(index for _ in index_arguments(run.module.training_step))))
        check.as_plain, check.dtype = self._off, torch.float64
        sample = layout.sample(unlike_rows(layout, 2, 1.0))
        with suppress(CommunicatesError):
            plain = check.reference(sample)
            if isinstance(plain, Replay) and isinstance(found := check.replay(sample), Replay):
                self.checked = str(result := check.compare(found.gradient, plain))
                self.obstacle = self.obstacle or (None if result.passed else str(result))

    def _off(self) -> Attachments:
        (attachments := Attachments()).set(self, "_is_on", False)
        return attachments


def _convolve(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The output too, since the layout of an input with one channel says nothing."""
    return _channels_last(forward(*map(_channels_last, args), **kwargs))


def _channels_last(value: Any) -> Any:
    is_images = type(value) is Tensor and value.ndim in _FORMATS and value.layout == torch.strided
    return (
        value.contiguous(memory_format=_FORMATS[value.ndim])
        if is_images and not private.inside_function_transform()
        else value
    )
