"""Says which row of a deferred tensor's values belongs to each of its tokens. The arithmetic is on the host."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core.aside import sent

PADDING = -1


class Index:
    """Maps each token to its row in the values, or to ``PADDING``. ``rows`` has the tensor's shape, with 1 feature.

    Results with the same tokens share one, so that a chain of operations sends it to the device once.
    """

    def __init__(self, rows: np.ndarray, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.known = np.flatnonzero(rows >= 0)
        """The flat positions of the tokens that have a row."""
        self.has_padding = len(self.known) < rows.size

    @classmethod
    def of_known(cls, is_known: np.ndarray, device: torch.device) -> "Index":
        """Make the index in which the tokens marked by ``is_known`` get the rows 0, 1, 2 and so on."""
        return cls(np.where(is_known, is_known.cumsum().reshape(is_known.shape) - 1, PADDING), device)

    @cached_property
    def is_in_order(self) -> bool:
        return np.array_equal(self.rows.ravel()[self.known], np.arange(len(self.known)))

    @property
    def in_order(self) -> "Index":
        """The index of a result that has one row for each known token of this one."""
        return self if self.is_in_order else Index.of_known(self.rows >= 0, self.device)

    @cached_property
    def rows_on_device(self) -> Tensor:
        return sent(self.rows.ravel()[self.known], np.int64, self.device)

    @cached_property
    def known_on_device(self) -> Tensor:
        return sent(self.known, np.int64, self.device)

    @cached_property
    def padding_on_device(self) -> Tensor:
        return sent(self.rows < 0, np.bool_, self.device)

    @cached_property
    def coordinates(self) -> tuple[Tensor, ...]:
        """For each axis, the coordinates of the tokens that have a row, on the device."""
        return sent(np.stack(np.unravel_index(self.known, self.rows.shape)), np.int64, self.device).unbind()

    def gathered(self, plain: Tensor, axis: int | None, *, copies: bool = True) -> Tensor:
        """The (tokens, features) of a plain tensor that broadcasts to these tokens, with its features at ``axis``."""
        plain = plain[(None,) * (self.rows.ndim - plain.ndim)]
        plain = plain.unsqueeze(-1) if axis is None else plain.unsqueeze(-1).transpose(axis - 1, -1)
        plain = plain.expand(*self.rows.shape, -1)
        return plain[self.coordinates] if copies or self.has_padding else plain.reshape(-1, plain.shape[-1])
