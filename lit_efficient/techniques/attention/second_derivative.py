"""Keeps the second derivative of attention that had one before it was routed, as fused kernels have none."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_efficient.core.attention import sdpa
from lit_efficient.core.attention.call import Call, Mask
from lit_efficient.core.attention.plan import Plan


def with_second_derivative(output: Tensor, call: Call, plan: Plan | None) -> Tensor:
    """Return ``output`` with a backward that, under ``create_graph=True``, computes the attention again unfused."""
    if not output.requires_grad:
        return output
    masks = call.masks if plan is None else ()  # a plan says the same, without their memory
    causal, scale, true_hides = call.causal, call.scale, [mask.true_hides for mask in masks]

    def formula(query: Tensor, key: Tensor, value: Tensor, *tensors: Tensor) -> Tensor:
        again = Call(query, key, value, tuple(map(Mask, tensors, true_hides)), 0.0, causal, scale)
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa.run(again) if plan is None else sdpa.run_plan(again, plan)

    # A tensor that was made in inference mode cannot be saved for backward.
    tensors = [mask.tensor.clone() if mask.tensor.is_inference() else mask.tensor for mask in masks]
    return _TwiceDifferentiable.apply(output, formula, call.query, call.key, call.value, *tensors)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes the gradient on to the fused kernel, or differentiates ``formula`` if backward is building a graph."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, formula: Any, *inputs: Tensor) -> Tensor:
        ctx.formula, ctx.count = formula, len(inputs)
        ctx.save_for_backward(*inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, None, *[None] * ctx.count
        # Views, or a tensor that is both query and key would get the gradient of both twice.
        inputs = [each.view_as(each) for each in ctx.saved_tensors]
        learning = [each for each in inputs if each.requires_grad]
        found = iter(torch.autograd.grad(ctx.formula(*inputs), learning, gradient, create_graph=True))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)
