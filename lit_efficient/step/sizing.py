"""Decides how many rows a piece may have, and plans the pieces of each batch."""

import math
from dataclasses import dataclass

import numpy as np

from lit_efficient.core import aligned_sizes
from lit_efficient.core.padding import Padding
from lit_efficient.step.ceiling import Ceiling
from lit_efficient.step.grouping import group_rows
from lit_efficient.step.layout import Groups, HookLayout, Layout
from lit_efficient.trials.memory_model import MemoryModel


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
    """Holds every bound on a piece: the user's, the search's, the memory model's, and the ceiling after a failure.

    ``overhead`` is the fixed cost of a piece in tokens, and ``steps`` are the multiples that the device likes.
    """

    def __init__(self, size: int | None, max_tokens: int | None, overhead: float, steps: tuple[int, ...]) -> None:
        self.size, self._max_tokens, self.overhead, self.steps = size, max_tokens, overhead, steps
        self.is_explicit = size is not None or max_tokens is not None
        self.model = MemoryModel()
        self.room = math.inf
        """The bytes that the running batch's activations may take."""
        self.ceiling = Ceiling()

    def asked_rows(self, widths: np.ndarray) -> np.ndarray:
        rows = np.full(len(widths), self.size or np.iinfo(np.int32).max)
        return rows if self._max_tokens is None else np.minimum(rows, self._max_tokens // widths)

    def fitting_rows(self, extents: np.ndarray) -> np.ndarray:
        """The most rows that memory allows; perhaps none."""
        rows = np.minimum(self.ceiling.cells / extents, np.iinfo(np.int32).max).astype(int)
        return np.minimum(rows, self.model.most_rows(extents, self.room)) if self.model.shapes else rows

    def fits(self, rows: int, extent: int, *, alone: bool = False) -> bool:
        is_predicted_to = not self.model.shapes or self.model.peak(rows, extent, alone=alone) <= self.room
        return is_predicted_to and rows * extent <= self.ceiling.cells

    def plan(
        self, layout: Layout, padding: Padding | None, fewest_rows: int, *, for_speed: bool, by_memory: bool = True
    ) -> Plan:
        """``for_speed`` allows more pieces than the bounds call for, where that saves padding."""
        lengths = layout.lengths(padding)
        widest = int(lengths.max(0).sum())
        overhead = self.overhead if for_speed else float(widest * layout.count)
        fewest_rows = 1 if isinstance(layout, HookLayout) else fewest_rows
        groups = group_rows(lengths, self.asked_rows, overhead, fewest_rows)
        if by_memory and not all(
            self.fits(len(group), layout.shape(group, padding).extent, alone=len(groups) == 1) for group in groups
        ):
            # One prediction for each step of a ladder of widths; a piece takes the next step up.
            ladder = np.unique(np.append(np.geomspace(lengths.sum(1).min(), widest, 64).round().astype(int), widest))
            fitting = self.fitting_rows(ladder * layout.cell(padding))
            if padding is None:  # with padding it is the tokens that fill the tiles, and their widths are rounded
                fitting = np.array([aligned_sizes.round_down(int(rows), self.steps) for rows in fitting])
            groups = group_rows(
                lengths,
                lambda widths: np.minimum(self.asked_rows(widths), fitting[ladder.searchsorted(widths)]),
                overhead,
                fewest_rows,
            )
        return Plan(groups if len(groups) > 1 else [range(layout.count)], padding)
