"""A linear head and its cross-entropy, computed a few rows at a time so that the full logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_efficient.core import workspace
from lit_efficient.core.devices import is_synchronous
from lit_efficient.techniques.loss import head_products

Pointwise = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LossOptions:
    """The arguments of ``F.cross_entropy``, and how to compute it."""

    chunk_tokens: int
    matmul_dtype: torch.dtype
    loss_dtype: torch.dtype
    class_weights: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    pointwise: tuple[Pointwise, ...] = ()
    """Applied to the logits before the loss: a temperature, or a soft cap."""

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.promote_types(self.matmul_dtype, torch.float32)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    kept: Tensor | None = None,
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), target, ...)``.

    Args:
        hidden: Shaped (positions, width).
        weight: Shaped (classes, width).
        bias: Shaped (classes,).
        target: Class indices, shaped (positions,).
        options: The loss's arguments.
        kept: Positions among which are all that are not ignored, to compute only those; ``None`` computes all.
    """
    positions = len(target)
    if kept is not None and len(kept) < positions:
        hidden, target = hidden.index_select(0, kept), target.index_select(0, kept)
    counted = target != options.ignore_index
    classes = target.masked_fill(~counted, 0)
    counts_all = kept is not None and is_synchronous(target.device) and bool(counted.all())
    job = _Job(classes, counted, positions, options, counts_all, torch.is_grad_enabled(), workspace.current())
    loss = _HeadLoss.apply(hidden, weight, bias, job)
    if options.reduction == "mean":
        shares = counted if options.class_weights is None else options.class_weights[classes] * counted
        loss = loss / shares.sum()  # stays in the graph, where weighting reads it
    elif options.reduction == "none" and kept is not None and len(kept) < positions:
        loss = loss.new_zeros(positions).index_copy(0, kept, loss)
    return loss.to(options.loss_dtype)


@dataclass(frozen=True)
class _Job:
    classes: Tensor
    counted: Tensor
    positions: int
    """With the ignored ones. They size the chunk's buffer, so that a micro-batch's memory follows from its shape."""
    options: LossOptions
    counts_all: bool
    wants_gradients: bool
    space: workspace.Workspace

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, needs: tuple[bool, ...], factors: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each position's loss, and the gradients of ``(losses * factors).sum()`` for the inputs in ``needs``."""
        options, exact, device = self.options, self.options.exact_dtype, hidden.device
        hidden, matrix = hidden.to(options.matmul_dtype), weight.to(options.matmul_dtype)
        if factors is None and not self.counts_all:
            factors = self.counted
        losses = hidden.new_empty(len(hidden), dtype=exact)
        hidden_gradient = hidden.new_empty(hidden.shape) if needs[0] else None
        weight_gradient = self.space.borrow(weight.shape, exact, device) if needs[1] else None
        bias_gradient = hidden.new_zeros(len(weight), dtype=exact) if needs[2] else None
        buffer_rows = min(options.chunk_tokens, self.positions)
        if self.space.listener is not None:
            self.space.listener.expect_chunk(buffer_rows, options.chunk_tokens, len(weight))
        buffer = hidden.new_empty((buffer_rows, len(weight)))
        for rows in _even_slices(len(hidden), options.chunk_tokens):
            logits = buffer[: rows.stop - rows.start]
            head_products.write_logits(logits, hidden[rows], matrix, None if bias is None else bias.to(hidden.dtype))
            factor = None if factors is None else factors[rows].to(exact)
            losses[rows], slope = _loss_and_slope(logits, self.classes[rows], factor, options, wants_slope=any(needs))
            if bias_gradient is not None:
                bias_gradient += slope.sum(0, dtype=exact)
            if hidden_gradient is not None:
                head_products.write_hidden_gradient(hidden_gradient[rows], slope, matrix)
            if weight_gradient is not None:
                head_products.add_weight_gradient(weight_gradient, slope, hidden[rows], is_first=rows.start == 0)
        if weight_gradient is not None and not len(hidden):
            weight_gradient.zero_()
        return losses.masked_fill_(~self.counted, 0), [hidden_gradient, weight_gradient, bias_gradient]


class _HeadLoss(torch.autograd.Function):
    """The summed loss, or one loss a position.

    A sum's gradients are made in the forward pass, while each chunk's logits are at hand, which takes the same three
    matrix products as the plain loss. Otherwise backward computes the logits again: a position's incoming gradient is
    not known earlier, and fp16 gradients need the scaler's factor before they are rounded.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(hidden, weight, bias)
        is_early = job.wants_gradients and job.options.reduction != "none" and job.options.matmul_dtype != torch.float16
        with torch.autocast(hidden.device.type, enabled=False):
            losses, gradients = job.run(hidden, weight, bias, ctx.needs_input_grad if is_early else (False,) * 3, None)
        ctx.gradients = gradients if is_early else None
        return losses if job.options.reduction == "none" else losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        job, inputs = ctx.job, ctx.saved_tensors
        # Handed over rather than kept, so that autograd can take the buffers as they are; a second backward recomputes.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            with torch.autocast(incoming.device.type, enabled=False):
                _, gradients = job.run(*inputs, ctx.needs_input_grad, torch.where(job.counted, incoming, 0))
            factor = incoming.new_ones(())
        else:
            factor = torch.where(job.counted.any(), incoming, 0)  # a mean over nothing sends infinity
        if gradients[1] is not None and job.space.can_add_to(inputs[1]):
            inputs[1].grad.addcmul_(gradients[1], factor)
            job.space.give_back(gradients[1])
            gradients[1] = None
        pairs = zip(gradients, inputs, strict=True)
        return (*(None if gradient is None else gradient.mul_(factor).to(of.dtype) for gradient, of in pairs), None)


def _loss_and_slope(
    logits: Tensor, classes: Tensor, factor: Tensor | None, options: LossOptions, *, wants_slope: bool
) -> tuple[Tensor, Tensor]:
    """One chunk's losses, and their gradient for the logits times a ``factor`` a row. Overwrites ``logits``."""
    exact, smoothing, class_weights = options.exact_dtype, options.label_smoothing, options.class_weights
    raw = shaped = logits
    if options.pointwise:
        with torch.set_grad_enabled(wants_slope):
            raw = shaped = logits.detach().to(exact).requires_grad_(wants_slope)
            for operation in options.pointwise:
                shaped = operation(shaped)
    if shaped is logits and logits.dtype == exact and logits.is_cpu:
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

    slope = scores.exp_()
    if factor is not None or class_weights is not None:  # otherwise this would be a pass that multiplies by one
        slope.mul_((mass if factor is None else factor * mass)[:, None])
    factor = torch.ones_like(own) if factor is None else factor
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
