"""What a lazy tensor stands for: a recipe that gives each position's classes from that position's inputs alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.techniques.loss.chunked_cross_entropy import Pointwise

Change = Callable[[Tensor], Tensor]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _noted(found: list[Tensor], tensor: Tensor) -> Tensor:
    found.append(tensor)
    return tensor


class Term(ABC):
    """Its ``rows`` are tensors with an entry for each position, and features or classes on ``class_axis``."""

    class_axis: int
    dtype: torch.dtype

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def _changed(self, rows: Change, shared: Change, class_axis: int, done: dict[int, Any]) -> Self: ...

    @abstractmethod
    def _value(self, done: dict[int, Tensor]) -> Tensor: ...

    def changed(self, rows: Change, shared: Change = _same, class_axis: int | None = None) -> Self:
        """With other tensors in the place of those that have rows, and of those that all rows share."""
        return self._changed(rows, shared, self.class_axis if class_axis is None else class_axis, {})

    @property
    def has_softmax(self) -> bool:
        return False

    @property
    def has_classes_last(self) -> bool:
        return self.class_axis == len(self.shape) - 1

    @property
    def positions(self) -> torch.Size:
        return self.shape[: self.class_axis] + self.shape[self.class_axis + 1 :]

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.changed(partial(_noted, found), partial(_noted, found))
        return found

    @property
    def rows(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.changed(partial(_noted, found))
        return found

    def as_rows(self) -> Self:
        """Shaped (positions, classes)."""
        axis = self.class_axis
        return self.changed(lambda rows: rows.movedim(axis, -1).reshape(-1, rows.shape[axis]), class_axis=1)

    def chunks(self, size: int) -> Iterator[Self]:
        """Of one that is shaped as rows."""
        for pieces in zip(*(rows.split(size) for rows in self.rows), strict=True):
            yield self._with_rows(iter(pieces))

    def _with_rows(self, rows: Iterator[Tensor]) -> Self:
        return self.changed(lambda _: next(rows))

    def detached(self, *, track: bool = False) -> Self:
        """Cut off from the model's graph; ``track`` starts a new one for the tensors that needed gradients."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_(track and tensor.requires_grad)

        return self.changed(cut, cut)

    def value(self) -> Any:
        """With the classes last."""
        return self._value({})

    def compute(self) -> Tensor:
        return self.value().movedim(-1, self.class_axis)

    def gradients(self, output: Tensor, incoming: Tensor | None = None) -> list[Tensor | None]:
        """Of ``output``, for each of ``tensors``; ``None`` for those that need none."""
        tracked = [tensor for tensor in self.tensors if tensor.requires_grad]
        found = iter(torch.autograd.grad(output, tracked, incoming, allow_unused=True))
        return [next(found) if tensor.requires_grad else None for tensor in self.tensors]


@dataclass(frozen=True, eq=False)
class Formula(Term):
    """``pointwise(linear(hidden))``, which the chunked cross-entropy has its own kernel for."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    matmul_dtype: torch.dtype
    dtype: torch.dtype
    class_axis: int
    pointwise: tuple[Pointwise, ...] = ()

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden.shape)
        sizes[self.class_axis] = len(self.weight)
        return torch.Size(sizes)

    def _changed(self, rows: Change, shared: Change, class_axis: int, done: dict[int, Any]) -> Self:
        hidden, weight, bias = rows(self.hidden), shared(self.weight), None if self.bias is None else shared(self.bias)
        return replace(self, hidden=hidden, weight=weight, bias=bias, class_axis=class_axis)

    def _value(self, done: dict[int, Tensor]) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            hidden, weight = self.hidden.to(self.matmul_dtype), self.weight.to(self.matmul_dtype)
            bias = None if self.bias is None else self.bias.to(self.matmul_dtype)
            logits = F.linear(hidden.movedim(self.class_axis, -1), weight, bias).to(self.dtype)
            for operation in self.pointwise:
                logits = operation(logits)
            return logits


@dataclass(frozen=True, eq=False)
class Given(Term):
    """A real tensor with a value for each position, or for each of its classes."""

    tensor: Tensor
    class_axis: int

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    def _changed(self, rows: Change, shared: Change, class_axis: int, done: dict[int, Any]) -> Self:
        return replace(self, tensor=rows(self.tensor), class_axis=class_axis)

    def _value(self, done: dict[int, Tensor]) -> Tensor:
        return self.tensor.movedim(self.class_axis, -1)


@dataclass(frozen=True, eq=False)
class Applied(Term):
    """``function`` of terms that have their classes last, and of tensors that all rows share."""

    function: Callable[..., Any]
    operands: tuple[Term | Tensor, ...]
    dtype: torch.dtype
    class_axis: int
    classes: int
    normalizes: str | None = None
    """``"softmax"`` or ``"log_softmax"``, if the function is that."""

    @property
    def shape(self) -> torch.Size:
        sizes = list(next(each for each in self.operands if isinstance(each, Term)).shape)
        sizes[self.class_axis] = self.classes
        return torch.Size(sizes)

    @property
    def has_softmax(self) -> bool:
        return bool(self.normalizes) or any(each.has_softmax for each in self.operands if isinstance(each, Term))

    def _changed(self, rows: Change, shared: Change, class_axis: int, done: dict[int, Any]) -> Self:
        for each in self.operands:  # once each, so that a term which is used twice is still computed once
            if id(each) not in done:
                done[id(each)] = (
                    each._changed(rows, shared, class_axis, done) if isinstance(each, Term) else shared(each)
                )
        return replace(self, operands=tuple(done[id(each)] for each in self.operands), class_axis=class_axis)

    def _value(self, done: dict[int, Tensor]) -> Tensor:
        for each in self.operands:
            if id(each) not in done:
                done[id(each)] = each._value(done) if isinstance(each, Term) else each
        return self.function(*(done[id(each)] for each in self.operands))
