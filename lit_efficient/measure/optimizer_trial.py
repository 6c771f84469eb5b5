"""Lets the real optimizer take a real step, and takes the step back."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.core import tree
from lit_efficient.measure.snapshot import remember_attributes


def trained_weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    return [
        leaf for state in optimizer.state.values() for leaf in tree.leaves(state).values() if isinstance(leaf, Tensor)
    ]


@contextmanager
def step_taken_back(optimizer: Optimizer) -> Iterator[None]:
    """Weights and state change in place inside, as in a real step. Their old values wait off the device."""
    with ExitStack() as stack:
        stack.enter_context(_values_restored([*trained_weights(optimizer), *state_tensors(optimizer)]))
        for undo in remember_attributes(optimizer):
            stack.callback(undo)
        for group in optimizer.param_groups:
            stack.callback(
                _reset,
                group,
                {name: value.clone() if isinstance(value, Tensor) else value for name, value in group.items()},
            )
        optimizer.state = defaultdict(
            dict, {key: _with_own_containers(state) for key, state in optimizer.state.items()}
        )
        yield


def _reset(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for name in group.keys() - settings.keys():
        del group[name]
    for name, value in settings.items():
        group[name] = (
            group[name].copy_(value) if isinstance(value, Tensor) and isinstance(group[name], Tensor) else value
        )


def _with_own_containers(node: Any) -> Any:
    parts = tree.children(node)
    return (
        node if parts is None else tree.rebuild(node, {key: _with_own_containers(part) for key, part in parts.items()})
    )


@contextmanager
def _values_restored(tensors: list[Tensor]) -> Iterator[None]:
    """The copies go to a temporary file: on a CPU, memory is the very thing that is being measured."""
    datas = [tensor.data for tensor in tensors]
    with tempfile.TemporaryFile() as file:
        for data in datas:
            file.write(_as_bytes(data.cpu().contiguous()))
        file.flush()
        try:
            yield
        finally:
            file.seek(0)
            for tensor, data in zip(tensors, datas, strict=True):
                values = (
                    data
                    if data.is_cpu and data.is_contiguous()
                    else torch.empty(data.shape, dtype=data.dtype, device="cpu")
                )
                file.readinto(_as_bytes(values))
                data.copy_(values)
                if tensor.data_ptr() != data.data_ptr():
                    tensor.data = data


def _as_bytes(tensor: Tensor) -> Any:
    # Through DLPack, since `numpy()` would leave the tensor's storage unable to resize.
    return np.from_dlpack(tensor.view(-1).view(torch.uint8)).data if tensor.numel() else bytearray()
