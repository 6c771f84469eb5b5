"""The search for the largest value that fits."""

from collections.abc import Callable

from lit_efficient.core import aligned_sizes

Fits = Callable[[int], bool]


def largest(first: int, cap: int, fits: Fits, precision: float = 0.0) -> int:
    """The largest value up to ``cap`` that fits, to a share of ``precision``. ``first`` is taken to.

    It doubles before it bisects, so that no value is tried that is far above one that has passed.
    """
    good, bad = first, cap + 1
    while good < cap and bad - good > max(1, precision * good * (bad <= cap)):
        value = min(2 * aligned_sizes.power_of_two(good), cap) if bad > cap else (good + bad) // 2
        good, bad = (value, bad) if fits(value) else (good, value)
    return good
