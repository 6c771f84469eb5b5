"""This module holds the searches of ``BatchScaling``: for the largest size that fits, and for the fastest."""

from collections.abc import Callable

from lit_efficient.core import aligned_sizes

MARGIN = 0.1
PRECISION = 0.03
_WORTHWHILE_GAIN = 1.05

Fits = Callable[[int], bool]


def largest(first: int, cap: int, fits: Fits, precision: float = 0.0) -> int:
    """Find the largest value up to ``cap`` that fits, to a share of ``precision``. ``first`` is assumed to fit.

    It doubles before it bisects, so that no value is tried that is far above one that has passed.
    """
    good, bad = first, cap + 1
    while good < cap and bad - good > max(1, precision * good * (bad <= cap)):
        value = min(2 * aligned_sizes.power_of_two(good), cap) if bad > cap else (good + bad) // 2
        good, bad = (value, bad) if fits(value) else (good, value)
    return good


def with_margin(size: int, fewest: int, steps: tuple[int, ...]) -> int:
    return max(fewest, aligned_sizes.round_down(max(1, int((1 - MARGIN) * size)), steps))


def plateau(first: int, cap: int, fits: Fits, seconds: Callable[[int], float]) -> tuple[int, int]:
    """Double until twice in a row that brings no clear gain. Gives the fastest size, and the largest that ran."""
    best = size = first
    best_speed, misses = first / seconds(first), 0
    while size < cap and misses < 2 and fits(larger := min(2 * aligned_sizes.power_of_two(size), cap)):
        size, speed = larger, larger / seconds(larger)
        if speed > _WORTHWHILE_GAIN * best_speed:
            best, best_speed, misses = size, speed, 0
        else:
            misses += 1
    return best, size
