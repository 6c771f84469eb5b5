"""A linear head and its cross-entropy, computed a few rows at a time so that the full logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.core import ambient, workspace
from lit_efficient.core.devices import traits
from lit_efficient.deferred.recipe import gradients_of
from lit_efficient.techniques.loss import head_products

Pointwise = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LossOptions:
    """The arguments of ``F.cross_entropy``, and how to compute it."""

    chunk_tokens: int
    matmul_dtype: torch.dtype
    class_weights: Tensor | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0
    pointwise: tuple[Pointwise, ...] = ()
    """Applied to the logits before the loss: a temperature, or a soft cap."""
    waits_for_backward: bool = False
    """Whether the weight's gradient fits only in backward. The logits are then computed twice."""

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.promote_types(self.matmul_dtype, torch.float32)

    @property
    def makes_gradients_early(self) -> bool:
        """Whether forward can make the gradients. Per-token losses and fp16's scaler need backward's factors first."""
        return self.reduction != "none" and self.matmul_dtype != torch.float16 and not self.waits_for_backward


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor, options: LossOptions
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), classes, ...)`` for (tokens, width), in 32 bits or more."""
    loss = _HeadLoss.apply(hidden, weight, bias, _Job(classes, options, torch.is_grad_enabled(), workspace.current()))
    if options.reduction != "mean":
        return loss
    # The count stays in the graph, where the weighting of accumulated batches reads it.
    weights = options.class_weights
    return loss / (classes.new_full((), len(classes)) if weights is None else weights[classes].sum())


@dataclass(frozen=True)
class _Job:
    """The labels and options of one loss. ``run`` is the loop over its chunks, for forward and for backward."""

    classes: Tensor
    options: LossOptions
    wants_gradients: bool
    space: workspace.Workspace

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, needs: tuple[bool, ...], factors: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each token's loss, and the gradients of ``(losses * factors).sum()`` for the inputs in ``needs``."""
        options, exact, device = self.options, self.options.exact_dtype, hidden.device
        hidden, matrix = hidden.to(options.matmul_dtype), weight.to(options.matmul_dtype)
        losses = hidden.new_empty(len(hidden), dtype=exact)
        hidden_gradient = hidden.new_empty(hidden.shape) if needs[0] else None
        weight_gradient = self.space.borrow(weight.shape, exact, device) if needs[1] else None
        bias_gradient = hidden.new_zeros(len(weight), dtype=exact) if needs[2] else None
        buffer = hidden.new_empty((min(options.chunk_tokens, len(hidden)), len(weight)))
        fuse = ambient.graphs[-1].fuse if ambient.graphs and not options.pointwise and len(hidden) > 1 else None
        work = _loss_and_slope if fuse is None else partial(fuse, _loss_and_slope)

        for rows in _even_slices(len(hidden), options.chunk_tokens):
            logits = buffer[: rows.stop - rows.start]
            head_products.write_logits(logits, hidden[rows], matrix, None if bias is None else bias.to(hidden.dtype))
            factor = None if factors is None else factors[rows].to(exact)
            losses[rows], slope = work(logits, self.classes[rows], factor, options, any(needs))
            if bias_gradient is not None:
                bias_gradient += slope.sum(0, dtype=exact)
            if hidden_gradient is not None:
                head_products.write_hidden_gradient(hidden_gradient[rows], slope, matrix)
            if weight_gradient is not None:
                head_products.add_weight_gradient(weight_gradient, slope, hidden[rows], is_first=rows.start == 0)
        if weight_gradient is not None and not len(hidden):
            weight_gradient.zero_()
        return losses, [hidden_gradient, weight_gradient, bias_gradient]

    def plain(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute the loss on the full logits with torch's own operators, which have a second derivative."""
        options, dtype = self.options, self.options.matmul_dtype
        logits = F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        logits = logits.to(options.exact_dtype)
        for operation in options.pointwise:
            logits = operation(logits)
        reduction = "none" if options.reduction == "none" else "sum"
        return F.cross_entropy(
            logits, self.classes, options.class_weights, reduction=reduction, label_smoothing=options.label_smoothing
        )


class _HeadLoss(torch.autograd.Function):
    """The autograd function of the chunked loss. It gives the summed loss, or one loss for each token.

    If they can be, the gradients are made in the forward pass, while each chunk's logits are at hand. That takes the
    same three matrix products as the plain loss. Otherwise backward computes the logits again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(hidden, weight, bias)
        is_early = job.wants_gradients and job.options.makes_gradients_early
        with torch.autocast(hidden.device.type, enabled=False):
            losses, gradients = job.run(hidden, weight, bias, ctx.needs_input_grad if is_early else (False,) * 3, None)
        ctx.gradients = gradients if is_early else None
        return losses if job.options.reduction == "none" else losses.sum()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        job, inputs = ctx.job, ctx.saved_tensors
        # Handed over rather than kept, so that autograd can take the buffers as they are; a second backward recomputes.
        gradients, ctx.gradients = ctx.gradients, None
        with torch.autocast(incoming.device.type, enabled=False):
            if torch.is_grad_enabled():  # for a second derivative; views, at which the search for gradients ends
                given = [each.view_as(each) for each in inputs if each is not None]
                return *gradients_of(job.plain(*given), given, incoming), *[None] * (4 - len(given))
            factor = incoming if gradients is not None and len(job.classes) else incoming.new_ones(())
            if gradients is None:
                _, gradients = job.run(*inputs, ctx.needs_input_grad, incoming.expand(len(job.classes)))
        if gradients[1] is not None and job.space.can_add_to(inputs[1]):
            inputs[1].grad.addcmul_(gradients[1], factor)
            job.space.give_back(gradients[1])
            gradients[1] = None
        pairs = zip(gradients, inputs, strict=True)
        return (*(None if gradient is None else gradient.mul_(factor).to(of.dtype) for gradient, of in pairs), None)


def _loss_and_slope(
    logits: Tensor, classes: Tensor, factor: Tensor | None, options: LossOptions, wants_slope: bool
) -> tuple[Tensor, Tensor]:
    """One chunk's losses, and their gradient for the logits times a ``factor`` a row. Overwrites ``logits``."""
    exact, smoothing, class_weights = options.exact_dtype, options.label_smoothing, options.class_weights
    raw = shaped = logits
    is_traced = torch.compiler.is_compiling()
    if options.pointwise:
        with torch.set_grad_enabled(wants_slope):
            raw = shaped = logits.detach().to(exact).requires_grad_(wants_slope)
            for operation in options.pointwise:
                shaped = operation(shaped)
    if shaped is logits and logits.dtype == exact and traits(logits.device).softmax_in_place:
        scores = torch.log_softmax(logits, 1, out=logits)
    else:
        scores = torch.log_softmax(shaped.detach(), 1, dtype=exact)

    # The target puts `own` on the row's class and `spread` on every class, `mass` in all.
    index = classes[:, None]
    own = scores.new_full((len(scores),), 1 - smoothing)
    own = own if class_weights is None else own * class_weights[classes]
    losses = -own * scores.gather(1, index).squeeze(1)
    mass = own
    if smoothing:
        spread = scores.new_full(scores.shape[1:], smoothing / scores.shape[1])
        spread = spread if class_weights is None else spread * class_weights
        mass = own + spread.sum()
        losses -= scores @ spread
    if not wants_slope:
        return losses, logits

    is_plain = factor is None and class_weights is None and not smoothing and not options.pointwise
    if is_plain and not is_traced:  # one pass, which also rounds to the logits' type
        picked = torch.expm1(-losses).to(logits.dtype)
        return losses, torch.exp(scores, out=logits).scatter_(1, index, picked[:, None])
    slope = scores.exp_()
    if factor is not None or class_weights is not None:  # otherwise this would be a pass that multiplies by one
        slope.mul_((mass if factor is None else factor * mass)[:, None])
    factor = torch.ones_like(own) if factor is None else factor
    if is_traced:  # a scatter would have the slope written out in 32 bits first
        slope = slope - (torch.arange(slope.shape[1], device=slope.device) == index) * (factor * own)[:, None]
    else:
        slope.scatter_add_(1, index, (-factor * own)[:, None])
    if smoothing:
        slope.addr_(factor, spread, alpha=-1)
    if options.pointwise:
        slope = torch.autograd.grad(shaped, raw, slope)[0]
    return losses, slope if slope.dtype == logits.dtype else logits.copy_(slope)


def _even_slices(count: int, most: int) -> Iterator[slice]:
    """Slices of like size, since a short last one would cost a whole pass over the weights."""
    size = -(-count // -(-count // most)) if count else 1
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
