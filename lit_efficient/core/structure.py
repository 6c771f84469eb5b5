"""The half of a block's check that does not depend on values: whether its tokens, or its rows, stay apart.

A comparison of results would miss a shift whose factor is still zero, or an expert's capacity that these few tokens
happen not to fill. So ``require_independent`` calls the block on made-up inputs, and watches its operators.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import sites, tree
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.meter import storages
from lit_efficient.core.randomness import NoRandomness

Call = Callable[[Sequence[int], bool], list[Tensor]]
"""Runs the block on the chosen tokens or rows, with a NaN in the first if asked. Outputs have them on axis 0."""

_aten = torch.ops.aten
_RANKINGS = {_aten.cumsum, _aten.cumprod, _aten.cummax, _aten.cummin, _aten.topk, _aten.kthvalue}
_CHOICES = {_aten.randperm, _aten.randint, _aten.multinomial}
_COLLECTIVES = ("c10d", "_c10d_functional")
_TO_THE_END = 2**62


class OperatorWatch(private.PassiveMode):
    """A dispatch mode that records a block's random draws, rankings and reads of values during its check.

    It raises if the block talks to other ranks, or writes to an existing tensor that is not in ``writable``.
    """

    def __init__(self, writable: Iterable[Tensor]) -> None:
        super().__init__()
        self._writable = weakref.WeakSet(storages(writable))
        self._selections: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.sizes: Counter[str] = Counter()
        """Counts the values ``"drawn"``, the lengths of the axes ``"ranked"``, and the selections ``"cut"`` short."""
        self.draws_images = False
        self.made: list[weakref.ref[Tensor]] = []
        self.read_at: sites.Site | None = None
        """The first line of the user's that brought a tensor's value into Python."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_higher_order(func):
            return func(*args, **kwargs)
        if func.namespace in _COLLECTIVES:
            raise UnsuitableError("it exchanges data with other ranks")
        written = private.written_arguments(func, args, kwargs) if private.writes_to_arguments(func) else ()
        if any(each not in self._writable for each in storages(written)):
            raise UnsuitableError("it writes to a weight, a large buffer or a tensor outside itself")
        result = func(*args, **kwargs)
        outputs = tree.found_in(result) or tree.tensors(result)
        if not written:
            self.made += map(weakref.ref, outputs)
            self._writable.update(storages(outputs) if not func.is_view or func is _aten.lift_fresh.default else ())
        if func.overloadpacket in _CHOICES:
            given = private.named_arguments(func, args, kwargs)
            self.sizes["ranked"] += given.get("n") or given.get("high") or args[0].shape[-1]
        if torch.Tag.nondeterministic_seeded in func.tags:
            is_attention = "attention" in func.name()
            if not is_attention or private.named_arguments(func, args, kwargs).get("dropout_p"):
                self.sizes["drawn"] += outputs[0].numel()
                self.draws_images |= outputs[0].ndim > 3 and outputs[0].shape[2:].numel() > 1 and not is_attention
        elif func.overloadpacket in _RANKINGS and args[0].ndim:
            self.sizes["ranked"] += args[0].shape[private.named_arguments(func, args, kwargs).get("dim", -1)]
        elif func is _aten.nonzero.default:
            self._selections.add(result.untyped_storage())
        elif func is _aten.slice.Tensor and any(each in self._selections for each in storages(args[:1])):
            given = private.named_arguments(func, args, kwargs)
            self.sizes["cut"] += not given.get("dim") and (given.get("end") or _TO_THE_END) < _TO_THE_END
        elif func is _aten._local_scalar_dense.default:
            self.read_at = self.read_at or sites.users_line(sys._getframe(), only_directly=True)
        return result


def require_independent(call: Call, watch: OperatorWatch, unit: str, few: int, many: int) -> None:
    """Raises ``UnsuitableError`` unless each ``unit``, a token or a row, is treated by itself.

    A NaN in one of ``few`` units must not reach the others. With one unit less, draws must shrink in proportion and
    rankings stay the same. And ``many`` equal units must give equal results.
    """
    sizes, clean = [], call(range(few - 1), False)
    sizes.append(watch.sizes.copy())
    watch.sizes.clear()
    poisoned = call(range(few), True)
    sizes.append(watch.sizes.copy())
    if watch.read_at is not None:
        raise UnsuitableError(f"it reads a tensor's value at {watch.read_at}")
    if any(own[1:].isnan().any() and not known.isnan().any() for own, known in zip(poisoned, clean, strict=True)):
        raise UnsuitableError(f"a {unit}'s result depends on other {unit}s")
    if sizes[0]["drawn"] * few != sizes[1]["drawn"] * (few - 1):
        raise UnsuitableError(f"its random draws do not each belong to one {unit}")
    if sizes[0]["ranked"] != sizes[1]["ranked"] or sizes[1]["cut"]:
        raise UnsuitableError(f"it counts, ranks or draws from the {unit}s")
    del clean, poisoned
    with NoRandomness():
        outputs = [each.nan_to_num(0, 0, 0) for each in call([0] * many, False) if each.is_floating_point()]
    for each in outputs:
        is_coarse = each.itemsize < 4 or torch.is_autocast_enabled(each.device.type)
        if each.numel() and (each - each[:1]).abs().max() > (3e-2 if is_coarse else 2e-5) * each.abs().max():
            raise UnsuitableError(f"a {unit}'s result depends on its place among the {unit}s")


def with_nan(tensor: Tensor, dim: int) -> Tensor:
    """A copy whose first entry along ``dim`` is not a number, if the tensor can hold that."""
    index = torch.zeros(1, dtype=torch.int64, device=tensor.device)
    return tensor.index_fill(dim, index, torch.nan) if tensor.is_floating_point() else tensor
