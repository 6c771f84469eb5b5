"""Finds the fastest number of rows in a piece, among those that really run."""

from collections.abc import Callable
from dataclasses import dataclass

from lit_efficient.batching import friendly
from lit_efficient.measure.steps import Failure

Run = Callable[[int, bool], float | Failure]
"""Gives the seconds of a trial with so many rows; the flag adds the optimizer's step."""

# A smaller size must beat the preferred one by this much, so that noise rarely changes the choice.
_CLEAR_GAIN = 1.06
# A piece this short is mostly fixed cost, so smaller ones cannot win except by noise.
_TOO_SHORT_TO_TIME = 0.02
_HOPELESS = 1.5
_MOST_PASSES = 5
_BUDGET_IN_STEPS = 4.5


@dataclass(frozen=True)
class Choice:
    size: int
    timed: tuple[int, ...] = ()


def candidates(most: int, fewest: int, steps: tuple[int, ...], *, is_natural: bool) -> list[int]:
    """Sizes up to ``most``, in order of preference. ``is_natural``: no limit on memory set ``most``."""
    largest = friendly.power_of_two(most)
    powers = [largest >> shift for shift in range(largest.bit_length())]
    first = [most] if is_natural else [largest, friendly.round_down(most, steps)]
    return [size for size in dict.fromkeys([*first, *powers]) if size >= fewest] or [fewest]


def runs(size: int, run: Run) -> Failure | None:
    """Try a whole step; twice, so that a passing shortage does not decide the run."""
    outcome = run(size, True)
    if isinstance(outcome, Failure) and outcome.out_of_memory:
        outcome = run(size, True)
    return outcome if isinstance(outcome, Failure) else None


def fastest(sizes: list[int], batch_rows: int, run: Run) -> Choice:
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
            if size == sizes[0] and seconds < _TOO_SHORT_TO_TIME:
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
