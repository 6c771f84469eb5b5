"""Groups rows into pieces: the least padding for the fewest pieces, within a limit on each piece."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from lit_efficient.core.devices import traits

RowLimit = Callable[[np.ndarray], np.ndarray]
"""The most rows that a piece may have, for each of an array of widths."""

# The search is quadratic in the places where a piece may end.
_MOST_BOUNDARIES = 256
# Elementwise work on one token in one layer, as matrix work that takes as long.
_LEAST_FLOPS_PER_LAYER = 3e4


def group_rows(lengths: np.ndarray, most_rows: RowLimit, overhead: float, fewest_rows: int = 1) -> list[list[int]]:
    """Split rows into the pieces of least total cost, the longest rows first.

    A piece costs ``overhead + rows * width``, where its width is that of its longest row. ``lengths`` is shaped (rows,
    axes). Rows of one length keep their order. ``fewest_rows`` wins over ``most_rows``.
    """
    # Longest first: the allocator's first blocks then serve every later piece.
    order = np.argsort(-lengths.sum(1), kind="stable")
    lengths = lengths[order]
    groups: list[list[int]] = []
    for start, stop in _cheapest_runs(lengths, most_rows, overhead):
        size = max(int(most_rows(lengths[start:stop].max(0).sum(keepdims=True))[0]), fewest_rows)
        groups += [order[at : min(at + size, stop)].tolist() for at in range(start, stop, size)]
    return _without_small_groups(groups, fewest_rows)


def _cheapest_runs(lengths: np.ndarray, most_rows: RowLimit, overhead: float) -> list[tuple[int, int]]:
    count = len(lengths)
    if (lengths == lengths[0]).all():
        return [(0, count)]
    starts = np.arange(0, count, -(-count // _MOST_BOUNDARIES))
    stops = np.append(starts[1:], count)
    longest = np.maximum.reduceat(lengths, starts)
    cost_from = np.zeros(len(starts) + 1)
    last_block = np.zeros(len(starts), dtype=int)
    for first in reversed(range(len(starts))):
        widths = np.maximum.accumulate(longest[first:]).sum(1)
        rows = stops[first:] - starts[first]
        costs = np.ceil(rows / np.maximum(most_rows(widths), 1)) * overhead + rows * widths + cost_from[first + 1 :]
        last_block[first] = first + costs.argmin()
        cost_from[first] = costs.min()
    runs, first = [], 0
    while first < len(starts):
        runs.append((int(starts[first]), int(stops[last_block[first]])))
        first = last_block[first] + 1
    return runs


def _without_small_groups(groups: list[list[int]], fewest_rows: int) -> list[list[int]]:
    merged: list[list[int]] = []
    for group in groups:
        if merged and min(len(merged[-1]), len(group)) < fewest_rows:
            joined = merged.pop() + group
            half = len(joined) - len(joined) // 2
            merged += [joined[:half], joined[half:]] if len(joined) >= 2 * fewest_rows else [joined]
        else:
            merged.append(group)
    return merged


@dataclass(frozen=True)
class Costs:
    seconds_per_piece: float
    """Launching every layer, and a pass over all weights and gradients."""
    seconds_per_token: float

    @property
    def overhead(self) -> float:
        """What one more piece costs, in tokens."""
        return self.seconds_per_piece / self.seconds_per_token


def expected_costs(module: nn.Module, device: torch.device) -> Costs:
    constants = traits(device)
    layers = sum(1 for layer in module.modules() if next(layer.children(), None) is None)
    weights = sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))
    return Costs(
        layers * constants.seconds_per_layer + 16 * weights / constants.bytes_per_second,
        (6 * weights + layers * _LEAST_FLOPS_PER_LAYER) / constants.flops,
    )
