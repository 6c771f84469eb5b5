"""Holds the padding of the running batch, or of a slice of it, and all that the calls of its blocks share."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from lit_efficient.core.attention.choice import Chooser
from lit_efficient.core.padding import Spans, spans_at
from lit_efficient.techniques.packing.attention import MaskReadings
from lit_efficient.techniques.packing.tokens import Tokens

Axis = tuple[int, bool]
"""A sequence axis: its width, and whether all of it is taken to be real."""


class PackedBatch:
    """The packer's guess for one batch. It gives the real ``Tokens`` on each sequence axis that a block asks for."""

    def __init__(self, spans: list[Spans], device: torch.device, chooser: Chooser) -> None:
        self._spans, self.device, self._chooser = spans, device, chooser
        self.rows, self.readings = len(spans[0].start), MaskReadings(chooser)
        self._tokens: dict[Axis, Tokens | None] = {}
        self.shared: dict[Hashable, Any] = {}
        """A cache of what one block has worked out about this batch, for the blocks that follow."""
        self.is_misread = False
        """Whether a mask has shown that real tokens attend to what was taken for padding."""

    def of_rows(self, rows: Sequence[int]) -> "PackedBatch":
        return PackedBatch([axis.of_rows(rows) for axis in self._spans], self.device, self._chooser)

    @property
    def real_share(self) -> float:
        return sum(int(axis.lengths.sum()) for axis in self._spans) / sum(
            self.rows * axis.width for axis in self._spans
        )

    def find(self, axis: Axis) -> Tokens | None:
        """The real tokens on ``axis``, or ``None`` if the batch has no axis of about that width."""
        if axis not in self._tokens:
            width, is_whole = axis
            whole = Spans(width, np.zeros(self.rows, dtype=int), np.full(self.rows, width))
            spans = whole if is_whole else spans_at(width, self._spans)
            self._tokens[axis] = None if spans is None else Tokens(spans, self.device)
        return self._tokens[axis]

    def __getitem__(self, axis: Axis) -> Tokens:
        tokens = self._tokens.get(axis) or self.find(axis)
        assert tokens is not None
        return tokens
