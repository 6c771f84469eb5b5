"""Plans each training batch: measures and searches on the first, predicts for the rest, and shrinks after a failure."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.padding import Padding
from lit_efficient.core.technique import Run
from lit_efficient.step import search, sizing
from lit_efficient.step.ceiling import TRIES_AT_SMALLEST
from lit_efficient.step.gauge import Gauge, longest_rows
from lit_efficient.step.grouping import expected_costs
from lit_efficient.step.layout import Layout, OpaqueLayout
from lit_efficient.step.narrator import Narrator
from lit_efficient.step.proof import Proof
from lit_efficient.step.sampling import MOST_SAMPLE_ROWS, Room
from lit_efficient.step.sizing import Plan, Sizer
from lit_efficient.trials import limits
from lit_efficient.trials.budget import Budget
from lit_efficient.trials.steps import Failure, Step, StepTrials, attempt
from lit_efficient.trials.trial import CommunicatesError

_STORED_AS = "micro_batching"

Tighten = Callable[[Layout, Step | None], bool]
"""Tries to make a batch need less memory, and says whether it did. Without a step, a real allocation has failed."""


class Tuner:
    """Measures only if the size is automatic or there is a limit; a size set by hand starts at once."""

    def __init__(self, run: Run, sizer: Sizer, proof: Proof, narrator: Narrator, asked: int | None) -> None:
        self._run, self.sizer, self._proof, self._narrator = run, sizer, proof, narrator
        self._asked = asked
        # To undo a batch, the gradients of the window's earlier batches are kept apart from its own.
        self.budget = Budget(run.trainer, run.module, asked, copies_of_gradients=1 + run.accumulates)
        self.gauge = Gauge(sizer, self.budget)
        self.measures = asked is not None or not sizer.is_explicit
        self._has_searched = False
        self.may_split_inexactly = False
        self.tighten: Tighten = lambda layout, step: False

    @property
    def stays_whole(self) -> bool:
        """Whether splitting would change the gradient without the user's consent."""
        verdict = self._proof.verdict
        return verdict.communicates or (verdict.is_inexact and not (self.sizer.is_explicit or self.may_split_inexactly))

    def prepare(self, layout: Layout, step: Step) -> None:
        """Before any check of this batch."""
        if isinstance(layout, OpaqueLayout):
            self._warn_of_limit(f"the batch stays whole, since {layout.reason}")
        if not self.measures or isinstance(layout, OpaqueLayout):
            return
        self.gauge.see(layout, self._run.module)
        if self._has_searched and not self.gauge.has_measured and self.gauge.obstacle is None:
            self.tighten(layout, step)  # layers were unfrozen, so not even the smallest piece is known to fit
        if not self.gauge.has_measured and not any(map(nn.parameter.is_lazy, self._run.module.parameters())):
            try:
                self.gauge.start(layout, self._trials(step), may_cut=self._proof.may_cut)
            except CommunicatesError:
                self.measures, self.gauge.obstacle = False, "the step exchanges data with other ranks"
            if self.gauge.obstacle is not None:
                self._narrator.set_row("memory", f"not measured: {self.gauge.obstacle}")
                self._warn_of_limit(self.gauge.obstacle)

    def _warn_of_limit(self, obstacle: str) -> None:
        if self._asked is not None:
            self._narrator.warn("unmeasured", f"MicroBatching cannot keep to `memory_limit`: {obstacle}.")

    def room_for_checks(self, layout: Layout) -> Room:
        """A check needs a few rows together, even where pieces are to have one."""
        asked = int(self.sizer.asked_rows(layout.lengths(None)[0])[0])
        return Room(min(max(3, asked), MOST_SAMPLE_ROWS), self.gauge.has_room_for_check)

    def plan(self, layout: Layout, step: Step) -> Plan:
        if self._proof.verdict.communicates or isinstance(layout, OpaqueLayout):
            return sizing.whole(layout)
        if not self.gauge.has_measured:
            return self._plan(layout)
        trials, padding = self._trials(step), self.padding(layout)
        rows = longest_rows(layout, padding, layout.count if self.stays_whole else self._proof.verdict.fewest_rows)
        extent, alone = layout.shape(rows, padding).extent, len(rows) == layout.count
        if self._has_searched and self.sizer.model.peak(len(rows), extent, alone=alone) > self.sizer.room:
            self.tighten(layout, step)
        least = self.gauge.check_longest(layout, padding, self._proof.verdict.fewest_rows, trials)
        if least.total > self.budget.limit.most:
            error = self.budget.error("Training on the longest row alone", least)
            # Past the user's limit the run can go on; past the machine's, the kernel would end it without a word.
            if not self._has_searched or not self.budget.limit.is_users:
                raise error
            self._narrator.warn("over the limit", f"MicroBatching goes over the limit for a batch. {error}")
        plan = self.gauge.refine(layout, lambda by_memory: self._plan(layout, by_memory=by_memory), trials)
        if not self._has_searched:
            self._has_searched = True
            self._search(layout, plan, trials)
            self.gauge.confirm(layout, self._plan(layout), trials)
            plan = self._plan(layout)
            self._narrator.set_row("memory", f"peak {self.gauge.need(layout, plan)} of {self.budget.limit}")
        return plan

    def shrink(self, layout: Layout, plan: Plan, failed: Sequence[int], failure: Failure, tries: int) -> None:
        """Make the next plan's pieces smaller than the one that ran out of memory, or give up."""
        verdict = self._proof.verdict
        is_smallest = len(failed) < 2 * verdict.fewest_rows or verdict.communicates
        # A first failure may be a passing shortage.
        if (self.stays_whole or (is_smallest and tries > 1)) and self.tighten(layout, None):
            return
        if is_smallest and (tries >= TRIES_AT_SMALLEST or verdict.communicates):
            what = f"A training step on {len(failed)} row(s), which cannot be split further,"
            raise self.budget.error(what, self.budget.fixed, failure.summary)
        self.sizer.ceiling.lower(len(failed), layout.shape(failed, plan.padding).extent)

    def after_batch(self, layout: Layout) -> None:
        if self._proof.verdict.is_inexact and not self.sizer.is_explicit:
            self.sizer.ceiling.lift()  # an inexact split is for one batch only
        elif self.sizer.ceiling.cells < math.inf:
            self.sizer.ceiling.after_batch(layout.count * layout.shape(range(layout.count), None).extent)

    def _trials(self, step: Step) -> StepTrials:
        return StepTrials(self._run.trainer, self._run.module, step)

    def padding(self, layout: Layout) -> Padding | None:
        return self._proof.padding(layout) if self._proof.verdict.is_exact or self.sizer.is_explicit else None

    def _plan(self, layout: Layout, *, by_memory: bool = True) -> Plan:
        verdict = self._proof.verdict
        return self.sizer.plan(
            layout, self.padding(layout), verdict.fewest_rows, for_speed=verdict.is_exact, by_memory=by_memory
        )

    def _search(self, layout: Layout, plan: Plan, trials: StepTrials) -> None:
        if self.sizer.is_explicit:
            return
        verdict, setting = self._proof.verdict, self.setting(layout)
        stored = self._run.restored.get(_STORED_AS, {})
        if verdict.is_exact and stored.get("setting") == setting:
            size, how = stored["size"], "from the checkpoint"
            self.sizer.overhead = stored.get("overhead", self.sizer.overhead)
        else:
            start = time.perf_counter()
            size, how = self._choose(layout, self._with_timed_overhead(layout, plan, trials), trials)
            how += f"; the search took {time.perf_counter() - start:.1f} s"
        self.sizer.size = size
        self._run.stored[_STORED_AS] = {"setting": setting, "size": size, "overhead": self.sizer.overhead}
        self._narrator.set_row("size", f"{'as many rows as fit' if size is None else size}: {how}")

    def _with_timed_overhead(self, layout: Layout, plan: Plan, trials: StepTrials) -> Plan:
        """Fewer pieces with more padding, if the host is what a piece waits for."""
        padding, verdict = plan.padding, self._proof.verdict
        may_time = verdict.is_exact and not torch.are_deterministic_algorithms_enabled()
        if padding is None or len(plan.groups) == 1 or not may_time:
            return plan

        def timing(rows: Sequence[int]) -> search.Timing:
            run = partial(trials.time, partial(layout.copy_of, rows, padding), alone=False)
            return len(rows) * layout.shape(rows, padding).extent, partial(attempt, run)

        small = timing(longest_rows(layout, padding, layout.count)[-verdict.fewest_rows :])
        large = max(map(timing, plan.groups), key=lambda each: each[0])
        expected = expected_costs(self._run.module, self._run.trainer.strategy.root_device)
        if (overhead := search.timed_overhead(expected, small, large)) is None:
            return plan
        self.sizer.overhead = overhead
        self._narrator.set_row("cost of a piece", f"that of {overhead:,.0f} tokens, as timed")
        return self.gauge.refine(layout, lambda by_memory: self._plan(layout, by_memory=by_memory), trials)

    def _choose(self, layout: Layout, plan: Plan, trials: StepTrials) -> tuple[int | None, str]:
        """The most rows for a piece, or ``None`` if fewer than the plan's would be no faster."""
        verdict, rows = self._proof.verdict, max(plan.groups, key=len)
        is_whole = len(plan.groups) == 1

        def run(size: int, with_optimizer: bool) -> float | Failure:
            if with_optimizer and self.sizer.fits(size, layout.shape(rows[:size], plan.padding).extent):
                return self.gauge.measure(layout, rows[:size], plan.padding, trials, with_optimizer=True) or 0.0
            alone = is_whole and size == len(rows)
            copy = partial(layout.copy_of, rows[:size], plan.padding)
            return attempt(lambda: trials.time(copy, alone=alone, with_optimizer=with_optimizer))

        is_natural = is_whole or plan.padding is not None
        sizes = search.candidates(len(rows), verdict.fewest_rows, self.sizer.steps, is_natural=is_natural)
        failure = None
        while (last := search.runs(sizes[0], run)) is not None and last.out_of_memory:
            failure, sizes = last, [size for size in sizes if size < sizes[0]]
            if not sizes:
                raise self.budget.error("A training step on the smallest piece", self.budget.fixed, last.summary)
        while self.stays_whole and failure is not None and self.tighten(layout, None):
            if (last := search.runs(len(rows), run)) is None or not last.out_of_memory:
                failure, sizes = None, [len(rows)]
        if self.stays_whole and (failure is not None or not is_whole):
            raise self._cannot_split(layout, sizes[0], failure)
        choice = search.Choice(sizes[0])
        if verdict.is_exact and last is None and not torch.are_deterministic_algorithms_enabled():
            choice = search.fastest(sizes, layout.count, run, self.batches_left())
        how = (
            f"the fastest of {', '.join(map(str, choice.timed))}" if len(choice.timed) > 1 else "others were not timed"
        )
        # Where only memory has set the size, later batches of shorter sequences have room for more rows.
        may_grow = bool(layout.width) and not verdict.is_inexact and failure is None and choice.size == sizes[0]
        return None if may_grow or (is_natural and choice.size == len(rows)) else choice.size, how

    def batches_left(self) -> float:
        trainer = self._run.trainer
        total = trainer.estimated_stepping_batches  # -1 for a stream without `max_steps`
        return math.inf if total < 0 else (total - trainer.global_step) * trainer.accumulate_grad_batches

    def _cannot_split(self, layout: Layout, size: int, failure: Failure | None) -> MemoryLimitError:
        need = self.gauge.need(layout, sizing.whole(layout))
        if failure is None and need.total <= self.budget.limit.most:
            need = self.budget.need(need.activations + self.budget.limit.most - self.budget.limit.usable)
        whole = self.budget.error(f"The whole batch of {layout.count} rows", need, failure.summary if failure else None)
        return MemoryLimitError(
            f"The batch fits only in pieces, and its loss cannot be split exactly: {self._narrator.doubt()}. To accept "
            f"that, give MicroBatching `size: {size}`.\n{whole}"
        )

    def setting(self, layout: Layout) -> list[Any]:
        """What a stored choice holds for."""
        trainer = self._run.trainer
        device = trainer.strategy.root_device
        name = (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{device.type}, {torch.get_num_threads()} threads"
        )
        rows = getattr(trainer.train_dataloader, "batch_size", None) or layout.count
        return [name, limits.total_memory(device), self._asked, str(trainer.precision), rows]
