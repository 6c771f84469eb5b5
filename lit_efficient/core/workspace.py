"""What the micro-batches of a batch share, so that each does not pay for a vocabulary-sized gradient.

Left to autograd, each allocates, fills and frees one such gradient for the head and one for the embedding. On a
CPU, where fresh memory has to be paged in, that is a sixth of a language model's step.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.devices import is_synchronous

_LARGE_TABLE = 2**20


class Workspace:
    """Lends scratch tensors, and says when a gradient may be added straight to its parameter."""

    def __init__(self, *, keeps_scratch: bool = False) -> None:
        self._keeps_scratch = keeps_scratch
        self._scratch: dict[Hashable, Tensor] = {}
        self._in_backward = False

    def borrow(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An uninitialised tensor, in the memory of one that was given back if that is large enough."""
        kept = self._scratch.pop((dtype, device), None)
        if kept is not None and kept.untyped_storage().nbytes() >= math.prod(shape) * dtype.itemsize:
            return kept.resize_(shape)
        del kept
        return torch.empty(shape, dtype=dtype, device=device)

    def give_back(self, tensor: Tensor) -> None:
        if self._keeps_scratch:
            self._scratch[tensor.dtype, tensor.device] = tensor

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Marks the backward that fills ``grad``, as opposed to a step's own call of ``autograd.grad``."""
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False

    def can_add_to(self, weight: Tensor) -> bool:
        return self._in_backward and _has_plain_gradient(weight)


_shared: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def current() -> Workspace:
    return _shared.get() or Workspace()


def large_embeddings(module: nn.Module) -> list[nn.Embedding]:
    return [
        layer
        for layer in private.layers_of(module)
        if isinstance(layer, nn.Embedding) and layer.weight.numel() >= _LARGE_TABLE
    ]


@contextmanager
def shared(embeddings: list[nn.Embedding], device: torch.device) -> Iterator[Workspace]:
    """An accelerator's allocator keeps freed blocks anyway, and sparse gradients would make it wait for the host."""
    is_cpu = is_synchronous(device)
    with Attachments() as attachments:
        attachments.callback(_shared.reset, _shared.set(workspace := Workspace(keeps_scratch=is_cpu)))
        attachments.callback(workspace._scratch.clear)
        for layer in embeddings if is_cpu else ():
            attachments.wrap(layer, "forward", partial(_with_sparse_gradient, layer))
        yield workspace


def _with_sparse_gradient(
    layer: nn.Embedding, forward: Callable[..., Tensor], *args: object, **kwargs: object
) -> Tensor:
    """Once there is a dense gradient, autograd adds a sparse one into it, and touches only the rows that were used."""
    if torch.compiler.is_compiling() or layer.scale_grad_by_freq or not _has_plain_gradient(layer.weight):
        return forward(*args, **kwargs)
    with Attachments() as attachments:
        attachments.set(layer, "sparse", True)
        return forward(*args, **kwargs)


def _has_plain_gradient(weight: Tensor) -> bool:
    """Whether ``weight.grad`` is there and dense, and no hook of the user's is waiting to see what is added."""
    if type(weight) is not nn.Parameter or private.has_gradient_hooks(weight):
        return False
    return weight.grad is not None and not weight.grad.is_sparse
