"""This module reads what a loss is averaged over from the top of its autograd graph.

The graph already holds each mean's count and each division's divisor, so this needs no knowledge of the model.
``read_loss`` lists every candidate, for a check to choose from. ``weight_in_graph`` answers only where the graph leaves
no choice, and so needs no check.
"""

import math
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lit_efficient.compat import private
from lit_efficient.core.devices import Number, as_number, choose
from lit_efficient.techniques.batching.graphs import Edge, compares_rows, edges_below, kind_of, shape_of, top_of

COMPILED = "compiled"

_MEAN, _SUM = 1, 2  # at::Reduction
_SCALING = {"Div", "Mul"}
_PASSING = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Where"}
_PASSING |= {"Pre"}  # DeepSpeed's PreBackwardFunctionForModule, which passes the loss on
_MOST_DENOMINATORS = _MOST_TERMS = 8


class Weight(NamedTuple):
    """A weight is what a batch's loss is averaged over. Two compare only if their forms and units are equal, or 0."""

    count: Number  # type: ignore[assignment]
    form: int = 0
    """A code for the loss's factors, and for the proportions between the counts of its terms."""
    unit: int = 0
    """A code for what is counted, such as labels of so many classes."""
    may_be_constant: bool = False
    """True for a divisor that has yet to show that it grows with the batch."""


@dataclass
class LossReading:
    """This describes the scalar arithmetic at the end of a loss."""

    denominators: list[Number] = field(default_factory=list)
    """Counts and divisors, the outermost and leftmost first. Constants are among them."""
    terms: int = 0
    """The reductions, or unknown operations, that the loss is put together from."""
    has_sum: bool = False
    is_compiled: bool = False
    """Part of the arithmetic is hidden in compiled code. Trials run that code eagerly, and so would see more."""

    @property
    def form(self) -> Hashable:
        """A key that changes when the loss gains or loses a term."""
        return COMPILED if self.is_compiled else (min(self.terms, _MOST_TERMS), len(self.denominators))


def read_loss(loss: Tensor) -> LossReading:
    """Read ``loss`` before its backward, which frees what the graph saved."""
    reading = LossReading()
    for node, is_term in _arithmetic(top_of(loss)):
        kind, denominator = kind_of(node), _denominator(node)
        if denominator is not None and len(reading.denominators) < _MOST_DENOMINATORS:
            reading.denominators.append(_number(denominator))
        if is_term:
            reading.terms += 1
            reading.is_compiled |= kind == "CompiledFunction"
            reading.has_sum |= _is_sum(node)
    return reading


def silence_if_empty(loss: Tensor, count: Number) -> None:
    """Keep the 0/0 of a batch without labels out of the gradients. A count on an accelerator is not read."""
    if not isinstance(count, Tensor) and count:
        return
    is_empty = torch.as_tensor(count, device=loss.device) == 0

    def silence(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else torch.where(is_empty, 0.0, each) for each in gradients)

    for node, _ in _arithmetic(top_of(loss)):
        if kind_of(node) in _SCALING:
            node.register_hook(silence)


def unless_clamped(count: Number, loss: Tensor) -> Number:
    """Return ``count``, but 0 for a loss of 0 / 1, since ``count.clamp(min=1)`` often guards a batch without labels."""
    return choose((count == 1) & (as_number(loss) == 0), 0.0, count)


class _Term(NamedTuple):
    """A term is one mean in a loss: the ``size`` that it averages over, and the ``factor`` that it is multiplied by."""

    size: Number
    factor: float
    unit: Hashable
    may_be_constant: bool


def weight_in_graph(loss: Tensor, rows: int | None) -> Weight | None:
    """Read the batch's weight from a loss made of means, none over pairs of its ``rows``. Any other gives ``None``.

    One batch cannot show whether a factor is a constant, or whether two terms count alike. Those go into the form, so
    that batches are weighted against each other only where they are the same.
    """
    if (top := top_of(loss)) is None or (terms := _terms(top, 1.0, rows)) is None:
        return None
    if not terms:  # a stand-in, such as `0 * logits.sum()` where there are no labels
        return Weight(0.0)
    if len(terms) > _MOST_TERMS or compares_rows(top, rows):
        return None
    first, shares = terms[0], [1.0]
    if len(terms) > 1:
        sizes = [float(term.size) for term in terms]
        if not sizes[0]:
            return None if any(sizes) else Weight(0.0)
        shares = [size / sizes[0] for size in sizes]
    form = [f"{term.factor:.5g} {share:.5g}" for term, share in zip(terms, shares, strict=True)]
    # A mean times the number of its entries is a sum.
    may_be_sum = any(term.factor > 1 and term.factor in (rows, _on_host(term.size)) for term in terms)
    is_doubtful = may_be_sum or any(term.may_be_constant for term in terms)
    count = first.size if first.unit is not None else unless_clamped(first.size, loss)
    return Weight(count, _code(form), 0 if first.unit is None else _code(first.unit), is_doubtful)


