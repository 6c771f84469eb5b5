"""Whether a module's step may be split or weighted, by what has been checked so far, and when to check again."""

import math
from collections.abc import Hashable, Iterable

from lightning.pytorch import LightningModule
from torch import nn

from lit_efficient.core.technique import module_hook
from lit_efficient.techniques.batching import blame, weighting
from lit_efficient.techniques.batching.check import GradientCheck, Replay, percent
from lit_efficient.techniques.batching.denominators import COMPILED, LossReading
from lit_efficient.techniques.batching.join_rules import JoinRules
from lit_efficient.techniques.batching.layout import HookLayout, Layout, MicroBatch, OpaqueLayout
from lit_efficient.techniques.batching.many_rows import doubt_on_many_rows
from lit_efficient.techniques.batching.plainness import Plainness, traits_of
from lit_efficient.techniques.batching.plan import Pairs
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.split_check import Comparison, SplitCheck, SplitResult
from lit_efficient.techniques.batching.weighting import ByDenominator, ByHook, BySamples, Summed, Weighting
from lit_efficient.techniques.batching.trial import CommunicatesError

_EAGER_BATCHES = 8


class Splitting:
    """Checks when a batch first depends on it, and again when a batch, the layers or the step show something new.

    All ranks hold the same ``result``, which is about the loss's weight. Each has its own ``plainness``.
    """

    def __init__(self, module: LightningModule, ranks: Ranks, weight_by: str, *, may_split: bool) -> None:
        self._module, self._ranks, self._weight_by, self._may_split = module, ranks, weight_by, may_split
        hook = module_hook(module, "efficient_loss_weight")
        self._hook = None if hook is None else ByHook(hook)
        self._can_check = True
        self.start_again()

    def start_again(self) -> None:
        self.result: SplitResult | None = None
        self.rule: Weighting | None = None
        self.is_exact = False
        self.joins, self.plainness = JoinRules(), Plainness()
        self._refuted_rules: set[Weighting] = set()
        self._guessed_rule: Weighting | None = None
        self._may_drift = False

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
    def may_check(self) -> bool:
        return self._can_check and self.plainness.may_check

    @property
    def is_as_asked(self) -> bool:
        """Whether the user has said how to weight the loss."""
        return self._hook is not None or self._weight_by != "auto"

    def keeps_whole(self, layout: Layout | None) -> bool:
        return self.is_inexact or self.plainness.keeps_whole(layout)

    def clears(self, layout: Layout, traits: Iterable[Hashable]) -> bool:
        """Whether checks have shown all that this batch is known to do."""
        return self.is_exact and self.plainness.checked.issuperset({*traits_of(layout, self._module), *traits})

    def doubt(self) -> str:
        """Why the step is not known to be plain."""
        if self.result is None or self.is_exact:
            return self.plainness.refusal or self.plainness.doubt or "it has not been checked"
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
        if self.is_inexact or isinstance(layout, OpaqueLayout) or not self._can_check:
            return False
        if self.is_exact and self.plainness.is_stale(self._module.current_epoch):
            return True
        if self.is_exact and self.may_check and not self.clears(layout, traits):
            return True
        number = self.plainness.batches + 1
        is_scheduled = number.bit_count() == 1 and number.bit_length() % 2 == 0  # batches 2, 8, 32, 128, ...
        is_wanted = is_scheduled and self._may_drift if self.is_exact else is_scheduled or number <= _EAGER_BATCHES
        return is_wanted and self.plainness.checked_at != self.plainness.batches

    def check(self, layout: Layout, check: GradientCheck, most_rows: int, traits: Iterable[Hashable] = ()) -> None:
        """On this batch's rows. All ranks call this together."""
        traits = {*traits_of(layout, self._module), *traits}
        comparison = self._compare(
            layout, check, most_rows, reads_graph=COMPILED not in traits | self.plainness.checked
        )
        if self._hook is not None:  # a bound method would take the module along to the other ranks
            comparison.result.failed, comparison.result.guess = set(), None
            comparison.result.passed = [BySamples()] * bool(comparison.result.passed)
        self._judge(self._ranks.gather(comparison.result))
        whole, split, sample = comparison.whole, comparison.split, comparison.sample
        if whole is None or split is None or sample is None or self.rule is None:
            self.plainness.after_check(set(), set(), self._module.current_epoch)
            return
        self._learn(whole, split, check.rounding)
        is_new = not (whole.traits | split.traits | traits) <= self.plainness.checked
        self.plainness.after_check(whole.traits | split.traits, traits, self._module.current_epoch)
        if self.plainness.refusal is None and (doubt := check.doubt(whole, split, self.joins)) is not None:
            self.plainness.after_doubt(layout, blame.with_line(doubt, check, sample), is_lasting=split.is_complete)
        is_hopeful = is_new and self._may_split and self.is_exact and not self.plainness.keeps_whole(layout)
        if is_hopeful and (doubt := doubt_on_many_rows(layout, sample, check, whole.traits | split.traits)) is not None:
            self.plainness.after_doubt(layout, doubt, is_lasting=True)
        # A term whose factor starts at zero, a moving average that starts equal, or rows that cannot be chosen.
        self._may_drift = whole.parts[0].reading.terms > 1 or whole.wrote_weights or isinstance(layout, HookLayout)

    def learn_joins(self, layout: Layout, check: GradientCheck, pairs: Pairs) -> None:
        """Compare each pair of micro-batches with their rows together. This rank alone does so."""
        for first, second in pairs:
            sample = layout.sample([*first, *second])
            whole = check.reference(sample, [range(sample.count)])
            split = check.replay(sample, [range(len(first)), range(len(first), sample.count)])
            if isinstance(whole, Replay) and isinstance(split, Replay):
                for part in split.parts:
                    part.weights.update({rule: part.weight(rule) for rule in self.joins.weightings})
                self._learn(whole, split, check.rounding)
        self.joins.give_up_on_undecided()

    def do_without_checks(self, cause: str) -> None:
        """What has been checked stays so."""
        self.result, self._can_check = self.result or SplitResult(cause), False

    def _compare(self, layout: Layout, check: GradientCheck, most_rows: int, *, reads_graph: bool) -> Comparison:
        if isinstance(layout, OpaqueLayout):
            return Comparison(SplitResult(layout.reason))
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            return Comparison(SplitResult("lazy layers get their shapes in the first step"))
        try:
            return SplitCheck(check, self._weight_by, self._hook, reads_graph).run(layout, most_rows)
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
        for part in split.parts:
            part.weights[None] = part.weight(BySamples() if isinstance(self.rule, Summed | None) else self.rule)
        self.joins.learn(whole.recording.joinable(), split.recording.joinable(), split.recording.reductions, tolerance)
