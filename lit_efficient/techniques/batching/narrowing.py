"""A few columns of a sample, for a comparison that has no room for its rows in full."""

from dataclasses import replace

from lit_efficient.core import tree
from lit_efficient.core.rows import Rows
from lit_efficient.techniques.batching.layout import Layout, RowLayout

WIDTHS = (44, 11)
"""No usual feature sizes, which the memory meter would take for the width."""


def narrowed(sample: Layout, width: int) -> RowLayout | None:
    """``width`` columns around the end of the shortest row, where rows still differ; ``None`` if there are none."""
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
