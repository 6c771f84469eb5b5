"""Predicts a piece's activations from its rows and length, from above, out of a few measured pieces."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from lit_efficient.trials.meter import Kind, Shape

# One row alone needs no padding mask, and so may take a leaner path than several.
_SEVERAL_ROWS_ALLOWANCE = 1.15
_MOST_REMEMBERED = 4096


@dataclass
class _Bound:
    """One measured timeline. Scaling each kind of tensor by the most that it can grow bounds any other piece."""

    shape: Shape
    moments: np.ndarray
    allowance: float
    """For larger pieces. Raised whenever one of those was measured above this bound."""

    def parts(
        self, extents: np.ndarray, *, alone: bool = False, hopeful: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """(constant bytes, bytes for the measured number of rows), shaped (moments, 1) and (moments, extents)."""
        longer = extents / self.shape.extent
        # A width that equals a feature size makes tokens look like pairs, so pairs never shrink faster than tokens.
        pairs = longer if hopeful else np.maximum(longer, longer**2)
        growth = np.stack([longer, pairs, np.maximum(longer, 1)])
        constant = self.moments[:, Kind.CONSTANT] - alone * self.moments[:, Kind.UNBORN]
        return constant[:, None], self.moments[:, [Kind.TOKENS, Kind.PAIRS, Kind.OTHER]] @ growth

    def peak(self, rows: int, extent: int, *, alone: bool = False, hopeful: bool = False) -> float:
        constant, each = self.parts(np.array([extent]), alone=alone, hopeful=hopeful)
        # Some tensors are the same for all rows, so fewer rows than measured promise nothing.
        times = max(rows / self.shape.rows, 1) * (self.allowance if self.is_exceeded_by(rows, extent) else 1)
        return float((constant + times * each).max())

    def is_exceeded_by(self, rows: int, extent: int) -> bool:
        return rows > self.shape.rows or (rows == self.shape.rows > 1 and extent > self.shape.extent)

    def is_refuted_by(self, shape: Shape, measured: float) -> bool:
        """A single row has no allowance, yet a longer one may take a costlier path, such as one with a mask."""
        is_longer = shape.rows == self.shape.rows == 1 and shape.extent > self.shape.extent
        return is_longer and self.peak(1, shape.extent) < measured


class MemoryModel:
    """The bytes that a piece needs on top of weights, gradients and optimizer state."""

    def __init__(self) -> None:
        self._bounds: list[_Bound] = []
        self._measured: list[float] = []
        self._peaks: dict[tuple[int, int, bool, bool], float] = {}
        self.shapes: list[Shape] = []

    def clear(self) -> None:
        for each in (self._bounds, self._measured, self._peaks, self.shapes):
            each.clear()

    def add(self, shape: Shape, timeline: np.ndarray, chunk_growth: float = 1.0) -> None:
        self.shapes.append(shape)
        self._measured.append(float(timeline[:, : Kind.UNBORN].sum(1).max()))
        self._peaks.clear()
        # A chunk is at most a full one; and one that was not full grows no faster than the tokens.
        readings = [(Kind.CONSTANT, chunk_growth), *([(Kind.TOKENS, 1.0)] if chunk_growth > 1 else [])]
        for kind, factor in readings:
            moments = timeline.copy()
            moments[:, kind] += factor * moments[:, Kind.CHUNK]
            moments[:, Kind.CHUNK] = 0
            allowance = _SEVERAL_ROWS_ALLOWANCE if shape.rows == 1 else 1.0
            self._bounds.append(_Bound(shape, np.unique(moments, axis=0), allowance))
        for bound, (each, measured) in product(self._bounds, zip(self.shapes, self._measured, strict=True)):
            for _ in range(8 if bound.is_exceeded_by(each.rows, each.extent) else 0):  # the constant part stays
                bound.allowance *= max(1.0, measured / max(bound.peak(each.rows, each.extent), 1.0))
        self._bounds = [bound for bound in self._bounds if not bound.is_refuted_by(shape, self._measured[-1])]

    def peak(self, rows: int, extent: int, *, alone: bool = False, hopeful: bool = False) -> float:
        """``alone``: the only piece, so gradients appear during backward. ``hopeful``: nothing is quadratic."""
        key = (rows, extent, alone, hopeful)
        if key not in self._peaks:
            if len(self._peaks) > _MOST_REMEMBERED:
                self._peaks.clear()
            self._peaks[key] = min(bound.peak(rows, extent, alone=alone, hopeful=hopeful) for bound in self._bounds)
        return self._peaks[key]

    def most_rows(self, extents: np.ndarray, room: float) -> np.ndarray:
        """For each extent, the most rows that are sure to fit in ``room`` bytes; perhaps none."""
        most = np.zeros(len(extents))
        for bound in self._bounds:
            constant, each = bound.parts(extents)
            times = ((room - constant) / np.maximum(each, 1e-9)).min(0)
            as_measured = (times >= 1) & (extents <= bound.shape.extent)
            times = np.where(times >= bound.allowance, times / bound.allowance, as_measured)
            most = np.maximum(most, times * bound.shape.rows)
        return np.minimum(most, np.iinfo(np.int32).max).astype(int)

    def is_near_a_measurement(self, rows: int, extent: int) -> bool:
        return any(1 <= rows / shape.rows <= 1.25 and 0.8 <= extent / shape.extent <= 1.25 for shape in self.shapes)
