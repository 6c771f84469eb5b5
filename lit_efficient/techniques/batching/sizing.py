"""Divides a batch into the fewest runs of consecutive rows that keep to the user's sizes and fit in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lit_efficient.core import aligned_sizes
from lit_efficient.techniques.batching.layout import HookLayout, Layout
from lit_efficient.techniques.batching.estimator import MemoryEstimator
from lit_efficient.techniques.batching.memory_limit import MemoryLimit
from lit_efficient.techniques.batching.search import largest
from lit_efficient.techniques.batching.trial_steps import StepTrials

INEXACT_SPLIT = "inexact_split"
"""The entry of a strategy's ``allow``."""

_MOST_TRIALS_PER_BATCH = 5


@dataclass(frozen=True)
class Sizer:
    """``multiples`` are those that the device likes."""

    size: int | None = None
    max_tokens: int | None = None
    multiples: tuple[int, ...] = (1,)
    may_split_inexactly: bool = False
    limit: MemoryLimit = field(default_factory=MemoryLimit)

    @property
    def is_explicit(self) -> bool:
        return self.size is not None or self.max_tokens is not None

    @property
    def has_consent(self) -> bool:
        """Whether the user has agreed to micro-batches for any step."""
        return self.is_explicit or self.may_split_inexactly

    def asked_rows(self, layout: Layout) -> int:
        by_tokens = layout.count if self.max_tokens is None else self.max_tokens // (layout.width or 1)
        return max(1, min(layout.count, self.size or layout.count, by_tokens))

    def fits(self, layout: Layout, estimator: MemoryEstimator, room: float, rows: range) -> bool:
        shape = layout.shape(rows)
        return shape.cells <= self.limit.cells and (not estimator.has_measured or estimator.peak(shape) <= room)

    def divide(
        self, layout: Layout, estimator: MemoryEstimator, room: float, fewest: int, trials: StepTrials | None = None
    ) -> tuple[range, ...]:
        """Predictions from afar run high, so while they hold the micro-batches back, the largest is measured."""
        fits = partial(self.fits, layout, estimator, room)
        groups = self._divide(layout, fits, fewest)
        for _ in range(_MOST_TRIALS_PER_BATCH if estimator.has_measured and math.isfinite(room) else 0):
            if (
                trials is None
                or estimator.trials_left <= 0
                or len(groups) <= math.ceil(layout.count / self.asked_rows(layout))
            ):
                break
            unknown = [
                rows for rows in groups if fits(rows) and not estimator.model.is_near_a_measurement(layout.shape(rows))
            ]
            if not unknown or estimator.measure(layout.for_trial(max(unknown, key=len)), trials) is not None:
                break
            groups = self._divide(layout, fits, fewest)
        return groups

    def _divide(self, layout: Layout, fits: Callable[[range], bool], fewest: int) -> tuple[range, ...]:
        asked, groups, start = self.asked_rows(layout), [], 0
        fewest = 1 if isinstance(layout, HookLayout) else fewest
        size = None
        while start < layout.count:
            if size is None or layout.packing is not None:  # packed rows differ in what they need
                cap = min(asked, layout.count - start)
                size = cap if fits(range(start, start + cap)) else largest(1, cap, partial(_fit_from, fits, start))
                if size < cap and layout.packing is None:
                    size = aligned_sizes.round_down(size, self.multiples)
            groups.append(range(start, start := min(start + max(size, fewest), layout.count)))
        if len(groups) > 1 and len(groups[-1]) < fewest:
            first, stop = groups[-2].start, layout.count
            middle = stop - (stop - first) // 2
            groups[-2:] = (
                [range(first, middle), range(middle, stop)] if stop - middle >= fewest else [range(first, stop)]
            )
        return tuple(groups)


def _fit_from(fits: Callable[[range], bool], start: int, count: int) -> bool:
    return fits(range(start, start + count))
