"""Gives compiled code its inputs in one form, however they were made.

A graph is tied to whether an input is a view, and of what. A slice in one call and a whole tensor in the next would
each get their own, and so would a checkpointed block's forward and its recomputation, which must share one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.tree import is_plain
from lit_efficient.techniques.recomputation.store import Kept


@contextmanager
def standing_alone(leaves: Mapping[tree.Path, Any]) -> Iterator[dict[tree.Path, Tensor]]:
    """Replacements for the tensors among ``leaves`` that are views. What is written to them reaches the originals."""
    tensors = {id(leaf): leaf for leaf in leaves.values() if type(leaf) is Tensor and is_plain(leaf)}
    twins = {key: twin for key, tensor in tensors.items() if (twin := _alone(tensor)) is not tensor}
    copies = {key: private.version(twin) for key, twin in twins.items() if twin.data_ptr() != tensors[key].data_ptr()}
    yield {path: twins[id(leaf)] for path, leaf in leaves.items() if id(leaf) in twins}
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
