"""A linear head and its cross-entropy, computed a few rows at a time so that the full logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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
        kept: The positions to compute. It must include all that are not ignored; ``None`` computes all.
    """
    positions = len(target)
    if kept is not None:
        hidden, target = hidden.index_select(0, kept), target.index_select(0, kept)
    counted = target != options.ignore_index
    classes = target.masked_fill(~counted, 0)
    wants_gradients = torch.is_grad_enabled()
    loss = _HeadLoss.apply(hidden, weight, bias, classes, counted, options, wants_gradients)
    if options.reduction == "mean":
        # The division stays in the graph, where weighting reads it.
        loss = loss / (
            counted.sum() if options.class_weights is None else (options.class_weights[classes] * counted).sum()
        )
    elif options.reduction == "none" and kept is not None:
        loss = loss.new_zeros(positions).index_copy(0, kept, loss)
    return loss.to(options.loss_dtype)


class _HeadLoss(torch.autograd.Function):
    """The summed loss, or one loss a position.

    A sum's gradients are made in the forward pass, while each chunk's logits are at hand, which takes the same three
    matrix products as the plain loss. Otherwise backward computes the logits again: a position's incoming gradient is
    not known earlier, and fp16 gradients need the scaler's factor before they are rounded.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        classes: Tensor,
        counted: Tensor,
        options: LossOptions,
        wants_gradients: bool,
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, classes, counted)
        is_early = wants_gradients and options.reduction != "none" and options.matmul_dtype != torch.float16
        needs = ctx.needs_input_grad[:3] if is_early else (False, False, False)
        losses, gradients = _run_chunks(hidden, weight, bias, classes, counted, options, needs, None)
        ctx.gradients = gradients if is_early else None
        return losses if options.reduction == "none" else losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, classes, counted = ctx.saved_tensors
        # Handed over rather than kept, so that autograd can take the buffers as they are; a second backward recomputes.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            factors = torch.where(counted, incoming, 0)
            needs = ctx.needs_input_grad[:3]
            _, gradients = _run_chunks(hidden, weight, bias, classes, counted, ctx.options, needs, factors)
        else:
            factor = torch.where(counted.any(), incoming, 0)  # a mean over nothing sends infinity
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in gradients]
        inputs = (hidden, weight, bias)
        cast = [
            None if gradient is None else gradient.to(of.dtype) for gradient, of in zip(gradients, inputs, strict=True)
        ]
        return (*cast, None, None, None, None)


def _run_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    classes: Tensor,
    counted: Tensor,
    options: LossOptions,
    needs: tuple[bool, ...],
    factors: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each position's loss, and the gradients of ``(losses * factors).sum()`` for the inputs in ``needs``."""
    exact = torch.promote_types(options.matmul_dtype, torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, matrix = hidden.to(options.matmul_dtype), weight.to(options.matmul_dtype)
        offset = None if bias is None else bias.to(options.matmul_dtype)
        losses = hidden.new_empty(len(hidden), dtype=exact)
        hidden_gradient = torch.empty_like(hidden) if needs[0] else None
        weight_gradient: Tensor | None = None
        bias_gradient = hidden.new_zeros(len(weight), dtype=exact) if needs[2] else None
        # One buffer serves all chunks: on a CPU, fresh memory of this size costs as much as a pass over it.
        buffer = hidden.new_empty(min(options.chunk_tokens, len(hidden)), len(weight))
        for rows in _even_slices(len(hidden), options.chunk_tokens):
            logits = buffer[: rows.stop - rows.start]
            if offset is None:
                torch.mm(hidden[rows], matrix.T, out=logits)
            else:
                torch.addmm(offset, hidden[rows], matrix.T, out=logits)
            factor = counted[rows].to(exact) if factors is None else factors[rows].to(exact)
            losses[rows], slope = _loss_and_slope(logits, classes[rows], factor if any(needs) else None, options, exact)
            if slope is None:
                continue
            if bias_gradient is not None:
                bias_gradient += slope.sum(0, dtype=exact)
            if hidden_gradient is not None:
                torch.mm(slope, matrix, out=hidden_gradient[rows])
            if needs[1]:
                weight_gradient = _add_product(weight_gradient, slope.T, hidden[rows], exact)
        if needs[1] and weight_gradient is None:
            weight_gradient = torch.zeros_like(weight)
        return losses.masked_fill_(~counted, 0), [hidden_gradient, weight_gradient, bias_gradient]


def _loss_and_slope(
    logits: Tensor, classes: Tensor, factor: Tensor | None, options: LossOptions, exact: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """One chunk's losses and, given a ``factor`` a row, their gradient for the logits. Overwrites ``logits``."""
    raw = shaped = logits
    if options.pointwise:
        with torch.set_grad_enabled(factor is not None):
            raw = shaped = logits.detach().to(exact).requires_grad_(factor is not None)
            for operation in options.pointwise:
                shaped = operation(shaped)
    scores = shaped.detach().to(exact, copy=bool(options.pointwise))
    index = classes[:, None]
    smoothing, class_weights = options.label_smoothing, options.class_weights
    # The target puts `own` on the row's class and `spread` on every class.
    own = scores.new_full((len(scores),), 1 - smoothing)
    if class_weights is not None:
        own *= class_weights[classes]
    mass = own
    scores.sub_(scores.amax(1, keepdim=True))
    expected_score = own * scores.gather(1, index).squeeze(1)
    if smoothing:
        spread = scores.new_full(scores.shape[1:], smoothing / scores.shape[1])
        spread = spread if class_weights is None else spread * class_weights
        mass = own + spread.sum()
        expected_score += scores @ spread
    total = scores.exp_().sum(1)
    losses = mass * total.log() - expected_score
    if factor is None:
        return losses, None
    scores.mul_((factor * mass / total)[:, None]).scatter_add_(1, index, (-factor * own)[:, None])
    if smoothing:
        scores.addr_(factor, spread, alpha=-1)
    if options.pointwise:
        return losses, torch.autograd.grad(shaped, raw, scores)[0].to(logits.dtype)
    return losses, scores if scores.dtype == logits.dtype else logits.copy_(scores)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return torch.mm(left, right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(torch.mm(left, right))


def _even_slices(count: int, most: int) -> Iterator[slice]:
    """Slices of like size, since a short last one would cost a whole pass over the weights."""
    size = -(-count // -(-count // most)) if count else 1
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
