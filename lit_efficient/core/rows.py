"""Finds the rows of a batch: how many there are, and which of its parts hold one entry for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.tree import Path

# A longer list of like tensors is more likely one entry a row than (inputs, mask, labels, ...).
_MOST_FIELDS = 6


@dataclass(frozen=True)
class Rows:
    """A batch with its parts that have one entry a row. Every other part is shared by all rows."""

    batch: Any
    count: int
    parts: dict[Path, Any]

    @property
    def tensors(self) -> dict[Path, Tensor]:
        return {path: part for path, part in self.parts.items() if isinstance(part, Tensor)}

    def with_parts(self, count: int, parts: dict[Path, Any]) -> "Rows":
        return Rows(tree.replace(self.batch, parts), count, parts)


def select(part: Any, rows: Sequence[int], index: Tensor) -> Any:
    """A copy of some rows of one part. ``index`` holds ``rows`` as a tensor on the training device."""
    if isinstance(part, Tensor):
        if part.device != index.device:
            index = index.new_tensor(rows, device=part.device)
        return part.index_select(0, index) if part.is_sparse else part[index]
    if isinstance(part, np.ndarray):
        return part[list(rows)]
    return type(part)(part[row] for row in rows)


class RowFinder:
    """Finds the rows in each batch of one loader.

    Sizes can coincide: ``[x, y]`` in a batch of two, or ten class weights in a last batch of ten. So what an earlier
    batch showed about a part holds for later ones.
    """

    def __init__(self) -> None:
        self._is_per_row: dict[Path, bool] = {}

    def find(self, batch: Any, expected: int | None = None) -> Rows | None:
        """The rows of ``batch``, or ``None`` if it shows none. ``expected`` is the loader's batch size, if known."""
        counts = self._plausible_counts(batch, ())
        if not counts:
            return None
        count = expected if expected in counts else counts[0]
        parts: dict[Path, Any] = {}
        self._collect(batch, (), count, parts)
        return Rows(batch, count, parts) if parts and count else None

    def _plausible_counts(self, node: Any, path: Path) -> list[int]:
        """The row counts that ``node`` could have, the likeliest first."""
        known = self._is_per_row.get(path)
        if isinstance(node, Tensor | np.ndarray):
            return [len(node)] if _has_first_axis(node) and known is not False else []
        if known and _is_list(node):
            return [len(node)]
        options = [self._plausible_counts(part, (*path, key)) for key, part in (tree.children(node) or {}).items()]
        votes = Counter(count for option in options for count in option)
        by_votes = [count for count, _ in votes.most_common()]
        if known is False or not _holds_like_items(node):
            return by_votes
        agreed = [count for count in by_votes if votes[count] == len(node)]
        most_fields = _MOST_FIELDS if isinstance(node[0], Tensor | np.ndarray) else 2
        ranked = [len(node), *agreed] if len(node) > most_fields else [*agreed, len(node), *by_votes]
        return list(dict.fromkeys(ranked))

    def _collect(self, node: Any, path: Path, count: int, parts: dict[Path, Any]) -> None:
        is_array = isinstance(node, Tensor | np.ndarray)
        if is_array or _is_list(node):
            fits = (not is_array or _has_first_axis(node)) and len(node) == count
            if fits and not is_array and path not in self._is_per_row and self._could_be_fields(node, path, count):
                fits = False  # a guess, so not remembered
            else:
                fits &= self._is_per_row.setdefault(path, fits)
            if fits:
                parts[path] = node
                return
        for key, part in (tree.children(node) or {}).items():
            self._collect(part, (*path, key), count, parts)

    def _could_be_fields(self, node: Sequence[Any], path: Path, count: int) -> bool:
        """Whether a list as long as the batch is rather a record of parts that each hold all the rows."""
        if count > _MOST_FIELDS:
            return False
        has_rows = [count in self._plausible_counts(part, (*path, key)) for key, part in enumerate(node)]
        if not _holds_like_items(node):
            return any(has_rows)
        is_ragged_images = all(isinstance(part, Tensor) and part.ndim == 3 for part in node) and (
            len({part.shape for part in node}) > 1 and count == 3
        )
        return all(has_rows) and not is_ragged_images


def _has_first_axis(array: Tensor | np.ndarray) -> bool:
    return array.ndim > 0 and not getattr(array, "is_nested", False)


def _is_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def _holds_like_items(node: Any) -> bool:
    kinds = {_kind(item) for item in node if item is not None} if _is_list(node) else set()
    return len(kinds) == 1


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim, item.dtype
    return float if isinstance(item, int | float) else type(item)
