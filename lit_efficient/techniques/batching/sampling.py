"""Chooses the few rows that a trial runs on: able to tell the answers apart, and ever smaller until they fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from lit_efficient.techniques.batching.layout import Layout, OpaqueLayout, RowLayout
from lit_efficient.techniques.batching.narrowing import WIDTHS, narrowed
from lit_efficient.techniques.batching.estimator import Sample

MOST_SAMPLE_ROWS = 6
# Unequal sizes tell a mean over rows from a mean over micro-batches.
_SIZES = {2: (1, 1), 3: (1, 2), 4: (1, 3), 5: (2, 3), 6: (1, 2, 3)}
_SIZES_WITHOUT_SINGLES = {4: (2, 2), 5: (2, 3), 6: (2, 4)}


def sample_split(count: int, fewest_rows: int) -> list[range] | None:
    """The micro-batches that a sample of ``count`` rows is compared in."""
    sizes = (_SIZES if fewest_rows == 1 else _SIZES_WITHOUT_SINGLES).get(count)
    return None if sizes is None else [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def first_samples(layout: Layout) -> Iterator[Sample]:
    """To measure in turn: a row may have no labels, and BatchNorm or ``squeeze()`` may need several.

    The whole batch comes last, for parts that belong to its rows and do not show it, such as their images.
    """
    order = layout.by_length()
    middle = (len(order) - 1) // 2
    few = (order[middle : middle + 1], order[-1:], order[:2], order[-4:])
    yield from map(layout.for_trial, () if isinstance(layout, OpaqueLayout) else few)
    yield replace(layout.for_trial(range(layout.count)), is_all=True)


def longest_rows(layout: Layout, count: int) -> list[int] | range:
    return range(layout.count) if count >= layout.count else layout.by_length()[-count:]


def shrinking(layout: Layout, rows: list[int], fewest: int = 2) -> Iterator[Layout]:
    """A sample of ``rows``, then of fewer of them, and then of a few columns in which they still differ."""
    count = len(rows)
    while True:
        yield layout.sample(_spread(rows, count))
        if count <= fewest:
            break
        count = max(fewest, count * 2 // 3)
    sample = layout.sample(_spread(rows, min(len(rows), max(3, fewest))))
    for width in WIDTHS if isinstance(sample, RowLayout) else ():
        narrow = narrowed(sample, width)
        if narrow is not None and sample.profile.differences.keys() <= narrow.profile.differences.keys():  # type: ignore[attr-defined]
            yield narrow


def _spread(rows: list[int], count: int) -> list[int]:
    return [rows[at] for at in np.linspace(0, len(rows) - 1, count).round().astype(int)]


def unlike_rows(layout: Layout, count: int, reach: float) -> list[int]:
    """Rows that differ in every way that the batch's rows do, from its shortest ``reach`` (its longest if negative)."""
    if not isinstance(layout, RowLayout):
        return [int(layout.count * (1 - abs(reach)))] * min(count, layout.count)
    lengths, by_length = layout.lengths(), layout.by_length()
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
    chosen = list(dict.fromkeys([*chosen, *_spread(pool, count), *pool]))[:count]
    chosen.sort(key=lambda row: [values[row] for values in measures])
    return chosen if len(chosen) > 1 else chosen * 2  # one row, doubled, still tells a sum from a mean
