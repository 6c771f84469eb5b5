"""The rules for losses, and for picking a label's value out of each token's classes.

A loss that ignores the padding gives a plain tensor. One on logits that are not computed yet runs in chunks.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.aside import sent
from lit_efficient.deferred.by_token import Tokens, elementwise
from lit_efficient.deferred.recipe import stale
from lit_efficient.deferred.tensor import Deferred, call_of, rule, selected, spellings
from lit_efficient.deferred.terms import Applied, Linear, Rows, Term, applied, in_chunks, require_current

_REDUCTIONS = ("none", "sum", "mean")


def _is_usual(options: dict[str, Any]) -> bool:
    return options.get("size_average") is None and options.get("reduce") is None


@rule([F.cross_entropy, F.nll_loss])
def _class_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Compute the loss on the tokens whose labels count. If one of those is padding, the whole tensor is needed."""
    (scores, target), weights, reduction = args, kwargs["weight"], kwargs["reduction"]
    if type(scores) is not Deferred or scores.tokens[1] != 1 - scores.ndim or reduction not in _REDUCTIONS:
        return None
    if not _is_usual(kwargs) or not (weights is None or (tree.is_plain(weights) and not weights.requires_grad)):
        return None
    if target.is_floating_point():
        return _soft_loss(func, scores, target, kwargs) if target.shape == scores.shape else None
    index = scores.tokens[0]
    if type(target) is not Tensor or target.dtype != torch.int64 or target.shape != scores.shape[:1] + scores.shape[2:]:
        return None
    rows = scores.rows()
    logits = _before_log_softmax(rows) if func is F.nll_loss else rows if isinstance(rows, Linear) else None
    # This is the loss's only wait for the device, so the check of the head's weight shares the transfer.
    is_stale = logits is not None and logits.held.is_stale()
    is_stale = is_stale[None] if isinstance(is_stale, Tensor) else target.new_full((1,), is_stale)
    read = torch.cat([target.flatten(), is_stale]).cpu().numpy()
    if read[-1]:
        raise stale("ChunkedLoss")
    labels, rows_at = read[:-1], index.rows.ravel()
    counted = np.flatnonzero(labels != kwargs["ignore_index"])
    if (rows_at[counted] < 0).any() or (labels[counted] < 0).any() or (labels[counted] >= scores.shape[1]).any():
        return None
    chosen = sent(np.stack([np.searchsorted(index.known, counted), labels[counted], counted]), np.int64, index.device)
    rows = rows if len(counted) == len(index.known) else selected(rows, chosen[0])
    options = {name: each for name, each in kwargs.items() if name in ("weight", "reduction", "label_smoothing")}
    loss = _of_rows(func, rows, chosen[1], options)
    return (
        loss.new_zeros(labels.size).index_copy(0, chosen[2], loss).view(target.shape) if reduction == "none" else loss
    )


def _of_rows(func: Any, rows: Rows, classes: Tensor, options: dict[str, Any]) -> Tensor:
    if isinstance(rows, Tensor):
        return func(rows, classes, **options)
    logits = _before_log_softmax(rows) if func is F.nll_loss else rows
    if isinstance(logits, Linear) and 0 <= options.get("label_smoothing", 0) <= 1:
        loss = logits.head.cross_entropy(logits, classes, **options)
        return loss if torch.is_autocast_enabled(classes.device.type) else loss.to(rows.dtype)
    each = options | {"reduction": "none"}
    losses = in_chunks(applied(lambda scores, own: func(scores, own[:, 0], **each), (rows, classes[:, None])))
    if options["reduction"] != "mean":
        return losses if options["reduction"] == "none" else losses.sum()
    return losses.mean() if options["weight"] is None else losses.sum() / options["weight"][classes].sum()


def _soft_loss(func: Any, scores: Deferred, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """The loss for a target that gives a probability for each class."""
    if not (tokens := Tokens([scores, target])).is_valid:
        return None
    each, rows = options | {"reduction": "none"}, (tokens.rows_of(scores), tokens.rows_of(target))
    if rows[1].ndim == 1 if isinstance(rows[1], Tensor) else False:
        return None
    is_lazy = any(isinstance(own, Term) for own in rows)
    losses = in_chunks(applied(lambda *both: func(*both, **each), rows)) if is_lazy else func(*rows, **each)
    losses = tokens.result(losses, call_of(func, (scores, target), each, tokens.index.device), keepdim=False)
    return losses if options["reduction"] == "none" else getattr(losses, options["reduction"])()


@rule([F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits])
def _elementwise_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    reduction = kwargs["reduction"]
    if not _is_usual(kwargs) or args[0].shape != args[1].shape or len(tree.found_in((args, kwargs))) > 2:
        return None
    if reduction == "none":
        return elementwise(func, args, kwargs)
    is_divergence = func is F.kl_div and reduction in (*_REDUCTIONS, "batchmean")
    losses = elementwise(func, args, kwargs | {"reduction": "none"}, is_kept=False) if is_divergence else None
    if losses is None:
        return None
    return (
        losses.sum()
        if reduction == "sum"
        else losses.sum() / (len(losses) if reduction == "batchmean" else losses.numel())
    )


@rule(spellings("gather"))
def _gathered(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    scores, dim, columns = given["input"], given["dim"], given["index"]
    if type(scores) is not Deferred or given.get("sparse_grad") or columns.ndim != scores.ndim:
        return None
    if (axis := scores.tokens[1]) is None or dim not in (axis, axis + scores.ndim):
        return None
    wanted = tuple(slice(None if at == axis + scores.ndim else size) for at, size in enumerate(columns.shape))
    scores = scores[wanted]  # the index may have fewer tokens
    if type(scores) is not Deferred:
        return torch.gather(scores, dim, columns)
    tokens = Tokens([scores, columns])
    if not tokens.is_valid or any(scores.shape[at] != columns.shape[at] for at in range(-scores.ndim, 0) if at != axis):
        return None
    rows, own = tokens.rows_of(scores), tokens.rows_of(columns)
    if not isinstance(own, Tensor) or own.ndim != 2:
        return None
    logits = _before_log_softmax(rows)
    if logits is not None and own.shape[1] == 1:
        require_current(logits)
        picked = logits.head.cross_entropy(logits, own[:, 0], reduction="none").neg().to(rows.dtype)
    elif isinstance(rows, Tensor):
        picked = rows.gather(1, own)
    else:
        picked = in_chunks(applied(lambda values, at: values.gather(1, at), (rows, own)))
    return tokens.result(picked, call_of(torch.gather, (scores, dim, columns), {}, tokens.index.device))


def _before_log_softmax(rows: Rows) -> Linear | None:
    is_found = isinstance(rows, Applied) and rows.is_log_softmax and isinstance(rows.operands[0], Linear)
    return rows.operands[0] if is_found else None  # type: ignore[union-attr]
