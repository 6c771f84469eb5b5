"""Tells the user how batches are run: the rows of the report, later changes, and warnings."""

from lit_efficient.core import log, private
from lit_efficient.core.report import Applied, Checked, Gain, GivenUp
from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Run, Technique
from lit_efficient.techniques.batching.layout import Layout, OpaqueLayout
from lit_efficient.techniques.batching.plan import Plan
from lit_efficient.techniques.batching.sizing import Sizer
from lit_efficient.techniques.batching.slicing import Slicer
from lit_efficient.techniques.batching.splitting import Splitting
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.limits import Limit


class Notices:
    """Says each thing once."""

    def __init__(self) -> None:
        self._topics: set[object] = set()

    def is_first(self, topic: object) -> bool:
        is_first = topic not in self._topics
        self._topics.add(topic)
        return is_first

    def warn(self, topic: str, message: str) -> None:
        if self.is_first(topic):
            log.warn(message)

    def note(self, topic: str, message: str) -> None:
        if self.is_first(topic):
            log.info(message)


class RunReport(Notices):
    def __init__(self, run: Run, owner: Technique, splitting: Splitting | None, sizer: Sizer | None) -> None:
        super().__init__()
        self._run, self._owner, self._splitting, self._sizer = run, owner, splitting, sizer
        self._name = type(owner).__name__
        self._rows: dict[str, str] = {}
        self.peak: float | None = None
        self._limit: Limit | None = None
        self._is_measured = False
        self._rows_in_step = self._shortages = self._first_rows = 0

    def rows(self) -> list[tuple[str, str]]:
        rows, trainer = self._findings(), self._run.trainer
        self._topics.update(map(_without_figures, rows))
        batches, ranks = trainer.accumulate_grad_batches, trainer.world_size
        if not self._run.module.automatic_optimization:
            rows.append(("step", "whole, as the module uses manual optimization"))
        elif batches > 1 or ranks > 1:
            total = f" of {self._first_rows * batches} rows" * (self._first_rows > 0)
            rows.append(
                Applied(
                    "optimizer step", f"{batches} batch(es) on each of {ranks} rank(s), weighted as one batch{total}"
                )
            )
        if self._sizer is None:
            return rows
        first = sorted(self._rows.items(), key=lambda row: row[0] != "first batch")
        return [*(Applied(*row) if "micro-batches" in row[1] else row for row in first), *rows, self.gain()]

    def gain(self) -> Gain:
        if self.peak is None or self._limit is None:
            return Gain("", f"the first batch ran as {self._rows.get('first batch', 'it came')}")
        limit = f"{show(self._limit.most)} {'allowed' if self._limit.is_users else 'free'}"
        return Gain(
            f"memory {'measured' if self._is_measured else 'estimated'} in trials",
            f"trains in {show(self.peak)} of {limit}",
        )

    def set_memory(self, need: Footprint, limit: Limit, bound: str) -> None:
        self.peak, self._limit, self._is_measured = need.total, limit, bound == "peak"
        self.set_row("memory", f"{bound} {need} of {limit}")

    def set_first_rows(self, of_each_rank: list[int]) -> None:
        self._first_rows = sum(of_each_rank)

    def set_row(self, subject: str, outcome: str) -> None:
        if self._run.has_reported and self._rows.get(subject) != outcome:
            self._tell(f"{subject}: {outcome}")
        self._rows[subject] = outcome

    def not_measured(self, reason: str) -> None:
        self.set_row("memory", f"not measured: {reason}")
        self.warn_of_limit(reason)

    def warn_of_limit(self, obstacle: str) -> None:
        if self._run.memory_limits:
            self.warn("unmeasured", f"MicroBatching cannot keep to `memory_limit`: {obstacle}.")

    def after_running_out(self, rows: int) -> None:
        self._shortages += 1
        if self._shortages.bit_count() == 1:  # ever more rarely
            so_far = f" ({self._shortages} times so far)" * (self._shortages > 1)
            self._tell(f"out of memory on {rows} row(s){so_far}; the batch starts again.")

    def after_check(self) -> None:
        for row in self._findings() if self._run.has_reported else ():
            if self.is_first(_without_figures(row)):
                self._tell(f"{row[0]}: {row[1]}")

    def before_batch(self, layout: Layout, plan: Plan, *, is_shared: bool) -> None:
        splitting, sizer = self._splitting, self._sizer
        if not self._run.has_reported:
            self._rows["first batch"] = _describe(layout, plan.micro_batches)
        if splitting is None:
            return
        has_other_use = is_shared or layout.packing or self._run.memory_limits or plan.slicing
        if plan.is_split:
            if not splitting.is_exact or splitting.plainness.keeps_whole(layout):
                self._warn_of_split(splitting)
        elif splitting.is_inexact and sizer is None:
            self.warn("inexact", f"{self._name} cannot give the gradient of one large batch: {splitting.doubt()}.")
        elif sizer is None or self._run.memory_limits or plan.slicing:
            return
        elif splitting.is_inexact:
            self._no_effect(f"the batch stays whole, since {splitting.result and splitting.result.cause}")
        elif isinstance(layout, OpaqueLayout):
            self._no_effect(f"the batch stays whole, since {layout.reason}")
        elif sizer.is_explicit and not (self._run.has_reported or has_other_use):
            self._no_effect(
                f"a batch of {layout.count} rows is within `size` and `max_tokens`, and nothing is packed; it is split "
                "only if it runs out of memory"
            )

    def after_batch(self, layout: Layout, plan: Plan, skipped_rows: int) -> None:
        self.after_check()
        slicer = self._run.services.get(Slicer)
        if (
            plan.slicing is not None
            and slicer
            and slicer.largest_slice
            and self.is_first("slices")
            and self._run.has_reported
        ):
            self._tell(f"the batch runs whole, which costs up to a forward pass more; {slicer.outcome()}")
        if 0 < skipped_rows < layout.count:
            self.note(
                "skipped", f"{self._name}: the step gave no loss for some micro-batches; the others make the batch."
            )
        self._rows_in_step += layout.count
        trainer = self._run.trainer
        if not private.optimizer_steps_now(trainer):
            return
        batches, asked = private.batch_index(trainer) + 1, trainer.accumulate_grad_batches
        if batches < asked and self._splitting is not None:
            self.warn(
                "short",
                f"An epoch has only {batches} batch(es), so `accumulate_grad_batches={asked}` is never reached: the "
                f"effective batch is {self._rows_in_step * trainer.world_size} samples. Lower it to {batches}, or use "
                "more data.",
            )
        self._rows_in_step = 0

    def _tell(self, news: str) -> None:
        log.info(f"{self._name}, step {self._run.trainer.global_step}: {news}")

    def _findings(self) -> list[tuple[str, str]]:
        splitting = self._splitting
        if splitting is None or (result := splitting.result) is None:
            return []
        is_whole = self._sizer is not None and not self._sizer.has_consent
        cost = "; batches stay whole, and what does not fit is recomputed, for up to a forward pass" * is_whole
        if not splitting.is_exact:
            outcome = "cannot be split exactly" if splitting.is_inexact else "not checked"
            return [GivenUp("loss", f"{outcome}: {splitting.doubt()}{cost}")]
        precision = "" if result.full_precision else f", within the noise of {self._run.trainer.precision}"
        rows: list[tuple[str, str]] = [
            Checked("loss", f"{splitting.rule}; gradient error {result.error:.1e} on {result.sample}{precision}")
        ]
        if self._sizer is not None and (reason := splitting.plainness.reason) is not None:
            cost = cost if splitting.plainness.refusal else cost.replace("batches", "such batches")
            rows.append(GivenUp("step", f"cannot be split exactly: {reason}{cost}"))
        return rows

    def _warn_of_split(self, splitting: Splitting) -> None:
        trouble = "they do not give the whole batch's gradient" if splitting.is_inexact else "could not check that"
        trouble = "they may not do what one call would" if splitting.is_exact else trouble
        if self._sizer is not None and not self._sizer.is_explicit:
            cause = f"as that of step {self._run.trainer.global_step} does not fit in memory"
            fix = "Without `allow: [inexact_split]` it would stay whole."
        else:
            cause, fix = "as asked", "With `size: auto` and no `max_tokens`, such a batch stays whole."
        self.warn(
            trouble, f"{self._name} runs the batch in micro-batches, {cause}, but {trouble}: {splitting.doubt()}. {fix}"
        )

    def _no_effect(self, reason: str) -> None:
        if self.is_first("no effect"):
            self._owner._warn_no_effect(reason)


def _describe(layout: Layout, groups: tuple[range, ...]) -> str:
    sizes = sorted(map(len, groups))
    if len(sizes) == 1:
        return "whole" if isinstance(layout, OpaqueLayout) else f"{layout.count} row(s), whole"
    each = str(sizes[0]) if sizes[0] == sizes[-1] else f"{sizes[0]} to {sizes[-1]}"
    return f"{layout.count} rows in {len(sizes)} micro-batches of {each}"


def _without_figures(row: tuple[str, str]) -> tuple[str, str]:
    return row[0], row[1].partition("gradient error")[0]
