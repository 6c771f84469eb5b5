"""Predicts a micro-batch's activations from its rows and lengths, from above, out of a few measured ones."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from lit_efficient.trials.meter import Kind, Shape

# One row alone needs no padding mask, and so may take a leaner path than several.
_SEVERAL_ROWS_ALLOWANCE = 1.15
_MOST_REMEMBERED = 4096


@dataclass
class _Bound:
    """One measured timeline. Scaling each kind of tensor by the most that it can grow bounds any other shape."""

    shape: Shape
    moments: np.ndarray
    allowance: float
    """For larger shapes. Raised whenever one of those was measured above this bound."""

    def peak(self, shape: Shape, *, hopeful: bool = False) -> float:
        known = self.shape
        # Some tensors are the same for all rows, so fewer rows than measured promise nothing.
        rows, longer = max(shape.rows / known.rows, 1), shape.times_as_long_as(known)
        tokens = shape.tokens / known.tokens * (1 if shape == known else shape.slack)
        growth = np.zeros(len(Kind))
        growth[Kind.TOKENS] = rows * longer
        # A width that equals a feature size makes tokens look like pairs, so pairs never shrink faster than tokens.
        growth[Kind.PAIRS] = rows * (longer if hopeful else max(longer, longer**2))
        growth[Kind.PACKED] = tokens
        growth[Kind.PACKED_PAIRS] = tokens if hopeful else max(tokens, shape.pairs / known.pairs * shape.slack**2)
        growth[Kind.OTHER] = max(rows * max(longer, 1), tokens if known.lengths else 0)
        growth *= self.allowance if self.is_exceeded_by(shape) else 1
        growth[Kind.CONSTANT] = 1
        return float((self.moments @ growth).max())

    def is_exceeded_by(self, shape: Shape) -> bool:
        known = self.shape
        return shape.rows > known.rows or (shape.rows > 1 and shape.tokens > known.tokens)

    def is_refuted_by(self, shape: Shape, measured: float) -> bool:
        """A single row has no allowance, yet a longer one may take a costlier path, such as one with a mask."""
        return shape.rows == 1 and self.peak(shape) < measured


class MemoryModel:
    """The bytes that a micro-batch needs on top of weights, gradients and optimizer state."""

    def __init__(self) -> None:
        self._bounds: list[_Bound] = []
        self._peaks: dict[tuple[Shape, bool], float] = {}
        self.measured: dict[Shape, float] = {}

    def add(self, shape: Shape, timeline: np.ndarray, chunk_growth: float = 1.0) -> None:
        self.measured[shape] = peak = float(timeline.sum(1).max())
        self._peaks.clear()
        self._bounds = [bound for bound in self._bounds if not bound.is_refuted_by(shape, peak)]
        # A chunk is at most a full one; and one that was not full grows no faster than the positions.
        readings = [(Kind.CONSTANT, chunk_growth), *([(Kind.TOKENS, 1.0)] if chunk_growth > 1 else [])]
        for kind, factor in readings:
            moments = timeline.copy()
            moments[:, kind] += factor * moments[:, Kind.CHUNK]
            allowance = _SEVERAL_ROWS_ALLOWANCE if shape.rows == 1 else 1.0
            self._bounds.append(_Bound(shape, np.unique(moments, axis=0), allowance))
        for bound, (each, measured) in product(self._bounds, self.measured.items()):
            for _ in range(8 if bound.is_exceeded_by(each) else 0):  # the constant part stays
                bound.allowance *= max(1.0, measured / max(bound.peak(each), 1.0))

    def peak(self, shape: Shape, *, hopeful: bool = False) -> float:
        """``hopeful``: nothing is quadratic."""
        if (shape, hopeful) not in self._peaks:
            if len(self._peaks) > _MOST_REMEMBERED:
                self._peaks.clear()
            self._peaks[shape, hopeful] = min(bound.peak(shape, hopeful=hopeful) for bound in self._bounds)
        return self._peaks[shape, hopeful]

    def is_near_a_measurement(self, shape: Shape) -> bool:
        return any(
            1 <= shape.rows / known.rows <= 1.25
            and 0.8 <= shape.extent / known.extent <= 1.25
            and 0.8 <= shape.tokens / known.tokens <= 1.6
            for known in self.measured
        )
