"""Makes the ``Plan`` of each validation or test batch. They stay whole unless they do not fit."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from lit_efficient.core.technique import Run, module_hook
from lit_efficient.step import weighting
from lit_efficient.step.check import GradientCheck, Replay
from lit_efficient.step.evaluation import weights_of
from lit_efficient.step.join_rules import JoinRules
from lit_efficient.step.layout import Layout, OpaqueLayout
from lit_efficient.step.packing import Packer
from lit_efficient.step.plan import Plan, Setback
from lit_efficient.step.recording import Recorder
from lit_efficient.step.report import Notices, names_of
from lit_efficient.step.sampling import MOST_SAMPLE_ROWS, first_samples, longest_rows, sample_split, unlike_rows
from lit_efficient.step.sizing import Sizer
from lit_efficient.step.weighting import ByHook
from lit_efficient.trials.budget import Budget, Footprint
from lit_efficient.trials.estimator import MemoryEstimator
from lit_efficient.trials.memory_limit import TRIES_AT_SMALLEST
from lit_efficient.trials.steps import Failure, Step, StepTrials
from lit_efficient.trials.trial import CommunicatesError

_MOST_LESSONS = 8
# Lightning's loops hold batches of both loaders meanwhile.
_SHARE_OF_ROOM = 0.9


@dataclass(eq=False)
class EvaluationPlanner:
    """For one loader. None of what it learns bears on training."""

    run: Run
    stage: str
    recorder: Recorder
    budget: Budget
    packer: Packer | None
    is_at_risk: Callable[[Layout], bool]
    """A trial repeats what a step does outside the module, such as writing files, so measuring needs a reason."""

    def __post_init__(self) -> None:
        self._estimator, self._sizer, self._joins = MemoryEstimator(self.budget), Sizer(), JoinRules()
        self._notices = Notices()
        self._fewest_rows, self._lessons, self._knows_joins, self._shortages = 1, 0, False, 0

    def plan(self, layout: Layout, step: Step, setback: Setback | None) -> Plan:
        check = GradientCheck(self.run.trainer, self.recorder, step, self.budget, trains=False)
        if setback is None:
            self._shortages = 0
            self._sizer.limit.after_batch(layout.shape().cells)
        else:
            self._take_in(layout, check, setback)
        if self.packer is not None:
            if self.packer.is_check_due(layout):
                self.packer.check(layout, check)
            layout.packing = self.packer.packing(layout)
        groups = self._divide(layout, step)
        if len(groups) > 1 and not self._knows_joins:
            self._learn_joins(layout, check, len(groups[0]))
            groups = self._divide(layout, step)
        if len(groups) > 1:
            self._tell_of_split(layout.count, len(groups[0]))
        return Plan(groups, layout.packing, self._joins)

    def check_one_row(self, layout: Layout, step: Step, held: Footprint) -> None:
        """Before training, beside what that will keep in memory."""
        trials, what = self._trials(step), f"A {self.stage} step on one row"
        failure = None if self._estimator.has_measured else self._start(layout, trials)
        if failure is not None and failure.out_of_memory:
            raise self.budget.error(what, held, failure.summary)
        if self._estimator.has_measured:
            row, room = layout.for_trial(longest_rows(layout, 1)), self.budget.limit.most - held.total
            held = replace(held, activations=self._estimator.sharpened(row, trials, room, math.inf))
        if held.total > self.budget.limit.most:
            raise self.budget.error(what, held)

    def _take_in(self, layout: Layout, check: GradientCheck, setback: Setback) -> None:
        if self.packer is not None and setback.tripped is not None:
            self.packer.after_trip(setback.tripped)
        elif self.packer is not None and setback.unchecked:
            self.packer.after_new_values(setback.unchecked)
        for first, second in setback.telling_pairs:
            sample = layout.sample([*first, *second])
            self._compare(sample, check, [range(len(first)), range(len(first), sample.count)])
        self._joins.give_up_on_undecided()
        if setback.shortage is not None:
            self._shortages += len(setback.rows) < 2 * self._fewest_rows
            if self._shortages >= TRIES_AT_SMALLEST:
                what = f"A {self.stage} step on {len(setback.rows)} row(s)"
                raise self.budget.error(what, self.budget.held_with(layout.batch), setback.shortage.summary)
            self._sizer.limit.lower(len(setback.rows), layout.shape().extent)

    def _trials(self, step: Step) -> StepTrials:
        return StepTrials(self.run.trainer, self.run.module, step, trains=False)

    def _start(self, layout: Layout, trials: StepTrials) -> Failure | None:
        return self._estimator.start(first_samples(layout), trials, math.inf, with_optimizer=False)

    def _divide(self, layout: Layout, step: Step) -> tuple[range, ...]:
        estimator, trials = self._estimator, self._trials(step)
        if isinstance(layout, OpaqueLayout):
            return (range(1),)
        is_at_risk = self.is_at_risk(layout)
        if is_at_risk and not estimator.has_measured and estimator.trials_left > 0:
            with suppress(CommunicatesError):
                self._start(layout, trials)
        if not (is_at_risk and estimator.has_measured):
            return self._sizer.divide(layout, estimator, math.inf, self._fewest_rows)
        held, outputs = self.budget.held_with(layout.batch), estimator.growing_bytes(layout.shape())
        room = _SHARE_OF_ROOM * (self.budget.limit.usable - held.total)
        if estimator.peak(layout.shape()) > room:
            room -= outputs
            least = replace(held, activations=estimator.peak(layout.shape(longest_rows(layout, 1))) + outputs)
            if least.total > self.budget.limit.most:
                error = self.budget.error(f"A {self.stage} step on single rows", least)
                self._notices.warn("over the limit", f"MicroBatching goes over the limit for a batch. {error}")
        return self._sizer.divide(layout, estimator, room, self._fewest_rows, trials)

    def _learn_joins(self, layout: Layout, check: GradientCheck, most_rows: int) -> None:
        """Compare a few rows with their micro-batches, unless that has failed too often."""
        self._lessons += 1
        count = min(max(most_rows, 2), layout.count, MOST_SAMPLE_ROWS) * (self._lessons <= _MOST_LESSONS)
        while count > 1:
            sample = layout.sample(unlike_rows(layout, count, reach=1.0))
            failure = self._compare(sample, check, sample_split(sample.count, 1))
            if failure is not None and not failure.out_of_memory:  # `squeeze()` and some metrics fail on a single row
                failure, self._fewest_rows = self._compare(sample, check, sample_split(sample.count, 2)), 2
            count = count // 2 if failure is not None and failure.out_of_memory else 0

    def _compare(self, sample: Layout, check: GradientCheck, groups: list[range] | None) -> Failure | None:
        if groups is None:
            return None
        try:
            whole, split = check.replay(sample), check.replay(sample, groups)
        except CommunicatesError:
            what = f"A {self.stage} step that exchanges data with other ranks"
            raise self.budget.error(what, self.budget.held_with(sample.batch), "it cannot be split") from None
        if not (isinstance(whole, Replay) and isinstance(split, Replay)):
            return whole if isinstance(whole, Failure) else split  # type: ignore[return-value]
        hook = module_hook(self.run.module, "efficient_loss_weight")
        rules = [*([] if hook is None else [ByHook(hook)]), *weighting.label_counts(sample.batch)]
        for part in split.parts:
            part.weights.update(weights_of(part.micro_batch, part.reading, rules))
        self._joins.learn(
            whole.recording.joinable(), split.recording.joinable(), split.recording.reductions, check.rounding
        )
        self._knows_joins = True
        return None

    def _tell_of_split(self, rows: int, size: int) -> None:
        start = f"MicroBatching splits {self.stage} batches that do not fit in memory"
        self._notices.note("split", f"{start}: {rows} rows in micro-batches of {size}.")
        if inexact := names_of(self._joins.inexact):
            self._notices.warn(inexact, f"{start}, and their values do not give the whole batch's for {inexact}.")
        elif not self._knows_joins:
            self._notices.warn(
                "unchecked", f"{start}, but has no room to check that they give the whole batch's values."
            )
