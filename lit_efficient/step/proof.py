"""What has been proven about a module so far, and when to check again."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from lightning.pytorch import LightningModule
from torch import nn

from lit_efficient.core.padding import Padding, guess_padding
from lit_efficient.core.technique import module_hook
from lit_efficient.step import weighting
from lit_efficient.step.checks import Checks, Comparison, CutFinding, SplitFinding
from lit_efficient.step.denominators import COMPILED, LossReading
from lit_efficient.step.join_rules import JoinRules
from lit_efficient.step.layout import HookLayout, Layout, OpaqueLayout, Piece, RowLayout
from lit_efficient.step.ranks import Ranks
from lit_efficient.step.replay import Replayer
from lit_efficient.step.sampling import Room
from lit_efficient.step.weighting import ByDenominator, ByHook, BySamples, Summed, Weighting
from lit_efficient.trials.steps import attempt
from lit_efficient.trials.trial import CommunicatesError

# Data with endless novelty (a log name for each sample, say) must not make every step a check.
_MOST_CHECKS_FOR_NOVELTY = 24
_MOST_PADDING_GUESSES = 4
_EAGER_BATCHES = 8


@dataclass(frozen=True)
class Verdict:
    """Whether pieces give the whole's gradient, and by which rule. All ranks hold the same one."""

    rule: Weighting | None = None
    is_exact: bool = False
    finding: SplitFinding | None = None

    @property
    def is_inexact(self) -> bool:
        """Proven wrong, as opposed to not proven yet."""
        return not self.is_exact and self.finding is not None and self.finding.error is not None

    @property
    def communicates(self) -> bool:
        return self.finding is not None and self.finding.communicates

    @property
    def fewest_rows(self) -> int:
        return 1 if self.finding is None else self.finding.fewest_rows


