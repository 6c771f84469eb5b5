"""Whether a module's step may be split or weighted, by what has been checked so far, and when to check again."""

import math
from collections.abc import Hashable, Iterable

from lightning.pytorch import LightningModule
from torch import nn

from lit_efficient.core.technique import module_hook
from lit_efficient.step import weighting
from lit_efficient.step.check import GradientCheck, Replay, percent
from lit_efficient.step.denominators import COMPILED, LossReading
from lit_efficient.step.join_rules import JoinRules
from lit_efficient.step.layout import HookLayout, Layout, MicroBatch, OpaqueLayout, RowLayout
from lit_efficient.step.plan import Pairs
from lit_efficient.step.ranks import Ranks
from lit_efficient.step.split_check import Comparison, SplitCheck, SplitResult
from lit_efficient.step.weighting import ByDenominator, ByHook, BySamples, Summed, Weighting
from lit_efficient.trials.trial import CommunicatesError

# Data with endless novelty (a log name for each sample, say) must not make every step a check.
_MOST_CHECKS_FOR_NOVELTY = 24
_EAGER_BATCHES = 8


class Splitting:
    """Checks when a batch first depends on it, and again when a batch or the loss shows something new.

    All ranks hold the same ``result``.
    """

    def __init__(self, module: LightningModule, ranks: Ranks, weight_by: str) -> None:
        self._module, self._ranks, self._weight_by = module, ranks, weight_by
        hook = module_hook(module, "efficient_loss_weight")
        self._hook = None if hook is None else ByHook(hook)
        self.result: SplitResult | None = None
        self.rule: Weighting | None = None
        self.is_exact = False
        self.joins = JoinRules()
        self.changing_buffers: set[str] = set()
        self.batches = 0
        """Those that have depended on it."""
        self._refuted_rules: set[Weighting] = set()
        self._guessed_rule: Weighting | None = None
        self._met: set[Hashable] = set()
        self._checks, self._checked_at, self._may_drift = 0, -1, False

    @property
    def is_inexact(self) -> bool:
        """Shown to be wrong, as opposed to not checked yet."""
        return not self.is_exact and self.result is not None and self.result.error is not None

    @property
    def communicates(self) -> bool:
        return self.result is not None and self.result.communicates

    @property
    def fewest_rows(self) -> int:
        return 1 if self.result is None else self.result.fewest_rows

    @property
    def checked(self) -> frozenset[Hashable] | None:
        """The traits of batches, losses and logs that need no new check. ``None`` if none does."""
        return frozenset(self._met) if self.is_exact and self._checks < _MOST_CHECKS_FOR_NOVELTY else None

    def doubt(self) -> str:
        assert self.result is not None
        if self.result.error is None or not math.isfinite(self.result.error):
            return self.result.cause
        return f"gradient error {percent(self.result.error)} on {self.result.sample}; likely cause: {self.result.cause}"

    def weighting(self, micro_batch: MicroBatch, reading: LossReading) -> Weighting:
        """The checked rule, or failing that one guess for the whole run."""
        if self._guessed_rule is None and self.rule is None:
            counted: list[Weighting] = [ByDenominator(0)] if reading.denominators else []
            if self._weight_by == "tokens":
                counted += weighting.label_counts(micro_batch.batch)
            self._guessed_rule = weighting.unproven(self._weight_by, reading, counted)
        rule = self._hook or self.rule or self._guessed_rule
        assert rule is not None
        return rule

    def is_check_due(self, layout: Layout, traits: Iterable[Hashable] = ()) -> bool:
        if self.result is None:
            return True
        if self.is_inexact or isinstance(layout, OpaqueLayout):
            return False
        if (checked := self.checked) is not None and not checked.issuperset({*_traits(layout), *traits}):
            return True
        number = self.batches + 1
        is_scheduled = number.bit_count() == 1 and number.bit_length() % 2 == 0  # batches 2, 8, 32, 128, ...
        is_wanted = is_scheduled and self._may_drift if self.is_exact else is_scheduled or number <= _EAGER_BATCHES
        return is_wanted and self._checked_at != self.batches

    def check(self, layout: Layout, check: GradientCheck, most_rows: int, traits: Iterable[Hashable] = ()) -> None:
        """On this batch's rows. All ranks call this together."""
        self._checks, self._checked_at = self._checks + 1, self.batches
        self._met |= {*_traits(layout), *traits}
        comparison = self._compare(layout, check, most_rows)
        if self._hook is not None:  # a bound method would take the module along to the other ranks
            comparison.result.failed, comparison.result.guess = set(), None
            comparison.result.passed = [BySamples()] * bool(comparison.result.passed)
        self._judge(self._ranks.gather(comparison.result))
        whole, split = comparison.whole, comparison.split
        if whole is not None and split is not None and self.rule is not None:
            self._learn(whole, split, check.rounding)
            # A term whose factor starts at zero, a moving average that starts equal, or rows that cannot be chosen.
            self._may_drift = whole.parts[0].reading.terms > 1 or whole.wrote_weights or isinstance(layout, HookLayout)

    def learn_joins(self, layout: Layout, check: GradientCheck, pairs: Pairs) -> None:
        """Compare each pair of micro-batches with their rows together. This rank alone does so."""
        for first, second in pairs:
            sample = layout.sample([*first, *second])
            whole = check.reference(sample)
            split = check.replay(sample, [range(len(first)), range(len(first), sample.count)])
            if isinstance(whole, Replay) and isinstance(split, Replay):
                for part in split.parts:
                    part.weights.update({rule: part.weight(rule) for rule in self.joins.weightings})
                self._learn(whole, split, check.rounding)
        self.joins.give_up_on_undecided()

    def do_without_checks(self, cause: str) -> None:
        """What has been checked stays so."""
        self.result, self._checks = self.result or SplitResult(cause), _MOST_CHECKS_FOR_NOVELTY

    def _compare(self, layout: Layout, check: GradientCheck, most_rows: int) -> Comparison:
        if isinstance(layout, OpaqueLayout):
            return Comparison(SplitResult(layout.reason))
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            return Comparison(SplitResult("lazy layers get their shapes in the first step"))
        reads_graph = COMPILED not in self._met
        try:
            return SplitCheck(check, self._module, self._weight_by, self._hook, reads_graph).run(layout, most_rows)
        except CommunicatesError:
            cause = "the step exchanges data with other ranks"
            return Comparison(SplitResult(cause, math.inf, guess=BySamples(), communicates=True))

    def _judge(self, results: list[SplitResult]) -> None:
        compared = [result for result in results if result.error is not None]
        if not compared:
            self.result = self.result if self.is_exact else results[0]
            return
        fewest_rows = max(self.fewest_rows, *(result.fewest_rows for result in compared))
        self._refuted_rules.update(*(result.failed for result in compared))
        worst = max(compared, key=lambda result: (result.communicates, not result.passed, result.error))
        worst.fewest_rows = fewest_rows
        left = [rule for result in compared for rule in result.passed if rule not in self._refuted_rules]
        self.result, self.is_exact = worst, bool(worst.passed and left)
        self.rule = self._hook or (left[0] if self.is_exact else worst.guess or self.rule)
        if not self.is_exact:
            worst.cause = worst.cause or "the loss is averaged differently from one batch to another"

    def _learn(self, whole: Replay, split: Replay, tolerance: float) -> None:
        self.changing_buffers |= whole.state.keys()
        self._met |= {*whole.recording.parts, *(part.reading.form for part in (*whole.parts, *split.parts))}
        for part in split.parts:
            part.weights[None] = part.weight(BySamples() if isinstance(self.rule, Summed | None) else self.rule)
        self.joins.learn(whole.recording.joinable(), split.recording.joinable(), split.recording.reductions, tolerance)


def _traits(layout: Layout) -> set[Hashable]:
    """What about a batch could tell weightings apart."""
    differences = layout.profile.differences if isinstance(layout, RowLayout) else ()
    return {("structure", layout.structure), ("several rows", layout.count > 1), *differences}
