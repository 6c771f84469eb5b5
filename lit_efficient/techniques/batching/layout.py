"""This module takes rows out of a batch: by its structure, or through the module's ``efficient_split_batch``.

A ``Layout`` hides which of the two it is, so that the rest of ``MicroBatching`` deals only in numbers of rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_efficient.core import host, tree
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.padding import Profile
from lit_efficient.core.rows import RowFinder, Rows, select
from lit_efficient.core.technique import module_hook


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch holds consecutive rows at the batch's full width, in the batch's own structure."""

    batch: Any
    rows: range


class Layout(ABC):
    """A layout holds a batch of ``count`` rows, and knows how to copy some of them."""

    batch: Any
    count: int

    @property
    def has_other_rows(self) -> bool:
        """Whether a part that all micro-batches get looks like a batch of its own, as two passages a query do."""
        return False

    @abstractmethod
    def micro_batches(self, groups: Sequence[range]) -> Iterator[MicroBatch]:
        """Yield a copy of each group of rows, made only when it is asked for."""

    @abstractmethod
    def sample(self, rows: Sequence[int]) -> "Layout":
        """Return a small batch of copies of these rows, for trials."""

    def whole(self) -> MicroBatch:
        """Return the batch itself as one micro-batch. A step may change it in place, so this layout keeps a copy."""
        whole = MicroBatch(self.batch, range(self.count))
        self._move_to(tree.fresh(self.batch))
        vars(self).pop("tensors", None)
        return whole

    def _move_to(self, batch: Any) -> None:
        self.batch = batch

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The batch's tensors, including those inside objects of the user's own."""
        leaves = tree.leaves(self.batch).values()
        held = (each for leaf in leaves for each in (leaf, *getattr(leaf, "__dict__", {}).values()))
        return [each for each in held if isinstance(each, Tensor)]

    @cached_property
    def row_size(self) -> int:
        """The average number of tensor elements in one row."""
        return max(1, sum(each.numel() for each in self.tensors) // self.count)

    @cached_property
    def width(self) -> int | None:
        """The width of the batch's widest tensor of sequences, or ``None`` if it has none."""
        tokens = [tensor for tensor in self.tensors if tensor.ndim == 2 and not tensor.is_floating_point()]
        features = [tensor for tensor in self.tensors if tensor.ndim == 3 and tensor.is_floating_point()]
        return max((tensor.shape[1] for tensor in tokens or features if not tensor.is_nested), default=None)

    def lengths(self) -> np.ndarray:
        """Estimate the number of tokens in each row, without its padding."""
        return np.full(self.count, self.width or 1)

    def by_length(self) -> list[int]:
        """Return the indices of the rows, the shortest row first."""
        return np.argsort(self.lengths(), kind="stable").tolist()


class RowLayout(Layout):
    """This layout splits the tensors, arrays and lists of a batch along their first axis."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.batch, self.count = rows.batch, rows.count
        self._on_host = {
            path: found for path, part in rows.parts.items() if (found := host.original_of(part)) is not None
        }

    def _move_to(self, batch: Any) -> None:
        parts = {path: tree.get(batch, path) for path in self.rows.parts}
        self.batch, self.rows = batch, Rows(batch, self.count, parts)

    @property
    def has_other_rows(self) -> bool:
        forms = {(part.ndim, part.dtype) for part in self.rows.tensors.values() if part.ndim > 1}
        shared = (leaf for path, leaf in tree.leaves(self.batch).items() if path not in self.rows.parts)
        like_rows = (leaf for leaf in shared if isinstance(leaf, Tensor) and (leaf.ndim, leaf.dtype) in forms)
        return any(len(leaf) not in (1, leaf.shape[1]) for leaf in like_rows)  # a square is a mask

    @cached_property
    def may_be_padded(self) -> bool:
        return any(
            tensor.ndim in (2, 3) if tensor.is_floating_point() else tensor.ndim == 2
            for tensor in self.rows.tensors.values()
        )

    @cached_property
    def profile(self) -> Profile:
        return Profile(replace(self.rows, parts=self.rows.parts | self._on_host), with_floats=self.may_be_padded)

    def lengths(self) -> np.ndarray:
        guess = self.profile.guess if self.may_be_padded else None
        return super().lengths() if guess is None else sum(axis.row_lengths(self.profile) for axis in guess.axes)  # type: ignore[return-value]

    def micro_batches(self, groups: Sequence[range]) -> Iterator[MicroBatch]:
        return (MicroBatch(self.sample(group).batch, group) for group in groups)

    def sample(self, rows: Sequence[int]) -> "RowLayout":
        index = torch.tensor(list(rows)).to(self.device, non_blocking=True)
        parts = {path: select(part, rows, index) for path, part in self.rows.parts.items()}
        return RowLayout(self.rows.with_parts(len(rows), parts), self.device)


class HookLayout(Layout):
    """This layout has the module split its batch itself, into consecutive runs of at most ``size`` rows."""

    def __init__(self, batch: Any, split: Callable[[Any, int], Any]) -> None:
        self.batch = batch
        self._hook = split
        self.count = len(self._split(batch, 1))

    def micro_batches(self, groups: Sequence[range]) -> Iterator[MicroBatch]:
        size = max(map(len, groups))
        batches = self._split(self.batch, size)
        counts = [rows.count if (rows := RowFinder().find(batch)) else 0 for batch in batches]
        if sum(counts) != self.count or not all(0 < count <= size for count in counts):
            counts = [len(self._split(batch, 1)) for batch in batches]
        for batch, (start, stop) in zip(batches, pairwise([0, *accumulate(counts)]), strict=True):
            yield MicroBatch(tree.fresh(batch), range(start, stop))  # the hook may give views of the batch

    def sample(self, rows: Sequence[int]) -> "HookLayout":
        batches = self._split(self.batch, len(rows))
        return HookLayout(tree.fresh(batches[min(rows[0] // len(rows), max(len(batches) - 2, 0))]), self._hook)

    def _split(self, batch: Any, size: int) -> Sequence[Any]:
        batches = self._hook(batch, size)
        batches = list(batches) if isinstance(batches, Iterator) else batches
        if not isinstance(batches, list | tuple) or not batches:
            raise SettingsError(
                "`efficient_split_batch(batch, size)` must return a list of batches of at most `size` rows each, "
                f"but it returned {'an empty ' if batches in ([], ()) else 'a '}{type(batches).__name__}."
            )
        return batches


class OpaqueLayout(Layout):
    """This layout holds a batch that cannot be split, and ``reason`` says why."""

    def __init__(self, batch: Any, reason: str) -> None:
        self.batch, self.count, self.reason = batch, 1, reason

    def micro_batches(self, groups: Sequence[range]) -> Iterator[MicroBatch]:
        yield self.whole()

    def sample(self, rows: Sequence[int]) -> "OpaqueLayout":
        return OpaqueLayout(tree.fresh(self.batch), self.reason)


class LayoutReader:
    """A reader gives each batch of one loader its layout."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._split_hook = module_hook(module, "efficient_split_batch")
        self._device = trainer.strategy.root_device
        self._finder = RowFinder()

    def read(self, batch: Any, expected_rows: int | None) -> Layout:
        if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in tree.leaves(batch).values()):
            return OpaqueLayout(batch, "it was computed with gradients before the step; do that in `training_step`")
        if self._split_hook is not None:
            return HookLayout(batch, self._split_hook)
        rows = self._finder.find(batch, expected_rows)
        if rows is None:
            return OpaqueLayout(
                batch, f"a {type(batch).__name__} shows no rows; give the module `efficient_split_batch(batch, size)`"
            )
        return RowLayout(rows, self._device)
