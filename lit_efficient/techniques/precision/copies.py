"""Whether mixed precision saves memory or costs it, read off the graph of a real loss."""

from collections import Counter

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core.gradients import is_coarser, nodes_below
from lit_efficient.core.sizes import show


def cost_of_copies(loss: Tensor, module: nn.Module) -> str | None:
    """Return a warning if the 16-bit copies of weights take more than 16-bit activations save."""
    unmatched = Counter(_sizes(each) for each in module.parameters() if each.dtype == torch.float32 and each.ndim > 1)
    copies = saved = 0
    kept = (each for node in nodes_below(loss.grad_fn) for each in private.kept_for_backward(node))
    halves = (each for each in kept if type(each) is Tensor and is_coarser(each) and each.layout == torch.strided)
    for tensor in {each.untyped_storage().data_ptr(): each for each in halves}.values():
        if unmatched[_sizes(tensor)]:
            unmatched[_sizes(tensor)] -= 1
            copies += tensor.nbytes
        else:
            saved += tensor.untyped_storage().nbytes()  # in 32 bits it would take as much again
    if copies <= saved:
        return None
    return (
        f"mixed precision costs memory at this batch size: its 16-bit copies of the weights take {show(copies)}, and "
        f"it saves {show(saved)} of activations. `32-true` needs less, and `bf16-true` with `adamw_bf16` far less"
    )


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(tensor.shape))  # a linear layer keeps its copy transposed
