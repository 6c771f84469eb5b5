"""Compares weighted micro-batches with the same rows together, and finds the weighting that makes them equal."""

import math
from dataclasses import dataclass, field

from lit_efficient.core.blocks import batch_norm_in
from lit_efficient.techniques.batching import blame, weighting
from lit_efficient.techniques.batching.check import ROUNDING, GradientCheck, Replay
from lit_efficient.techniques.batching.layout import Layout
from lit_efficient.techniques.batching.sampling import sample_split, shrinking, unlike_rows
from lit_efficient.techniques.batching.weighting import BySamples, Summed, Weighting
from lit_efficient.core.gradients import Sketch, relative_error, weighted_sum
from lit_efficient.techniques.batching.trial_steps import Failure


@dataclass
class SplitResult:
    """What one comparison showed. Ranks exchange these."""

    cause: str = ""
    """Why no rule passed, or why nothing could be compared."""
    error: float | None = None
    """Of the best rule, or of ``guess`` if none passed; ``None`` if nothing was compared."""
    sample: str = ""
    passed: list[Weighting] = field(default_factory=list)
    failed: set[Weighting] = field(default_factory=set)
    guess: Weighting | None = None
    fewest_rows: int = 1
    full_precision: bool = True
    communicates: bool = False


@dataclass
class Comparison:
    """A result with the trials behind it."""

    result: SplitResult
    whole: Replay | None = None
    split: Replay | None = None
    sample: Layout | None = None


