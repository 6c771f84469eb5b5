"""The operations that sum the classes of lazy logits away, or pick among them, a few positions at a time."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_efficient.core import workspace
from lit_efficient.techniques.loss.staying_lazy import applied, elementwise, is_class_axis, operands_in, spellings
from lit_efficient.techniques.loss.terms import Applied, Formula, Given, Term

_SUMS, _MEANS, _GATHERS, _TOP = spellings("sum"), spellings("mean"), spellings("gather"), spellings("topk")
_INDICES = spellings("argmax", "argmin")
RANKINGS = _INDICES | _TOP | spellings("max", "min", "amax", "amin")
"""These serve a metric, and so do not show that the head feeds the loss."""
_ALONG_CLASSES = RANKINGS | spellings("logsumexp")
_NO_CLASS = -(2**62)


class Head(Protocol):
    """What lazy logits need of the layer that they came from."""

    chunk_tokens: int
    reached_loss: bool

    def loss(self, logits: Formula, target: Tensor, **options: Any) -> Tensor | None:
        """The cross-entropy, or ``None`` if it has to be computed another way."""

    def note_computed(self, use: str) -> None: ...


def reduced(head: Head, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """``func(*args, **kwargs)``, in which terms stand for the lazy tensors. ``None`` if it needs them in full."""
    if not args or "out" in kwargs or kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return None
    if func is F.kl_div:
        return _divergence(head, args, kwargs)
    term, args = args[0], args[1:]
    if not isinstance(term, Term):
        return None
    if func in (F.cross_entropy, F.nll_loss):
        return _class_loss(head, func, term, args[0], kwargs)
    if any(isinstance(each, Term) for each in operands_in((args, kwargs)).values()):
        return None
    if func in _GATHERS:
        return _gathered(head, term, *args, **kwargs)
    if func is Tensor.__getitem__:
        return _indexed(head, term, args[0])
    # A sum of anything but probabilities is more likely a regression's, which would gain nothing.
    is_sum = func in _SUMS | _MEANS and term.has_softmax
    if is_sum and not args and not kwargs:
        return (Tensor.sum if func in _SUMS else Tensor.mean)(_along_classes(head, func, term, (term.class_axis,), {}))
    return _along_classes(head, func, term, args, kwargs) if is_sum or func in _ALONG_CLASSES else None


def _along_classes(head: Head, func: Any, term: Term, args: Any, kwargs: dict[str, Any]) -> Any:
    at = int(func in _TOP)
    if len(args) > at:
        dim, args = args[at], (*args[:at], -1, *args[at + 1 :])
    else:
        dim, kwargs = kwargs.get("dim", -1 if at else None), kwargs | {"dim": -1}
    if not is_class_axis(term, dim):
        return None
    with torch.set_grad_enabled(torch.is_grad_enabled() and func not in _INDICES):
        return _in_chunks(head, lambda rows: func(rows, *args, **kwargs), term)


def _gathered(head: Head, term: Term, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
    if not is_class_axis(term, dim) or index.ndim != len(term.shape) or sparse_grad:
        return None
    positions = tuple(slice(None if axis == term.class_axis else size) for axis, size in enumerate(index.shape))
    term = term.changed(lambda rows: rows[positions])  # the index may have fewer
    if term.positions != Given(index, term.class_axis).positions:
        return None
    if (logits := _before_log_softmax(term)) is not None and index.shape[dim] == 1:
        options = {"reduction": "none", "ignore_index": _NO_CLASS, "label_smoothing": 0.0}
        if (losses := head.loss(logits.as_rows(), index.reshape(-1), **options)) is not None:
            return losses.neg().view(index.shape).to(term.dtype)
    return _in_chunks(head, lambda rows, index: rows.gather(-1, index), term, Given(index, term.class_axis))


def _indexed(head: Head, term: Term, index: Any) -> Tensor | None:
    """As in ``log_probs[torch.arange(len(labels)), labels]``."""
    if not (isinstance(index, tuple) and len(index) == len(term.shape) > 1 and term.has_classes_last):
        return None
    if not all(type(each) is Tensor and each.dtype == torch.int64 and each.ndim for each in index):
        return None
    *positions, classes = torch.broadcast_tensors(*(each.to(term.rows[0].device) for each in index))
    chosen = term.changed(lambda rows: rows[tuple(positions)], class_axis=classes.ndim)
    picked = _gathered(head, chosen, -1, torch.where(classes < 0, classes + term.shape[-1], classes).unsqueeze(-1))
    return None if picked is None else picked.squeeze(-1)


def _class_loss(head: Head, func: Any, term: Term, target: Term | Tensor, options: dict[str, Any]) -> Tensor | None:
    reduction, class_weights = options["reduction"], options.get("weight")
    logits = _before_log_softmax(term) if func is F.nll_loss else term
    has_indices = isinstance(target, Tensor) and not target.is_floating_point()
    if isinstance(logits, Formula) and isinstance(target, Tensor) and has_indices:
        loss = head.loss(logits, target, **{"label_smoothing": 0.0} | options)
        is_widened = func is F.cross_entropy or torch.is_autocast_enabled(target.device.type)
        return loss if loss is None or is_widened else loss.to(term.dtype)
    if term.class_axis != 1 or target.shape != (term.positions if has_indices else term.shape):
        return None
    if reduction not in ("mean", "sum", "none") or (isinstance(target, Term) and target.class_axis != 1):
        return None
    each = options | {"reduction": "none"}
    if isinstance(target, Tensor) and has_indices:
        losses = _in_chunks(head, lambda rows, to: func(rows, to[:, 0], **each), term, Given(target.unsqueeze(1), 1))
        if reduction == "mean":
            counted = target != options["ignore_index"]
            shares = counted if class_weights is None else class_weights[target * counted] * counted
            return losses.sum() / shares.sum()
    else:
        wanted = target if isinstance(target, Term) else Given(target, 1)
        losses = _in_chunks(head, lambda rows, to: func(rows, to, **each), term, wanted)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _divergence(head: Head, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    reduction = kwargs["reduction"]
    if reduction not in ("sum", "batchmean", "mean"):
        return None
    if (term := elementwise(F.kl_div, args, kwargs | {"reduction": "none"}, copies=False)) is None:
        return None
    total = _in_chunks(head, lambda rows: rows.sum(-1), term).sum()
    return total if reduction == "sum" else total / (term.shape[0] if reduction == "batchmean" else term.shape.numel())


def _before_log_softmax(term: Term) -> Formula | None:
    is_found = isinstance(term, Applied) and term.normalizes == "log_softmax" and isinstance(term.operands[0], Formula)
    return term.operands[0] if is_found else None  # type: ignore[attr-defined]


def _in_chunks(head: Head, function: Callable[..., Any], *operands: Term) -> Any:
    """``function`` of the terms as (positions, classes). Backward computes each chunk again."""
    term, whole = operands[0], applied(function, operands)
    count, size = term.positions.numel(), max(1, head.chunk_tokens // 2)  # autograd keeps several tensors a chunk
    if (listener := workspace.current().listener) is not None:
        listener.expect_chunk(min(count, size), size, whole.classes)
    parts = [_recomputed(chunk) for chunk in whole.as_rows().chunks(size)]

    def joined(pieces: Any) -> Tensor:
        rows = torch.cat(list(pieces))
        shaped = rows.view(term.positions + rows.shape[1:])
        return shaped.movedim(-1, term.class_axis) if rows.ndim > 1 else shaped

    return (
        joined(parts) if isinstance(parts[0], Tensor) else type(parts[0])(list(map(joined, zip(*parts, strict=True))))
    )


def _recomputed(chunk: Applied) -> Any:
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in chunk.tensors)):
        return chunk.value()
    # As arguments, the tensors are checked for changes in place.
    return checkpoint(lambda *_: chunk.value(), *chunk.tensors, use_reentrant=False, preserve_rng_state=False)
