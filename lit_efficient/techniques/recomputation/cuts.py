"""Divides the arguments of a layer's call into slices, and joins the slices' outputs again, for ``sliced_layer``."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.interception import Arguments, is_cache
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.tables import ATOMS
from lit_efficient.core.tree import is_plain
from lit_efficient.deferred.tensor import Deferred

Axes = dict[tree.Path, int | None]
"""For each leaf of an output, the dimension that grows with the slice; ``None`` if all slices give the same."""


@dataclass(frozen=True)
class Cut:
    """Names the tensors of a call that are divided, each with its dimension. All other arguments go to every slice."""

    dims: tuple[tuple[tree.Path, int], ...]

    def count(self, arguments: Arguments) -> int:
        path, dim = self.dims[0]
        return tree.get(arguments, path).shape[dim]

    def values_in_a_row(self, arguments: Arguments) -> int:
        return sum(tree.get(arguments, path).numel() for path, _ in self.dims) // self.count(arguments)

    def slices(self, arguments: Arguments, sizes: Sequence[int]) -> Iterator[Arguments]:
        # Split at once, or the backward of each slice would fill a gradient for all rows.
        parts = {path: tree.get(arguments, path).split(list(sizes), dim) for path, dim in self.dims}
        for index in range(len(sizes)):
            yield tree.replace(
                arguments, {at: parts[at][index].contiguous() if dim else parts[at][index] for at, dim in self.dims}
            )

    def sample(self, arguments: Arguments, rows: Sequence[int]) -> Arguments:
        """Return the arguments with copies of only these rows, and with every tensor detached from the graph."""
        dims, tensors = dict(self.dims), tensors_of(arguments)
        new = {path: each.detach() for path, each in tensors.items()}
        new |= {path: torch.stack([new[path].select(dim, row) for row in rows], dim) for path, dim in dims.items()}
        return tree.replace(arguments, {at: new[at].requires_grad_(each.requires_grad) for at, each in tensors.items()})


def tensors_of(node: Any) -> dict[tree.Path, Tensor]:
    return {path: leaf for path, leaf in tree.leaves(node).items() if isinstance(leaf, Tensor)}


def row_cuts(arguments: Arguments) -> list[Cut]:
    """List the ways to divide a call by rows, likeliest first: sizes may match by chance, and rows may come second."""
    tensors = {path: each for path, each in tensors_of(arguments).items() if each.ndim}
    if not tensors or not all(map(is_plain, tensors.values())) or any(map(is_cache, tree.leaves(arguments).values())):
        return []
    (start, first), *others = tensors.items()
    along = [(path, each) for path, each in others if len(each) == len(first)]
    sure = [(path, each) for path, each in along if each.shape not in (first.shape[:1], first.shape[:1] * 2)]
    cuts = [Cut(((start, 0), *((path, 0) for path, _ in chosen))) for chosen in (along, sure)]
    if first.ndim == 3 or (first.ndim == 2 and not first.is_floating_point()):
        rows = first.shape[1]
        second = {path: 1 for path, each in others if each.ndim == first.ndim and each.shape[1] == rows}
        cuts.append(Cut(((start, 1), *({path: 0 for path, each in others if len(each) == rows} | second).items())))
    return [cut for cut in dict.fromkeys(cuts) if cut.count(arguments) > 1]


def position_cuts(arguments: Arguments) -> list[Cut]:
    """Return the cut along the longest dimension before the features, if the call's only argument is a tensor."""
    tensors = list(tensors_of(arguments).items())
    if (
        len(tensors) != 1
        or len(tree.leaves(arguments)) != 1
        or not is_plain(hidden := tensors[0][1])
        or hidden.ndim < 2
    ):
        return []
    return [Cut(((tensors[0][0], max(range(hidden.ndim - 1), key=hidden.size)),))]


def form_of(arguments: Arguments) -> Hashable:
    """Return a key that is equal for calls that a layer can be expected to treat alike."""

    def form(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.ndim, leaf.dtype, leaf.requires_grad
        return leaf if type(leaf) in ATOMS else type(leaf)

    return tuple((path, form(leaf)) for path, leaf in tree.leaves(arguments).items())


def find_axes(one: Any, several: Any, count: int) -> Axes:
    """Find the dimension along which each output is joined, by comparing the outputs for one row and for ``count``."""
    small, large = tree.leaves(one), tree.leaves(several)
    if small.keys() != large.keys():
        raise UnsuitableError("its outputs differ in form from one slice to another")
    axes: Axes = {}
    for path, leaf in large.items():
        if not isinstance(leaf, Tensor):
            if not (leaf is None or type(leaf) in (bool, int, float, str, _NoCache)):
                raise UnsuitableError(f"it returns a {type(leaf).__name__}, which cannot be joined")
            axes[path] = None
        elif not (is_plain(leaf) and isinstance(small[path], Tensor) and small[path].ndim == leaf.ndim):
            raise UnsuitableError("it returns a tensor that cannot be joined")
        else:
            axes[path] = next(
                (dim for dim in range(leaf.ndim) if leaf.shape[dim] == count * small[path].shape[dim]), None
            )
    return axes


def without_caches(output: Any, on_use: Callable[[], NoReturn] | None = None) -> Any:
    """Replace an output's key-value caches by placeholders: those of all slices would take what recomputing saves."""
    return tree.replace(
        output, {path: _NoCache(on_use) for path, leaf in tree.leaves(output).items() if is_cache(leaf)}
    )


def compacted(output: Any) -> Any:
    """Copy small views, such as the first token's state, which would keep their whole base alive until the join."""
    plain = {path: each for path, each in tensors_of(output).items() if is_plain(each) and each.is_floating_point()}
    small = {path: each for path, each in plain.items() if 2 * each.nbytes < each.untyped_storage().nbytes()}
    return tree.replace(output, {path: each.clone() for path, each in small.items()})


def join(outputs: list[Any], axes: Axes, sizes: Sequence[int]) -> Any:
    leaves, joined = [tree.leaves(output) for output in outputs], {}
    if any(each.keys() != axes.keys() for each in leaves):
        raise UnsuitableError("its outputs differ in form from one slice to another")
    for path, axis in axes.items():
        first, *others = parts = [each[path] for each in leaves]
        if axis is not None:
            if len({part.shape[axis] / size for part, size in zip(parts, sizes, strict=True)}) > 1:
                raise UnsuitableError("it does not return as much for each row")
            joined[path] = torch.cat(parts, axis)
        elif not (isinstance(first, _NoCache) or all(_is_equal(first, each) for each in others)):
            raise UnsuitableError("it returns a value of the whole batch, such as a loss")
    return tree.replace(outputs[0], joined)


def _is_equal(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor):
        return first == second
    if type(first) is Deferred:
        return False
    # A loss may be the same for all slices by chance, such as zero, and still have a gradient from each.
    return first is second or (
        torch.equal(first, second) and bool(first.ndim or first.any() or not first.requires_grad)
    )


class _NoCache:
    """Stands in for a key-value cache that was dropped from an output, and calls ``on_use`` if the step reads it."""

    def __init__(self, on_use: Callable[[], NoReturn] | None) -> None:
        self._on_use = on_use

    def __getattr__(self, name: str) -> NoReturn:
        if self._on_use is not None and not name.startswith("_") and name != "shape":
            self._on_use()
        raise AttributeError(name)

    def __iter__(self) -> NoReturn:
        self.__getattr__("layers")
