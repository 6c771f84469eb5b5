"""This module keeps what is known of whether a step may be split, and of how its micro-batches are put together.

The check runs when a batch first has to be split. It runs again only if it could not tell, or if a real micro-batch
shows a term or a logged name that it has not seen.
"""

import math
from collections.abc import Hashable, Sequence

from lightning.pytorch import LightningModule

from lit_efficient.techniques.batching.comparison import Comparer, Comparison, Finding
from lit_efficient.techniques.batching.denominators import COMPILED
from lit_efficient.techniques.batching.join_rules import JoinRules
from lit_efficient.techniques.batching.layout import Layout, OpaqueLayout
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.replay import Replay, Replayer
from lit_efficient.techniques.batching.sampling import differences
from lit_efficient.techniques.batching.trial import CommunicatesError, has_lazy_weights
from lit_efficient.techniques.batching.weighting import (
    AskedWeighting,
    ByDenominator,
    BySamples,
    Summed,
    Weighting,
    obstacle_in,
)

# Data with endless novelty, such as a log name for each sample, must not make every step a check.
_MOST_CHECKS = 16


class SplitCheck:
    """This decides when to check a step, and holds the outcome. Ranks share ``finding`` and ``rule``, not ``joins``."""

    def __init__(self, module: LightningModule, ranks: Ranks, weight_by: str) -> None:
        self._module, self._ranks = module, ranks
        self.asked, self.joins = AskedWeighting(module, weight_by), JoinRules()
        self.finding: Finding | None = None
        self.rule: Weighting | None = None
        """The weighting that passed the check, or else the best guess."""
        self._refuted: set[Weighting] = set()
        self._traits: set[Hashable] = set()
        self._differences: set[Hashable] | None = None
        """The ways in which the checked rows differed. It is ``None`` if other rows could not change the outcome."""
        self._has_news = False
        self._checks = self._batches = self._next_try = 0

    @property
    def is_exact(self) -> bool:
        return self.finding is not None and bool(self.finding.passed) and not self.finding.cause

    @property
    def is_inexact(self) -> bool:
        """Whether a split was shown to be wrong, as opposed to not checked."""
        return self.finding is not None and self.finding.error is not None and not self.is_exact

    @property
    def communicates(self) -> bool:
        return self.finding is not None and self.finding.communicates

    @property
    def fewest_rows(self) -> int:
        return 1 if self.finding is None else self.finding.fewest_rows

    def doubt(self) -> str:
        """Why a split is not known to be exact."""
        if (finding := self.finding) is None:
            return "it has not been checked"
        if finding.passed or finding.error is None or not math.isfinite(finding.error):
            return finding.cause
        error = f"{100 * finding.error:.2g}%" if finding.error < 0.1 else f"{finding.error:.0%}"
        return f"gradient error {error} on {finding.sample}; likely cause: {finding.cause}"

    def is_due(self, layout: Layout) -> bool:
        if self._checks >= _MOST_CHECKS or isinstance(layout, OpaqueLayout):
            return False
        if self._has_news or self.is_inexact:
            return self._has_news
        if not self.is_exact:
            return self._batches >= self._next_try
        return self._differences is not None and not differences(layout) <= self._differences

    def see(self, traits: set[Hashable]) -> bool:
        """Note the loss's forms and the values' names in a split batch, and return whether they need a new check."""
        is_new, was_compiled = not traits <= self._traits, COMPILED in self._traits
        if is_new and self._checks < _MOST_CHECKS and self.finding is not None and self.finding.error is not None:
            self._traits |= traits
            self._has_news = self.is_exact or (COMPILED in traits and not was_compiled)
        return self._has_news

    def after_batch(self) -> None:
        self._batches += 1

    def run(self, layout: Layout, replayer: Replayer, rows_that_fit: int) -> None:
        """Check the split on rows of this batch. All ranks call this together."""
        self._checks, self._next_try, self._has_news = self._checks + 1, self._batches + 2**self._checks, False
        comparison = self._compare(layout, replayer, rows_that_fit)
        finding, whole, split = comparison.finding, comparison.whole, comparison.split
        if whole is not None and split is not None:
            self._traits |= whole.traits | split.traits
            self._learn_joins(whole, split, replayer, next(iter(finding.passed), finding.guess))
            if finding.passed and not finding.cause:
                obstacle = obstacle_in(self._module) if replayer.trains else None
                unjoinable = self.joins.doubt(split.recording.joinable(), len(split.calls))
                finding.cause = obstacle or split.recording.doubt or unjoinable or ""
        if self.asked.hook is not None:  # a bound method would take the module along to the other ranks
            finding.failed, finding.guess, finding.passed = set(), None, [BySamples()] * bool(finding.passed)
        self._judge(self._ranks.gather(finding))
        # A lone mean in the graph holds for any rows. Other rules may have passed only because these rows were alike.
        is_settled = whole is not None and whole.calls[0].reading.terms < 2 and isinstance(self.rule, ByDenominator)
        needs_no_more = is_settled or not replayer.trains
        self._differences = None if needs_no_more else differences(layout) | (self._differences or set())

    def compare_rows(
        self, layout: Layout, replayer: Replayer, pairs: list[tuple[Sequence[int], Sequence[int]]]
    ) -> None:
        """Settle how to join a value that the checked rows did not show, such as the count of a rare event."""
        for first, second in pairs:
            sample = layout.sample([*first, *second])
            whole = replayer.whole(sample)
            split = replayer.split(sample, [range(len(first)), range(len(first), sample.count)])
            if isinstance(whole, Replay) and isinstance(split, Replay):
                for call in split.calls if replayer.trains else ():
                    call.weights.update({rule: call.weight(rule) for rule in self.joins.weightings})
                self._learn_joins(whole, split, replayer, self.rule)
        self.joins.give_up_on_undecided()
        if self.finding is not None and self.is_exact and self.joins.inexact:
            key = min(map(str, self.joins.inexact))
            self.finding.cause = f"micro-batches do not give the whole batch's value of {key}"

    def _compare(self, layout: Layout, replayer: Replayer, rows_that_fit: int) -> Comparison:
        if isinstance(layout, OpaqueLayout):
            return Comparison(Finding(layout.reason))
        if has_lazy_weights(self._module):
            return Comparison(Finding("lazy layers get their shapes in the first step"))
        try:
            comparison = Comparer(replayer, self.asked, COMPILED not in self._traits).run(layout, rows_that_fit)
        except CommunicatesError:
            return Comparison(Finding("the step exchanges data with other ranks", math.inf, communicates=True))
        if layout.has_other_rows and not comparison.finding.cause:
            comparison.finding.cause = "the parts of the batch have different numbers of rows"
        return comparison

    def _judge(self, findings: list[Finding]) -> None:
        compared = [finding for finding in findings if finding.error is not None]
        if not compared:
            self.finding = self.finding if self.is_exact or self.is_inexact else findings[0]
            return
        self._refuted.update(*(finding.failed for finding in compared))
        worst = max(compared, key=lambda each: (each.communicates, not each.passed, bool(each.cause), each.error))
        worst.fewest_rows = max(self.fewest_rows, *(finding.fewest_rows for finding in compared))
        left = [rule for finding in compared for rule in finding.passed if rule not in self._refuted]
        if worst.passed and not left:
            worst.passed, worst.cause = [], "the loss is averaged differently from one batch to another"
        self.finding = worst
        self.rule = self.asked.hook or (left[0] if worst.passed else worst.guess)

    def _learn_joins(self, whole: Replay, split: Replay, replayer: Replayer, rule: Weighting | None) -> None:
        for call in split.calls if replayer.trains else ():
            call.weights[None] = call.weight(BySamples() if rule is None or isinstance(rule, Summed) else rule)
        recording = split.recording
        self.joins.learn(whole.recording.joinable(), recording.joinable(), recording.reductions, replayer.tolerance)
