"""This module compares weighted micro-batches with the same rows together, and finds the rules that make them equal.

It makes one comparison, on one rank, from the trials of ``replay``. ``split_check`` decides when, and keeps the result.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from lit_efficient.core.blocks import batch_norm_in
from lit_efficient.core.gradients import Sketch, relative_error, weighted_sum
from lit_efficient.techniques.batching import weighting
from lit_efficient.techniques.batching.joining import distance
from lit_efficient.techniques.batching.layout import Layout
from lit_efficient.techniques.batching.replay import ROUNDING, Replay, Replayer
from lit_efficient.techniques.batching.sampling import MOST_SAMPLE_ROWS, sample_split, shrinking, unlike_rows
from lit_efficient.techniques.batching.trial import Failure
from lit_efficient.techniques.batching.weighting import AskedWeighting, BySamples, Summed, Weighting

_UNLIKE_TERMS = "the loss has terms with different denominators"


@dataclass
class Finding:
    """A finding is what one comparison showed. Ranks exchange these, so they hold no tensors."""

    cause: str = ""
    """Why a split is not exact, or why nothing could be compared."""
    error: float | None = None
    """The gradient's relative error by the best rule, or else by ``guess``. It is ``None`` if nothing was compared."""
    sample: str = ""
    passed: list[Weighting] = field(default_factory=list)
    """The rules that gave the gradient."""
    failed: set[Weighting] = field(default_factory=set)
    guess: Weighting | None = None
    fewest_rows: int = 1
    full_precision: bool = True
    communicates: bool = False


@dataclass
class Comparison:
    """This is a finding with the trials behind it."""

    finding: Finding
    whole: Replay | None = None
    split: Replay | None = None