@dataclass(frozen=True)
class SplitCheck:
    check: GradientCheck
    weight_by: str
    hook: Weighting | None
    reads_graph: bool
    """False where real steps hide the graph that trials would read denominators from."""

    def run(self, layout: Layout, most_rows: int) -> Comparison:
        """On a few unlike rows: on fewer if memory is short, and on others if they give no gradient."""
        count = max(2, min(most_rows, layout.count))
        for reach in (0.6, 1.0, -0.5):
            outcome = self._on_what_fits(layout, unlike_rows(layout, count, reach), 1)
            if isinstance(outcome, Failure) and not outcome.out_of_memory and layout.count >= 4:
                # BatchNorm, `squeeze()` and some metrics fail on a single row.
                outcome = self._on_what_fits(layout, unlike_rows(layout, max(count, 4), reach), 2) or outcome
            if isinstance(outcome, Comparison):
                return outcome
            if outcome is not None and not outcome.out_of_memory:
                return Comparison(SplitResult(f"the step fails on a few rows ({outcome.summary})", math.inf))
            if outcome is not None:
                batch_norm = batch_norm_in(self.check.module)
                no_room = SplitResult("two rows do not fit in memory together")
                return Comparison(no_room if batch_norm is None else SplitResult(batch_norm, math.inf))
        return Comparison(SplitResult("the rows tried gave no gradient"))

    def _on_what_fits(self, layout: Layout, rows: list[int], fewest_rows: int) -> Comparison | Failure | None:
        outcome = None
        for sample in shrinking(layout, rows, 2 * fewest_rows):
            outcome = self._compare(sample, fewest_rows)
            if isinstance(outcome, Comparison):
                columns = f" of {sample.width} columns" * (sample.width != layout.width)
                outcome.result.sample, outcome.result.fewest_rows = f"{sample.count} rows{columns}", fewest_rows
            if not isinstance(outcome, Failure) or not outcome.out_of_memory:
                break
        return outcome

    def _compare(self, sample: Layout, fewest_rows: int) -> Comparison | Failure | None:
        if (groups := sample_split(sample.count, fewest_rows)) is None:
            return None
        whole = self.check.reference(sample, [range(sample.count)])
        if isinstance(whole, Failure) or not whole.has_gradient:
            return whole if isinstance(whole, Failure) else None
        if isinstance(split := self.check.replay(sample, groups), Failure):
            return split

        ran = [*whole.parts, *(part for part in split.parts if part.loss is not None)]
        read = weighting.denominators([part.reading for part in ran], [len(part.micro_batch.rows) for part in ran])
        read = read if self.reads_graph else []
        labels = weighting.label_counts(whole.parts[0].micro_batch.batch)
        rules = [*read, BySamples(), *labels, Summed()]
        if self.hook is None:
            asked = [rule for rule in rules if weighting.allowed(rule, self.weight_by)]
            counted = read or (labels if self.weight_by == "tokens" else [])
            guess = weighting.unproven(self.weight_by, whole.parts[0].reading, counted)
        else:
            asked, guess = [self.hook], self.hook
        shares = {rule: _shares(rule, split) for rule in (*rules, *asked)}  # many rules give the same
        by_shares = {each: relative_error(_joined(each, split), whole.gradient) for each in set(shares.values())}
        errors = {rule: by_shares[shares[rule]] for rule in shares}
        best = min((errors[rule] for rule in asked), default=math.inf)
        near = [rule for rule in errors if errors[rule] <= max(ROUNDING, 10 * min(errors.values()))]
        passed = {
            each for each in {shares[rule] for rule in near} if self.check.compare(_joined(each, split), whole).passed
        }
        exact = [rule for rule in near if shares[rule] in passed]

        result = SplitResult(guess=guess, failed=set(asked) - set(exact), full_precision=self.check.full_precision)
        if _state_error(split, whole) <= self.check.rounding:
            result.passed = [rule for rule in asked if rule in exact and errors[rule] <= max(ROUNDING, 3 * best)]
        result.error = errors.get(result.passed[0] if result.passed else guess, best)
        if not result.passed:
            result.cause = self._likely_cause(whole, split, not set(asked).isdisjoint(exact), bool(exact))
            watches = (
                [] if exact or batch_norm_in(self.check.module) else [whole.watch, split.watch][: 1 + split.is_complete]
            )
            doubt = next((watch.doubt for watch in watches if watch and watch.doubt), None)
            if doubt:
                result.cause = blame.with_line(doubt, self.check, sample)
            elif watches and (site := blame.mixing_line(self.check, sample, groups[0])) is not None:
                result.cause += f"; see {site}"
        for part in split.parts:
            part.weights.update({rule: part.weight(rule) for rule in (BySamples(), *read, *labels)})
        return Comparison(result, whole, split, sample)

    def _likely_cause(self, whole: Replay, split: Replay, gradient_matches: bool, another_rule_matches: bool) -> str:
        if gradient_matches:
            return f"each call of the step updates {next(iter(split.state | whole.state))}"
        if another_rule_matches:
            if self.hook is not None:
                return "efficient_loss_weight does not return the loss's denominator; without it the split is exact"
            return f"the loss is not weighted by {self.weight_by}; with `weight_by: auto` the split is exact"
        if (batch_norm := batch_norm_in(self.check.module)) is not None:
            return batch_norm
        if whole.drew_random_numbers:
            return "the step mixes or samples rows at random, in a way that cannot be switched off for a comparison"
        if any(part.loss is None for part in split.parts):
            return "the step returns None for some rows that count in the whole batch"
        if whole.parts[0].reading.terms > 1:
            return (
                "the loss has terms with different denominators, or a term in which rows interact (in-batch negatives)"
            )
        return (
            "rows interact in the loss (in-batch negatives, batch statistics), or its denominator is hidden, in which "
            "case `efficient_loss_weight(batch)` can return it"
        )


def _shares(rule: Weighting, split: Replay) -> tuple[float, ...]:
    weights = [part.weight(rule) for part in split.parts]
    total = 1.0 if isinstance(rule, Summed) else sum(weights)
    return tuple(weight / total if total > 0 else 0.0 for weight in weights)


def _joined(shares: tuple[float, ...], split: Replay) -> Sketch:
    return weighted_sum(zip(shares, (part.gradient for part in split.parts), strict=True))


def _state_error(found: Replay, expected: Replay) -> float:
    """The largest error of a weight or buffer that the steps wrote to."""
    if found.state.keys() != expected.state.keys():
        return 1.0
    return max(
        (relative_error({name: found.state[name]}, {name: expected.state[name]}) for name in found.state), default=0
    )
