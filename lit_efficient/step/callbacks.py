"""``MicroBatching`` and ``AveragedAccumulation``."""

import inspect
from typing import Any, Literal

import torch
from typing_extensions import override

from lit_efficient.core import aligned_sizes, log
from lit_efficient.core.errors import SettingsError, one_of, positive_int
from lit_efficient.core.order import Stage
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.step.evaluation import Evaluator
from lit_efficient.step.grouping import expected_costs
from lit_efficient.step.lockstep import LockstepStepper
from lit_efficient.step.sizing import Sizer
from lit_efficient.step.stepper import Stepper
from lit_efficient.step.weighting import WEIGHT_BY
from lit_efficient.trials import limits
from lit_efficient.trials.budget import Budget

# In tokens: so high that no piece is added only to save padding.
_COST_OF_AN_EXCHANGE = 1e9


class MicroBatching(Technique):
    """Runs each batch in pieces inside one step, with the gradient of the whole batch.

    Rows of like length share a piece, and each piece loses its padding. The weighting and the cutting are checked on
    a few real rows before they are used. A batch that runs out of memory starts again in smaller pieces, in validation
    and testing too.

    Example::

        Trainer(callbacks=[MicroBatching(size=8)])

    Args:
        size: The most rows in a piece. ``"auto"`` finds the fastest that fits, and keeps a batch whole if its loss
            cannot be split exactly.
        max_tokens: The most rows × length in a piece. A longer row runs alone.
        weight_by: What the loss is averaged over: ``"auto"``, ``"samples"``, ``"tokens"`` (the labels that it counts)
            or ``"sum"``.
        trim_padding: Whether to cut padding off the pieces, where that is shown to change nothing.
        memory_limit: The peak of all tensors on the device: bytes, ``"8GiB"``, ``"8 GB"`` or ``"90%"``. ``None`` is
            what is free, less a margin.
    """

    _stage = Stage.BATCHING
    _in_evaluation = True
    _stepper: Stepper | None = None

    def __init__(
        self,
        *,
        size: int | str = "auto",
        max_tokens: int | None = None,
        weight_by: str = "auto",
        trim_padding: bool = True,
        memory_limit: int | float | str | None = None,
    ) -> None:
        is_auto = isinstance(size, str) and size.strip().lower() == "auto"
        self.size: int | Literal["auto"] = "auto"
        if not is_auto:
            self.size = positive_int("MicroBatching's `size`", size, otherwise="'auto'")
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
            refuse_own_loops(self, run)

    @override
    def _apply(self, run: Run) -> Report:
        limit, device = limits.keep_to_limits(run), run.trainer.strategy.root_device
        engine = lockstep_of(run.trainer)
        if not run.fitting:
            if engine is None:
                Evaluator(run, Budget(run.trainer, run.module, limit, copies_of_gradients=0), None)
            return list
        obstacle = own_loop(run)
        if obstacle is not None:
            if limit is not None:
                log.warn(f"MicroBatching cannot keep to `memory_limit`: {obstacle}.")
            return lambda: [("batches", f"whole: {obstacle}")]
        _refuse_repeated_closures(self, run)
        size, steps = (
            None if self.size == "auto" else self.size,
            aligned_sizes.multiples(device, str(run.trainer.precision)),
        )
        if engine is not None:
            sizer, weighting = Sizer(size, self.max_tokens, _COST_OF_AN_EXCHANGE, steps), self._agreed_weighting(run)
            narrator = LockstepStepper(run, engine, self, weighting, sizer, cut=self.trim_padding, limit=limit).narrator
            return lambda: [
                *narrator.rows(),
                ("out of memory", "no retry, and evaluation stays whole: ranks run in step"),
            ]
        sizer = Sizer(size, self.max_tokens, expected_costs(run.module, device).overhead, steps)
        stepper = Stepper(run, self, self._agreed_weighting(run), sizer, cut=self.trim_padding, limit=limit)
        assert stepper.tuner is not None
        evaluator = Evaluator(run, stepper.tuner.budget, sizer.model)
        if stepper.tuner.measures:
            stepper.before_first_update = evaluator.check_validation
        run.attachments.set(self, "_stepper", stepper)
        return stepper.narrator.rows

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stepper": None}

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
        if (engine := lockstep_of(run.trainer)) is not None:
            return LockstepStepper(run, engine, self, self.weight_by, None, cut=False).narrator.rows
        return Stepper(run, self, self.weight_by, None, cut=False).narrator.rows


def own_loop(run: Run) -> str | None:
    """How the module takes over the loop that these callbacks work in, if it does."""
    if not run.module.automatic_optimization:
        return "the module uses manual optimization, and so calls backward and the optimizer itself"
    if "dataloader_iter" in inspect.signature(run.module.training_step).parameters:
        return "`training_step` takes `dataloader_iter`, and so fetches its batches itself"
    return None


def refuse_own_loops(technique: Technique, run: Run) -> None:
    obstacle = own_loop(run)
    if obstacle is not None:
        raise SettingsError(
            f"{type(technique).__name__} cannot work here: {obstacle}. Use automatic optimization with a "
            "`training_step(batch, batch_idx)` that returns the loss, or remove the callback."
        )


def _refuse_repeated_closures(technique: Technique, run: Run) -> None:
    if run.accumulates and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in run.trainer.optimizers):
        raise SettingsError(
            f"{type(technique).__name__} cannot accumulate batches for LBFGS, which repeats the last one. "
            "Set `accumulate_grad_batches: 1`, give the loader the whole batch, and let MicroBatching split it."
        )
