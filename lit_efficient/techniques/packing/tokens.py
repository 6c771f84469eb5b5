"""Takes the real tokens out of a padded tensor, and puts them back."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core.attention.plan import sent
from lit_efficient.core.guard import Guard
from lit_efficient.core.padding import Spans

READS_PADDING = "the loss depends on padded positions"


class UnpackableError(Exception):
    """A block cannot run this way. The message says why."""


class Tokens:
    """The real positions of some rows, one row after another."""

    def __init__(self, spans: Spans, device: torch.device, guard: Guard) -> None:
        self.spans, self.device, self._guard = spans, device, guard
        self.rows, self.width, self.lengths = len(spans.start), spans.width, spans.lengths
        columns = np.arange(self.width)
        self.is_real = (columns >= spans.start[:, None]) & (columns < spans.stop[:, None])
        self.row_of, self.column_of = np.nonzero(self.is_real)
        self.count = self.real = len(self.row_of)
        self._paddings: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        self.offsets = self.lengths.cumsum() - self.lengths

    @property
    def has_padding(self) -> bool:
        return self.real < self.is_real.size

    def filled(self, count: int) -> "Tokens":
        """With copies of the first token after the last. Their results are dropped, so they get no gradient."""
        filled = Tokens(self.spans, self.device, self._guard)
        order = np.concatenate([np.arange(self.real), np.zeros(count - self.real, dtype=int)])
        filled.row_of, filled.column_of, filled.count = self.row_of[order], self.column_of[order], count
        return filled

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each token, on the device."""
        rows, columns = sent(np.stack([self.row_of, self.column_of]), np.int64, self.device)
        return rows, columns

    @cached_property
    def positions(self) -> Tensor:
        """In the flattened rows."""
        return sent(self.row_of * self.width + self.column_of, np.int64, self.device)

    @cached_property
    def padding(self) -> Tensor:
        """(rows, width), on the device."""
        return sent(~self.is_real, np.bool_, self.device)

    def pack(self, padded: Tensor) -> Tensor:
        """(rows, width, ...) to (tokens, ...). One row stands for all."""
        if len(padded) == 1 and self.rows > 1:
            return padded[0].index_select(0, self.places[1])
        return padded.flatten(0, 1).index_select(0, self.positions)

    def unpack(self, packed: Tensor) -> Tensor:
        """(tokens, ...) to (rows, width, ...). The guard trips if a gradient reaches the padding."""
        return _Unpack.apply(packed, self)

    def padding_like(self, packed: Tensor) -> Tensor:
        """Not zeros: a square or a norm of those would read them without sending a gradient back."""
        features = packed.shape[1:]
        if (features, packed.dtype) not in self._paddings:
            values = torch.arange(1, features.numel() + 1, device=packed.device).cos()
            self._paddings[features, packed.dtype] = values.view(features).to(packed.dtype)
        return self._paddings[features, packed.dtype]

    def watch(self, gradient: Tensor) -> None:
        size = torch.linalg.vector_norm(gradient.detach().reshape(self.rows, self.width, -1), dim=-1)
        # An overflow under a gradient scaler reaches every position, and says nothing.
        self._guard.watch((self.padding & (size > 0) & size.isfinite()).any(), READS_PADDING)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, tokens: Tokens) -> Tensor:
        ctx.tokens, real = tokens, tokens.real
        padded = packed.new_empty((tokens.rows, tokens.width, *packed.shape[1:])).copy_(tokens.padding_like(packed))
        padded.flatten(0, 1).index_copy_(0, tokens.positions[:real], packed[:real])
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.tokens.watch(gradient)
        packed = ctx.tokens.pack(gradient)
        packed[ctx.tokens.real :] = 0
        return packed, None
