"""Work that the library does once in the middle of a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_efficient.core import private


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Keep the work inside from checkpointing, which counts operations and saved tensors and expects them again."""
    with (
        private.unseen_by_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield
