"""This module runs one batch, whole or in micro-batches, and starts it again if it runs out of memory.

It is the only loop that does so for ``MicroBatching``. Nothing outside sees an attempt before it is kept: logs are held
back, and gradients and the module's state are put back.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, workspace
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching.layout import Layout, OpaqueLayout, RowLayout
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import Recorder, Recording
from lit_efficient.techniques.batching.replay import Replayer
from lit_efficient.techniques.batching.report import StepReport
from lit_efficient.techniques.batching.sizing import Sizer, divide
from lit_efficient.techniques.batching.split_check import SplitCheck
from lit_efficient.techniques.batching.trial import StepFunction, StepState
from lit_efficient.techniques.batching.work import Work
from lit_efficient.techniques.recomputation.fitting import Fitter

_TRIES_AT_SMALLEST = 3
"""A shortage may pass, so a micro-batch that cannot shrink is tried this often before the run ends."""


@dataclass(frozen=True)
class _Shortage:
    rows: range
    message: str
    is_refusal: bool
    """``Fitting`` has found that nothing fits, as opposed to an allocation that failed."""


class Executor:
    """Serves one step on the batches of one loader."""

    def __init__(self, run: Run, hook: str, ranks: Ranks, sizer: Sizer, check: SplitCheck, report: StepReport) -> None:
        self._run, self._hook, self._ranks = run, hook, ranks
        self.sizer, self._check, self._report = sizer, check, report
        self._recorder, self._trains = Recorder(run.module), hook == TRAINING

    def run(self, layout: Layout, work: Work, step: StepFunction) -> Any:
        """``step`` is for trials. ``sizer`` has seen the batch."""
        ranks, failed = self._ranks, list[range]()
        while True:
            groups = self._divide(layout, work, step)
            saved = None if ranks.in_lockstep else StepState(self._run.trainer, Contents(self._run.module))
            recording, shortage, starts_again = self._attempt(layout, groups, work)
            if saved is None or not ranks.any(starts_again):
                break
            del recording
            work.undo()
            saved.restore()
            if not saved.is_complete:
                cause = f"ran out of memory ({shortage.message})" if shortage else "has to start again"
                raise MemoryLimitError(
                    f"A batch {cause}, but its step has written to a weight or a large buffer, which cannot be put "
                    "back. Move that write to a hook such as `on_train_batch_end`."
                )
            if shortage is not None:
                release_memory()
                failed.append(shortage.rows)
                self._shrink(layout, shortage, failed.count(shortage.rows))
        self._settle_joins(layout, recording if len(groups) > 1 else None, step)
        self._report.after_batch(layout, groups)
        self.sizer.backoff.after_batch(layout.count * layout.row_size)
        self._check.after_batch()
        with private.logging_as(self._run.module, self._hook):
            returned = recording.pass_on(self._check.joins)
        return work.keep(returned)

    def _divide(self, layout: Layout, work: Work, step: StepFunction) -> list[range]:
        """Runs the trials that this takes, if any."""
        sizer, check, ranks = self.sizer, self._check, self._ranks
        could_split = not isinstance(layout, OpaqueLayout) and not check.communicates
        could_split &= sizer.settings.splits_any_step or not check.is_inexact
        measures = could_split and sizer.wants_trials(layout)
        if measures and sizer.fixed.total > sizer.budget.limit.most:
            raise sizer.budget.error(f"Before any activations, {self._report.name}", sizer.fixed)
        with ranks.trials(measures or (ranks.in_lockstep and check.is_due(layout))) as may_try:
            if may_try and measures:
                work.make_room()
                self._report.after_measuring(sizer.run_trials(layout, step))
            # Under an engine a rule cannot change in mid-window, so it is found before any batch needs it.
            needs_rule = ranks.in_lockstep or (could_split and sizer.rows(layout) < layout.count)
            if may_try and ranks.any(needs_rule and check.is_due(layout)):
                work.make_room()
                check.run(layout, self._replayer(layout, step), self._rows_for_check(layout))
                work.after_check()
        return divide(layout, sizer.rows(layout) if self._may_split(layout) else layout.count, check.fewest_rows)

    def _may_split(self, layout: Layout) -> bool:
        is_possible = not isinstance(layout, OpaqueLayout) and not self._check.communicates
        return is_possible and (self._check.is_exact or self.sizer.settings.splits_any_step)

    def _rows_for_check(self, layout: Layout) -> int:
        """It needs a few rows together, even where micro-batches are to have one."""
        sizer = self.sizer
        if not sizer.is_at_risk(layout) or layout.count == 1:
            return max(3, sizer.settings.rows(layout))
        return min(sizer.rows_that_fit(layout), max(3, sizer.rows(layout)))

    def _replayer(self, layout: Layout, step: StepFunction) -> Replayer:
        room = self.sizer.room_for_check if self.sizer.is_at_risk(layout) else math.inf
        return Replayer(self._run.trainer, self._recorder, step, room, trains=self._trains)

    def _attempt(self, layout: Layout, groups: list[range], work: Work) -> tuple[Recording, _Shortage | None, bool]:
        """Also says whether the batch has to start again."""
        module, is_split = self._run.module, len(groups) > 1
        fillers = self._ranks.passes_to_add(len(groups))
        traits: set[Hashable] = set()
        shortage, starts_again, rows = None, False, groups[0]
        work.begin(is_split=is_split)
        with Attachments() as attachments:
            if is_split and not self._ranks.in_lockstep:
                attachments.enter_context(workspace.shared(workspace.large_embeddings(module), module.device))
            recording = attachments.enter_context(self._recorder.record(layout.count, split=is_split))
            try:
                for micro_batch in layout.micro_batches(groups) if is_split else [layout.whole()]:
                    rows = micro_batch.rows
                    recording.begin_micro_batch(micro_batch)
                    traits |= work.run(micro_batch, recording)
                    self.sizer.after_call(layout, len(rows))
            except Exception as error:
                is_refusal = isinstance(error, MemoryLimitError)
                if not (is_refusal or is_out_of_memory(error)):
                    raise
                self._ranks.refuse_retry(error)
                shortage = _Shortage(rows, str(error) if is_refusal else log.summary(error), is_refusal)
        for _ in range(fillers):
            self._run_filler(layout, min(groups, key=len), work)
        if is_split and shortage is None:
            starts_again |= self._check.see(traits | set(recording.parts))
        return recording, shortage, starts_again or shortage is not None

    def _run_filler(self, layout: Layout, rows: range, work: Work) -> None:
        """A pass that counts for nothing, since another rank has more micro-batches."""
        module = self._run.module
        saved = SavedState(Contents(module), [module], self.sizer.budget.device)
        with self._recorder.record(layout.count, split=True) as recording:
            work.run(layout.sample(rows).whole(), recording, counts=False)
        saved.restore()

    def _shrink(self, layout: Layout, shortage: _Shortage, tries: int) -> None:
        """Make the next attempt need less than the one that failed, or give up."""
        rows, check = len(shortage.rows), self._check
        may_split = self._may_split(layout) or (check.is_due(layout) and not check.is_inexact)
        if may_split and rows >= 2 * check.fewest_rows:
            self.sizer.backoff.after_shortage(rows, layout.row_size)
        elif shortage.is_refusal or tries >= _TRIES_AT_SMALLEST:
            raise self._does_not_fit(layout, shortage)
        elif (fitter := self._run.services.get(Fitter)) is not None:
            fitter.after_shortage(self._hook)
        self._report.after_shortage(rows)

    def _does_not_fit(self, layout: Layout, shortage: _Shortage) -> MemoryLimitError:
        is_smallest = self._may_split(layout) or (layout.count == 1 and not isinstance(layout, OpaqueLayout))
        what = f"A {self._report.name} step on {len(shortage.rows)} row(s)" if is_smallest else "The whole batch"
        sizer = self.sizer
        text = shortage.message if shortage.is_refusal else str(sizer.budget.error(what, sizer.fixed, shortage.message))
        if is_smallest or self._check.communicates:
            return MemoryLimitError(text)
        if isinstance(layout, OpaqueLayout):
            return MemoryLimitError(f"The batch stays whole, since {layout.reason}.\n{text}")
        size = max(self._check.fewest_rows, min(sizer.rows(layout), layout.count // 2))
        fix = f"give MicroBatching `size: {size}`, or " * self._trains + "give the strategy `allow: [inexact_split]`"
        return MemoryLimitError(
            f"The batch fits only in micro-batches, and its step cannot be split exactly: {self._check.doubt()}. To "
            f"accept that, {fix}.\n{text}"
        )

    def _settle_joins(self, layout: Layout, recording: Recording | None, step: StepFunction) -> None:
        is_comparable = recording is not None and isinstance(layout, RowLayout)
        pairs = self._check.rows_to_compare(recording.joinable()) if recording and is_comparable else []
        with self._ranks.trials(bool(pairs)) as may_try:
            if may_try and pairs:
                self._check.compare_rows(layout, self._replayer(layout, step), pairs)
