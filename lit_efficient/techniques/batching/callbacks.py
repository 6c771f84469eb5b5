"""``MicroBatching`` and ``AveragedAccumulation``."""

from typing import Literal

import torch
from lightning.pytorch import Trainer
from typing_extensions import override

from lit_efficient.core import aligned_sizes, log
from lit_efficient.core.errors import SettingsError, one_of, positive_int, size_or_auto
from lit_efficient.core.order import Stage
from lit_efficient.core.report import GivenUp
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching.loops import EvaluationLoop, TrainingLoop, own_loop, refuse_own_loops
from lit_efficient.techniques.batching.sizing import INEXACT_SPLIT, Sizer
from lit_efficient.techniques.batching.weighting import WEIGHT_BY
from lit_efficient.techniques.recomputation.caching import GradientCaching
from lit_efficient.techniques.packing.callback import SequencePacking
from lit_efficient.core import limits
from lit_efficient.core.budget import Budget


class MicroBatching(Technique):
    """Runs a batch that does not fit as micro-batches of consecutive rows, with the gradient of the whole batch.

    The weighting is checked on a few real rows before it is used. A batch that runs out of memory starts again in
    smaller micro-batches, in validation, testing and prediction too.

    Example::

        Trainer(callbacks=[MicroBatching(size=8)])

    Args:
        size: The most rows in a micro-batch. ``"auto"`` splits only a batch that does not fit, and only if that is
            exact. Any other stays whole, and gets ``GradientCaching``.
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
        if self._origin != "strategy" and run.fitting:
            refuse_own_loops(self, run, needs_backward=self.size != "auto" or self.max_tokens is not None)

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        brought = [GradientCaching(), *[SequencePacking()] * self.trim_padding]
        return [each for each in brought if type(each).__name__ not in getattr(trainer.strategy, "exclude", ())]

    @override
    def _apply(self, run: Run) -> Report:
        limit, trainer = limits.keep_to_limits(run), run.trainer
        is_sharded = lockstep_of(trainer) is not None
        multiples = aligned_sizes.multiples(trainer.strategy.root_device, str(trainer.precision))
        is_allowed = INEXACT_SPLIT in getattr(trainer.strategy, "allow", ())
        sizer = Sizer(None if self.size == "auto" else self.size, self.max_tokens, multiples, is_allowed)
        if not run.fitting:
            if not is_sharded:
                EvaluationLoop(run, Budget(trainer, run.module, limit, copies_of_gradients=0), None, is_allowed)
            return list
        obstacle = own_loop(run)
        if obstacle is not None:
            if limit is not None:
                log.warn(f"MicroBatching cannot keep to `memory_limit`: {obstacle}.")
            return lambda: [GivenUp("batches", f"whole: {obstacle}")]
        _refuse_repeated_closures(self, run)
        weight_by = self._agreed_weighting(run) if run.module.automatic_optimization else None
        loop = TrainingLoop(run, self, weight_by, sizer, limit)
        if is_sharded:
            caveat = "out of memory", "no retry, and evaluation stays whole: ranks run in step"
            return lambda: [*loop.report.rows(), caveat]
        evaluation = EvaluationLoop(run, loop.planner.budget, loop.planner, is_allowed)
        if loop.planner.measures:
            loop.planner.before_first_update = evaluation.check_validation
        return loop.report.rows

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
    last window of an epoch.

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
        super()._refuse_unsupported(run)
        refuse_own_loops(self, run)

    @override
    def _apply(self, run: Run) -> Report:
        if run.find(MicroBatching) is not None:
            return lambda: [("optimizer step", "weighted by MicroBatching")]
        if not run.accumulates and run.trainer.world_size == 1:
            reason = "`accumulate_grad_batches` is 1 and there is one device"
            self._warn_no_effect(reason)
            return lambda: [("optimizer step", f"unchanged: {reason}")]
        _refuse_repeated_closures(self, run)
        return TrainingLoop(run, self, self.weight_by, None, None).report.rows


def _refuse_repeated_closures(technique: Technique, run: Run) -> None:
    if run.accumulates and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in run.trainer.optimizers):
        raise SettingsError(
            f"{type(technique).__name__} cannot accumulate batches for LBFGS, which repeats the last one. "
            "Set `accumulate_grad_batches: 1`, give the loader the whole batch, and let MicroBatching split it."
        )
