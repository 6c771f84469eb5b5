"""Hides the library's own tensor work in a forward pass from checkpointing, autocast and dispatch modes."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lit_efficient.compat import private


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Keep the work inside from checkpointing, which counts operations and saved tensors and expects them again."""
    with (
        private.unseen_by_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        private.without_saved_tensor_hooks(),
    ):
        yield


def sent(values: np.ndarray, dtype: type, device: torch.device) -> Tensor:
    """Copy an array to ``device`` without making the host wait. The tensor may outlive the current call and modes."""
    with private.unseen_by_modes(), torch.inference_mode(False):
        tensor = torch.from_numpy(values.astype(dtype).copy())
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
