"""Lets one rank measure a step that exchanges data with the others: all of them seem to hold what this one does."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from lit_efficient.core.attach import Attachments

_WITHOUT_NEW_TENSORS = (
    *("all_reduce", "reduce", "broadcast", "barrier", "scatter", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "broadcast_object_list"),
)


def pretend_collectives(attachments: Attachments) -> None:
    """The values are wrong, and the sizes right."""
    for name in _WITHOUT_NEW_TENSORS:
        attachments.set(dist, name, lambda *args, **kwargs: None)
    attachments.set(dist, "all_gather", _gather)
    attachments.set(dist, "all_gather_into_tensor", _gather_into_tensor)
    attachments.set(dist, "all_gather_object", _gather_objects)


def _gather(tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    for each in tensor_list:
        each.data.copy_(tensor.detach())


def _gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    output_tensor.data.view(-1, input_tensor.numel()).copy_(input_tensor.detach().flatten())


def _gather_objects(object_list: list[Any], obj: Any, *args: Any, **kwargs: Any) -> None:
    object_list[:] = [obj] * len(object_list)
