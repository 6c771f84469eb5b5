"""Takes the real tokens out of a padded tensor, and puts them back."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core.aside import sent
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.padding import Spans
from lit_efficient.deferred.index import Index


class SeesPaddingError(UnsuitableError):
    """What was taken for padding in this batch is not hidden from the real tokens."""

    def __init__(self) -> None:
        super().__init__("real tokens attend to padding")


class Tokens:
    """The positions of the real tokens on one sequence axis, row after row. It packs and unpacks tensors by them."""

    def __init__(self, spans: Spans, device: torch.device) -> None:
        self.spans, self.device = spans, device
        self.rows, self.width, self.lengths = len(spans.start), spans.width, spans.stop - spans.start
        columns = np.arange(self.width)
        self.is_real = (columns >= spans.start[:, None]) & (columns < spans.stop[:, None])
        self.row_of, self.column_of = np.nonzero(self.is_real)
        self.count = self.real = len(self.row_of)
        self.offsets = self.lengths.cumsum() - self.lengths
        self.unfilled: Tokens | None = None
        """The same tokens without the fillers that ``filled`` has added, if there are any."""

    def chosen(self, order: Sequence[int] | np.ndarray) -> "Tokens":
        """Some of the tokens, in this order and perhaps repeated. The result is only good for ``pack``."""
        chosen = Tokens(self.spans, self.device)
        chosen.row_of, chosen.column_of = self.row_of[order], self.column_of[order]
        chosen.count = chosen.real = len(order)
        return chosen

    def filled(self, count: int) -> "Tokens":
        """Fill up to ``count`` with copies of the first token. Their results are dropped, so they get no gradient."""
        filled = self.chosen(np.concatenate([np.arange(self.real), np.zeros(count - self.real, dtype=int)]))
        filled.real, filled.unfilled = self.real, self
        return filled

    @cached_property
    def indices(self) -> tuple[Index, Index]:
        """The ``Index`` for a deferred tensor of these tokens: with the batch's rows first, and with them second."""
        first = Index.of_known(self.is_real[:, :, None], self.device)
        return first, Index(first.rows.transpose(1, 0, 2), self.device)

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each token, on the device."""
        rows, columns = sent(np.stack([self.row_of, self.column_of]), np.int64, self.device)
        return rows, columns

    @cached_property
    def positions(self) -> Tensor:
        """The position of each token in the flattened (rows × width) batch, on the device."""
        return sent(self.row_of * self.width + self.column_of, np.int64, self.device)

    @cached_property
    def padding(self) -> Tensor:
        """A (rows, width) mask on the device that is true at the padding."""
        return sent(~self.is_real, np.bool_, self.device)

    def pack(self, padded: Tensor) -> Tensor:
        """Turn (rows, width, ...) into (tokens, ...). A tensor with a single row is broadcast to all rows."""
        if len(padded) == 1 and self.rows > 1:
            return padded[0].index_select(0, self.places[1])
        return padded.flatten(0, 1).index_select(0, self.positions)

    def unpack(self, packed: Tensor, padded: Tensor | None = None) -> Tensor:
        """(tokens, features) to (rows, width, features), with the padding of ``padded``.

        Without that it is a pattern and not zeros, on which a norm could divide by zero.
        """
        if padded is None:
            padded = torch.arange(1, packed.shape[1] + 1, device=packed.device).cos().to(packed.dtype)
        flat = padded.expand(self.rows, self.width, -1).flatten(0, 1).clone(memory_format=torch.contiguous_format)
        return flat.index_copy_(0, self.positions, packed).unflatten(0, (self.rows, self.width))
