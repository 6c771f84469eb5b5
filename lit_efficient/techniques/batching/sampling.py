"""This module chooses the few rows that a check runs on: unlike enough to tell, and small enough to fit."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from lit_efficient.core import tree
from lit_efficient.core.rows import Rows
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
    """Yield ever smaller samples of ``rows``, of at ``most`` so many, and then a few columns in which they differ."""
    count = min(len(rows), most)
    while count >= fewest:
        yield layout.sample(_spread(rows, count))
        count = max(fewest, count * 2 // 3) if count > fewest else 0
    sample = layout.sample(_spread(rows, min(len(rows), max(3, fewest))))
    for width in _NARROW_WIDTHS if isinstance(sample, RowLayout) else ():
        narrow = narrowed(sample, width)
        if narrow is not None and differences(sample) <= differences(narrow):
            yield narrow


def differences(layout: Layout) -> set[Hashable]:
    """Return the ways in which a batch's rows differ that a loss may count."""
    return set(layout.profile.differences) if isinstance(layout, RowLayout) else set()


def _spread(rows: list[int], count: int) -> list[int]:
    return [rows[at] for at in np.linspace(0, len(rows) - 1, count).round().astype(int)]


def unlike_rows(layout: Layout, count: int, reach: float) -> list[int]:
    """Pick rows that differ as the batch's do, from the share ``reach`` of its shortest (longest, if negative)."""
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


def narrowed(sample: Layout, width: int) -> RowLayout | None:
    """Cut a sample to ``width`` columns around the end of its shortest row, or return ``None`` if that is not safe."""
    if not isinstance(sample, RowLayout) or sample.width is None or sample.width <= 2 * width:
        return None
    lengths = {path for axis in (sample.profile.guess.axes if sample.profile.guess else ()) for path in axis.lengths}
    others = replace(sample.rows, parts={path: part for path, part in sample.rows.parts.items() if path not in lengths})
    if may_point_past(others, width, sample.width, with_sequences=sample.device.type != "cpu"):
        return None
    parts = dict(sample.rows.parts)
    if sample.profile.guess is None:
        wide = {path: each for path, each in sample.rows.tensors.items() if each.shape[1:2] == (sample.width,)}
        parts |= {path: each[:, :width].contiguous() for path, each in wide.items()}
    for axis in sample.profile.guess.axes if sample.profile.guess else ():
        full = axis.width(sample.rows)
        end = min(full, max(int(axis.row_lengths(sample.profile).min()) + width // 2, width))
        start = max(end - width, 0)
        for path, dim, offset in axis.members:
            parts[path] = parts[path].narrow(dim, full - end if axis.left else start, end - start + offset).contiguous()
        parts |= {path: (parts[path].clamp(max=end) - start).clamp(min=0) for path in axis.lengths}
    return RowLayout(sample.rows.with_parts(sample.count, parts), sample.device)


def may_point_past(rows: Rows, width: int, full_width: int, *, with_sequences: bool = True) -> bool:
    """Whether a part could hold numbers of columns, such as an answer's start, that lie beyond ``width``.

    A model may clamp those, and so change its loss. A sequence of them only makes it fail, which ends a GPU's process.
    """
    return any(
        width <= int(tensor.max()) <= full_width
        for path, tensor in rows.tensors.items()
        if tensor.numel() and not (tensor.is_floating_point() or tensor.is_complex())
        if not tree.name_of(path).endswith(("position_ids", "input_ids"))
        if with_sequences or full_width not in tensor.shape[1:]
    )
