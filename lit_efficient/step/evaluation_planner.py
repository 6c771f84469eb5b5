"""Makes the ``Plan`` of each validation or test batch. They stay whole unless they do not fit."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from lit_efficient.core.technique import Run, module_hook
from lit_efficient.step import blame, weighting
from lit_efficient.step.check import GradientCheck, Replay
from lit_efficient.step.evaluation import weights_of
from lit_efficient.step.fitting import BatchFitter
from lit_efficient.step.join_rules import JoinRules
from lit_efficient.step.layout import Layout
from lit_efficient.step.many_rows import doubt_on_many_rows
from lit_efficient.step.packing import Packer
from lit_efficient.step.plainness import Plainness, traits_of, unchecked_behaviour
from lit_efficient.step.plan import Plan, Setback
from lit_efficient.step.recording import Recorder
from lit_efficient.step.report import Notices
from lit_efficient.step.sampling import MOST_SAMPLE_ROWS, longest_rows, sample_split, shrinking, unlike_rows
from lit_efficient.step.sizing import Sizer
from lit_efficient.step.slicing import Slicer
from lit_efficient.step.weighting import ByHook
from lit_efficient.trials.budget import Budget
from lit_efficient.trials.footprint import Footprint
from lit_efficient.trials.steps import Failure, Step, StepTrials
from lit_efficient.trials.trial import CommunicatesError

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
    has_consent: bool
    """To micro-batches that may not give the whole batch's values."""

    def __post_init__(self) -> None:
        self._fitter = BatchFitter(self.budget, Sizer(), self.run.services.get(Slicer))
        self._joins, self._plainness, self._notices = JoinRules(), Plainness(), Notices()
        self._fewest_rows, self._communicates = 1, False

    def plan(self, layout: Layout, step: Step, setback: Setback | None) -> Plan:
        check = GradientCheck(self.run.trainer, self.recorder, step, self.budget, trains=False)
        if setback is None:
            self._fitter.after_batch(layout)
            self._plainness.after_batch()
            if not self.has_consent:
                self._plainness.see(layout)
        else:
            self._take_in(layout, check, setback)
        if self.packer is not None:
            if self.packer.is_check_due(layout):
                self.packer.check(layout, check)
            layout.packing = self.packer.packing(layout)
        groups, room = self._divide(layout, step, check)
        if len(groups) > 1:
            self._clear(layout, check, len(groups[0]), setback.unchecked if setback else frozenset())
            groups, room = self._divide(layout, step, check)
        slicing, most_work = self._fitter.guards(layout, groups, room)
        plan = Plan(groups, layout.packing, self._joins, slicing=slicing, most_work=most_work, may_guess=True)
        self._tell(layout, plan)
        if plan.is_split and not self.has_consent:
            return replace(plan, checked=self._plainness.checked, must_be_plain=True)
        return plan

    def check_one_row(self, layout: Layout, step: Step, held: Footprint) -> None:
        """Before training, beside what that will keep in memory."""
        trials, what, estimator = self._trials(step), f"A {self.stage} step on one row", self._fitter.estimator
        room = self.budget.limit.most - held.total
        failure = None if self._fitter.has_started else self._fitter.start(layout, trials, room)
        if failure is not None and failure.is_real_shortage:
            raise self.budget.error(what, held, failure.summary)
        if estimator.has_measured:
            row = layout.for_trial(longest_rows(layout, 1))
            held = replace(held, activations=estimator.sharpened(row, trials, room, math.inf))
        if held.total > self.budget.limit.most:
            raise self.budget.error(what, held)

    def _stays_whole(self, layout: Layout) -> bool:
        return self._communicates or (self._plainness.keeps_whole(layout) and not self.has_consent)

    def _take_in(self, layout: Layout, check: GradientCheck, setback: Setback) -> None:
        if self.packer is not None:
            self.packer.after_setback(setback.tripped, setback.new_values)
        for first, second in setback.telling_pairs:
            sample = layout.sample([*first, *second])
            self._compare(sample, check, [range(len(first)), range(len(first), sample.count)])
        self._joins.give_up_on_undecided()
        if setback.doubt is not None:
            self._plainness.after_doubt(layout, setback.doubt)
        if setback.outgrown is not None:
            self._fitter.after_outgrowing(setback.outgrown)
        fewest = layout.count if self._stays_whole(layout) else self._fewest_rows
        if setback.shortage is not None and not self._fitter.shrink(layout, setback.rows, fewest, lambda: False):
            held = self.budget.held_with(layout.batch)
            raise self.budget.error(self._least_step(layout), held, setback.shortage.summary)

    def _trials(self, step: Step) -> StepTrials:
        return StepTrials(self.run.trainer, self.run.module, step, trains=False)

    def _divide(self, layout: Layout, step: Step, check: GradientCheck) -> tuple[tuple[range, ...], float]:
        """Also gives the room for activations."""
        fitter, trials, room, stays_whole = self._fitter, self._trials(step), math.inf, self._stays_whole(layout)
        if self.is_at_risk(layout):
            held = self.budget.held_with(layout.batch)
            room = _SHARE_OF_ROOM * (self.budget.limit.usable - held.total)
            if not fitter.has_started:
                with suppress(CommunicatesError):
                    fitter.start(layout, trials, room)
            if not fitter.has_started:
                room = math.inf
            elif fitter.estimator.peak(layout.shape()) > room:
                outputs = 0 if stays_whole else fitter.estimator.growing_bytes(layout.shape())
                rows, room = longest_rows(layout, layout.count if stays_whole else 1), room - outputs
                most = self.budget.limit.most - held.total - outputs
                least = replace(held, activations=fitter.least(layout, rows, trials, check, most, room) + outputs)
                if least.total > self.budget.limit.most:
                    raise self.budget.error(self._least_step(layout), least)
        if stays_whole:
            return (range(layout.count),), room
        return fitter.sizer.divide(layout, fitter.estimator, room, self._fewest_rows, trials), room

    def _least_step(self, layout: Layout) -> str:
        if not self._stays_whole(layout):
            return f"A {self.stage} step on {self._fewest_rows} row(s)"
        return f"A {self.stage} step, which cannot be split exactly as {self._plainness.reason},"

    def _clear(self, layout: Layout, check: GradientCheck, most_rows: int, unchecked: frozenset[Hashable]) -> None:
        """Compare a few rows with their micro-batches, if the batch shows something new."""
        plainness, epoch = self._plainness, self.run.module.current_epoch
        traits = {*traits_of(layout, self.run.module), *unchecked}
        is_due = plainness.is_stale(epoch) or (plainness.may_check and not traits <= plainness.checked)
        if is_due and plainness.refusal is None:
            shown = self._check(layout, check, min(max(most_rows, 3), layout.count, MOST_SAMPLE_ROWS))
            plainness.after_check(shown, traits if shown else set(), epoch)
        if not traits <= plainness.checked and not plainness.keeps_whole(layout):
            plainness.after_doubt(layout, unchecked_behaviour(traits - plainness.checked), has_run=bool(unchecked))

    def _check(self, layout: Layout, check: GradientCheck, count: int) -> set[Hashable]:
        """Gives the traits that it has shown."""
        for sample in shrinking(layout, unlike_rows(layout, count, reach=1.0)):
            outcome = self._compare(sample, check, sample_split(sample.count, self._fewest_rows))
            if isinstance(outcome, Failure) and not outcome.out_of_memory and self._fewest_rows == 1:
                self._fewest_rows = 2  # `squeeze()` and some metrics fail on a single row
                return self._check(layout, check, min(max(count, 4), layout.count))
            if not isinstance(outcome, Failure):
                whole, split = outcome
                shown = whole.traits | split.traits
                if doubt := check.doubt(whole, split, self._joins) or doubt_on_many_rows(layout, sample, check, shown):
                    self._plainness.after_doubt(layout, blame.with_line(doubt, check, sample), is_lasting=True)
                return shown
            if not outcome.out_of_memory:
                self._plainness.after_doubt(layout, f"it fails on a few rows ({outcome.summary})", is_lasting=True)
                break
        return set()

    def _compare(
        self, sample: Layout, check: GradientCheck, groups: list[range] | None
    ) -> tuple[Replay, Replay] | Failure:
        if groups is None:
            return Failure.stopped()
        try:
            whole, split = check.replay(sample, [range(sample.count)]), check.replay(sample, groups)
        except CommunicatesError:
            self._communicates = True
            return Failure("it exchanges data with other ranks")
        if not (isinstance(whole, Replay) and isinstance(split, Replay)):
            return whole if isinstance(whole, Failure) else split  # type: ignore[return-value]
        hook = module_hook(self.run.module, "efficient_loss_weight")
        rules = [*([] if hook is None else [ByHook(hook)]), *weighting.label_counts(sample.batch)]
        for part in split.parts:
            part.weights.update(weights_of(part.micro_batch, part.reading, rules))
        self._joins.learn(
            whole.recording.joinable(), split.recording.joinable(), split.recording.reductions, check.rounding
        )
        return whole, split

    def _tell(self, layout: Layout, plan: Plan) -> None:
        start, reason = f"MicroBatching: {self.stage} batches that do not fit in memory", self._plainness.reason
        if plan.slicing is not None and reason is not None:
            self._notices.note("whole", f"{start} stay whole, with their layers in slices, as {reason}.")
        elif plan.is_split:
            size = len(plan.micro_batches[0])
            self._notices.note("split", f"{start} are split: {layout.count} rows in micro-batches of {size}.")
            if self._plainness.keeps_whole(layout):
                self._notices.warn("inexact", f"{start} are split, as allowed, though {reason}.")
