"""This module follows the axis of a batch's rows through operators, by shapes and strides, for ``row_mixing``."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lit_efficient.compat import private
from lit_efficient.core import tree

STATISTIC = "statistic"
"""The mark of a tensor that was reduced over the rows."""

_REDUCTIONS = {"sum", "nansum", "mean", "prod", "logsumexp", "norm", "linalg_vector_norm", "count_nonzero"}
_REDUCTIONS |= {"var", "std", "var_mean", "std_mean", "median", "nanmedian", "mode", "any", "all"}
_REDUCTIONS |= {"min", "max", "amin", "amax", "aminmax", "argmin", "argmax"}
_COUNTS = {"bincount", "histc", "unique", "unique2", "unique_dim", "unique_consecutive"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_DISTANCES = {"cdist_forward", "euclidean_dist", "pdist_forward"}
_RANKINGS = {"topk", "kthvalue"}
_PAIRS = "it compares rows with each other"


class RowAxis(NamedTuple):
    """This locates the rows in a tensor: ``dim`` runs over ``count`` rows of ``inner`` entries, perhaps repeatedly."""

    dim: int
    count: int  # type: ignore[assignment]
    inner: int = 1

    @property
    def length(self) -> int:
        return self.count * self.inner


class RowAxes(private.DispatchMode):
    """This mode notes the axis of rows in each result. At an operator that it does not know, it loses the axis."""

    def __init__(self, seeds: Iterable[tuple[Tensor, int]]) -> None:
        super().__init__()
        self.of = WeakIdKeyDictionary()
        """A ``RowAxis`` or ``STATISTIC``, by tensor."""
        self.mixing: str | None = None
        """How the last operator that mixed rows did so, in words for the user."""
        for tensor, dim in seeds:
            self._set(tensor, RowAxis(dim, tensor.shape[dim]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # without autograd, composite operators arrive whole
            with self:
                if (output := private.call_composite(func, *args, **kwargs)) is not NotImplemented:
                    return output
        inputs = [each for each in tree.tensors((args, kwargs)) if each in self.of]
        rows = [(each, axis) for each in inputs if isinstance(axis := self.of[each], RowAxis)]
        # Read first, since the operator may change its input's shape in place.
        steps = [(each.stride(axis.dim) * axis.inner, axis.count) for each, axis in rows[:1]]
        output, name = func(*args, **kwargs), func.overloadpacket.__name__.strip("_")
        if not inputs or name.startswith("new_") or name.endswith("_like"):
            return output
        named = private.named_arguments(func, args, kwargs)
        is_view = func.is_view or name in ("unsafe_view", "unsafe_split") or torch.Tag.inplace_view in func.tags
        for result in tree.tensors(output):
            if not rows:
                self._set(result, STATISTIC)
            else:
                self._set(result, _in_view(result, *steps[0]) if is_view else self._of(func, name, named, rows, result))
        return output

    def _set(self, tensor: Tensor, kind: RowAxis | str | None) -> None:
        if isinstance(kind, RowAxis):
            fits = _is_plain(tensor) and kind.count > 1 and kind.dim in range(tensor.ndim) and tensor.numel()
            kind = kind if fits and tensor.shape[kind.dim] % kind.length == 0 else None
        if kind is None:
            self.of.pop(tensor, None)
        else:
            self.of[tensor] = kind

    def _of(
        self, func: Any, name: str, named: dict[str, Any], rows: list[tuple[Tensor, RowAxis]], result: Tensor
    ) -> RowAxis | str | None:
        (source, axis), dims = rows[0], named.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(source.ndim)
        dims = [dim % (source.ndim + (name == "stack")) for dim in dims]
        if not _is_plain(result):
            return None
        if not result.ndim or name in _COUNTS or (name in _REDUCTIONS and axis.dim in dims):
            return STATISTIC
        if name in _REDUCTIONS:
            return axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in dims) * (result.ndim < source.ndim))
        if name in _PRODUCTS:
            return self._of_product(*[each for each in named.values() if isinstance(each, Tensor)][-2:])
        if name in _DISTANCES and all(each.dim == tensor.ndim - 2 for tensor, each in rows) and "x2" in named:
            self.mixing = _PAIRS if len(rows) > 1 else self.mixing
        if name in _RANKINGS and named.get("dim", -1) % source.ndim == axis.dim:
            self.mixing = "it ranks the rows"
        if name == "stack":
            return axis._replace(dim=axis.dim + (named.get("dim", 0) % result.ndim <= axis.dim))
        if name in ("nonzero", "masked_select"):
            return RowAxis(0, len(result))
        if name == "index":
            return self._of_selection(named["self"], named["indices"], result)
        if torch.Tag.pointwise in func.tags:
            axes = [each._replace(dim=each.dim + result.ndim - tensor.ndim) for tensor, each in rows]
            self.mixing = _PAIRS if len({each.dim for each in axes}) > 1 else self.mixing
            return axes[0]
        is_kept = axis.dim < result.ndim and result.shape[axis.dim] == source.shape[axis.dim]
        return axis if is_kept or (name == "cat" and len(rows) == len(named["tensors"])) else None

    def _of_product(self, left: Tensor, right: Tensor) -> RowAxis | str | None:
        sides = ((self.of.get(left), left.ndim - 1), (self.of.get(right), right.ndim - 2))
        axes = [(axis, summed) for axis, summed in sides if isinstance(axis, RowAxis)]
        if any(axis.dim == summed for axis, summed in axes):
            return STATISTIC
        self.mixing = _PAIRS if len({axis.dim for axis, _ in axes}) > 1 else self.mixing
        return axes[0][0] if axes else None

    def _of_selection(self, source: Tensor, indices: list[Tensor | None], result: Tensor) -> RowAxis | None:
        given = {at: index for at, index in enumerate(indices) if index is not None}
        first, own = min(given), self.of.get(source)
        for index in given.values():
            if isinstance(axis := self.of.get(index), RowAxis):
                is_mask = index.dtype == torch.bool
                return RowAxis(first, result.shape[first]) if is_mask else axis._replace(dim=first + axis.dim)
        return own if isinstance(own, RowAxis) and own.dim < first else None


def _in_view(view: Tensor, step: int, count: int) -> RowAxis | None:
    """Find the axis of rows in a view, from the fact that they are still ``step`` apart in memory."""
    strides = enumerate(view.stride()) if _is_plain(view) and step else ()
    axes = (RowAxis(dim, count, step // stride) for dim, stride in strides if stride and step % stride == 0)
    return next((axis for axis in axes if view.shape[axis.dim] % axis.length == 0), None)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