@dataclass(frozen=True)
class Comparer:
    """A comparer picks rows of a batch, runs them whole and split, and looks for the cause if the two differ."""

    replayer: Replayer
    asked: AskedWeighting
    reads_graph: bool
    """False where real steps hide the graph that trials would read denominators from."""

    def run(self, layout: Layout, rows_that_fit: int) -> Comparison:
        """Compare on a few unlike rows: on fewer if memory is short, and on others if they give no gradient."""
        count = max(2, min(MOST_SAMPLE_ROWS, layout.count))
        for reach in (0.6, 1.0, -0.5):
            rows = unlike_rows(layout, max(2, min(count, max(rows_that_fit, 3))), reach)
            outcome = self._on_what_fits(layout, rows, 1, rows_that_fit)
            if isinstance(outcome, Failure) and not outcome.out_of_memory and layout.count >= 4:
                # BatchNorm, `squeeze()` and some metrics fail on a single row.
                outcome = self._on_what_fits(layout, unlike_rows(layout, count, reach), 2, max(rows_that_fit, 4))
            if isinstance(outcome, Comparison):
                return outcome
            if outcome is not None and not outcome.out_of_memory:
                return Comparison(Finding(f"the step fails on a few rows ({outcome.summary})", math.inf))
            if outcome is not None:
                batch_norm = batch_norm_in(self.replayer.module)
                no_room = Finding("two rows do not fit in memory together")
                return Comparison(no_room if batch_norm is None else Finding(batch_norm, math.inf))
        return Comparison(Finding("the rows tried gave no gradient"))

    def _on_what_fits(self, layout: Layout, rows: list[int], fewest: int, most: int) -> Comparison | Failure | None:
        outcome: Comparison | Failure | None = Failure("no sample fits", out_of_memory=True)
        for sample in shrinking(layout, rows, 2 * fewest, most):
            outcome = self._compare(sample, fewest)
            if isinstance(outcome, Comparison):
                columns = f" of {sample.width} columns" * (sample.width != layout.width)
                outcome.finding.sample, outcome.finding.fewest_rows = f"{sample.count} rows{columns}", fewest
            if not isinstance(outcome, Failure) or not outcome.out_of_memory:
                break
        return outcome

    def _compare(self, sample: Layout, fewest: int) -> Comparison | Failure | None:
        replayer = self.replayer
        if (groups := sample_split(sample.count, fewest)) is None:
            return None
        if isinstance(whole := replayer.whole(sample), Failure):
            return whole
        if replayer.trains and not whole.has_gradient:
            return None
        if isinstance(split := replayer.split(sample, groups), Failure):
            return split
        finding = self._of_gradients(whole, split) if replayer.trains else Finding(error=0.0, passed=[BySamples()])
        finding.full_precision = replayer.full_precision
        if finding.passed:
            mixing = replayer.mixing(sample, may_divide=self.asked.hook is not None)
            # A term whose factor is still zero shows in no gradient.
            has_unlike_terms = whole.calls[0].reading.terms > 1 and not _count_alike(split)
            finding.cause = mixing or self._side_effect(whole, split) or _UNLIKE_TERMS * has_unlike_terms
        return Comparison(finding, whole, split)

    def _of_gradients(self, whole: Replay, split: Replay) -> Finding:
        ran = [*whole.calls, *(call for call in split.calls if call.loss is not None)]
        read = weighting.denominators([call.reading for call in ran], [len(call.micro_batch.rows) for call in ran])
        read = read if self.reads_graph else []
        labels = weighting.label_counts(whole.calls[0].micro_batch.batch)
        rules = [*read, BySamples(), *labels, Summed()]
        asked = self.asked.among(rules)
        guess = self.asked.guess(whole.calls[0].reading, read or (labels if self.asked.prefers_graph else []))
        shares = {rule: _shares(rule, split) for rule in (*rules, *asked)}  # many rules give the same
        by_shares = {each: relative_error(_joined(each, split), whole.gradient) for each in set(shares.values())}
        errors = {rule: by_shares[shares[rule]] for rule in shares}
        best = min((errors[rule] for rule in asked), default=math.inf)
        near = {each for each, error in by_shares.items() if error <= max(ROUNDING, 10 * min(errors.values()))}
        matching = {each for each in near if self.replayer.matches(_joined(each, split), whole)}
        exact = [rule for rule in shares if shares[rule] in matching]

        passed = [rule for rule in asked if rule in exact and errors[rule] <= max(ROUNDING, 3 * best)]
        cause = "" if passed else self._likely_cause(whole, split, another_rule_matches=bool(exact))
        for call in split.calls:
            call.weights.update({rule: call.weight(rule) for rule in (BySamples(), *read, *labels)})
        error = errors.get(passed[0] if passed else guess, best)
        return Finding(cause, error, passed=passed, failed=set(asked) - set(exact), guess=guess)

    def _side_effect(self, whole: Replay, split: Replay) -> str | None:
        for name, value in whole.state.items():
            if not distance(split.state.get(name), value) <= self.replayer.tolerance:
                return f"each call of the step updates {name}"
        if whole.has_drawn_outside_torch:
            return "the step draws from a generator of Python or NumPy, and would do so for each micro-batch"
        return None

    def _likely_cause(self, whole: Replay, split: Replay, *, another_rule_matches: bool) -> str:
        if another_rule_matches:
            if self.asked.hook is not None:
                return "efficient_loss_weight does not return the loss's denominator; without it the split is exact"
            return f"the loss is not weighted by {self.asked.weight_by}; with `weight_by: auto` the split is exact"
        if (cause := batch_norm_in(self.replayer.module) or self._side_effect(whole, split)) is not None:
            return cause
        if whole.has_drawn:
            return "the step mixes or samples rows at random, in a way that cannot be switched off for a comparison"
        if any(call.loss is None for call in split.calls):
            return "the step returns None for some rows that count in the whole batch"
        mixing = self.replayer.mixing(whole.sample, may_divide=self.asked.hook is not None)
        if whole.calls[0].reading.terms > 1:
            cause = f"{_UNLIKE_TERMS}, or a term in which rows interact (in-batch negatives)"
        else:
            cause = (
                "rows interact in the loss (in-batch negatives, batch statistics), or its denominator is hidden, in "
                "which case `efficient_loss_weight(batch)` can return it"
            )
        return cause if mixing is None else f"{cause}; {mixing}"


def _shares(rule: Weighting, split: Replay) -> tuple[float, ...]:
    weights = [call.weight(rule) for call in split.calls]
    total = 1.0 if isinstance(rule, Summed) else sum(weights)
    return tuple(weight / total if total > 0 else 0.0 for weight in weights)


def _joined(shares: tuple[float, ...], split: Replay) -> Sketch:
    return weighted_sum(zip(shares, (call.gradient for call in split.calls), strict=True))


def _count_alike(split: Replay) -> bool:
    """Whether the denominators that vary from call to call keep their proportions."""
    counts = [[float(each) for each in call.reading.denominators] for call in split.calls if call.loss is not None]
    counts = [each for each in counts if all(each)]
    if len(counts) < 2 or len(set(map(len, counts))) > 1:
        return True
    varying = [column for column in np.array(counts).T if np.ptp(column) > 0]
    return all(np.allclose(column / column[0], varying[0] / varying[0][0], rtol=1e-5) for column in varying)