class Proof:
    """Checks on the first batch, and again when a batch or the loss shows something that no check has met."""

    def __init__(self, module: LightningModule, ranks: Ranks, weight_by: str, *, cut: bool) -> None:
        self._module, self._ranks, self._weight_by = module, ranks, weight_by
        hook = module_hook(module, "efficient_loss_weight")
        self._hook = None if hook is None else ByHook(hook)
        self.may_cut = cut
        self.verdict = Verdict()
        self.joins = JoinRules()
        self.last_cut: tuple[Padding, CutFinding] | None = None
        self.changing_buffers: set[str] = set()
        self.batches = 0
        self._paddings: dict[Hashable, Padding] = {}
        self._refuted_paddings: set[Padding] = set()
        self._refuted_rules: set[Weighting] = set()
        self._guessed_rule: Weighting | None = None
        self._met: set[Hashable] = set()
        self._checks = 0
        self._may_drift = False

    @property
    def looks_for_padded_floats(self) -> bool:
        """Looking costs a pass over the inputs, so without a find it is done ever more rarely."""
        return self.may_cut and (bool(self._paddings) or self.batches & (self.batches - 1) == 0)

    def padding(self, layout: Layout) -> Padding | None:
        """The proven way to cut this batch, if it has padding."""
        known = self._paddings.get(layout.structure)
        has_padding = known and isinstance(layout, RowLayout) and known.lengths(layout.profile) is not None
        return known if has_padding else None

    def may_be_cut(self, layout: Layout) -> bool:
        """Whether this batch has padding that is proven harmless to cut, or that a check is about to try."""
        return self.padding(layout) is not None or self._new_padding(layout) is not None

    def rule(self, piece: Piece, reading: LossReading) -> Weighting:
        """The proven rule, or failing that one guess for the whole run."""
        if self._guessed_rule is None and self.verdict.rule is None:
            counted: list[Weighting] = [ByDenominator(0)] if reading.denominators else []
            if self._weight_by == "tokens":
                counted += weighting.label_counts(piece.batch)
            self._guessed_rule = weighting.unproven(self._weight_by, reading, counted)
        rule = self._hook or self.verdict.rule or self._guessed_rule
        assert rule is not None
        return rule

    def is_due(self, layout: Layout) -> bool:
        """Whether this batch should be checked before it is planned."""
        if not self._checks and self.batches <= 1:
            return True
        if self.verdict.is_inexact or isinstance(layout, OpaqueLayout):
            return False
        if not self.verdict.is_exact:
            return self._is_scheduled or self.batches <= _EAGER_BATCHES
        return self._checks < _MOST_CHECKS_FOR_NOVELTY and self._new_padding(layout) is not None

    def is_stale(self, layout: Layout) -> bool:
        """Whether it should be checked before it is split or weighted."""
        if not self.verdict.is_exact or isinstance(layout, OpaqueLayout):
            return False
        return self.is_new(_traits(layout)) or (self._is_scheduled and self._may_drift)

    @property
    def _is_scheduled(self) -> bool:
        return self.batches.bit_count() == 1 and self.batches.bit_length() % 2 == 0  # batches 2, 8, 32, 128, ...

    def is_new(self, traits: Iterable[Hashable]) -> bool:
        """Whether a check should meet one of these traits of a batch, a loss or a logged value."""
        return self.verdict.is_exact and self._checks < _MOST_CHECKS_FOR_NOVELTY and not self._met.issuperset(traits)

    def update(self, layout: Layout, replayer: Replayer, room: Room, met: Iterable[Hashable] = ()) -> None:
        """Check on this batch's rows. All ranks call this together."""
        self._checks += 1
        self._met |= {*_traits(layout), *met}
        checks = Checks(
            replayer, self._module, self._weight_by, self._hook, room, reads_graph=COMPILED not in self._met
        )
        try:
            comparison = self._compare(layout, checks)
        except CommunicatesError:
            cause = "the step exchanges data with other ranks"
            comparison = Comparison(SplitFinding(cause, math.inf, guess=BySamples(), communicates=True))
        if self._hook is not None:  # a bound method would take the module along to the other ranks
            comparison.finding.failed, comparison.finding.guess = set(), None
            comparison.finding.passed = [BySamples()] * bool(comparison.finding.passed)
        self._judge(self._ranks.gather(comparison.finding))
        self._learn_from(comparison, layout)

    def learn_joins(self, layout: Layout, replayer: Replayer, pairs: list[tuple[Sequence[int], Sequence[int]]]) -> None:
        """Compare each pair of pieces with their rows together. This rank alone does so."""
        padding = self.padding(layout)

        def compare(first: Sequence[int], second: Sequence[int]) -> None:
            sample = layout.sample([*first, *second], padding)
            whole = replayer.run(sample.pieces([range(sample.count)]))
            split = replayer.run(sample.pieces([range(len(first)), range(len(first), sample.count)], padding))
            for piece in split.pieces:
                piece.weights.update({rule: piece.weight(rule) for rule in self.joins.weightings})
            self._learn_from(Comparison(SplitFinding(), whole, split, replayer.rounding), layout)

        replayer.full_precision = not replayer.can_lower_precision  # these are as large as real pieces
        for pair in pairs:
            attempt(partial(compare, *pair))
        self.joins.give_up_on_undecided()

    def do_without_checks(self, cause: str) -> None:
        """What has been proven stays so."""
        self.verdict = self.verdict if self.verdict.finding else Verdict(finding=SplitFinding(cause))

    def stop_cutting(self, outcome: str) -> None:
        assert self.last_cut is not None
        self._paddings.clear()
        self.may_cut, self.last_cut = False, (self.last_cut[0], CutFinding(None, outcome))

    def _new_padding(self, layout: Layout) -> Padding | None:
        if not self.may_cut or not isinstance(layout, RowLayout) or not layout.may_be_padded:
            return None
        if len(self._refuted_paddings) >= _MOST_PADDING_GUESSES or self.padding(layout) is not None:
            return None
        guess = guess_padding(layout.profile)
        known = self._paddings.get(layout.structure)
        if guess is None or guess in self._refuted_paddings or (known is not None and known.axes == guess.axes):
            return None
        return guess if (layout.lengths(guess) < guess.widths(layout.rows)).any() else None

    def _compare(self, layout: Layout, checks: Checks) -> Comparison:
        if isinstance(layout, OpaqueLayout):
            return Comparison(SplitFinding(layout.reason))
        if any(map(nn.parameter.is_lazy, self._module.parameters())):
            return Comparison(SplitFinding("lazy layers get their shapes in the first step"))
        guess = self._new_padding(layout)
        if guess is not None and isinstance(layout, RowLayout):
            self._record_cut(layout, guess, checks.cutting(layout, guess))
        padding = self.padding(layout)
        comparison = checks.splitting(layout, padding)
        if padding is not None and comparison.finding.error is not None and not comparison.finding.passed:
            uncut = checks.splitting(layout, None)
            if uncut.finding.passed:
                self.stop_cutting("kept: cutting it changes the result")
                return uncut
        return comparison

    def _record_cut(self, layout: Layout, guess: Padding, finding: CutFinding) -> None:
        if finding.padding is not None:
            self._paddings[layout.structure] = finding.padding
        elif finding.is_final:
            self._refuted_paddings.add(guess)
        if finding.padding is not None or not self._paddings:
            self.last_cut = (guess, finding)

    def _judge(self, findings: list[SplitFinding]) -> None:
        compared = [finding for finding in findings if finding.error is not None]
        if not compared:
            self.verdict = self.verdict if self.verdict.is_exact else Verdict(finding=findings[0])
            return
        fewest_rows = max(self.verdict.fewest_rows, *(finding.fewest_rows for finding in compared))
        self._refuted_rules.update(*(finding.failed for finding in compared))
        worst = max(compared, key=lambda finding: (finding.communicates, not finding.passed, finding.error))
        worst.fewest_rows = fewest_rows
        left = [rule for finding in compared for rule in finding.passed if rule not in self._refuted_rules]
        if worst.passed and left:
            self.verdict = Verdict(self._hook or left[0], True, worst)
        else:
            worst.cause = worst.cause or "the loss is averaged differently from one batch to another"
            self.verdict = Verdict(self._hook or worst.guess or self.verdict.rule, False, worst)

    def _learn_from(self, comparison: Comparison, layout: Layout) -> None:
        whole, split, rule = comparison.whole, comparison.split, self.verdict.rule
        if whole is None or split is None or rule is None:
            return
        self.changing_buffers |= whole.state.keys()
        self._met |= {*whole.recording.parts, *(piece.reading.form for piece in (*whole.pieces, *split.pieces))}
        for piece in split.pieces:
            piece.weights[None] = piece.weight(BySamples() if isinstance(rule, Summed) else rule)
        expected, found = whole.recording.joinable(), split.recording.joinable()
        self.joins.learn(expected, found, split.recording.reductions, comparison.tolerance)
        # A term whose factor starts at zero, a moving average that starts equal, or rows that cannot be chosen.
        has_terms = whole.pieces[0].reading.terms > 1
        self._may_drift = has_terms or whole.wrote_weights or isinstance(layout, HookLayout)


def _traits(layout: Layout) -> set[Hashable]:
    """What about a batch could tell weightings apart."""
    differences = layout.profile.differences if isinstance(layout, RowLayout) else ()
    return {("structure", layout.structure), ("several rows", layout.count > 1), *differences}
