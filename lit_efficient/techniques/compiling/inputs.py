"""Gives compiled code its inputs in one form, however they were made.

A graph is tied to whether an input is a view, and of what. A slice in one call and a whole tensor in the next would
each get their own, and so would a checkpointed block's forward and its recomputation, which must share one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core.interception import Arguments
from lit_efficient.core.tree import is_plain
from lit_efficient.techniques.recomputation.store import Kept


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """List the tensor arguments, also in tuples. Lists and dicts are left alone, as the block may add to them."""
    found = []
    for each in (*args, *kwargs.values()):
        found += [each] if isinstance(each, Tensor) else tensors_in(each, {}) if type(each) is tuple else []
    return found


def with_tensors(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Iterable[Tensor]) -> Arguments:
    """Return the arguments with ``tensors`` in the place of those that ``tensors_in`` finds."""
    given = iter(tensors)
    values = [
        next(given) if isinstance(each, Tensor) else with_tensors(each, {}, given)[0] if type(each) is tuple else each
        for each in (*args, *kwargs.values())
    ]
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


@contextmanager
def standing_alone(given: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the tensors, with replacements for those that are views. What is written to these reaches the originals."""
    tensors = {id(each): each for each in given if type(each) is Tensor and is_plain(each)}
    twins = {key: twin for key, tensor in tensors.items() if (twin := _alone(tensor)) is not tensor}
    copies = {key: private.version(twin) for key, twin in twins.items() if twin.data_ptr() != tensors[key].data_ptr()}
    yield [twins.get(id(each), each) for each in given]
    for key, version in copies.items():
        if private.version(twins[key]) != version:
            tensors[key].copy_(twins[key])


def _alone(tensor: Tensor) -> Tensor:
    is_part = private.is_view(tensor) or tensor.storage_offset() > 0
    if tensor.requires_grad:
        # A clone closes gaps, so a tensor with gaps is cloned even if it is no view.
        return tensor.clone() if is_part or _has_gaps(tensor) else tensor
    if tensor.storage_offset():
        return Kept(tensor).get().detach()
    return tensor.detach() if is_part else tensor


def _has_gaps(tensor: Tensor) -> bool:
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return not (tensor.is_contiguous() or tensor.detach().permute(by_stride).is_contiguous())
