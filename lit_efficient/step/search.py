"""Finds the fastest number of rows in a piece, among those that really run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lit_efficient.core import aligned_sizes
from lit_efficient.step.grouping import Costs
from lit_efficient.trials.steps import Failure

Run = Callable[[int, bool], float | Failure]
"""Gives the seconds of a trial with so many rows; the flag adds the optimizer's step."""
Timing = tuple[int, Callable[[], float | Failure]]
"""The tokens of a piece, and a trial that gives its seconds."""

# A smaller size must beat the preferred one by this much, so that noise rarely changes the choice.
_CLEAR_GAIN = 1.06
# A piece this short is mostly fixed cost, so smaller ones cannot win except by noise.
_TOO_SHORT_TO_TIME = 0.02
_HOPELESS = 1.5
_MOST_PASSES = 5
_BUDGET_IN_STEPS = 4.5
# A shorter run cannot win the search's time back, which matters once batches are slow.
_FEWEST_BATCHES = 40
_SLOW_BATCH = 2.0
# The best grouping changes little with the overhead, so only a large miss is worth depending on a timing.
_FAR_OFF = 2.0


@dataclass(frozen=True)
class Choice:
    size: int
    timed: tuple[int, ...] = ()


def candidates(most: int, fewest: int, steps: tuple[int, ...], *, is_natural: bool) -> list[int]:
    """Sizes up to ``most``, in order of preference. ``is_natural``: no limit on memory set ``most``."""
    largest = aligned_sizes.power_of_two(most)
    powers = [largest >> shift for shift in range(largest.bit_length())]
    first = [most] if is_natural else [largest, aligned_sizes.round_down(most, steps)]
    return [size for size in dict.fromkeys([*first, *powers]) if size >= fewest] or [fewest]


def runs(size: int, run: Run) -> Failure | None:
    """Try a whole step; twice, so that a passing shortage does not decide the run."""
    outcome = run(size, True)
    if isinstance(outcome, Failure) and outcome.out_of_memory:
        outcome = run(size, True)
    return outcome if isinstance(outcome, Failure) else None


def fastest(sizes: list[int], batch_rows: int, run: Run, batches_left: float) -> Choice:
    """Time the sizes in turns, and keep timing those that might win. The first has run already."""
    per_row: dict[int, float] = {}
    contenders, spent = sizes, 0.0
    if len(sizes) == 1:
        return Choice(sizes[0])
    for _ in range(_MOST_PASSES):
        before = spent
        for size in contenders:
            seconds = run(size, False)
            if isinstance(seconds, Failure):
                continue
            is_wasteful = batches_left < _FEWEST_BATCHES and seconds * batch_rows / size > _SLOW_BATCH and not spent
            if size == sizes[0] and (seconds < _TOO_SHORT_TO_TIME or is_wasteful):
                return Choice(size)
            spent += seconds
            per_row[size] = min(per_row.get(size, seconds), seconds / size)
            if per_row[size] > _HOPELESS * min(per_row.values()) and size < min(per_row, key=per_row.__getitem__):
                break  # from here down the fixed cost of a piece only weighs more
        best = min(per_row.values(), default=0.0)
        contenders = [size for size in per_row if size == sizes[0] or per_row[size] <= 1.2 * best]
        next_pass = sum(size * per_row[size] for size in contenders)
        is_over_budget = before and spent + next_pass > _BUDGET_IN_STEPS * batch_rows * best
        if len(contenders) <= 1 or is_over_budget:
            break
    winner = next((size for size in per_row if per_row[size] <= _CLEAR_GAIN * best), sizes[0])
    return Choice(winner, tuple(sorted(per_row, reverse=True)))


def timed_overhead(expected: Costs, small: Timing, large: Timing) -> float | None:
    """What a piece costs in tokens, if that is far more than ``expected``: a slow host, or a step with fixed work."""
    seconds = [math.inf, math.inf]
    for index, (_, run) in [*enumerate((small, large))] * 2:
        if isinstance(outcome := run(), Failure):
            return None
        seconds[index] = min(seconds[index], outcome)
        if seconds[0] < max(_TOO_SHORT_TO_TIME, _FAR_OFF * expected.seconds_per_piece):
            return None
    # An accelerator that waits for the host shows no slope at all.
    per_token = max((seconds[1] - seconds[0]) / max(1, large[0] - small[0]), expected.seconds_per_token)
    overhead = seconds[0] / per_token - small[0]
    return overhead if overhead > _FAR_OFF * expected.overhead else None
