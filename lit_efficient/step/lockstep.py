"""Pieces and weighted batches under an engine that communicates in every pass.

All ranks run as many passes, so a rank with fewer pieces adds passes that count for nothing. A pass cannot be taken
back, and trials run at agreed moments on gathered weights.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lit_efficient.core import log
from lit_efficient.core.devices import Number, is_out_of_memory
from lit_efficient.core.errors import MemoryLimitError, SettingsError
from lit_efficient.core.sharding import Lockstep
from lit_efficient.core.technique import Run, Technique
from lit_efficient.step import sizing
from lit_efficient.step.attempt import Attempt
from lit_efficient.step.denominators import LossReading, read_loss
from lit_efficient.step.layout import Layout, OpaqueLayout, RowLayout
from lit_efficient.step.lockstep_tuner import LockstepTuner
from lit_efficient.step.ranks import Ranks
from lit_efficient.step.sizing import Plan, Sizer
from lit_efficient.step.stepper import Stepper
from lit_efficient.step.window import Window
from lit_efficient.trials.snapshot import Snapshot
from lit_efficient.trials.steps import Step, loss_of

_NO_ROOM = "the gathered weights do not fit on one device, as trials need"


class LockstepStepper(Stepper):
    tuner: LockstepTuner | None

    def __init__(
        self,
        run: Run,
        engine: Lockstep,
        owner: Technique,
        weight_by: str,
        sizer: Sizer | None,
        *,
        cut: bool,
        limit: int | None = None,
    ) -> None:
        super().__init__(run, owner, weight_by, sizer, cut=cut, limit=limit)
        self._engine = engine
        self._window = _ReducedWindow(run.trainer, run.module, self._ranks, engine)
        self._context = replace(self._context, window=self._window, embeddings=[])
        self.tuner = None if sizer is None else LockstepTuner(run, engine, sizer, self.proof, self.narrator, limit)
        self._has_room_for_trials = True

    @override
    def _run_proven(self, layout: Layout, step: Step) -> Attempt:
        plan = self._checked_plan(layout, step)
        self.narrator.before_batch(layout, plan, relied_on=self._relies_on_proof(plan))
        fillers = [_filler(layout, plan) for _ in range(max(self._ranks.gather(len(plan.groups))) - len(plan.groups))]
        attempt = _FinalAttempt(self._context, layout.count, undoable=False)
        with _without_retry():
            pieces = [layout.whole(may_repeat=True)] if plan.is_whole else layout.pieces(plan.groups, plan.padding)
            attempt.run(step, pieces, split=not plan.is_whole)
            for filler in fillers:
                self._run_for_nothing(step, filler)
        self._check_afterwards(layout, step, attempt)
        return attempt

    def _checked_plan(self, layout: Layout, step: Step) -> Plan:
        wants_check = self.proof.is_due(layout) or self.proof.is_stale(layout)
        wants_trials = wants_check or (self.tuner is not None and self.tuner.wants_trials(layout))
        if self._has_room_for_trials and self._ranks.any(wants_trials):
            with self._trials() as can_try:
                if can_try:
                    if self.tuner is not None:
                        self.tuner.prepare(layout, step)
                    self._check(layout, step, set())
                    return self._plan(layout, step)
        return sizing.whole(layout) if self.tuner is None else self.tuner.plan_without_trials(layout)

    def _check_afterwards(self, layout: Layout, step: Step, attempt: "_FinalAttempt") -> None:
        """For what the batch showed only while it ran."""
        pairs = attempt.telling_pairs() if isinstance(layout, RowLayout) else []
        if self._has_room_for_trials and self._ranks.any(bool(pairs or attempt.novelty)):
            with self._trials() as can_try:
                if can_try and self._ranks.any(bool(attempt.novelty)):
                    self._check(layout, step, attempt.novelty)
                if can_try and pairs:
                    self.proof.learn_joins(layout, self.replayer(step), pairs)
                    self.narrator.after_check()

    def _check(self, layout: Layout, step: Step, met: Iterable[Hashable]) -> None:
        if not self.proof.verdict.is_inexact:
            self.check(layout, step, met)

    @contextmanager
    def _trials(self) -> Iterator[bool]:
        with self._engine.whole_weights(self._trainer.strategy.root_device) as fit:
            self._has_room_for_trials = not self._ranks.any(not fit)
            if not self._has_room_for_trials:
                self.proof.do_without_checks(_NO_ROOM)
                if self.tuner is not None:
                    self.tuner.do_without_trials(_NO_ROOM)
            yield self._has_room_for_trials

    def _run_for_nothing(self, step: Step, batch: Any) -> None:
        module = self._context.module
        snapshot = Snapshot(module, self._trainer.strategy.root_device, self.proof.changing_buffers)
        with self._context.recorder.record(split=True):
            loss = loss_of(step(batch))
        assert loss is not None
        read_loss(loss).silence_if_zero(loss.new_zeros(()))
        self._trainer.precision_plugin.backward(loss * 0, module, self._trainer.optimizers[0])
        snapshot.restore()


class _FinalAttempt(Attempt):
    """Runs every piece and its backward, whatever they show."""

    novelty: frozenset[Hashable] | set[Hashable] = frozenset()

    @override
    def _stops_for(self, traits: set[Hashable]) -> bool:
        self.novelty = traits.union(self.novelty)
        return False

    @override
    def _skip(self, *_: object) -> None:
        raise SettingsError(
            "The loss of a piece depends on no trained weight, but with sharded gradients every rank has to run "
            "backward for every piece. Return the model's output times zero, summed, where there is nothing to learn."
        )

    @override
    def _count_in(self, loss: Tensor, weight: Number, reading: LossReading, share_of_rows: float) -> None:
        reading.silence_if_zero(torch.as_tensor(weight, device=loss.device))
        self._backward(loss * self._context.window.add(weight, share_of_rows))


class _ReducedWindow(Window):
    """The ranks' gradients are added up in every pass, so they have one reference and one factor."""

    def __init__(self, trainer: Trainer, module: LightningModule, ranks: Ranks, engine: Lockstep) -> None:
        super().__init__(trainer, module, ranks)
        self._engine = engine

    @property
    @override
    def has_gradients(self) -> bool:
        return True

    @override
    def _guess_total(self, weight: Number, share_of_rows: float) -> Number:
        return self._ranks.total(super()._guess_total(weight, share_of_rows)) / self._trainer.world_size

    @override
    def _raised_to_previous(self, guess: Number) -> Number:
        return self._ranks.total(super()._raised_to_previous(guess)) / self._trainer.world_size

    @override
    def _scale(self, factor: Number) -> None:
        self._engine.scale_gradients(factor)


def _filler(layout: Layout, plan: Plan) -> Any:
    if isinstance(layout, OpaqueLayout):
        return layout.whole(may_repeat=True).batch
    return layout.copy_of(min(plan.groups, key=len), plan.padding)


@contextmanager
def _without_retry() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryLimitError(
            f"A piece ran out of memory ({log.summary(error)}). With sharded gradients it cannot be tried again. Give "
            "MicroBatching a smaller `size`, `max_tokens` or `memory_limit`, or add ActivationCheckpointing."
        ) from error
