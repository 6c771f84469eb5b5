"""Makes the ``Plan`` of each training batch: whole if it fits, split if the step is plain, and else in slices."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import nn

from lit_efficient.core import private
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Run
from lit_efficient.step.check import GradientCheck
from lit_efficient.step.fitting import BatchFitter
from lit_efficient.step.layout import Layout, OpaqueLayout
from lit_efficient.step.packing import Packer
from lit_efficient.step.plainness import steps_in_backward, unchecked_behaviour
from lit_efficient.step.plan import Plan, Setback
from lit_efficient.step.ranks import Ranks
from lit_efficient.step.recording import Recorder
from lit_efficient.step.report import RunReport
from lit_efficient.step.sampling import MOST_SAMPLE_ROWS, longest_rows
from lit_efficient.step.sizing import Sizer
from lit_efficient.step.slicing import Slicer
from lit_efficient.step.splitting import Splitting
from lit_efficient.step.weighting import as_lightning
from lit_efficient.trials.budget import Budget
from lit_efficient.trials.footprint import Footprint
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
        self.fitter = BatchFitter(
            self.budget, self.sizer or Sizer(), self.run.services.get(Slicer) if self.sizer else None
        )
        # A size by hand with no limit starts at once.
        self.measures = self.sizer is not None and (self.budget.has_asked_limit or not self.sizer.is_explicit)
        self.tighten: Tighten = lambda layout, step: False
        self.before_first_update: Callable[[], None] = lambda: None
        self._layout: Layout | None = None
        self._trained: list[bool] = []
        self._has_planned = self._has_lazy_weights = False

    @property
    def stays_whole(self) -> bool:
        """Whether splitting this batch could change what the model learns without the user's consent."""
        if self.sizer is None or self.splitting is None or self.splitting.communicates:
            return True
        if isinstance(self._layout, OpaqueLayout) or (self.fitter.prefers_slices and not self.sizer.is_explicit):
            return True
        return not self.sizer.has_consent and self.splitting.keeps_whole(self._layout)

    @property
    def is_shared(self) -> bool:
        """Whether other batches or ranks add to the same gradient."""
        return self.run.trainer.accumulate_grad_batches > 1 or self.run.trainer.world_size > 1

    @property
    def can_retry(self) -> bool:
        """Whether a batch can be undone after its backward has begun."""
        is_needed = any(each._stage == Stage.RETRY for each in self.run.techniques)
        return is_needed or self.sizer is not None or self.packer is not None or self.ranks.are_several

    def fewest_rows(self, layout: Layout) -> int:
        return layout.count if self.stays_whole or self.splitting is None else self.splitting.fewest_rows

    def check(self, step: Step) -> GradientCheck:
        return GradientCheck(self.run.trainer, self.recorder, step, self.budget)

    def see(self, layout: Layout) -> None:
        """A new batch, before it is planned."""
        self._layout, layout.packing = layout, self.packer.packing(layout) if self.packer else None
        self.budget.see_batch(layout.batch)
        if self.splitting is not None and self.sizer is not None and not self.sizer.has_consent:
            self.splitting.plainness.see(layout)
        weights = private.weights_of(self.run.module)
        trained, self._has_lazy_weights = (
            [each.requires_grad for each in weights],
            any(map(nn.parameter.is_lazy, weights)),
        )
        if trained != self._trained:  # unfrozen layers bring gradients, state and activations
            self._trained, self.budget.knows_optimizer = trained, self.budget.is_sharded
            self.fitter.forget()
        self.budget.sparse_gradients = self.fitter.estimator.growing_bytes(layout.shape())

    def is_tight(self, layout: Layout) -> bool:
        """Whether trials may be needed to make the batch fit."""
        estimator = self.fitter.estimator
        return (
            self._measures(layout) and estimator.trials_left > 0 and estimator.peak(layout.shape()) > self.budget.room
        )

    def share_of_memory(self, layout: Layout) -> float:
        """Infinite under a limit, for which every step has to be watched."""
        if not self.measures:
            return 0.0 if self.sizer is None else math.inf
        if self.budget.has_asked_limit or self.fitter.sizer.limit.cells < math.inf:
            return math.inf
        return self.need(layout, (range(layout.count),)).total / self.budget.limit.usable

    def need(self, layout: Layout, groups: tuple[range, ...]) -> Footprint:
        return self.budget.need(max(self.fitter.peak(layout, rows) for rows in groups))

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
            if self.splitting is not None:
                self.report.set_first_rows(self.ranks.gather(0 if isinstance(layout, OpaqueLayout) else layout.count))
            self.before_first_update()
        room = self.budget.room if self._measures(layout) else math.inf
        slicing, most_work = self.fitter.guards(layout, groups, room)
        plan = Plan(groups, layout.packing, slicing=slicing)
        if not self.ranks.in_lockstep:
            may_guess = self.can_retry and not steps_in_backward(self.run.module)
            plan = replace(plan, most_work=most_work, may_guess=may_guess)
        self.report.before_batch(layout, plan, is_shared=self.is_shared)
        return plan if self.splitting is None or not (self.is_shared or plan.is_split) else self._weighted(plan)

    def after_batch(self, layout: Layout, plan: Plan) -> None:
        if self.splitting is not None and (plan.weighting is not None or self.splitting.keeps_whole(layout)):
            self.splitting.plainness.after_batch()
        self.fitter.after_batch(layout)

    def _weighted(self, plan: Plan) -> Plan:
        splitting = self.splitting
        assert splitting is not None
        must_be_plain = plan.is_split and not self.fitter.sizer.has_consent
        checks = must_be_plain or (splitting.is_exact and splitting.may_check)
        # No weights make such batches one large batch, so only who has asked for them gets a guess.
        is_stock = splitting.is_inexact and self.sizer is not None and self.stays_whole and not splitting.is_as_asked
        return replace(
            plan,
            joins=splitting.joins,
            weighting=as_lightning if is_stock else splitting.weighting,
            checked=splitting.plainness.checked if checks else None,
            must_be_plain=must_be_plain,
        )

    def _measures(self, layout: Layout) -> bool:
        """Without rows the only trial is a whole step, which is worth its time only under a limit."""
        is_worth_it = not isinstance(layout, OpaqueLayout) or (layout.can_be_tried and self.budget.has_asked_limit)
        return self.measures and is_worth_it and not self._has_lazy_weights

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
            if self._measures(layout) and self._has_planned and not self.fitter.has_started:
                self.tighten(layout, step)  # the step has changed, so not even one row is known to fit
            self.check_packing(layout, self.check(step))
            self._measure_first(layout, step)
        groups, splitting = self._divide(layout, step), self.splitting
        if step is not None and splitting is not None:
            if setback.telling_pairs:
                splitting.learn_joins(layout, self.check(step), setback.telling_pairs)
                self.report.after_check()
            is_relied_on = self.is_shared or len(groups) > 1
            if self.ranks.any(is_relied_on and splitting.is_check_due(layout, setback.unchecked)):
                self.check_splitting(layout, step, setback)
                groups = self._divide(layout, step)
        if len(groups) > 1 and self._hold_back_unless_cleared(layout, setback):
            groups = self._divide(layout, step)
        if not self._has_planned and self._measures(layout) and self.fitter.has_started and step is not None:
            groups = self._confirmed(layout, groups, step)
        return groups

    def check_packing(self, layout: Layout, check: GradientCheck) -> None:
        if self.packer is not None and self.packer.is_check_due(layout):
            self.packer.check(layout, check)
            layout.packing = self.packer.packing(layout)

    def check_splitting(self, layout: Layout, step: Step, setback: Setback) -> None:
        """A check needs a few rows together, even where micro-batches are to have one."""
        assert self.splitting is not None
        asked = MOST_SAMPLE_ROWS if self.sizer is None else max(3, self.sizer.asked_rows(layout))
        self.splitting.check(layout, self.check(step), min(asked, MOST_SAMPLE_ROWS), setback.unchecked)
        self._hold_back_unless_cleared(layout, setback)
        self.report.after_check()

    def _hold_back_unless_cleared(self, layout: Layout, setback: Setback) -> bool:
        splitting = self.splitting
        if splitting is None or self.stays_whole or self.fitter.sizer.has_consent:
            return False
        if not splitting.clears(layout, setback.unchecked):
            doubt = unchecked_behaviour(setback.unchecked - splitting.plainness.checked)
            splitting.plainness.after_doubt(layout, doubt, has_run=bool(setback.unchecked))
        return self.stays_whole

    def _take_in(self, layout: Layout, setback: Setback) -> None:
        if self.packer is not None and layout.packing is not None:
            self.packer.after_setback(setback.tripped, setback.new_values)
            layout.packing = self.packer.packing(layout)
        if setback.doubt is not None and self.splitting is not None:
            self.splitting.plainness.after_doubt(layout, setback.doubt)
        if setback.outgrown is not None:
            self.fitter.after_outgrowing(setback.outgrown)
        if setback.shortage is not None:
            self._shrink(layout, setback.rows, setback.shortage)

    def _shrink(self, layout: Layout, failed: range, failure: Failure) -> None:
        """Make the next plan need less than the one that ran out of memory, or give up."""
        self.report.after_running_out(len(failed))
        can_retry = self.can_retry and not steps_in_backward(self.run.module)
        fewest = self.fewest_rows(layout)
        if not (can_retry and self.fitter.shrink(layout, failed, fewest, lambda: self.tighten(layout, None))):
            raise self._does_not_fit(layout, self.budget.fixed, failure.summary)

    def _measure_first(self, layout: Layout, step: Step) -> None:
        """One row and the optimizer. Everything else is predicted before it runs."""
        if self.measures and isinstance(layout, OpaqueLayout) and not layout.can_be_tried:
            self.report.warn_of_limit(f"the batch stays whole, since {layout.reason}")
        if not self._measures(layout) or self.fitter.has_started:
            return
        if self.budget.fixed.total > self.budget.limit.most:
            raise self.budget.error("Before any activations or optimizer state, training", self.budget.fixed)
        try:
            failure = self.fitter.start(layout, self._trials(step), self.budget.room)
        except CommunicatesError:
            self._do_without_measuring("the step exchanges data with other ranks")
            return
        if failure is not None and failure.is_real_shortage:
            raise self.budget.error("A training step on the smallest micro-batch", self.budget.fixed, failure.summary)
        if failure is not None and not failure.out_of_memory:
            self.report.not_measured(f"trial steps fail ({failure.summary})")
        self.budget.sparse_gradients = self.fitter.estimator.growing_bytes(layout.shape())

    def _do_without_measuring(self, reason: str) -> None:
        if self.measures and not self.fitter.has_started:
            self.measures = False
            self.report.not_measured(reason)

    def _trials(self, step: Step) -> StepTrials:
        return StepTrials(self.run.trainer, self.run.module, step)

    def _divide(self, layout: Layout, step: Step | None) -> tuple[range, ...]:
        if self._measures(layout) and self.fitter.has_started:
            self._make_the_least_fit(layout, step)
        if self.stays_whole or self.splitting is None:
            return (range(layout.count),)
        room, trials = self.budget.room if self.measures else math.inf, step and self._trials(step)
        return self.fitter.sizer.divide(layout, self.fitter.estimator, room, self.splitting.fewest_rows, trials)

    def _make_the_least_fit(self, layout: Layout, step: Step | None) -> None:
        """The least is the longest row alone, or the whole batch if it cannot be split."""
        budget, rows = self.budget, longest_rows(layout, self.fewest_rows(layout))
        if self.fitter.estimator.peak(layout.shape()) <= budget.room:
            return
        if self._has_planned and step is not None and self.fitter.peak(layout, rows) > budget.room:
            self.tighten(layout, step)
        trials, check = step and self._trials(step), step and self.check(step)
        need = budget.need(self.fitter.least(layout, rows, trials, check, budget.limit.most - budget.fixed.total))
        if need.total > budget.limit.most:
            raise self._does_not_fit(layout, need)

    def _confirmed(self, layout: Layout, groups: tuple[range, ...], step: Step) -> tuple[range, ...]:
        """Under the user's limit, the micro-batch that is predicted to need most is measured too."""
        estimator = self.fitter.estimator
        largest = layout.for_trial(max(groups, key=lambda rows: estimator.peak(layout.shape(rows))))
        is_known = estimator.model.is_near_a_measurement(largest.shape)
        if self.budget.has_asked_limit and not is_known and estimator.peak(largest.shape) <= self.budget.room:
            with suppress(CommunicatesError):
                estimator.measure(largest, self._trials(step))
            groups, is_known = self._divide(layout, step) if len(groups) > 1 else groups, True
        is_sliced = estimator.peak(largest.shape) > self.fitter.peak(layout, groups[0]) and len(groups) == 1
        bound = "at least" if is_sliced else "peak" if is_known else "at most"
        self.report.set_memory(self.need(layout, groups), self.budget.limit, bound)
        return groups

    def _does_not_fit(self, layout: Layout, need: Footprint, failure: str | None = None) -> MemoryLimitError:
        if not self.stays_whole or (layout.count == 1 and not isinstance(layout, OpaqueLayout)):
            what = f"A training step on {self.fewest_rows(layout)} row(s), which cannot be split further,"
            return self.budget.error(what if failure else "Training on the longest row alone", need, failure)
        error = self.budget.error("The whole batch", need, failure)
        splitting, sizer = self.splitting, self.fitter.sizer
        if splitting is None or splitting.communicates or isinstance(layout, OpaqueLayout) or self.sizer is None:
            return error
        groups = sizer.divide(layout, self.fitter.estimator, self.budget.room, splitting.fewest_rows)
        return MemoryLimitError(
            f"The batch fits only in micro-batches, and its loss cannot be split exactly: {splitting.doubt()}. To "
            f"accept that, give MicroBatching `size: {min(len(groups[0]), layout.count // 2)}`.\n{error}"
        )
