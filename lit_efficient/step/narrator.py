"""Tells the user how batches are run: the rows of the table, later changes, and warnings."""

import math
from collections.abc import Iterable

from lit_efficient.core import log, private
from lit_efficient.core.technique import Run, Technique
from lit_efficient.step.checks import percent
from lit_efficient.step.layout import HookLayout, Layout, OpaqueLayout, RowLayout
from lit_efficient.step.proof import Proof
from lit_efficient.step.recording import Key
from lit_efficient.step.sizing import Plan, Sizer


class Narrator:
    def __init__(self, run: Run, owner: Technique, proof: Proof, sizer: Sizer | None) -> None:
        self._run, self._owner, self._proof, self._sizer = run, owner, proof, sizer
        self._name = type(owner).__name__
        self._first_batch = "none has run"
        self._is_hooked = False
        self._told: set[tuple[str, str]] = set()
        self._warned: set[str] = set()
        self._rows_in_window = 0
        self._sizing: dict[str, str] = {}
        self._times_out_of_memory = 0

    def rows(self) -> list[tuple[str, str]]:
        """The table's rows."""
        rows = self._findings()
        self._told = set(map(_without_figures, rows))
        trainer = self._run.trainer
        if trainer.accumulate_grad_batches > 1 or trainer.world_size > 1:
            across = f"{trainer.accumulate_grad_batches} batch(es) on each of {trainer.world_size} rank(s)"
            rows.append(("optimizer step", f"{across}, weighted as one batch"))
        return rows if self._sizer is None else [("first batch", self._first_batch), *self._sizing.items(), *rows]

    def set_row(self, subject: str, outcome: str) -> None:
        if self._run.has_reported and self._sizing.get(subject) != outcome:
            self._tell(f"{subject}: {outcome}")
        self._sizing[subject] = outcome

    def after_running_out(self, rows: int) -> None:
        self._times_out_of_memory += 1
        if self._times_out_of_memory.bit_count() == 1:  # ever more rarely
            so_far = f" ({self._times_out_of_memory} times so far)" if self._times_out_of_memory > 1 else ""
            self._tell(f"out of memory on {rows} row(s){so_far}; the batch starts again in smaller pieces.")

    def _tell(self, news: str) -> None:
        log.info(f"{self._name}, step {self._run.trainer.global_step}: {news}")

    def after_check(self) -> None:
        if not self._run.has_reported:
            return
        for row in self._findings():
            if _without_figures(row) not in self._told:
                self._told.add(_without_figures(row))
                self._tell(f"{row[0]}: {row[1]}")

    def before_batch(self, layout: Layout, plan: Plan, *, relied_on: bool) -> None:
        verdict, finding = self._proof.verdict, self._proof.verdict.finding
        if self._proof.batches == 1:
            self._first_batch = _describe(layout, plan)
            self._is_hooked = isinstance(layout, HookLayout)
        if verdict.is_exact or finding is None:
            is_idle = self._proof.batches == 1 and not relied_on and self._sizer is not None
            if is_idle and self._sizer is not None and self._sizer.is_explicit and not self._run.memory_limits:
                self._no_effect(
                    f"a batch of {layout.count} rows is within `size` and `max_tokens`, and nothing is cut; it is "
                    "split only if it runs out of memory"
                )
        elif len(plan.groups) > 1:
            self._warn_of_split()
        elif self._sizer is None:
            if verdict.is_inexact:
                self.warn("inexact", f"{self._name} cannot give the gradient of one large batch: {self.doubt()}.")
        elif verdict.is_inexact or isinstance(layout, OpaqueLayout):
            fix = "" if verdict.communicates or not verdict.is_inexact else "; set `size` to split it all the same"
            self._no_effect(f"the batch stays whole, since {finding.cause}{fix}")

    def after_batch(self, layout: Layout, skipped_rows: int, *, closes_window: bool) -> None:
        if 0 < skipped_rows < layout.count:
            self._note(
                "skipped", f"{self._name}: `training_step` gave no loss for some pieces; the others make the batch."
            )
        self._rows_in_window += layout.count
        if not closes_window:
            return
        trainer = self._run.trainer
        batches, asked = private.batch_index(trainer) + 1, trainer.accumulate_grad_batches
        if batches < asked:
            samples = self._rows_in_window * trainer.world_size
            self.warn(
                "short",
                f"An epoch has only {batches} batch(es), so `accumulate_grad_batches={asked}` is never reached: the "
                f"effective batch is {samples} samples. Lower it to {batches}, or use more data.",
            )
        self._rows_in_window = 0

    def _findings(self) -> list[tuple[str, str]]:
        rows = [("loss", self._loss_outcome())]
        if self._proof.last_cut is not None:
            guess, cut = self._proof.last_cut
            is_used = self._proof.verdict.is_exact or (self._sizer is not None and self._sizer.is_explicit)
            outcome = cut.outcome if is_used or cut.padding is None else "kept, as the batch stays whole"
            rows.append((f"padding in {guess.describe()}", outcome))
        elif self._sizer is not None:
            reason = "efficient_split_batch makes the pieces" if self._is_hooked else "none found so far"
            rows.append(("padding", reason if self._proof.may_cut else "kept (`trim_padding: false`)"))
        if self._sizer is not None and self._proof.verdict.is_exact:
            joins = self._proof.joins
            if joins.inexact:
                rows.append((names_of(joins.inexact), "approximate: the pieces' values do not give the whole batch's"))
            if joins.refilled:
                rows.append((names_of(joins.refilled), "zeros stand where padding was cut"))
        return rows

    def _loss_outcome(self) -> str:
        verdict, finding = self._proof.verdict, self._proof.verdict.finding
        if finding is None:
            return "not checked yet"
        if verdict.is_exact:
            precision = "" if finding.full_precision else f", within the noise of {self._run.trainer.precision}"
            return f"{verdict.rule}; gradient error {finding.error:.1e} on {finding.sample}{precision}"
        return f"cannot be split exactly: {self.doubt()}" if verdict.is_inexact else f"not checked: {finding.cause}"

    def doubt(self) -> str:
        finding = self._proof.verdict.finding
        assert finding is not None
        if finding.error is None or not math.isfinite(finding.error):
            return finding.cause
        return f"gradient error {percent(finding.error)} on {finding.sample}; likely cause: {finding.cause}"

    def _warn_of_split(self) -> None:
        is_inexact = self._proof.verdict.is_inexact
        if self._sizer is not None and not self._sizer.is_explicit:
            trouble = "the pieces do not give the whole batch's gradient" if is_inexact else "could not check that"
            self.warn(
                f"forced, {trouble}",
                f"{self._name} splits the batch of step {self._run.trainer.global_step}, which does not fit in memory, "
                f"but {trouble}: {self.doubt()}. Batches that fit stay whole.",
            )
        elif is_inexact:
            self.warn(
                "inexact",
                f"{self._name} splits the batch as asked, but the pieces do not give the whole batch's gradient: "
                f"{self.doubt()}. With `size: auto` and no `max_tokens` the batch stays whole.",
            )
        else:
            self.warn("unchecked", f"{self._name} splits the batch as asked, but could not check that: {self.doubt()}.")

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._warned
        self._warned.add(topic)
        return is_first

    def warn(self, topic: str, message: str) -> None:
        if self._is_first(topic):
            log.warn(message)

    def _note(self, topic: str, message: str) -> None:
        if self._is_first(topic):
            log.info(message)

    def _no_effect(self, reason: str) -> None:
        if self._is_first("no effect"):
            self._owner._warn_no_effect(reason)


def _describe(layout: Layout, plan: Plan) -> str:
    if isinstance(layout, OpaqueLayout):
        return "whole"
    sizes = sorted(map(len, plan.groups))
    if len(sizes) == 1:
        text = f"{layout.count} row(s), whole"
    else:
        each = str(sizes[0]) if sizes[0] == sizes[-1] else f"{sizes[0]} to {sizes[-1]}"
        text = f"{layout.count} rows in {len(sizes)} pieces of {each}"
    if plan.padding is not None and isinstance(layout, RowLayout):
        lengths = layout.lengths(plan.padding)
        computed = sum(len(group) * lengths[list(group)].max(0).sum() for group in plan.groups)
        text += f"; {computed:,} of {layout.count * plan.padding.widths(layout.rows).sum():,} positions computed"
    return text


def _without_figures(row: tuple[str, str]) -> tuple[str, str]:
    return row[0], row[1].partition("gradient error")[0]


def names_of(keys: Iterable[object]) -> str:
    return ", ".join(sorted({f"{key.kind} {key.name!r}" for key in keys if isinstance(key, Key)}))
