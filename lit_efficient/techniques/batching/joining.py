"""This module holds the ways to join what micro-batches logged or returned into the whole batch's value.

``join_rules`` finds out which way is right for each value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core.devices import choose
from lit_efficient.techniques.batching.weighting import Weighting, Weights

# Widened copies of a whole table would break the memory limit.
_COMPARED_AT_ONCE = 2**13


@dataclass(frozen=True)
class Part:
    """A part is one micro-batch's value, with the rows and the weights of that micro-batch."""

    value: Any
    rows: Sequence[int]
    weights: Weights


@dataclass(frozen=True)
class Join:
    """The base class takes the first micro-batch's value, which is right for whatever does not depend on the rows."""

    def __call__(self, parts: Sequence[Part]) -> Any:
        return parts[0].value


@dataclass(frozen=True)
class Total(Join):
    """This adds the values up, which is right for counts and sums."""

    unless_constant: bool = False
    """Whether equal Python numbers are kept, not added: they may be a constant, such as a step number of 0."""

    def __call__(self, parts: Sequence[Part]) -> Any:
        values = [part.value for part in parts]
        return values[0] if self.unless_constant and _are_one_number(values) else sum(values[1:], values[0])


@dataclass(frozen=True)
class Extreme(Join):
    """This takes the largest of the values, or the smallest."""

    largest: bool

    def __call__(self, parts: Sequence[Part]) -> Any:
        values = [part.value for part in parts]
        if all(isinstance(value, Tensor) for value in values):
            return reduce(torch.maximum if self.largest else torch.minimum, values)
        return max(values) if self.largest else min(values)


@dataclass(frozen=True)
class Mean(Join):
    """This is a weighted mean of the values, of their squares (``power=2``, an RMSE) or logarithms (0, perplexity)."""

    by: Weighting | None = None
    power: int = 1

    def __call__(self, parts: Sequence[Part]) -> Any:
        values = [part.value for part in parts]
        if _are_one_number(values):
            return values[0]
        weights = [part.weights.get(self.by, part.weights[None]) for part in parts]
        counts_something = sum(weights) > 0
        weights = [
            choose(counts_something, weight, len(part.rows)) for weight, part in zip(weights, parts, strict=True)
        ]
        if any(isinstance(weight, Tensor) for weight in weights):
            # A copy from the host's memory would wait for the device, and filling does not.
            zero = next(weight for weight in weights if isinstance(weight, Tensor)).new_zeros(())
            values = [value.to(zero.device) if isinstance(value, Tensor) else zero + value for value in values]
        terms = [_widened(value) for value in values]
        terms = [term.log() if self.power == 0 else term**self.power for term in terms]
        # The NaN of a micro-batch that counts nothing must not spread.
        mean: Any = sum(choose(weight > 0, weight * term, 0.0) for weight, term in zip(weights, terms, strict=True))
        mean = mean / sum(weights)
        mean = mean.exp() if self.power == 0 else mean ** (1 / self.power)
        first = parts[0].value
        if isinstance(first, Tensor):
            return mean.to(first.dtype) if first.is_floating_point() else mean
        return mean if mean.device.type != "cpu" else float(mean)


@dataclass(frozen=True)
class Chain(Join):
    """This concatenates values that have one entry a row, or are selections such as ``predictions[mask]``."""

    def __call__(self, parts: Sequence[Part]) -> Any:
        values = [part.value for part in parts]
        if isinstance(values[0], list):
            return [item for value in values for item in value]
        return torch.cat(values) if isinstance(values[0], Tensor) else np.concatenate(values)


def is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, Real)


def is_count(value: Any) -> bool:
    return not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, int | np.integer)


def distance(found: Any, expected: Any) -> float:
    """The relative difference of two numbers or arrays; for other things 0 if they look equal, else infinity."""
    if isinstance(expected, list):
        alike = isinstance(found, list) and len(found) == len(expected)
        return max(map(distance, found, expected), default=0.0) if alike else math.inf
    if isinstance(expected, np.ndarray) and expected.dtype.kind not in "biuf":
        return 0.0 if np.array_equal(found, expected) else math.inf
    if not isinstance(expected, Tensor | np.ndarray | Real):
        return math.inf if isinstance(expected, str) and found != expected else 0.0
    if not isinstance(found, Tensor | np.ndarray | Real):
        return math.inf
    found, expected = (torch.as_tensor(value).detach().to_dense() for value in (found, expected))
    if found.shape != expected.shape:
        return math.inf
    gap = size = 0.0
    for parts in zip(*(each.flatten().split(_COMPARED_AT_ONCE) for each in (found, expected)), strict=True):
        own, known = (each.cpu().double() for each in parts)
        if not torch.equal(own.isnan(), known.isnan()):
            return math.inf
        gap = math.hypot(gap, (own - known).nan_to_num().norm())
        size = math.hypot(size, known.nan_to_num(posinf=0, neginf=0).norm())
    return gap and gap / max(size, 1e-30)


def _are_one_number(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Real) and value == values[0] for value in values)


def _widened(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(torch.promote_types(value.dtype, torch.float32))
    return torch.tensor(value, dtype=torch.float64)
