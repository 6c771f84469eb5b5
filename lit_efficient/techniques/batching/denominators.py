"""Reads what a loss is averaged over from the top of its autograd graph.

The graph already holds each mean's count and each division's divisor, so this needs no knowledge of the model, costs
nothing for the model's other operations, and does not read any value from the device.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from lit_efficient.core import private
from lit_efficient.core.devices import Number, as_number

COMPILED = "compiled"

_MEAN = 1  # at::Reduction::Mean
_SCALING = {"Div", "Mul"}
_PASSING = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Where", "Stack"}
_PASSING |= {"Pre"}  # DeepSpeed's PreBackwardFunctionForModule, which passes the loss on
_MOST_DENOMINATORS = 8


@dataclass
class LossReading:
    """The scalar arithmetic at the end of a loss."""

    denominators: list[Number] = field(default_factory=list)
    """Counts and divisors, the outermost and leftmost first. Constants are among them."""
    terms: int = 0
    """The reductions, or unknown operations, that the loss is put together from."""
    has_sum: bool = False
    is_compiled: bool = False
    """Part of the arithmetic is hidden in compiled code. Trials run that code eagerly, and so would see more."""
    scalings: list[Node] = field(default_factory=list)

    @property
    def form(self) -> Hashable:
        """Changes when the loss gains or loses a term."""
        return COMPILED if self.is_compiled else (min(self.terms, _MOST_DENOMINATORS), len(self.denominators))

    def silence_if_zero(self, weight: Tensor) -> None:
        """Keep the 0/0 of a micro-batch without labels out of the gradients, without reading ``weight``."""

        def silence(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
            return tuple(None if each is None else torch.where(weight == 0, 0.0, each) for each in gradients)

        for node in self.scalings:
            node.register_hook(silence)


def read_loss(loss: Tensor) -> LossReading:
    """Read ``loss`` before its backward, which frees what the graph saved."""
    reading = LossReading()
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        kind = _kind(node)
        inputs = [source for source, _ in node.next_functions]
        denominator = _denominator(node, kind, inputs)
        if denominator is not None and len(reading.denominators) < _MOST_DENOMINATORS:
            with private.without_dispatch_modes():  # they would turn a saved Python number back into one
                reading.denominators.append(as_number(denominator))
        if kind in _SCALING:
            reading.scalings.append(node)
        if kind in _SCALING or kind in _PASSING or (kind in ("Sum", "Mean") and _kind(inputs[0]) == "Stack"):
            pending += reversed(inputs)
        elif kind != "AccumulateGrad":
            reading.terms += 1
            reading.is_compiled |= kind == "CompiledFunction"
            reading.has_sum |= kind == "Sum" or (denominator is None and private.saved(node, "reduction") is not None)
    return reading


def are_proportional(calls: list[list[Number]]) -> bool:
    """Whether each denominator of these calls is a constant or a fixed multiple of the first, which is the weight."""
    counted = [numbers for numbers in ([float(each) for each in call] for call in calls) if numbers[0] > 0]
    if len(counted) < 2 or len(set(map(len, counted))) > 1:
        return True  # a new form of the loss is checked by itself
    weights, *columns = np.array(counted).T
    for column in columns:
        is_clamped = ((column <= 1) & (weights > 1)).any()  # a count of 0 or 1, which are not told apart
        if is_clamped or not any(np.allclose(each, each[0], rtol=1e-5, atol=0) for each in (column, column / weights)):
            return False
    return True


def _kind(node: Node | None) -> str:
    return "" if node is None else node.name().rpartition("::")[2].partition("Backward")[0]


def _denominator(node: Node, kind: str, inputs: list[Node | None]) -> Number | None:
    if kind == "Mean":
        return math.prod(private.saved(node, "self_sym_sizes"))
    if kind == "Div":
        if len(inputs) > 1 and inputs[1] is not None:
            return None  # a learned divisor is no count
        divisor = private.saved(node, "other")
        return divisor if not isinstance(divisor, Tensor) or divisor.numel() == 1 else None
    if private.saved(node, "reduction") != _MEAN:
        return None
    if kind.startswith("NllLoss"):
        return private.saved(node, "total_weight")
    prediction = private.saved(node, "self")
    return None if prediction is None else prediction.numel()
