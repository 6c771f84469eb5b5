"""Turns the keys that each query sees into sequences and a window, which is all that the fastest kernels take.

Padding, packed documents, causality and sliding windows all come out of the same arithmetic, and the result is
compared with the mask for every query. So padded queries get their exact output too, which a loss may well use.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core.aside import sent
from lit_efficient.core.attention.call import Window


class Side(NamedTuple):
    """The queries, or the keys, of all sequences one after another, on the device."""

    positions: Tensor | None
    """In the flattened rows. ``None`` is all of them in order."""
    bounds: Tensor
    longest: int


@dataclass(eq=False)
class Sequences:
    positions: np.ndarray
    """In the flattened rows, ascending."""
    lengths: np.ndarray
    total: int
    """The positions that there are, with those that take no part."""
    _sides: dict[bool, Side] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return len(self.positions) == self.total

    def on(self, device: torch.device, *, backwards: bool = False) -> Side:
        if backwards not in self._sides:
            order = -1 if backwards else 1
            bounds = np.concatenate([[0], self.lengths[::order].cumsum()])
            index = None if self.is_complete and not backwards else sent(self.positions[::order], np.int64, device)
            self._sides[backwards] = Side(index, sent(bounds, np.int32, device), int(self.lengths.max()))
        return self._sides[backwards]


class Plan(NamedTuple):
    """Each sequence of queries attends to its sequence of keys through the window. Other queries give zeros."""

    queries: Sequences
    keys: Sequences
    window: Window
    aligns_starts: bool
    """The first query has the place of the first key. Otherwise the last has the place of the last."""
    is_whole_rows: bool
    """Every row is one sequence, and nothing is left out."""

    @property
    def is_square(self) -> bool:
        return np.array_equal(self.queries.lengths, self.keys.lengths)


def make_plan(first: np.ndarray, last: np.ndarray, count: np.ndarray, is_seen: np.ndarray) -> Plan | None:
    """``first``, ``last`` and ``count`` of the keys seen are (rows, queries); ``is_seen`` is (rows, keys)."""
    rows, key_count = is_seen.shape
    queries, keys = np.flatnonzero(count), np.flatnonzero(is_seen)
    if not len(queries):
        return None
    # From here on keys are numbered without those that no query sees.
    number = is_seen.cumsum() - 1
    row_start = queries // count.shape[1] * key_count
    start, stop = number[row_start + first.ravel()[queries]], number[row_start + last.ravel()[queries]] + 1
    if (stop - start != count.ravel()[queries]).any() or (np.diff(start) < 0).any() or (np.diff(stop) < 0).any():
        return None
    opens = np.flatnonzero(np.concatenate([[True], start[1:] >= stop[:-1]]))
    query_lengths = np.diff(opens, append=len(queries))
    key_lengths = np.diff(start[opens], append=len(keys))
    lowest = start[opens].repeat(query_lengths)
    limit = lowest + key_lengths.repeat(query_lengths)
    from_start = lowest + np.arange(len(queries)) - opens.repeat(query_lengths)
    from_end = from_start + (key_lengths - query_lengths).repeat(query_lengths)
    is_whole_rows = len(opens) == rows and len(queries) == count.size and len(keys) == is_seen.size
    for aligns_starts, place in ((False, from_end), (True, from_start)):
        window = window_of(place, start, stop, lowest, limit)
        if window is not None:
            sides = Sequences(queries, query_lengths, count.size), Sequences(keys, key_lengths, is_seen.size)
            return Plan(*sides, window, aligns_starts, is_whole_rows and not aligns_starts)
    return None


def window_of(
    place: np.ndarray, start: np.ndarray, stop: np.ndarray, lowest: np.ndarray, limit: np.ndarray
) -> Window | None:
    """The window around ``place`` that, cut off at ``lowest`` and ``limit``, runs from ``start`` to ``stop``."""
    before = max(0, int((place - start).max())) if (start > lowest).any() else None
    after = max(0, int((stop - 1 - place).max())) if (stop < limit).any() else None
    fits_before = before is None or (np.maximum(place - before, lowest) == start).all()
    fits_after = after is None or (np.minimum(place + after + 1, limit) == stop).all()
    return Window(before, after) if fits_before and fits_after else None
