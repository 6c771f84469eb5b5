"""Counts the samples and the real tokens of a batch, while it is still on the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core import tree
from lit_efficient.core.devices import is_synchronous
from lit_efficient.core.padding import Axis, Profile, guess_padding
from lit_efficient.core.rows import RowFinder, Rows

# Reading a batch that is already on an accelerator makes the host wait, so its share of padding is only sampled.
_BATCHES_BETWEEN_READS = 32


@dataclass(frozen=True)
class Size:
    samples: int = 0
    tokens: float = 0
    """The tokens that are not padding."""
    cells: int = 0
    """Tokens with their padding; 0 for a batch that is no sequence."""
    values: int = 0
    """The entries of all its tensors."""


class BatchCounter:
    """Tokens are what an attention mask marks, or else the ids for an embedding, less the padding at their ends."""

    def __init__(self, module: nn.Module) -> None:
        self._has_embedding = any(isinstance(layer, nn.Embedding) for layer in module.modules())
        self._finder = RowFinder()
        self._axis: Axis | None = None
        self._real_share, self._batches_until_read = 1.0, 0

    def count(self, batch: Any, expected_rows: int | None) -> Size:
        rows = self._finder.find(batch, expected_rows)
        if rows is None:
            return Size(samples=_stated_size(batch) or expected_rows or 0)
        dense = {path: part for path, part in rows.tensors.items() if part.layout == torch.strided}
        values = sum(part.numel() for part in dense.values())
        path = self._sequence({path: part for path, part in dense.items() if part.ndim == 2 and part.shape[1] > 1})
        if path is None:
            return Size(rows.count, values=values)
        cells = dense[path].numel()
        self._batches_until_read -= 1
        if is_synchronous(dense[path].device) or self._batches_until_read < 0:
            self._real_share, self._batches_until_read = self._real(rows, path) / cells, _BATCHES_BETWEEN_READS
        return Size(rows.count, self._real_share * cells, cells, values)

    def _sequence(self, tables: dict[tree.Path, Tensor]) -> tree.Path | None:
        masks = (path for path in tables if path[-1:] == ("attention_mask",))
        ids = [path for path, table in tables.items() if table.dtype in (torch.int32, torch.int64)]
        ids.sort(key=lambda path: path[-1:] != ("input_ids",))
        return next(masks, ids[0] if ids and self._has_embedding else None)

    def _real(self, rows: Rows, path: tree.Path) -> int:
        if path[-1:] == ("attention_mask",):
            return int(rows.parts[path].count_nonzero())
        profile = Profile(rows, with_floats=False)
        if self._axis is None or not self._axis.fits(profile):
            padding = guess_padding(profile)
            axes = (axis for axis in padding.axes if path in dict(axis.markers)) if padding else iter(())
            self._axis = next(axes, None)
        if self._axis is None:
            return rows.parts[path].numel()
        axis, lengths = self._axis, self._axis.row_lengths(profile)
        if (lengths < axis.width(rows)).sum() < min(2, rows.count - 1):
            self._axis = None  # one row may just end in a repeated token, so the next batch is read afresh
        return int(lengths.sum())


def _stated_size(batch: Any) -> int | None:
    """Return the size that an object such as a batch of graphs states for itself."""
    stated = (getattr(batch, name, None) for name in ("num_graphs", "batch_size"))
    return next((size for size in stated if isinstance(size, int)), None)
