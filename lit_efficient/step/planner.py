"""Makes the ``Plan`` of each training batch: packed if that was checked, and split only if asked or if it must be."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.technique import Run
from lit_efficient.step.check import GradientCheck
from lit_efficient.step.layout import Layout, OpaqueLayout
from lit_efficient.step.packing import Packer
from lit_efficient.step.plan import Plan, Setback
from lit_efficient.step.ranks import Ranks
from lit_efficient.step.recording import Recorder
from lit_efficient.step.report import RunReport
from lit_efficient.step.sampling import MOST_SAMPLE_ROWS, first_samples, longest_rows
from lit_efficient.step.sizing import Sizer
from lit_efficient.step.splitting import Splitting
from lit_efficient.trials.budget import Budget, Footprint
from lit_efficient.trials.estimator import MemoryEstimator
from lit_efficient.trials.memory_limit import TRIES_AT_SMALLEST
from lit_efficient.trials.steps import Failure, Step, StepTrials
from lit_efficient.trials.trial import CommunicatesError

_NO_ROOM = "the gathered weights do not fit on one device, as trials need"

Tighten = Callable[[Layout, Step | None], bool]
"""Tries to make a batch need less memory, and says whether it did. Without a step, a real allocation has failed."""


@dataclass(eq=False)
class StepPlanner:
    run: Run
    ranks: Ranks
    recorder: Recorder
    budget: Budget
    report: RunReport
    packer: Packer | None
    splitting: Splitting | None
    """``None`` leaves the weights of accumulated batches and of ranks to Lightning."""
    sizer: Sizer | None
    """``None`` keeps batches whole."""

    def __post_init__(self) -> None:
        self.estimator = MemoryEstimator(self.budget)
        # A size by hand with no limit starts at once.
        self.measures = self.sizer is not None and (self.budget.has_asked_limit or not self.sizer.is_explicit)
        self.may_split_inexactly = False
        self.tighten: Tighten = lambda layout, step: False
        self.before_first_update: Callable[[], None] = lambda: None
        self._trained: list[bool] = []
        self._has_planned = False
        self._shortages: list[range] = []

    @property
    def stays_whole(self) -> bool:
        """Whether splitting the step would change what the model learns without the user's consent."""
        if self.sizer is None or self.splitting is None or self.splitting.communicates:
            return True
        return self.splitting.is_inexact and not (self.sizer.is_explicit or self.may_split_inexactly)

    @property
    def is_shared(self) -> bool:
        """Whether other batches or ranks add to the same gradient."""
        return self.run.trainer.accumulate_grad_batches > 1 or self.run.trainer.world_size > 1

    @property
    def can_retry(self) -> bool:
        """Whether a batch can be undone after its backward has begun."""
        return self.sizer is not None or self.packer is not None or self.ranks.are_several

    def fewest_rows(self, layout: Layout) -> int:
        return layout.count if self.stays_whole or self.splitting is None else self.splitting.fewest_rows

    def check(self, step: Step) -> GradientCheck:
        return GradientCheck(self.run.trainer, self.recorder, step, self.budget)

    def see(self, layout: Layout) -> None:
        """A new batch, before it is planned."""
        self._shortages.clear()
        layout.packing = self.packer and self.packer.packing(layout)
        self.budget.see_batch(layout.batch)
        trained = [weight.requires_grad for weight in self.run.module.parameters()]
        if trained != self._trained:  # unfrozen layers bring gradients, state and activations
            self._trained, self.estimator = trained, MemoryEstimator(self.budget)
        self.budget.sparse_gradients = self.estimator.growing_bytes(layout.shape())

    def is_tight(self, layout: Layout) -> bool:
        """Whether trials may be needed to make the batch fit."""
        if not self.measures or isinstance(layout, OpaqueLayout):
            return False
        return self.estimator.trials_left > 0 and self.estimator.peak(layout.shape()) > self.budget.room

    def share_of_limit(self, layout: Layout) -> float:
        if not self.measures:
            return 0.0 if self.sizer is None else math.inf
        is_free = self.sizer is not None and self.sizer.limit.cells == math.inf
        return self.need(layout, (range(layout.count),)).total / self.budget.limit.usable if is_free else math.inf

    def need(self, layout: Layout, groups: tuple[range, ...]) -> Footprint:
        return self.budget.need(max(self.estimator.peak(layout.shape(rows)) for rows in groups))

    def plan(self, layout: Layout, step: Step, setback: Setback | None) -> Plan:
        if setback is not None:
            self._take_in(layout, setback)
        setback = setback or Setback()
        with self.ranks.trials(lambda: self._wants_trials(layout, setback)) as may_try:
            if may_try is False and self.splitting is not None:
                self.splitting.do_without_checks(_NO_ROOM)
                self._do_without_measuring(_NO_ROOM)
            groups = self._plan_with(layout, step if may_try else None, setback)
        if not self._has_planned:
            self._has_planned = True
            self.before_first_update()
        self.report.before_batch(layout, groups, is_shared=self.is_shared)
        if self.splitting is None or not (self.is_shared or len(groups) > 1):
            return Plan(groups, layout.packing)
        return Plan(groups, layout.packing, self.splitting.joins, self.splitting.weighting, self.splitting.checked)

    def after_batch(self, layout: Layout, plan: Plan) -> None:
        if self.splitting is not None:
            self.splitting.batches += plan.weighting is not None
        if self.sizer is not None:
            self.sizer.limit.after_batch(layout.shape().cells)

    def _wants_trials(self, layout: Layout, setback: Setback) -> bool:
        return (
            bool(setback.telling_pairs)
            or self.is_tight(layout)
            or (self.packer is not None and self.packer.is_check_due(layout))
            or (self.splitting is not None and self.splitting.is_check_due(layout, setback.unchecked))
        )

    def _plan_with(self, layout: Layout, step: Step | None, setback: Setback) -> tuple[range, ...]:
        """Without a ``step``, no trial may run."""
        if step is not None:
            if self.measures and self._has_planned and not self.estimator.has_measured:
                self.tighten(layout, step)  # layers were unfrozen, so not even one row is known to fit
            self.check_packing(layout, step)
            self._measure_first(layout, step)
        groups = self._divide(layout, step)
        if step is not None and self.splitting is not None:
            if setback.telling_pairs:
                self.splitting.learn_joins(layout, self.check(step), setback.telling_pairs)
                self.report.after_check()
            is_relied_on = self.is_shared or len(groups) > 1
            if self.ranks.any(is_relied_on and self.splitting.is_check_due(layout, setback.unchecked)):
                self.check_splitting(layout, step, setback)
                groups = self._divide(layout, step)
        if not self._has_planned and self.measures and self.estimator.has_measured and step is not None:
            groups = self._confirmed(layout, groups, step)
        return groups

    def check_packing(self, layout: Layout, step: Step) -> None:
        if self.packer is not None and self.packer.is_check_due(layout):
            self.packer.check(layout, self.check(step))
            layout.packing = self.packer.packing(layout)

    def check_splitting(self, layout: Layout, step: Step, setback: Setback) -> None:
        """A check needs a few rows together, even where micro-batches are to have one."""
        assert self.splitting is not None
        asked = MOST_SAMPLE_ROWS if self.sizer is None else max(3, self.sizer.asked_rows(layout))
        self.splitting.check(layout, self.check(step), min(asked, MOST_SAMPLE_ROWS), setback.unchecked)
        self.report.after_check()

    def _take_in(self, layout: Layout, setback: Setback) -> None:
        if self.packer is not None and layout.packing is not None:
            if setback.tripped is not None:
                self.packer.after_trip(setback.tripped)
            elif setback.unchecked:
                self.packer.after_new_values(setback.unchecked)
            layout.packing = self.packer.packing(layout)
        if setback.shortage is not None:
            self._shrink(layout, setback.rows, setback.shortage)

    def _shrink(self, layout: Layout, failed: range, failure: Failure) -> None:
        """Make the next plan need less than the one that ran out of memory, or give up."""
        self._shortages.append(failed)
        tries, is_smallest = self._shortages.count(failed), len(failed) < 2 * self.fewest_rows(layout)
        self.report.after_running_out(len(failed))
        # A first failure may be a passing shortage.
        if is_smallest and (self.stays_whole or tries > 1) and self.tighten(layout, None):
            self._shortages.clear()
        elif (is_smallest and tries >= TRIES_AT_SMALLEST) or not self.can_retry:
            raise self._does_not_fit(layout, self.budget.fixed, failure.summary)
        elif self.sizer is not None and not self.stays_whole:
            self.sizer.limit.lower(len(failed), layout.shape(failed).extent)

    def _measure_first(self, layout: Layout, step: Step) -> None:
        """One row and the optimizer. Everything else is predicted before it runs."""
        is_lazy = any(map(nn.parameter.is_lazy, self.run.module.parameters()))
        if not self.measures or self.estimator.has_measured or is_lazy or self.estimator.trials_left <= 0:
            return
        if isinstance(layout, OpaqueLayout):
            self.report.warn_of_limit(f"the batch stays whole, since {layout.reason}")
            return
        if self.budget.fixed.total > self.budget.limit.most:
            raise self.budget.error("Before any activations or optimizer state, training", self.budget.fixed)
        trials, with_optimizer = StepTrials(self.run.trainer, self.run.module, step), not self.budget.is_sharded
        try:
            failure = self.estimator.start(first_samples(layout), trials, math.inf, with_optimizer=with_optimizer)
        except CommunicatesError:
            self._do_without_measuring("the step exchanges data with other ranks")
            return
        if failure is not None and failure.out_of_memory:
            raise self.budget.error("A training step on the smallest micro-batch", self.budget.fixed, failure.summary)
        if failure is not None:
            self.report.not_measured(f"trial steps fail ({failure.summary})")
        self.budget.sparse_gradients = self.estimator.growing_bytes(layout.shape())

    def _do_without_measuring(self, reason: str) -> None:
        if self.measures and not self.estimator.has_measured:
            self.measures = False
            self.report.not_measured(reason)

    def _divide(self, layout: Layout, step: Step | None) -> tuple[range, ...]:
        whole = (range(layout.count),)
        if self.sizer is None or self.splitting is None or isinstance(layout, OpaqueLayout):
            return whole
        trials = step and StepTrials(self.run.trainer, self.run.module, step)
        if self.measures and self.estimator.has_measured and self.estimator.peak(layout.shape()) > self.budget.room:
            self._make_the_least_fit(layout, step, trials)
        if self.stays_whole:
            return whole
        room = self.budget.room if self.measures else math.inf
        return self.sizer.divide(layout, self.estimator, room, self.splitting.fewest_rows, trials)

    def _make_the_least_fit(self, layout: Layout, step: Step | None, trials: StepTrials | None) -> None:
        """The least is the longest row alone, or the whole batch if it cannot be split."""
        budget, least = self.budget, layout.for_trial(longest_rows(layout, self.fewest_rows(layout)))
        if self._has_planned and step is not None and self.estimator.peak(least.shape) > budget.room:
            self.tighten(layout, step)
        need = budget.need(self.estimator.sharpened(least, trials, budget.room, budget.limit.most - budget.fixed.total))
        if need.total > budget.limit.most:
            error = self._does_not_fit(layout, need)
            # Past the user's limit the run can go on; past the machine's, the kernel would end it without a word.
            if not self._has_planned or not budget.limit.is_users:
                raise error
            self.report.warn("over the limit", f"MicroBatching goes over the limit for a batch. {error}")

    def _confirmed(self, layout: Layout, groups: tuple[range, ...], step: Step) -> tuple[range, ...]:
        """Under the user's limit, the micro-batch that is predicted to need most is measured too."""
        largest = layout.for_trial(max(groups, key=lambda rows: self.estimator.peak(layout.shape(rows))))
        is_known = self.estimator.model.is_near_a_measurement(largest.shape)
        if self.budget.has_asked_limit and not is_known and self.estimator.peak(largest.shape) <= self.budget.room:
            with suppress(CommunicatesError):
                self.estimator.measure(largest, StepTrials(self.run.trainer, self.run.module, step))
            groups, is_known = self._divide(layout, step) if len(groups) > 1 else groups, True
        peak = f"{'peak' if is_known else 'at most'} {self.need(layout, groups)}"
        self.report.set_row("memory", f"{peak} of {self.budget.limit}")
        return groups

    def _does_not_fit(self, layout: Layout, need: Footprint, failure: str | None = None) -> MemoryLimitError:
        if not self.stays_whole or layout.count == 1:
            what = f"A training step on {self.fewest_rows(layout)} row(s), which cannot be split further,"
            return self.budget.error(what if failure else "Training on the longest row alone", need, failure)
        error = self.budget.error(f"The whole batch of {layout.count} rows", need, failure)
        if self.sizer is None or self.splitting is None or self.splitting.communicates:
            return error
        groups = self.sizer.divide(layout, self.estimator, self.budget.room, self.splitting.fewest_rows)
        return MemoryLimitError(
            f"The batch fits only in micro-batches, and its loss cannot be split exactly: {self.splitting.doubt()}. To "
            f"accept that, give MicroBatching `size: {min(len(groups[0]), layout.count // 2)}`.\n{error}"
        )
