"""The course of a run for its plots, in a bounded number of points."""

import math
from dataclasses import dataclass

_MOST_POINTS = 400


@dataclass
class Point:
    """The sums over some consecutive batches."""

    end: float = 0
    """Seconds since the run began."""
    batches: int = 0
    seconds: float = 0
    samples: float = 0
    loss_sum: float = 0
    losses: int = 0

    @property
    def loss(self) -> float:
        return self.loss_sum / self.losses if self.losses else math.nan

    def absorb(self, later: "Point") -> "Point":
        for name, amount in vars(later).items():
            setattr(self, name, amount if name == "end" else getattr(self, name) + amount)
        return self


class History:
    """A list of points, whose neighbours merge when it is full."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._batches_in_a_point = 1

    def add(self, point: Point) -> None:
        if self.points and self.points[-1].batches < self._batches_in_a_point:
            self.points[-1].absorb(point)
            return
        if len(self.points) == _MOST_POINTS:
            self.points = [one.absorb(other) for one, other in zip(self.points[::2], self.points[1::2], strict=True)]
            self._batches_in_a_point *= 2
        self.points.append(point)
