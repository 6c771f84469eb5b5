"""Links the device's copy of a weight to the host's parameter in the autograd graph.

So its gradient arrives as any other does, and hooks, accumulation and ``autograd.grad`` need nothing special. Three
nodes lie between the two. ``Copy`` stands for one use of the values, ``_Send`` starts the download of the summed
gradient, and ``_Arrive`` waits for that. The last runs a layer later, when the device has other work queued.
"""

from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.techniques.offloading.pinned import Slot
from lit_efficient.techniques.recomputation.store import Link


def handle_for(weight: Tensor, slot: Slot | None, link: Link, arrives_after: int) -> Tensor:
    """Return a device tensor without data, whose gradient reaches ``weight`` once backward is at ``arrives_after``."""
    on_the_way: list[Any] = []
    token = _Arrive.apply(weight, link.device, on_the_way)
    private.postpone(token.grad_fn, arrives_after)
    return _Send.apply(token, weight.shape, slot, link, on_the_way)


class Copy(torch.autograd.Function):
    """Gives the one tensor in ``values`` the place of ``handle`` in the graph."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class _Send(torch.autograd.Function):
    """Starts to copy a weight's gradient to the host in backward, and leaves the transfer in ``on_the_way``."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, shape: torch.Size, slot: Slot | None, link: Link, on_the_way: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.slot, ctx.link, ctx.on_the_way = slot, link, on_the_way
        return token.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        if (gradient := gradients[0]) is not None and (torch.is_grad_enabled() or gradient.is_sparse):
            ctx.on_the_way[:] = gradient.cpu(), None, None  # this copy has a derivative
        elif gradient is not None:
            # The gradient is held until the download has read it.
            ctx.on_the_way[:] = *ctx.link.to_host(gradient, ctx.slot and ctx.slot.take()), gradient
        return (None,) * 5


class _Arrive(torch.autograd.Function):
    """Waits in backward for the transfer that ``_Send`` has started, and gives the gradient to the host's weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, device: torch.device, on_the_way: list[Any]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_the_way = on_the_way
        return weight.new_empty((), device=device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, None]:
        gradient, done, _ = ctx.on_the_way or (None, None, None)
        if done is not None:
            done.synchronize()
        ctx.on_the_way.clear()
        return gradient, None, None
