"""This module holds the callbacks ``MicroBatching`` and ``AveragedAccumulation``: their settings and refusals."""

from typing import Literal

import torch
from lightning.pytorch import Trainer
from typing_extensions import override

from lit_efficient.core.errors import SettingsError, one_of, positive_int, size_or_auto
from lit_efficient.core.order import Stage
from lit_efficient.core.report import GivenUp
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.steps import TRAINING, takes_batches
from lit_efficient.core.technique import Report, Run, Technique, is_served
from lit_efficient.techniques.batching.accumulation import Accumulation
from lit_efficient.techniques.batching.evaluation import attach_to_evaluation
from lit_efficient.techniques.batching.sizing import INEXACT_SPLIT, SizeSettings
from lit_efficient.techniques.batching.training import TrainingExecutor
from lit_efficient.techniques.batching.weighting import WEIGHT_BY
from lit_efficient.techniques.packing.callback import SequencePacking
from lit_efficient.techniques.recomputation.fitting import Fitting


class MicroBatching(Technique):
    """Runs a batch that does not fit as micro-batches of consecutive rows, with the gradient of the whole batch.

    The step is called once for each micro-batch. The split is checked on a few real rows before it is used. A batch
    that runs out of memory starts again in smaller micro-batches, in validation, testing and prediction too.

    Example::

        Trainer(callbacks=[MicroBatching(size=8)])

    Args:
        size: The most rows in a micro-batch. ``"auto"`` splits only a batch that does not fit, and only if that is
            exact. Any other stays whole, and is fitted by recomputation.
        max_tokens: The most rows × width in a micro-batch. A wider row runs alone.
        weight_by: What the loss is averaged over: ``"auto"``, ``"samples"``, ``"tokens"`` (the labels that it counts)
            or ``"sum"``.
        trim_padding: Whether to bring ``SequencePacking``.
        memory_limit: The peak of all tensors on the device: bytes, ``"8GiB"``, ``"8 GB"`` or ``"90%"``. ``None`` is
            what is free, less a margin.
    """

    _stage = Stage.BATCHING
    _in_evaluation = True

    def __init__(
        self,
        *,
        size: int | str = "auto",
        max_tokens: int | None = None,
        weight_by: str = "auto",
        trim_padding: bool = True,
        memory_limit: int | float | str | None = None,
    ) -> None:
        self.size: int | Literal["auto"] = size_or_auto("MicroBatching's `size`", size)
        if max_tokens is not None:
            positive_int("MicroBatching's `max_tokens`", max_tokens, otherwise="null")
        self.max_tokens = max_tokens
        self.weight_by = one_of("MicroBatching's `weight_by`", weight_by, WEIGHT_BY)
        if not isinstance(trim_padding, bool):
            raise SettingsError(f"MicroBatching's `trim_padding` must be true or false, not {trim_padding!r}.")
        self.trim_padding = trim_padding
        self._memory_limit = memory_amount("MicroBatching's `memory_limit`", memory_limit)
        self.memory_limit = memory_limit

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        super()._refuse_unsupported(run)
        is_explicit = self.size != "auto" or self.max_tokens is not None
        if self._origin != "strategy" and run.fitting and (is_explicit or not takes_batches(run.module, TRAINING)):
            refuse_own_loops(self, run)

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        brought = [Fitting(), *[SequencePacking()] * self.trim_padding]
        return [each for each in brought if type(each).__name__ not in getattr(trainer.strategy, "exclude", ())]

    @override
    def _apply(self, run: Run) -> Report:
        allows_inexact = INEXACT_SPLIT in getattr(run.trainer.strategy, "allow", ())
        if lockstep_of(run.trainer) is None:
            attach_to_evaluation(run, self, allows_inexact=allows_inexact)
        if not run.fitting:
            return list
        if (obstacle := _own_loop(run)) is not None:
            return lambda: [GivenUp("batches", f"whole: {obstacle}")]
        _refuse_repeated_closures(self, run)
        settings = SizeSettings(None if self.size == "auto" else self.size, self.max_tokens, allows_inexact)
        run.services[TrainingExecutor] = TrainingExecutor(run, self, settings, self._agreed_weighting(run))
        return run.services[TrainingExecutor].rows

    def _agreed_weighting(self, run: Run) -> str:
        other = run.find(AveragedAccumulation)
        asked = {self.weight_by, other.weight_by if other else "auto"} - {"auto"}
        if len(asked) > 1:
            raise SettingsError(
                "MicroBatching and AveragedAccumulation have different `weight_by`, but a loss has one denominator. "
                "Remove AveragedAccumulation: MicroBatching weights accumulated batches too."
            )
        return asked.pop() if asked else "auto"


class AveragedAccumulation(Technique):
    """Makes ``accumulate_grad_batches`` and DDP give the gradient of one large batch.

    Lightning weights all batches alike, which is wrong when they hold different numbers of labels, and in the short
    last window of an epoch. The weights are read from the loss's graph, so the step is still called once a batch.

    Example::

        Trainer(accumulate_grad_batches=4, callbacks=[AveragedAccumulation()])

    Args:
        weight_by: What the loss is averaged over: ``"auto"``, ``"samples"``, ``"tokens"`` (the labels that it counts)
            or ``"sum"``.
    """

    _stage = Stage.BATCHING

    def __init__(self, *, weight_by: str = "auto") -> None:
        self.weight_by = one_of("AveragedAccumulation's `weight_by`", weight_by, WEIGHT_BY)

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        if self._origin != "strategy":
            super()._refuse_unsupported(run)
            refuse_own_loops(self, run)

    @override
    def _apply(self, run: Run) -> Report:
        is_listed, is_shared = self._origin != "strategy", run.accumulates or run.trainer.world_size > 1
        if run.find(MicroBatching) is not None:
            return lambda: [("optimizer step", "weighted by MicroBatching")] * is_listed
        if not is_shared:
            reason = "`accumulate_grad_batches` is 1 and there is one device"
            self._warn_no_effect(reason)
            return lambda: [("optimizer step", f"unchanged: {reason}")] * is_listed
        if is_listed:
            _refuse_repeated_closures(self, run)
        elif _own_loop(run) is not None or _uses_lbfgs(run) or not is_served(run.trainer.strategy):
            return list
        return Accumulation(run, self.weight_by, is_listed=is_listed).rows


def refuse_own_loops(technique: Technique, run: Run) -> None:
    if (obstacle := _own_loop(run)) is not None:
        raise SettingsError(
            f"{type(technique).__name__} cannot work here: {obstacle}. Use automatic optimization with a "
            "`training_step(batch, batch_idx)` that returns the loss, or remove the callback."
        )


def _own_loop(run: Run) -> str | None:
    """How the module takes over the training loop, if it does."""
    if not takes_batches(run.module, TRAINING):
        return "`training_step` takes `dataloader_iter`, and so fetches its batches itself"
    if not run.module.automatic_optimization:
        return "the module uses manual optimization, and so calls backward and the optimizer itself"
    return None


def _uses_lbfgs(run: Run) -> bool:
    return any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in run.trainer.optimizers)


def _refuse_repeated_closures(technique: Technique, run: Run) -> None:
    if run.accumulates and _uses_lbfgs(run):
        raise SettingsError(
            f"{type(technique).__name__} cannot accumulate batches for LBFGS, which repeats the last one. "
            "Set `accumulate_grad_batches: 1`, give the loader the whole batch, and let MicroBatching split it."
        )
