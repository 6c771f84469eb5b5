"""Guesses which columns of a batch are padding, for packing. A wrong guess costs time, and never the result."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.rows import Rows
from lit_efficient.core.tree import Path


@dataclass(frozen=True)
class _End:
    """For each row of one tensor: the value at one end, and how many columns repeat it."""

    value: np.ndarray
    run: np.ndarray


class Profile:
    """Per-row measures of a batch, such as the run of equal values at each end, read to the host in one transfer."""

    def __init__(self, rows: Rows, *, with_floats: bool) -> None:
        self.rows = rows
        measures: dict[tuple[Path, str], Tensor] = {}
        for path, tensor in rows.tensors.items():
            if tensor.layout == torch.strided and tensor.numel() and not tensor.is_complex():
                measures |= {(path, name): values for name, values in _measure(tensor, with_floats).items()}
        self._measures: dict[tuple[Path, str], np.ndarray] = {}
        for device in {values.device for values in measures.values()}:
            here = {key: values.long() for key, values in measures.items() if values.device == device}
            self._measures |= zip(here, torch.stack(list(here.values())).cpu().numpy().copy(), strict=True)

    def end(self, path: Path, *, left: bool) -> _End | None:
        side = "left" if left else "right"
        if (path, f"{side} run") not in self._measures:
            return None
        return _End(self._measures[path, f"{side} value"], self._measures[path, f"{side} run"])

    def values(self, path: Path) -> np.ndarray | None:
        """The entries of an integer vector."""
        return self._measures.get((path, "value"))

    def counts(self, rows: range) -> dict[Hashable, int]:
        """For each sequence, its entries in ``rows`` that are not negative, and that are not zero."""
        return {
            (path, name): len(rows) * self.rows.parts[path].shape[1] - int(values[rows.start : rows.stop].sum())
            for (path, name), values in self._measures.items()
            if name in ("negatives", "zeros") and self.rows.parts[path].ndim == 2
        }

    @cached_property
    def guess(self) -> "Padding | None":
        return guess_padding(self)

    @cached_property
    def differences(self) -> dict[Hashable, np.ndarray]:
        """The measures that a loss may count and that are not the same for all rows."""
        return {
            key: values
            for key, values in self._measures.items()
            if key[1] in ("negatives", "zeros", "value") and values.min() != values.max()
        }


def _measure(tensor: Tensor, with_floats: bool) -> dict[str, Tensor]:
    measures = {}
    if tensor.is_floating_point():
        if not with_floats or tensor.ndim not in (2, 3):
            return {}
        tensor = tensor.ne(0) if tensor.ndim == 2 else tensor.ne(0).any(-1)
    flat = tensor.reshape(len(tensor), -1)
    measures["zeros"] = flat.eq(0).sum(1)
    if tensor.dtype.is_signed:
        measures["negatives"] = flat.lt(0).sum(1)
    if tensor.ndim == 1:
        measures["value"] = tensor
    elif tensor.ndim == 2:
        for side, inward in (("left", tensor), ("right", tensor.flip(1))):
            measures[f"{side} value"] = inward[:, 0]
            ends, column = inward.ne(inward[:, :1]).max(1)  # the first that differs
            measures[f"{side} run"] = column.where(ends, tensor.shape[1])
    return measures


@dataclass(frozen=True)
class Axis:
    """One sequence axis. A column of a row is padding when every marker holds its padding value from there out."""

    markers: tuple[tuple[Path, int], ...]
    members: tuple[tuple[Path, int, int], ...]
    """The tensors on this axis, as (path, dimension, extra columns). Inputs and labels may be a column apart."""
    left: bool
    lengths: tuple[Path, ...] = ()
    """Vectors that state the rows' lengths. They protect a last token that happens to equal the padding value."""

    def width(self, rows: Rows) -> int:
        return rows.parts[self.markers[0][0]].shape[1]

    def fits(self, profile: Profile) -> bool:
        parts = profile.rows.parts
        return all(profile.end(path, left=self.left) for path, _ in self.markers) and all(
            path in parts and parts[path].shape[dim] == self.width(profile.rows) + offset
            for path, dim, offset in self.members
        )

    def row_lengths(self, profile: Profile) -> np.ndarray:
        ends = [(profile.end(path, left=self.left), value) for path, value in self.markers]
        spare = np.min([np.where(end.value == value, end.run, 0) for end, value in ends if end], axis=0)
        stated = [values for path in self.lengths if (values := profile.values(path)) is not None]
        return np.max([self.width(profile.rows) - spare, *stated], axis=0)


@dataclass(frozen=True, eq=False)
class Spans:
    """Where the real tokens are on one sequence axis: in each row, from column ``start`` up to ``stop``."""

    width: int
    start: np.ndarray
    stop: np.ndarray
    leads: np.ndarray | None = None
    """Whether a row starts with a column of padding that is kept."""

    @property
    def lengths(self) -> np.ndarray:
        return self.stop - self.start

    def of_rows(self, rows: Sequence[int]) -> "Spans":
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
        return Spans(
            self.width, self.start[chosen], self.stop[chosen], None if self.leads is None else self.leads[chosen]
        )


