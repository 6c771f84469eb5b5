"""This module tells the user how ``MicroBatching`` runs a step: rows of the report, later changes, and warnings."""

from lit_efficient.core import log
from lit_efficient.core.report import Applied, Checked, GivenUp
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Run, Technique
from lit_efficient.techniques.batching.layout import Layout, OpaqueLayout
from lit_efficient.techniques.batching.sizing import Sizer
from lit_efficient.techniques.batching.split_check import SplitCheck


class StepReport:
    """This reports on one step for one loader, and says each thing once."""

    def __init__(self, run: Run, owner: Technique, hook: str, sizer: Sizer, check: SplitCheck) -> None:
        self._run, self._owner, self._sizer, self._check = run, owner, sizer, check
        self._trains, self.name = hook == TRAINING, hook.removesuffix("_step").replace("predict", "prediction")
        self._rows: list[tuple[str, str]] = []
        self._topics: set[object] = set()
        self._shortages = 0

    def rows(self) -> list[tuple[str, str]]:
        return [*self._rows, *self._findings()]

    def after_measuring(self, obstacle: str | None) -> None:
        if obstacle is not None:
            self._rows.append(("memory", f"not measured: trial steps fail ({obstacle})"))

    def after_shortage(self, rows: int) -> None:
        self._shortages += 1
        if self._shortages.bit_count() == 1:  # ever more rarely
            so_far = f" ({self._shortages} times so far)" * (self._shortages > 1)
            self._tell(f"out of memory on {rows} row(s){so_far}; the batch starts again.")

    def after_batch(self, layout: Layout, groups: list[range]) -> None:
        is_in_report = self._trains and not self._run.has_reported
        for subject, outcome in self._findings():
            if self._is_first((subject, outcome.partition("gradient error")[0])) and not is_in_report:
                self._tell(f"{subject}: {outcome}")
        if is_in_report:
            row = "first batch", _describe(layout, groups)
            self._rows.insert(0, Applied(*row) if len(groups) > 1 else row)
        if len(groups) > 1:
            if self._is_first("split") and not is_in_report:
                self._tell(f"a {self.name} batch runs as {_describe(layout, groups)}.")
            if not self._check.is_exact:
                self._warn_of_split()
        elif (reason := self._why_no_effect(layout, is_first=is_in_report)) and self._is_first("no effect"):
            self._owner._warn_no_effect(reason)

    def _findings(self) -> list[tuple[str, str]]:
        check, subject = self._check, "loss" if self._trains else f"{self.name} step"
        if (finding := check.finding) is None:
            return []
        if not check.is_exact:
            outcome = "cannot be split exactly" if check.is_inexact else "not checked"
            cost = "; batches stay whole, and what does not fit is recomputed"
            return [GivenUp(subject, f"{outcome}: {check.doubt()}{cost * (not self._sizer.settings.splits_any_step)}")]
        if not self._trains:
            return []
        precision = "" if finding.full_precision else f", within the noise of {self._run.trainer.precision}"
        return [Checked(subject, f"{check.rule}; gradient error {finding.error:.1e} on {finding.sample}{precision}")]

    def _warn_of_split(self) -> None:
        check = self._check
        if not check.is_inexact:
            trouble = "could not check that"
        elif self._trains and not (check.finding and check.finding.passed):
            trouble = "they do not give the whole batch's gradient"
        else:
            trouble = "they may not do what one call would"
        if self._sizer.settings.is_explicit:
            cause, fix = "as asked", "With `size: auto` and no `max_tokens`, such a batch stays whole."
        else:
            cause, fix = "as it does not fit in memory", "Without `allow: [inexact_split]` it would stay whole."
        if self._is_first(trouble):
            log.warn(
                f"MicroBatching runs a {self.name} batch in micro-batches, {cause}, but {trouble}: {check.doubt()}. "
                + fix
            )

    def _why_no_effect(self, layout: Layout, *, is_first: bool) -> str | None:
        settings, trainer = self._sizer.settings, self._run.trainer
        if not self._trains:
            return None
        if isinstance(layout, OpaqueLayout):
            is_missed = settings.is_explicit or not self._run.memory_limits
            return f"the batch stays whole, since {layout.reason}" if is_missed else None
        if self._check.communicates and settings.is_explicit:
            return f"the batch stays whole, since {self._check.doubt()}"
        has_other_use = trainer.accumulate_grad_batches > 1 or trainer.world_size > 1 or self._run.memory_limits
        if is_first and settings.is_explicit and not has_other_use:
            return (
                f"a batch of {layout.count} rows is within `size` and `max_tokens`; it is split only if it runs out of "
                "memory"
            )
        return None

    def _is_first(self, topic: object) -> bool:
        is_first = topic not in self._topics
        self._topics.add(topic)
        return is_first

    def _tell(self, news: str) -> None:
        log.info(f"MicroBatching, step {self._run.trainer.global_step}: {news}")


def _describe(layout: Layout, groups: list[range]) -> str:
    sizes = sorted(map(len, groups))
    if len(sizes) == 1:
        return "whole" if isinstance(layout, OpaqueLayout) else f"{layout.count} row(s), whole"
    each = str(sizes[0]) if sizes[0] == sizes[-1] else f"{sizes[0]} to {sizes[-1]}"
    return f"{layout.count} rows in {len(sizes)} micro-batches of {each}"
