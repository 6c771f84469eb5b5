"""This module finds code in which one row's result can depend on another row, whatever their values.

A comparison of results misses what only rare rows show: a class weight counted in the batch, a margin that few pairs
violate, the worst eight of six rows.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_efficient.core import tree
from lit_efficient.core.sites import Site, caller, is_library
from lit_efficient.techniques.batching.row_axes import STATISTIC, RowAxes, RowAxis


class RowMixing(TorchFunctionMode):
    """This mode notes where the user's code mixes rows. Libraries may, as they part them again after routing."""

    def __init__(self, axes: RowAxes, may_divide: bool) -> None:
        super().__init__()
        self._axes, self._may_divide = axes, may_divide
        self.found: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, frame = kwargs or {}, caller(sys._getframe(1))
        if self.found or frame is None or is_library(frame.f_globals.get("__name__")):
            return func(*args, **kwargs)
        name, self._axes.mixing = getattr(func, "__name__", ""), None
        tensors = tree.tensors((args, kwargs))
        kinds = [kind for each in tensors if (kind := self._axes.of.get(each)) is not None]
        way = None
        is_harmless = name == "to" or name.endswith(("_as", "_like")) or (self._may_divide and "div" in name)
        if STATISTIC in kinds and set(kinds) != {STATISTIC} and not is_harmless:
            way = "a value of the whole batch acts on each row"
        elif isinstance(axis := self._axes.of.get(tensors[0]) if tensors else None, RowAxis):
            cuts = _cuts(_slice_of(name, args, axis), axis, tensors[0].shape[axis.dim])
            way = "it takes rows by their place in the batch" if cuts else None
        result = func(*args, **kwargs)
        if all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors):  # a subclass runs operators of its own
            way = way or self._axes.mixing
        self.found = way and f"{way}, at {Site.of(frame)}"
        return result


@contextmanager
def watching_rows(seeds: Iterable[tuple[Tensor, int]], *, may_divide: bool = False) -> Iterator[RowMixing]:
    """Follow rows from ``seeds``, each a tensor and its row dimension. ``may_divide`` allows dividing by a count."""
    with RowAxes(seeds) as axes, RowMixing(axes, may_divide) as mixing:
        yield mixing


def _slice_of(name: str, args: Any, axis: RowAxis) -> Any:
    """What an indexing call asks of the rows' dimension."""
    if name not in ("__getitem__", "__setitem__"):
        return None
    entries = [each for each in (args[1] if type(args[1]) is tuple else args[1:2]) if each is not None]
    for at, entry in enumerate(entries):
        if entry is Ellipsis:
            entries[at : at + 1] = [slice(None)] * (args[0].ndim - len(entries) + 1)
            break
    before = entries[: axis.dim]
    is_known = axis.dim < len(entries) and all(type(each) in (slice, int) for each in before)
    return entries[axis.dim] if is_known else None


def _cuts(entry: Any, axis: RowAxis, size: int) -> bool:
    """Whether a slice picks rows by place. Halves of two joined batches do not count, nor does a loop's single row."""
    if type(entry) is not slice or not all(type(each) in (int, type(None)) for each in (entry.start, entry.stop)):
        return False
    start, stop = entry.start or 0, entry.stop or 0
    if axis.inner % (entry.step or 1) == 0 and start < (entry.step or 1):
        start = 0  # every row's second entry, say
    return bool(start % axis.length or stop % axis.length or stop > size) and stop - start != axis.inner