def _terms(edge: Edge, factor: float, rows: int | None) -> list[_Term] | None:
    node, kind, below = edge[0], kind_of(edge[0]), edges_below(edge[0])
    if math.prod(shape_of(edge)) != 1:
        return None
    if kind == "AccumulateGrad":
        return []
    if kind in _SCALING:
        return _scaled_terms(node, factor, rows)
    if kind in _PASSING or (kind in ("Mean", "Sum") and not shape_of(below[0])):
        alpha = private.saved(node, "alpha")
        found = [_terms(each, factor, rows) for each in below] if alpha in (None, 1) else [None]
        return None if None in found else [term for terms in found for term in terms or ()]
    if (count := _denominator(node)) is None:
        return None
    if kind.startswith("NllLoss"):
        return [_Term(_number(count), factor, ("classes", shape_of(below[0])[1:2]), may_be_constant=False)]
    if kind_of(below[0][0]) == "Stack" and count != rows:  # several losses, each with a denominator of its own
        return None
    return [_Term(float(count), factor, kind, may_be_constant=rows is None or bool(count % rows))]


def _scaled_terms(node: Node, factor: float, rows: int | None) -> list[_Term] | None:
    below, is_first = edges_below(node), node.next_functions[0][0] is not None
    divides = kind_of(node) == "Div"
    if len(below) > 1 or (divides and not is_first):
        return None  # a learned factor, or a ratio of two sums
    operand = private.saved(node, "other" if is_first else "self")
    sources = [each for each, is_term in _arithmetic(below[0]) if is_term or kind_of(each) == "Div"] * divides
    if sources and all(map(_is_our_loss, sources)):
        return [_Term(_number(operand), factor, None, may_be_constant=False)]
    if sources and all(_is_sum(each) or _is_our_loss(each) for each in sources):
        count = _number(operand)
        if not isinstance(operand, Tensor) or operand.is_floating_point():
            if not math.isfinite(count := float(count)) or count < 0 or abs(count - round(count)) > 1e-3:
                return None
            count = float(round(count))
        return [_Term(count, factor, None, may_be_constant=_on_host(count) != rows)]
    value = float(_number(operand))
    if not value:
        return None if divides else []
    return _terms(below[0], factor / value if divides else factor * value, rows)


def _arithmetic(top: Edge | None) -> list[tuple[Node, bool]]:
    """List the nodes from ``top`` down to the loss's terms, each with whether it is a term."""
    found: dict[Node, bool] = {}
    pending = [] if top is None else [top]
    while pending:
        node = pending.pop()[0]
        kind, below = kind_of(node), edges_below(node)
        if node in found or kind == "AccumulateGrad":
            continue
        is_of_scalars = kind == "Stack" or (kind in ("Sum", "Mean") and kind_of(below[0][0]) == "Stack")
        found[node] = not (kind in _SCALING or kind in _PASSING or is_of_scalars)
        pending += () if found[node] else reversed(below)
    return list(found.items())


def _denominator(node: Node) -> Number | None:
    kind = kind_of(node)
    if kind == "Div":
        if node.next_functions[1:] and node.next_functions[1][0] is not None:
            return None  # a learned divisor is no count
        divisor = private.saved(node, "other")
        return divisor if not isinstance(divisor, Tensor) or divisor.numel() == 1 else None
    if kind != "Mean" and private.saved(node, "reduction") != _MEAN:
        return None
    if kind.startswith("NllLoss"):
        return private.saved(node, "total_weight")
    is_by_row = kind.startswith(("MultiMargin", "MultilabelMargin"))
    return math.prod(shape_of(edges_below(node)[0])[: 1 if is_by_row else None])


def _is_sum(node: Node) -> bool:
    return kind_of(node) == "Sum" or private.saved(node, "reduction") == _SUM


def _is_our_loss(node: Node) -> bool:
    """Whether the node is this library's own, such as the chunked loss, which sums before it divides by its labels."""
    return getattr(private.function_of(node), "__module__", "").startswith("lit_efficient.")


def _number(value: Number) -> Number:
    with private.without_dispatch_modes():  # they would turn a saved Python number back into one
        return as_number(value)


def _on_host(count: Number) -> float | None:
    return None if isinstance(count, Tensor) else count


def _code(value: object) -> int:
    """Return a positive number that stands for ``value`` on every rank, which ``hash`` would not."""
    return 1 + zlib.crc32(repr(value).encode())
