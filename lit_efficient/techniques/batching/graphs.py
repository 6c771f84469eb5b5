"""This module walks the last few nodes of a loss's autograd graph, and finds rows that are compared there."""

from collections import deque

from torch import Tensor
from torch.autograd.graph import Node

from lit_efficient.compat import private

Edge = tuple[Node, int]
"""A tensor in the graph: the node that made it, and its place among that node's results."""

_DISTANCES = {"Cdist", "Pdist", "EuclideanDist"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution", "Embedding", "EmbeddingBag", "Index", "IndexSelect"}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Maximum", "Minimum", "Expand"}
_NODES_OF_A_LOSS, _NODES_OF_A_WEIGHT = 48, 12


def kind_of(node: Node) -> str:
    return node.name().rpartition("::")[2].partition("Backward")[0]


def edges_below(node: Node) -> list[Edge]:
    return [(source, output) for source, output in node.next_functions if source is not None]


def shape_of(edge: Edge) -> tuple[int, ...]:
    return private.result_shape(*edge)


def top_of(loss: Tensor) -> Edge | None:
    """Return the top of the loss's graph, below the node through which DDP may pass all that a step returns."""
    node, output = loss.grad_fn, loss.output_nr
    if node is not None and kind_of(node) == "_DDPSink":
        node, output = node.next_functions[output]
    return None if node is None else (node, output)


def compares_rows(top: Edge, rows: int | None) -> bool:
    """Whether pairs of rows are formed between the last layers and the loss, as for in-batch negatives."""
    pending, seen = deque([top]), {top[0]}
    while pending and len(seen) < _NODES_OF_A_LOSS:
        edge = pending.popleft()
        kind, below = kind_of(edge[0]), edges_below(edge[0])
        if kind in _DISTANCES and not any(map(_is_weight, below)):
            return True
        if kind == "Mm" and not any(map(_is_weight, below)):
            # With one operand that has no gradient, only the shape tells keys from a frozen head.
            if len(below) > 1 or _has_pairs(edge, rows):
                return True
        elif kind in _BROADCASTING and _has_pairs(edge, rows):
            is_widened = all(_is_widened(each, edge, rows) for each in below)
            if is_widened and not any(map(_is_weight, below)):
                return True
        if (kind == "Index" or kind not in _LAYERS) and private.function_of(edge[0]) is None:
            pending += (each for each in below if each[0] not in seen)
            seen.update(each[0] for each in below)
    return False


def _has_pairs(edge: Edge, rows: int | None) -> bool:
    return rows is not None and rows > 1 and shape_of(edge)[:2] == (rows, rows)


def _is_widened(operand: Edge, result: Edge, rows: int | None) -> bool:
    return not (_has_pairs(operand, rows) and len(shape_of(operand)) == len(shape_of(result)))


def _is_weight(edge: Edge) -> bool:
    """Whether it is a parameter, perhaps cast, transposed or normalised."""
    nodes = [edge[0]]
    for node in nodes:
        if kind_of(node) in _LAYERS or len(nodes) > _NODES_OF_A_WEIGHT:
            return False
        nodes += (source for source, _ in edges_below(node) if source not in nodes)
    return True
