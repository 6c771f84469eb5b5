"""Copies outputs and gradients out of CUDA graphs, since each replay writes over the results of the last one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import tree

BACKEND = "cudagraphs"
MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""Maps each mode of ``torch.compile`` that uses CUDA graphs to the same mode without them."""


def are_asked(backend: object, mode: str | None) -> bool:
    return backend == BACKEND or mode in MODES


def copied_out(output: Any, given: Iterable[Any]) -> Any:
    """Clone the tensors that a block has made, since the step may keep them beyond the next replay."""
    inputs, leaves = set(map(id, given)), {(): output} if type(output) is Tensor else tree.leaves(output)
    made = {path: each for path, each in leaves.items() if isinstance(each, Tensor) and id(each) not in inputs}
    return tree.replace(output, {path: each.clone() for path, each in made.items()})


@contextmanager
def gradients_copied_out(weights: Iterable[Tensor]) -> Iterator[None]:
    """Copy new gradients after backward. Autograd adopts the graph's own tensor, which the next replay overwrites."""
    without = [weight for weight in weights if weight.grad is None]
    yield
    new = [(weight, weight.grad) for weight in without if weight.grad is not None and not weight.grad.is_sparse]
    for (weight, _), copy in zip(new, private.copies_of([gradient for _, gradient in new]), strict=True):
        weight.grad = copy
