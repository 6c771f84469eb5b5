"""Represents logits, and what is computed from them, as expressions, because their rows are too wide to hold.

Such a term gives each token's row from that token's inputs alone, so it can be computed a few tokens at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_efficient.deferred.recipe import Held

Change = Callable[[Tensor], Tensor]


class Head(Protocol):
    """What a term needs of the layer that it came from."""

    def chunk_tokens(self, *, recomputes: bool) -> int:
        """How many rows to compute at once. ``recomputes``: backward will compute them again."""

    def cross_entropy(
        self,
        logits: "Linear",
        classes: Tensor,
        weight: Tensor | None = ...,
        reduction: str = ...,
        label_smoothing: float = ...,
    ) -> Tensor:
        """Compute ``F.cross_entropy`` in chunks. Ignored tokens have been removed already."""

    def note_read(self, use: str) -> None:
        """The step has needed all the logits at once."""


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Term(ABC):
    """An expression for a (tokens, ``width``) tensor that has not been computed. ``value`` computes it."""

    dtype: torch.dtype

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def heads(self) -> list[Head]: ...

    @abstractmethod
    def _changed(self, rows: Change, shared: Change, done: dict[int, Any]) -> Self: ...

    @abstractmethod
    def _value(self, done: dict[int, Tensor]) -> Any: ...

    def changed(self, rows: Change, shared: Change = _same) -> Self:
        """A copy with ``rows`` applied to its per-token tensors, and ``shared`` to the others, such as weights."""
        return self._changed(rows, shared, {})

    def tensors(self, *, with_shared: bool = True) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.changed(note, note if with_shared else _same)
        return found

    @property
    def requires_grad(self) -> bool:
        return self.dtype.is_floating_point and any(each.requires_grad for each in self.tensors())

    def __len__(self) -> int:
        return len(self.tensors(with_shared=False)[0])

    def detach(self) -> Self:
        return self.changed(Tensor.detach, Tensor.detach)

    def narrowed(self, columns: slice) -> "Term":
        return applied(lambda rows: rows[:, columns], (self,))

    def value(self) -> Any:
        return self._value({})

    def chunks(self, size: int) -> Iterator[Self]:
        for pieces in zip(*(rows.split(size) for rows in self.tensors(with_shared=False)), strict=True):
            yield self.changed(partial(next, iter(pieces)))


Rows = Tensor | Term


@dataclass(frozen=True, eq=False)
class Linear(Term):
    """A head's logits, ``pointwise(linear(hidden))``. The chunked cross-entropy has a fast path for this term."""

    head: Head
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    held: Held
    """Knows whether the head's weight is still what it was."""
    matmul_dtype: torch.dtype
    dtype: torch.dtype
    pointwise: tuple[Change, ...] = ()
    """Elementwise functions that follow the linear layer, such as a temperature or a soft cap."""

    @property
    def width(self) -> int:
        return len(self.weight)

    @property
    def heads(self) -> list[Head]:
        return [self.head]

    def narrowed(self, columns: slice) -> "Linear":
        return self.changed(_same, lambda shared: shared[columns])

    def _changed(self, rows: Change, shared: Change, done: dict[int, Any]) -> Self:
        hidden, weight, bias = rows(self.hidden), shared(self.weight), None if self.bias is None else shared(self.bias)
        return replace(self, hidden=hidden, weight=weight, bias=bias)

    def _value(self, done: dict[int, Tensor]) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            hidden, weight = self.hidden.to(self.matmul_dtype), self.weight.to(self.matmul_dtype)
            logits = F.linear(hidden, weight, None if self.bias is None else self.bias.to(self.matmul_dtype))
            logits = logits.to(self.dtype)
            for operation in self.pointwise:
                logits = operation(logits)
            return logits


@dataclass(frozen=True, eq=False)
class Applied(Term):
    """The result of ``function`` on other terms and on tensors. A tensor with two axes has a row for each token."""

    function: Callable[..., Any]
    operands: tuple[Rows, ...]
    dtype: torch.dtype
    columns: int
    is_log_softmax: bool = False

    @property
    def width(self) -> int:
        return self.columns

    @property
    def heads(self) -> list[Head]:
        return list(dict.fromkeys(head for each in self.operands if isinstance(each, Term) for head in each.heads))

    def _changed(self, rows: Change, shared: Change, done: dict[int, Any]) -> Self:
        for each in self.operands:  # once each, so that a term which is used twice is still computed once
            if id(each) not in done:
                is_term = isinstance(each, Term)
                done[id(each)] = each._changed(rows, shared, done) if is_term else (shared, rows)[each.ndim == 2](each)  # type: ignore[union-attr, arg-type]
        return replace(self, operands=tuple(done[id(each)] for each in self.operands))

    def _value(self, done: dict[int, Tensor]) -> Any:
        for each in self.operands:
            if id(each) not in done:
                done[id(each)] = each._value(done) if isinstance(each, Term) else each
        return self.function(*(done[id(each)] for each in self.operands))


def applied(function: Callable[..., Any], operands: tuple[Rows, ...], *, is_log_softmax: bool = False) -> Applied:
    """Make an ``Applied`` under the current autocast. A call on zero tokens finds its dtype and width, or its error."""
    like = next(each for each in operands if isinstance(each, Term)).tensors()[0]
    kind = like.device.type
    function = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))(function)
    with torch.no_grad():
        empty = (
            like.new_empty(0, each.width, dtype=each.dtype)
            if isinstance(each, Term)
            else each[:0]
            if each.ndim == 2
            else each
            for each in operands
        )
        result = function(*empty)
    result = result if isinstance(result, Tensor) else result[0]
    term = Applied(function, operands, result.dtype, result.shape[1] if result.ndim == 2 else 1, is_log_softmax)
    return term if torch.is_grad_enabled() and result.is_floating_point() else term.detach()


def require_current(term: Term) -> None:
    """Raises if the weight of a head has changed since the head was called."""
    if isinstance(term, Linear):
        term.held.get()
    for each in term.operands if isinstance(term, Applied) else ():
        if isinstance(each, Term):
            require_current(each)


def in_chunks(term: Applied) -> Any:
    """Compute, a chunk of tokens at a time, a term that has few values for each token. Backward recomputes each."""
    require_current(term)
    recomputes = torch.is_grad_enabled() and term.requires_grad
    size = min(head.chunk_tokens(recomputes=recomputes) for head in term.heads)
    parts = [
        # As arguments, the tensors are checked for changes in place.
        checkpoint(lambda *_, own=chunk: own.value(), *chunk.tensors(), use_reentrant=False, preserve_rng_state=False)
        if recomputes
        else chunk.value()
        for chunk in term.chunks(max(1, size // 2))  # autograd keeps several tensors a chunk
    ]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return type(parts[0])([torch.cat(each) for each in zip(*parts, strict=True)])
