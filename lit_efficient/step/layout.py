"""One batch and the ways to take pieces of it: by its structure, or through the module's ``efficient_split_batch``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.devices import traits
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.padding import Padding, Profile
from lit_efficient.core.rows import RowFinder, Rows, select
from lit_efficient.core.technique import module_hook
from lit_efficient.trials.meter import Shape

Groups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Piece:
    """Some rows of a batch, in the batch's own structure."""

    batch: Any
    rows: Sequence[int]
    """Where they stand in the whole batch."""
    cut: tuple[int, ...] = ()
    """Columns removed from each sequence axis: from its end, or from its start if negative."""
    origins: dict[int, Any] = field(default_factory=dict)
    """The whole batch's part for the ``id`` of each part of this piece."""


class Layout(ABC):
    """A batch of ``count`` rows. Batches with equal ``structure`` have the same parts."""

    batch: Any
    count: int
    structure: Hashable = None

    @abstractmethod
    def pieces(self, groups: Groups, padding: Padding | None = None) -> Iterator[Piece]:
        """One piece for each group of rows, made when it is asked for."""

    @abstractmethod
    def sample(self, rows: Sequence[int], padding: Padding | None = None) -> "Layout":
        """A small batch of these rows, for trials."""

    def whole(self, *, may_repeat: bool = False) -> Piece:
        """The batch itself. A step may change it in place, so for a repeat this layout moves to a copy."""
        piece = Piece(self.batch, range(self.count))
        if may_repeat:
            self._move_to(tree.fresh(self.batch))
        return piece

    def _move_to(self, batch: Any) -> None:
        self.batch = batch

    def copy_of(self, rows: Sequence[int], padding: Padding | None) -> Any:
        """A batch of these rows that a trial may change."""
        return self.sample(rows, padding).batch

    def shape(self, rows: Sequence[int], padding: Padding | None) -> Shape:
        widths = self.lengths(padding)[list(rows)].max(0).tolist()
        return Shape(len(rows), tuple(widths) if padding or self.width else (), sum(widths) * self.cell(padding))

    def cell(self, padding: Padding | None) -> int:
        """What memory grows with, for rows that are no sequences: the values in one. For sequences, 1."""
        return 1 if padding or self.width else self._values_per_row

    @cached_property
    def _values_per_row(self) -> int:
        values = sum(leaf.numel() for leaf in tree.leaves(self.batch).values() if isinstance(leaf, Tensor))
        return max(1, values // self.count)

    def lengths(self, padding: Padding | None) -> np.ndarray:
        """The columns of each row after cutting, shaped (rows, axes). Rows that are no sequences have length 1."""
        return np.full((self.count, 1), self.width or 1)

    @cached_property
    def width(self) -> int | None:
        """The uncut length of the rows, if they are sequences."""
        tensors = [leaf for leaf in tree.leaves(self.batch).values() if isinstance(leaf, Tensor)]
        tokens = [tensor for tensor in tensors if tensor.ndim == 2 and not tensor.is_floating_point()]
        features = [tensor for tensor in tensors if tensor.ndim == 3 and tensor.is_floating_point()]
        return max((tensor.shape[1] for tensor in tokens or features), default=None)


class RowLayout(Layout):
    """A batch whose parts are split along their first axis."""

    def __init__(self, rows: Rows, device: torch.device, *, with_floats: bool = True) -> None:
        self.rows = rows
        self.batch, self.count = rows.batch, rows.count
        self.structure = tuple((path, getattr(part, "ndim", None)) for path, part in rows.parts.items())
        self.device = device
        self._with_floats = with_floats
        self._lengths: dict[Padding, np.ndarray] = {}

    def _move_to(self, batch: Any) -> None:
        parts = {path: tree.get(batch, path) for path in self.rows.parts}
        self.batch, self.rows = batch, Rows(batch, self.count, parts)

    @cached_property
    def may_be_padded(self) -> bool:
        return any(
            tensor.ndim in (2, 3) and self._with_floats if tensor.is_floating_point() else tensor.ndim == 2
            for tensor in self.rows.tensors.values()
        )

    @cached_property
    def profile(self) -> Profile:
        return Profile(self.rows, with_floats=self.may_be_padded)

    def lengths(self, padding: Padding | None) -> np.ndarray:
        if padding is None:
            return super().lengths(None)
        if padding not in self._lengths:
            cut = padding.lengths(self.profile, traits(self.device).width_multiple)
            self._lengths[padding] = np.tile(padding.widths(self.rows), (self.count, 1)) if cut is None else cut
        return self._lengths[padding]

    def pieces(self, groups: Groups, padding: Padding | None = None) -> Iterator[Piece]:
        for group, (rows, cut) in zip(groups, self._take(groups, padding), strict=True):
            origins = {id(part): self.rows.parts[path] for path, part in rows.parts.items()}
            yield Piece(rows.batch, group, cut, origins)

    def sample(self, rows: Sequence[int], padding: Padding | None = None) -> "RowLayout":
        return RowLayout(next(self._take([rows], padding))[0], self.device)

    def _take(self, groups: Groups, padding: Padding | None) -> Iterator[tuple[Rows, tuple[int, ...]]]:
        # One copy to the device serves all pieces, and does not make the host wait.
        order = torch.tensor([row for group in groups for row in group]).to(self.device, non_blocking=True)
        lengths = self.lengths(padding)
        for group, index in zip(groups, order.split([len(group) for group in groups]), strict=True):
            parts, cut = self.rows.parts, ()
            if padding is not None:
                columns = (padding.widths(self.rows) - lengths[list(group)].max(0)).tolist()
                parts = parts | padding.cut(self.rows, columns)
                cut = tuple(-count if axis.left else count for axis, count in zip(padding.axes, columns, strict=True))
            taken = {path: select(part, group, index) for path, part in parts.items()}
            yield self.rows.with_parts(len(group), taken), cut


class HookLayout(Layout):
    """A batch that the module splits itself, into consecutive runs of at most ``size`` rows."""

    def __init__(self, batch: Any, split: Callable[[Any, int], Any]) -> None:
        self.batch = batch
        self._hook = split
        self.count = len(self._split(batch, 1))

    def pieces(self, groups: Groups, padding: Padding | None = None) -> Iterator[Piece]:
        size = max(map(len, groups))
        batches = self._split(self.batch, size)
        counts = [rows.count if (rows := RowFinder().find(batch)) else 0 for batch in batches]
        if sum(counts) != self.count or not all(0 < count <= size for count in counts):
            counts = [len(self._split(batch, 1)) for batch in batches]
        for batch, (start, stop) in zip(batches, pairwise([0, *accumulate(counts)]), strict=True):
            yield Piece(tree.fresh(batch), range(start, stop))  # the hook may give views of the batch

    def sample(self, rows: Sequence[int], padding: Padding | None = None) -> "HookLayout":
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
    """A batch that cannot be split; ``reason`` says why."""

    def __init__(self, batch: Any, reason: str) -> None:
        self.batch, self.count, self.reason = batch, 1, reason

    def pieces(self, groups: Groups, padding: Padding | None = None) -> Iterator[Piece]:
        yield self.whole()

    def sample(self, rows: Sequence[int], padding: Padding | None = None) -> "OpaqueLayout":
        return self


class LayoutReader:
    """Gives each batch of one loader its layout."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._split_hook = module_hook(module, "efficient_split_batch")
        self._device = trainer.strategy.root_device
        self._finder = RowFinder()

    def read(self, batch: Any, expected_rows: int | None, *, with_floats: bool) -> Layout:
        if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in tree.leaves(batch).values()):
            return OpaqueLayout(batch, "it was computed with gradients before the step; do that in `training_step`")
        if self._split_hook is not None:
            return HookLayout(batch, self._split_hook)
        rows = self._finder.find(batch, expected_rows)
        if rows is None:
            return OpaqueLayout(
                batch, f"a {type(batch).__name__} shows no rows; give the module `efficient_split_batch(batch, size)`"
            )
        return RowLayout(rows, self._device, with_floats=with_floats)