def spans_at(width: int, axes: Iterable[Spans]) -> Spans | None:
    """The spans for a tensor of this ``width``. The step may have added or dropped a column, as in shifting labels."""
    near = [axis for axis in axes if abs(axis.width - width) <= 1]
    if not near:
        return None
    stop = np.max([np.minimum(axis.stop + max(0, width - axis.width), width) for axis in near], axis=0)
    return Spans(width, np.minimum(np.min([axis.start for axis in near], axis=0), stop - 1), stop, near[0].leads)


@dataclass(frozen=True)
class Padding:
    """A guess at how a batch is padded: its sequence axes, and the values that mark padding on each."""

    axes: tuple[Axis, ...]

    def fits(self, profile: Profile) -> bool:
        return all(axis.fits(profile) for axis in self.axes)

    def spans(self, profile: Profile) -> list[Spans]:
        """The spans of each axis, and full spans for other tensors of ids, lest those be taken for a padded axis."""
        found, count = [], profile.rows.count
        for axis in self.axes:
            # With left padding, a causal model predicts a row's first token from the last column of padding.
            width = axis.width(profile.rows)
            lengths = np.clip(axis.row_lengths(profile) + axis.left, 1, width)
            start, stop = (width - lengths, np.full(count, width)) if axis.left else (0 * lengths, lengths)
            found.append(Spans(width, start, stop, axis.row_lengths(profile) < width if axis.left else None))
        members = {path for axis in self.axes for path, _, _ in axis.members}
        others = [each for path, each in profile.rows.tensors.items() if path not in members and each.ndim == 2]
        widths = {each.shape[1] for each in others if not each.is_floating_point()}
        return found + [Spans(width, np.zeros(count, dtype=int), np.full(count, width)) for width in widths]

    def describe(self) -> str:
        names = list(dict.fromkeys(tree.name_of(path) for axis in self.axes for path, _, _ in axis.members))
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def guess_padding(profile: Profile) -> Padding | None:
    """The likeliest reading of this batch as padded rows, or ``None`` if nothing looks like padding."""
    tensors = profile.rows.tensors
    groups: list[list[Path]] = []
    for path in (path for path in tensors if profile.end(path, left=False)):
        group = next((group for group in groups if abs(tensors[group[0]].shape[1] - tensors[path].shape[1]) <= 1), None)
        if group is None:
            groups.append([path])
        else:
            group.append(path)
    axes = []
    for group in groups:
        guesses = [axis for left in (False, True) if (axis := _guess_axis(profile, group, left))]
        if guesses:
            axes.append(max(guesses, key=lambda axis: (len(axis.markers), min(v for _, v in axis.markers) <= 0)))
    # Zeros at the edge of a float tensor are weak evidence beside token ids or a mask.
    firm = [axis for axis in axes if any(not tensors[path].is_floating_point() for path, _ in axis.markers)]
    return Padding(tuple(firm or axes)) if axes else None


def _guess_axis(profile: Profile, group: list[Path], left: bool) -> Axis | None:
    tensors = profile.rows.tensors
    runs: dict[Path, np.ndarray] = {}
    values: dict[Path, np.ndarray] = {}
    for path in group:
        end = profile.end(path, left=left)
        assert end is not None
        run = np.where(end.value == 0, end.run, 0) if tensors[path].is_floating_point() else end.run
        if (run == tensors[path].shape[1]).all() and (end.value == 1).all():
            return None  # a mask of ones: these rows are full
        if run.max() > 1:  # unlike position ids, or features that go on under the mask
            runs[path], values[path] = run, end.value
    if not runs:
        return None
    width = tensors[next(iter(runs))].shape[1]
    shared_run = np.min(list(runs.values()), axis=0)
    shared_run[shared_run >= min(tensors[path].shape[1] for path in runs)] = 0  # such a row could be full, or empty
    most_padded = int(shared_run.argmax())
    if shared_run[most_padded] < 2:
        return None
    markers = tuple((path, int(values[path][most_padded])) for path in runs)
    widths = {tensors[path].shape[1] for path in group}
    members = tuple(
        (path, dim, tensor.shape[dim] - width)
        for path, tensor in tensors.items()
        for dim in _sequence_dims(path, tensor, widths)
    )
    found = Axis(markers, members, left).row_lengths(profile)
    stated = tuple(path for path in tensors if _states_lengths(profile.values(path), found, width))
    return Axis(markers, members, left, stated)


def _sequence_dims(path: Path, tensor: Tensor, widths: set[int]) -> list[int]:
    matching = [dim for dim in range(1, tensor.ndim) if tensor.shape[dim] in widths]
    is_mask = not tensor.is_floating_point() or "mask" in tree.name_of(path).lower()
    if is_mask and matching[-2:] == [tensor.ndim - 2, tensor.ndim - 1]:
        return matching[-2:]
    if 1 in matching:
        return [1]
    return [2] if tensor.ndim == 3 and matching else []


def _states_lengths(values: np.ndarray | None, found: np.ndarray, width: int) -> bool:
    return values is not None and bool(((values >= found) & (values <= width)).all() and (values == found).any())
