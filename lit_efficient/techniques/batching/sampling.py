"""This module chooses the few rows that the check of ``MicroBatching`` runs on.

They have to differ, in their lengths for example, or wrong weights would pass. And they have to fit in memory together.
"""

from collections.abc import Hashable, Iterator
from itertools import accumulate, pairwise

import numpy as np

from lit_efficient.core import tree
from lit_efficient.techniques.batching.layout import Layout, RowLayout

MOST_SAMPLE_ROWS = 7
_NARROW_WIDTHS = (44, 11)
# Unequal sizes tell a mean over rows from a mean over micro-batches.
_SIZES = {2: (1, 1), 3: (1, 2), 4: (1, 3), 5: (1, 4), 6: (1, 2, 3), 7: (1, 2, 4)}
_SIZES_WITHOUT_SINGLES = {4: (2, 2), 5: (2, 3), 6: (2, 4), 7: (2, 5)}


def sample_split(count: int, fewest_rows: int) -> list[range] | None:
    """The micro-batches that a sample of ``count`` rows is compared in."""
    sizes = (_SIZES if fewest_rows == 1 else _SIZES_WITHOUT_SINGLES).get(count)
    return None if sizes is None else [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def shrinking(layout: Layout, rows: list[int], fewest: int, most: int) -> Iterator[Layout]:
    """Samples of at ``most`` so many of ``rows``, ever fewer, and then of a few columns in which they still differ."""
    count = min(len(rows), most)
    while count >= fewest:
        yield layout.sample(_spread(rows, count))
        count = max(fewest, count * 2 // 3) if count > fewest else 0
    sample = layout.sample(_spread(rows, min(len(rows), max(3, fewest))))
    for width in _NARROW_WIDTHS:
        narrow = _narrowed(sample, width)
        if narrow is not None and differences(sample) <= differences(narrow):
            yield narrow


def differences(layout: Layout) -> set[Hashable]:
    """The ways in which its rows differ that a loss may count."""
    return set(layout.profile.differences) if isinstance(layout, RowLayout) else set()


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


def _narrowed(sample: Layout, width: int) -> RowLayout | None:
    """So many evenly spaced columns of its sequences, or ``None`` if it has none that can be narrowed."""
    if not isinstance(sample, RowLayout) or (full := sample.width or 0) <= 2 * width:
        return None
    parts, columns = dict(sample.rows.parts), np.linspace(0, full - 1, width).round().astype(int).tolist()
    for path, tensor in sample.rows.tensors.items():
        # A length or an answer's start would point past the columns. A model may clamp that, or end a GPU's process.
        is_integer = tensor.numel() and not (tensor.is_floating_point() or tensor.is_complex())
        may_be_column = is_integer and not tree.name_of(path).endswith(("position_ids", "input_ids"))
        if may_be_column and (full not in tensor.shape[1:] or not tensor.is_cpu) and width <= tensor.max() <= full:
            return None
        for dim, size in enumerate(tensor.shape[1:], 1):
            if size in (full, full - 1):  # labels may be a column shorter than inputs
                parts[path] = parts[path][(slice(None),) * dim + (columns[: width + size - full],)]
    return RowLayout(sample.rows.with_parts(sample.count, parts), sample.device)
