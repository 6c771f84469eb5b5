"""This module holds the loop of ``MicroBatching``, which runs one batch whole or in micro-batches.

For each batch it asks ``sizing`` how many rows fit and ``split_check`` whether the step may be split, and calls the
step. If memory runs out, the batch starts again. Nothing outside sees an attempt before it has succeeded: logs are held
back, and gradients and the module's state are put back. ``training`` and ``evaluation`` supply the calls themselves.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, workspace
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.saved_state import Contents
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Run, Technique
from lit_efficient.techniques.batching.layout import Layout, LayoutReader, MicroBatch, OpaqueLayout, RowLayout
from lit_efficient.techniques.batching.metrics import Metrics
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import Recording, record
from lit_efficient.techniques.batching.replay import Replayer
from lit_efficient.techniques.batching.report import StepReport
from lit_efficient.techniques.batching.sizing import Sizer, SizeSettings, divide
from lit_efficient.techniques.batching.split_check import SplitCheck
from lit_efficient.techniques.batching.trial import StepFunction, StepState
from lit_efficient.techniques.recomputation.fitting import Fitter

_TRIES_AT_SMALLEST = 3
"""A shortage may pass, so a micro-batch that cannot shrink is tried this often before the run ends."""


@dataclass(frozen=True)
class Shortage:
    """A shortage records that the step has run out of memory on these ``rows``."""

    rows: range
    message: str
    is_refusal: bool
    """Whether ``Fitting`` has found that nothing fits, as opposed to an allocation that failed."""


class Executor(ABC):
    """An executor runs one of the module's four steps, named by ``hook``, on the batches of one loader."""

    def __init__(
        self, run: Run, owner: Technique, hook: str, ranks: Ranks, settings: SizeSettings, weight_by: str = "auto"
    ) -> None:
        self._run, self._trainer, self._module = run, run.trainer, run.module
        self._hook, self._ranks, self._settings = hook, ranks, settings
        self._layouts, self._metrics = LayoutReader(run.trainer, run.module), Metrics(run.module)
        self._sizer, self._check = Sizer(run, hook, settings), SplitCheck(run.module, ranks, weight_by)
        self._report = StepReport(run, owner, hook, self._sizer, self._check)
        self._step: StepFunction
        """It calls the step with the running batch's other arguments."""
        self._is_split = False
        self.inexact_size: int | None = None
        """The rows of a micro-batch, if the last batch was split although that is not exact."""
        self._output: Any = None

    @abstractmethod
    def _call(self, micro_batch: MicroBatch, recording: Recording) -> set[Hashable]:
        """Run one micro-batch, or the whole batch. Gives the form of its loss, if it has one."""

    @abstractmethod
    def _finish(self, returned: dict[str, Any] | None) -> Any:
        """Return the step's output for the whole batch. ``returned`` is joined from its micro-batches."""

    def _clear(self) -> None:
        """Drop what a failed attempt or the last update has left, before a trial or another attempt."""
        self._output = None

    def _execute(self, layout: Layout) -> Any:
        """Run a batch that the sizer has seen, and start again after a shortage, or if the split needs a new check."""
        failed: list[range] = []
        while True:
            groups = self._divide(layout)
            self._is_split = len(groups) > 1
            saved = None if self._ranks.in_lockstep else StepState(self._trainer, Contents(self._module))
            recording, shortage, needs_check = self._attempt(layout, groups)
            if saved is None or not self._ranks.any(needs_check or shortage is not None):
                break
            del recording
            self._clear()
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
        self._settle_joins(layout, recording)
        self._report.after_batch(layout, groups)
        self.inexact_size = len(groups[0]) if self._is_split and not self._check.is_exact else None
        self._sizer.backoff.after_batch(layout.count * layout.row_size)
        self._check.after_batch()
        with private.logging_as(self._module, self._hook):
            returned = recording.pass_on(self._check.joins)
        try:
            return self._finish(returned)
        finally:
            self._output = None

    def _divide(self, layout: Layout) -> list[range]:
        """Return the rows of each micro-batch, after running the trials that it takes to know them, if any."""
        sizer, check, ranks = self._sizer, self._check, self._ranks
        is_possible = not isinstance(layout, OpaqueLayout) and not check.communicates
        could_split = is_possible and (self._settings.splits_any_step or not check.is_inexact)
        measures = could_split and sizer.wants_trials(layout)
        if measures and sizer.fixed.total > sizer.budget.limit.most:
            raise sizer.budget.error(f"Before any activations, {self._report.name}", sizer.fixed)
        with ranks.trials(measures or (ranks.in_lockstep and check.is_due(layout))) as may_try:
            if may_try and measures:
                self._clear()
                self._report.after_measuring(sizer.run_trials(layout, self._step))
            # With sharded gradients the weighting cannot change between two updates, so it is found at the start.
            needs_rule = ranks.in_lockstep or (could_split and sizer.rows(layout) < layout.count)
            if may_try and ranks.any(needs_rule and check.is_due(layout)):
                self._clear()
                self._run_check(layout)
        return divide(layout, sizer.rows(layout) if self._may_split(layout) else layout.count, check.fewest_rows)

    def _may_split(self, layout: Layout) -> bool:
        is_possible = not isinstance(layout, OpaqueLayout) and not self._check.communicates
        return is_possible and (self._check.is_exact or self._settings.splits_any_step)

    def _run_check(self, layout: Layout) -> None:
        """Check whether the step may be split. That takes a few rows together, even if micro-batches have one."""
        sizer, rows = self._sizer, max(3, self._settings.rows(layout))
        if sizer.is_at_risk(layout) and layout.count > 1:
            rows = min(sizer.rows_that_fit(layout), max(3, sizer.rows(layout)))
        self._check.run(layout, self._replayer(layout), rows)

    def _replayer(self, layout: Layout) -> Replayer:
        room = self._sizer.room_for_check if self._sizer.is_at_risk(layout) else math.inf
        return Replayer(self._metrics, self._step, layout.count, room, trains=self._hook == TRAINING)

    def _attempt(self, layout: Layout, groups: list[range]) -> tuple[Recording, Shortage | None, bool]:
        """Run the batch once. Return its recording, the shortage if any, and whether the split needs a new check."""
        module, forms, rows = self._module, set[Hashable](), groups[0]
        with Attachments() as attachments:
            if self._is_split and not self._ranks.in_lockstep:
                attachments.enter_context(workspace.shared(workspace.large_embeddings(module), module.device))
            recording = attachments.enter_context(record(self._metrics, layout.count, split=self._is_split))
            try:
                for micro_batch in layout.micro_batches(groups) if self._is_split else [layout.whole()]:
                    rows = micro_batch.rows
                    recording.begin_micro_batch(rows)
                    forms |= self._call(micro_batch, recording)
                    self._sizer.after_call(layout, len(rows))
            except Exception as error:
                is_refusal = isinstance(error, MemoryLimitError)
                if not (is_refusal or is_out_of_memory(error)):
                    raise
                self._ranks.refuse_retry(error)
                return recording, Shortage(rows, str(error) if is_refusal else log.summary(error), is_refusal), False
        return recording, None, self._is_split and self._check.see(forms | set(recording.parts))

    def _shrink(self, layout: Layout, shortage: Shortage, tries: int) -> None:
        """Make the next attempt need less than the one that failed, or give up."""
        rows, check = len(shortage.rows), self._check
        may_split = self._may_split(layout) or (check.is_due(layout) and not check.is_inexact)
        if may_split and rows >= 2 * check.fewest_rows:
            self._sizer.backoff.after_shortage(rows, layout.row_size)
        elif shortage.is_refusal or tries >= _TRIES_AT_SMALLEST:
            raise self._does_not_fit(layout, shortage)
        elif (fitter := self._run.services.get(Fitter)) is not None:
            fitter.after_shortage(self._hook)
        self._report.after_shortage(rows)

    def _does_not_fit(self, layout: Layout, shortage: Shortage) -> MemoryLimitError:
        is_smallest = self._may_split(layout) or (layout.count == 1 and not isinstance(layout, OpaqueLayout))
        what = f"A {self._report.name} step on {len(shortage.rows)} row(s)" if is_smallest else "The whole batch"
        sizer = self._sizer
        text = shortage.message if shortage.is_refusal else str(sizer.budget.error(what, sizer.fixed, shortage.message))
        if is_smallest or self._check.communicates:
            return MemoryLimitError(text)
        if isinstance(layout, OpaqueLayout):
            return MemoryLimitError(f"The batch stays whole, since {layout.reason}.\n{text}")
        size = max(self._check.fewest_rows, min(sizer.rows(layout), layout.count // 2))
        by_size = f"give MicroBatching `size: {size}`, or " if self._hook == TRAINING else ""
        return MemoryLimitError(
            f"The batch fits only in micro-batches, and its step cannot be split exactly: {self._check.doubt()}. To "
            f"accept that, {by_size}give the strategy `allow: [inexact_split]`.\n{text}"
        )

    def _settle_joins(self, layout: Layout, recording: Recording) -> None:
        joins = self._check.joins
        is_open = joins.undecided and self._is_split and isinstance(layout, RowLayout)
        pairs = joins.rows_to_compare(recording.joinable()) if is_open else []
        with self._ranks.trials(bool(pairs)) as may_try:
            if may_try and pairs:
                self._check.compare_rows(layout, self._replayer(layout), pairs)
