"""Chooses the few rows that a check runs on: able to tell the answers apart, and small enough to fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lit_efficient.core.padding import Padding
from lit_efficient.step.layout import Layout, RowLayout

MOST_SAMPLE_ROWS = 6
# Unequal sizes tell a mean over rows from a mean over pieces.
PIECE_SIZES = {2: (1, 1), 3: (1, 2), 4: (1, 3), 5: (2, 3), 6: (1, 2, 3)}
PIECE_SIZES_WITHOUT_SINGLES = {4: (2, 2), 5: (2, 3), 6: (2, 4)}


@dataclass(frozen=True)
class Room:
    """The memory that checks may take."""

    most_rows: int = MOST_SAMPLE_ROWS
    fits: Callable[[int, int, float], bool] | None = None
    """Given rows, extent, and how many times larger than a real step's the trial's values are."""

    def holds(self, layout: Layout, rows: list[int], padding: Padding | None, widening: float = 1.0) -> bool:
        return self.fits is None or self.fits(len(rows), layout.shape(rows, padding).extent, widening)


def unlike_rows(layout: Layout, padding: Padding | None, count: int, reach: float) -> list[int]:
    """Rows that differ in every way that the batch's rows do, from its shortest ``reach`` (its longest if negative)."""
    if not isinstance(layout, RowLayout):
        return [int(layout.count * (1 - abs(reach)))] * min(count, layout.count)
    lengths = layout.lengths(padding).sum(1)
    by_length = np.argsort(lengths, kind="stable").tolist()
    near = max(count, round(abs(reach) * layout.count))
    pool = by_length[:near] if reach > 0 else by_length[-near:]
    measures = [lengths, *layout.profile.differences.values()]
    chosen = pool[:1]
    for values in measures:
        if len(set(values[chosen])) == 1:
            # The most different row nearby; failing that, the shortest that differs at all.
            unlike = max(pool, key=lambda row: abs(values[row] - values[chosen[0]]))
            others = (row for row in (unlike, *by_length) if values[row] != values[chosen[0]])
            chosen += [row for row in [next(others, None)] if row is not None]
    spread = [pool[at] for at in np.linspace(0, len(pool) - 1, count).round().astype(int)]
    chosen = list(dict.fromkeys([*chosen, *spread, *pool]))[:count]
    chosen.sort(key=lambda row: [values[row] for values in measures])
    return chosen if len(chosen) > 1 else chosen * 2  # one row, doubled, still tells a sum from a mean
