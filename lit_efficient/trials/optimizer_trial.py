"""Lets the real optimizer take a real step, and takes the step back."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.core import private
from lit_efficient.trials.attributes import Holdings
from lit_efficient.trials.fake import is_fake


def trained_weights(optimizer: Optimizer) -> list[Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [weight for weight in weights if weight.requires_grad or weight.grad is not None]


def state_tensors(optimizer: Optimizer) -> list[Tensor]:
    """With those of any optimizer inside it, as in Lookahead."""
    return [each for each in Holdings(of_optimizer=True).add(optimizer).tensors if not isinstance(each, nn.Parameter)]


def bytes_to_come(optimizer: Optimizer) -> int:
    """State that the first steps do not show: LBFGS's history."""
    if not isinstance(optimizer, torch.optim.LBFGS):
        return 0
    return 2 * (optimizer.param_groups[0]["history_size"] + 2) * sum(each.nbytes for each in trained_weights(optimizer))


@contextmanager
def step_taken_back(optimizer: Optimizer) -> Iterator[None]:
    """Weights and state change in place inside, as in a real step. Their old values wait off the device."""
    holdings = Holdings(of_optimizer=True).add(optimizer)
    with ExitStack() as stack:
        stack.enter_context(_values_restored([*trained_weights(optimizer), *state_tensors(optimizer)]))
        stack.callback(holdings.restore)
        for each in holdings.optimizers:  # what the user's hooks do, such as counting steps, cannot be taken back
            for hooks in private.step_hooks(each):
                for key in [key for key, hook in hooks.items() if not getattr(hook, "is_part_of_step", False)]:
                    del hooks[key]
        yield


@contextmanager
def _values_restored(tensors: list[Tensor]) -> Iterator[None]:
    """The copies go to a temporary file: on a CPU, memory is the very thing that is being measured."""
    tensors = [tensor for tensor in tensors if not is_fake(tensor)]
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
