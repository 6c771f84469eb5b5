"""Decides how many rows a piece may have, and plans the pieces of each batch."""

from dataclasses import dataclass

import numpy as np

from lit_efficient.batching.grouping import group_rows
from lit_efficient.batching.layout import Groups, HookLayout, Layout
from lit_efficient.batching.padding import Padding


@dataclass(frozen=True)
class Plan:
    """The pieces of one batch."""

    groups: Groups
    padding: Padding | None = None

    @property
    def is_whole(self) -> bool:
        return len(self.groups) == 1 and self.padding is None


def whole(layout: Layout) -> Plan:
    return Plan([range(layout.count)])


class Sizer:
    """``size`` and ``max_tokens`` are the user's limits on a piece; ``overhead`` is its fixed cost in tokens."""

    def __init__(self, size: int | None, max_tokens: int | None, overhead: float) -> None:
        self._size, self._max_tokens, self._overhead = size, max_tokens, overhead

    @property
    def is_explicit(self) -> bool:
        return self._size is not None or self._max_tokens is not None

    def most_rows(self, widths: np.ndarray) -> np.ndarray:
        rows = np.full(len(widths), self._size or np.iinfo(np.int32).max)
        return rows if self._max_tokens is None else np.minimum(rows, self._max_tokens // widths)

    def plan(self, layout: Layout, padding: Padding | None, fewest_rows: int, *, for_speed: bool) -> Plan:
        """``for_speed`` allows more pieces than the limits call for, where that saves padding."""
        lengths = layout.lengths(padding)
        overhead = self._overhead if for_speed else float(lengths.sum(1).max() * layout.count)
        groups = group_rows(lengths, self.most_rows, overhead, 1 if isinstance(layout, HookLayout) else fewest_rows)
        return Plan(groups if len(groups) > 1 else [range(layout.count)], padding)
