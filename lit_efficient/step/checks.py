"""The two comparisons on real rows: cut against uncut, and weighted pieces against the whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np
from torch import nn

from lit_efficient.core.padding import Padding
from lit_efficient.step import weighting
from lit_efficient.step.layout import Layout, Piece, RowLayout
from lit_efficient.step.narrowing import WIDTHS, narrowed
from lit_efficient.step.replay import ROUNDING, Replay, Replayer
from lit_efficient.step.sampling import (
    MOST_SAMPLE_ROWS,
    PIECE_SIZES,
    PIECE_SIZES_WITHOUT_SINGLES,
    Room,
    unlike_rows,
)
from lit_efficient.step.weighting import BySamples, Summed, Weighting
from lit_efficient.trials.gradients import relative_error, weighted_sum
from lit_efficient.trials.steps import Failure, attempt

_LEAST_MARGIN = 16
_SHORTEST = 1e-9
_NO_ROOM = Failure("predicted not to fit", out_of_memory=True)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class CutFinding:
    padding: Padding | None
    """The proven way to cut, if there is one."""
    outcome: str
    is_final: bool = True


@dataclass
class SplitFinding:
    """What one comparison of pieces with their whole showed. Ranks exchange these."""

    cause: str = ""
    """Why no rule passed, or why nothing could be compared."""
    error: float | None = None
    """Of the best rule, or of ``guess`` if none passed; ``None`` if nothing was compared."""
    rows: int = 0
    columns: int | None = None
    """If the rows had no room in full."""
    passed: list[Weighting] = field(default_factory=list)
    failed: set[Weighting] = field(default_factory=set)
    guess: Weighting | None = None
    fewest_rows: int = 1
    full_precision: bool = True
    communicates: bool = False

    @property
    def sample(self) -> str:
        return f"{self.rows} rows{f' of {self.columns} columns' if self.columns else ''}"


@dataclass
class Comparison:
    """A finding with the trials behind it."""

    finding: SplitFinding
    whole: Replay | None = None
    split: Replay | None = None
    tolerance: float = ROUNDING


class Checks:
    """``reads_graph`` is false where real steps hide the graph that trials would read denominators from."""

    def __init__(
        self,
        replayer: Replayer,
        module: nn.Module,
        weight_by: str,
        hook: Weighting | None,
        room: Room,
        *,
        reads_graph: bool,
    ) -> None:
        self._reads_graph, self._room = reads_graph, room
        self._replayer, self._module, self._weight_by, self._hook = replayer, module, weight_by, hook

    def cutting(self, layout: RowLayout, guess: Padding) -> CutFinding:
        """Compare short rows at the batch's full width with the same rows cut. One row is enough."""
        lengths = layout.lengths(guess).sum(1)
        padded = [
            row for row in np.argsort(lengths, kind="stable").tolist() if lengths[row] < guess.widths(layout.rows).sum()
        ]
        for rows in (padded[:1], padded[len(padded) // 2 :][:1], padded[:2], padded[-2:]):
            sample = self._sample(layout, rows, self._widest(layout, rows, guess))
            everything = [range(len(rows))]
            uncut = self._reference(lambda: sample.pieces(everything))  # noqa: B023
            if isinstance(uncut, Failure) or not uncut.tells_something:
                continue
            # With left padding, a causal model predicts a row's first token from the last column of padding.
            for padding in (guess, replace(guess, margin=1)):
                cut = self._try(sample.pieces(everything, padding))
                if isinstance(cut, Failure):
                    outcome = f"kept: the step fails without it ({cut.summary})"
                    continue
                error = max(relative_error(cut.gradient, uncut.gradient), _state_error(cut, uncut))
                if error <= self._replayer.tolerance(error, uncut, lambda: sample.pieces(everything)):  # noqa: B023
                    return CutFinding(padding, f"cut; gradient error {error:.1e}")
                outcome = f"kept: cutting it changes the result, by {percent(error)}"
            return CutFinding(None, outcome)
        return CutFinding(None, "kept for now: no padded row has given a gradient to compare", is_final=False)

    def splitting(self, layout: Layout, padding: Padding | None) -> Comparison:
        """Compare a few unlike rows with their pieces, on fewer rows if memory is short and others if they are mute."""
        count = max(2, min(self._room.most_rows, layout.count, MOST_SAMPLE_ROWS))
        cause = "the rows tried gave no gradient"
        for reach in (0.6, 1.0, -0.5):
            while True:
                comparison = self._compare(layout, padding, count, reach)
                if not isinstance(comparison, Failure):
                    break
                if not comparison.out_of_memory:
                    return Comparison(SplitFinding(f"the step fails on a few rows ({comparison.summary})", math.inf))
                if count > 2:
                    count = max(2, count * 2 // 3)
                elif reach > _SHORTEST:
                    reach = _SHORTEST
                elif (batch_norm := self._batch_norm()) is not None:
                    return Comparison(SplitFinding(batch_norm, math.inf))
                else:
                    no_room = Comparison(SplitFinding("two rows do not fit in memory together"))
                    return self._compare_narrowed(layout, padding) or no_room
            if comparison is not None:
                return comparison
        return Comparison(SplitFinding(cause))

    def _compare(
        self, layout: Layout, padding: Padding | None, count: int, reach: float
    ) -> Comparison | Failure | None:
        rows = unlike_rows(layout, padding, count, reach)
        if not self._room.holds(layout, rows, padding):
            return _NO_ROOM
        sample = self._sample(layout, rows, padding)
        if sample.count not in PIECE_SIZES:
            return None
        outcome = self._compare_sample(sample, padding, PIECE_SIZES[sample.count])
        if isinstance(outcome, Failure) and not outcome.out_of_memory and layout.count >= 4:
            # BatchNorm, `squeeze()` and some metrics fail on a single row.
            sample = self._sample(layout, unlike_rows(layout, padding, max(count, 4), reach), padding)
            if sample.count in PIECE_SIZES_WITHOUT_SINGLES:
                outcome = self._compare_sample(sample, padding, PIECE_SIZES_WITHOUT_SINGLES[sample.count])
            if isinstance(outcome, Comparison):
                outcome.finding.fewest_rows = 2
        return outcome

    def _compare_narrowed(self, layout: Layout, padding: Padding | None) -> Comparison | None:
        sample = layout.sample(unlike_rows(layout, padding, min(3, layout.count), 0.6), padding)
        for width in WIDTHS:
            narrow = narrowed(sample, padding, width)
            if narrow is None or not isinstance(sample, RowLayout):
                continue
            rows = list(range(narrow.count))
            is_as_unlike = sample.profile.differences.keys() <= narrow.profile.differences.keys()
            if is_as_unlike and self._room.holds(narrow, rows, None):
                outcome = self._compare_sample(self._sample(narrow, rows, None), padding, PIECE_SIZES[narrow.count])
                if isinstance(outcome, Comparison):
                    outcome.finding.columns = narrow.width
                    return outcome
        return None

    def _compare_sample(
        self, sample: Layout, padding: Padding | None, sizes: Sequence[int]
    ) -> Comparison | Failure | None:
        everything = [range(sample.count)]
        whole = self._reference(lambda: sample.pieces(everything))
        if isinstance(whole, Failure):
            return whole
        if not whole.tells_something:
            return None
        split = self._try(sample.pieces([range(*ends) for ends in pairwise([0, *accumulate(sizes)])], padding))
        if isinstance(split, Failure):
            return split

        ran = [*whole.pieces, *(piece for piece in split.pieces if piece.loss is not None)]
        read = weighting.denominators([piece.reading for piece in ran], [len(piece.piece.rows) for piece in ran])
        read = read if self._reads_graph else []
        labels = weighting.label_counts(whole.pieces[0].piece.batch)
        errors = {rule: _error(rule, whole, split) for rule in (*read, BySamples(), *labels, Summed())}
        if self._hook is None:
            asked = [rule for rule in errors if weighting.allowed(rule, self._weight_by)]
            counted = read or (labels if self._weight_by == "tokens" else [])
            guess = weighting.unproven(self._weight_by, whole.pieces[0].reading, counted)
        else:
            asked, guess = [self._hook], self._hook
            errors[self._hook] = _error(self._hook, whole, split)
        best = min((errors[rule] for rule in asked), default=math.inf)
        tolerance = self._replayer.tolerance(best, whole, lambda: sample.pieces(everything))

        finding = SplitFinding(rows=sample.count, guess=guess, full_precision=self._replayer.full_precision)
        finding.failed = {rule for rule in asked if errors[rule] > tolerance}
        if _state_error(split, whole) <= max(tolerance, 1e-4):
            finding.passed = [rule for rule in asked if errors[rule] <= min(tolerance, max(ROUNDING, 3 * best))]
        finding.error = errors.get(finding.passed[0] if finding.passed else guess, best)
        if not finding.passed:
            finding.cause = self._likely_cause(whole, split, best <= tolerance, min(errors.values()) <= tolerance)
        for piece in split.pieces:
            piece.weights.update({rule: piece.weight(rule) for rule in (BySamples(), *read, *labels)})
        return Comparison(finding, whole, split, tolerance)

    def _likely_cause(self, whole: Replay, split: Replay, gradient_matches: bool, another_rule_matches: bool) -> str:
        if gradient_matches:
            return f"each call of the step updates {next(iter(split.state | whole.state))}"
        if another_rule_matches:
            if self._hook is not None:
                return "efficient_loss_weight does not return the loss's denominator; without it the split is exact"
            return f"the loss is not weighted by {self._weight_by}; with `weight_by: auto` the split is exact"
        if (batch_norm := self._batch_norm()) is not None:
            return batch_norm
        if whole.drew_random_numbers:
            return "the step mixes or samples rows at random, in a way that cannot be switched off for a comparison"
        if any(piece.loss is None for piece in split.pieces):
            return "the step returns None for some rows that count in the whole batch"
        if whole.pieces[0].reading.terms > 1:
            return (
                "the loss has terms with different denominators, or a term in which rows interact (in-batch negatives)"
            )
        return (
            "rows interact in the loss (in-batch negatives, batch statistics), or its denominator is hidden, in which "
            "case `efficient_loss_weight(piece)` can return it"
        )

    def _reference(self, pieces: Callable[[], Iterator[Piece]]) -> Replay | Failure:
        """Replay in full precision, or at the run's where the model has no room or no kernels for that."""
        outcome = self._try(pieces())
        if isinstance(outcome, Failure) and self._replayer.can_lower_precision:
            self._replayer.full_precision = False
            outcome = self._try(pieces())
            self._replayer.full_precision = isinstance(outcome, Failure)
        return outcome

    def _try(self, pieces: Iterator[Piece]) -> Replay | Failure:
        return attempt(lambda: self._replayer.run(pieces))

    def _sample(self, layout: Layout, rows: list[int], padding: Padding | None) -> Layout:
        """Takes the rows, and gives up full precision if there is no room for them in it."""
        if self._replayer.can_lower_precision and not self._room.holds(layout, rows, padding, widening=2.0):
            self._replayer.full_precision = False
        return layout.sample(rows, padding)

    def _widest(self, layout: RowLayout, rows: list[int], guess: Padding) -> Padding:
        """The most padding that the rows have room for: all of it, unless memory is tight."""
        margin = int(guess.widths(layout.rows).max())
        while margin > _LEAST_MARGIN and not self._room.holds(layout, rows, replace(guess, margin=margin)):
            margin = max(margin // 2, _LEAST_MARGIN)
        return replace(guess, margin=margin)

    def _batch_norm(self) -> str | None:
        for name, layer in self._module.named_modules():
            if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
                return f"BatchNorm ({name}) takes its statistics from all rows together"
        return None


def percent(error: float) -> str:
    return f"{100 * error:.2g}%" if error < 0.1 else f"{error:.0%}"


def _error(rule: Weighting, whole: Replay, split: Replay) -> float:
    weights = [piece.weight(rule) for piece in split.pieces]
    total = 1.0 if isinstance(rule, Summed) else sum(weights)
    if not total > 0:
        return math.inf
    terms = [(weight / total, piece.gradient) for weight, piece in zip(weights, split.pieces, strict=True)]
    return relative_error(weighted_sum(terms), whole.gradient)


def _state_error(found: Replay, expected: Replay) -> float:
    """The largest error of a weight or buffer that the steps wrote to."""
    if found.state.keys() != expected.state.keys():
        return 1.0
    return max(
        (relative_error({name: found.state[name]}, {name: expected.state[name]}) for name in found.state), default=0
    )
