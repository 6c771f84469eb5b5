"""A few columns of a sample, for a comparison that has no room for its rows in full."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.padding import Padding, guess_padding
from lit_efficient.core.rows import Rows
from lit_efficient.step.layout import Layout, RowLayout

WIDTHS = (44, 11)
"""No usual feature sizes, which the memory meter would take for the width."""


def narrowed(sample: Layout, padding: Padding | None, width: int) -> RowLayout | None:
    """``width`` columns around the end of the shortest row, where rows still differ; ``None`` if there are none."""
    if not isinstance(sample, RowLayout) or sample.width is None or sample.width <= 2 * width:
        return None
    # On a GPU, an index out of range cannot be caught: it ends the process.
    if sample.device.type != "cpu" and may_point_past(sample.rows, width, sample.width):
        return None
    padding = padding or guess_padding(sample.profile)
    if padding is None or not all(axis.fits(sample.profile) for axis in padding.axes):
        rows = _first_columns(sample.rows, width, sample.width)
    else:
        rows = _around_the_shortest(sample, padding, width)
    parts = {path: part.contiguous() if isinstance(part, Tensor) else part for path, part in rows.parts.items()}
    return RowLayout(rows.with_parts(rows.count, parts), sample.device)


def may_point_past(rows: Rows, width: int, full_width: int) -> bool:
    """Whether a part could hold numbers of columns, such as an answer's start, that lie beyond ``width``."""
    return any(
        width <= int(tensor.max()) <= full_width
        for path, tensor in rows.tensors.items()
        if tensor.numel()
        and not (tensor.is_floating_point() or tensor.is_complex() or "position_ids" in tree.name_of(path))
    )


def _first_columns(rows: Rows, width: int, full_width: int) -> Rows:
    wide = {path: tensor for path, tensor in rows.tensors.items() if tensor.shape[1:2] == (full_width,)}
    return rows.with_parts(rows.count, rows.parts | {path: tensor[:, :width] for path, tensor in wide.items()})


def _around_the_shortest(sample: RowLayout, padding: Padding, width: int) -> Rows:
    rows, full = sample.rows, padding.widths(sample.rows)
    shortest = np.array([axis.row_lengths(sample.profile).min() for axis in padding.axes])
    ends = np.minimum(full, np.maximum(shortest + width // 2, width))
    starts = np.maximum(ends - width, 0)
    mirrored = Padding(tuple(replace(axis, left=not axis.left) for axis in padding.axes))
    for side, columns in ((padding, full - ends), (mirrored, starts)):
        rows = rows.with_parts(rows.count, rows.parts | side.cut(rows, columns.tolist()))
    stated = {
        path: (rows.parts[path].clamp(max=end) - start).clamp(min=0)
        for axis, start, end in zip(padding.axes, starts.tolist(), ends.tolist(), strict=True)
        for path in axis.lengths
    }
    return rows.with_parts(rows.count, rows.parts | stated)
