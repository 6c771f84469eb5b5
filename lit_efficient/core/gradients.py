"""Compares gradients without holding two of them, and sets live gradients aside."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

Sketch = dict[str, Tensor]
"""Small random projections of named tensors. They add up as the tensors do, and keep their norms on average."""

_DIRECTIONS = 16
_KEPT_WHOLE = _BLOCK = 4096


def is_coarser(value: object, dtype: torch.dtype = torch.float32) -> bool:
    """Whether ``value`` is a tensor of floats with fewer bits than ``dtype``."""
    floats = torch.float16, torch.bfloat16, torch.float32
    return isinstance(value, Tensor) and value.dtype in floats and value.itemsize < dtype.itemsize


def sketch(tensors: Mapping[str, Tensor | None]) -> Sketch:
    """Project each large tensor onto fixed random directions. Every entry takes part, so sparse errors show."""
    return {name: _project(tensor.detach()) for name, tensor in tensors.items() if tensor is not None}


def _is_projected(tensor: Tensor) -> bool:
    return tensor.numel() > _KEPT_WHOLE and tensor.ndim > 1


def _project(tensor: Tensor) -> Tensor:
    is_tall_table = tensor.is_sparse and tensor.sparse_dim() == 1 and tensor.ndim == 2 and len(tensor) > tensor.shape[1]
    tensor = tensor.coalesce() if is_tall_table and _is_projected(tensor) else tensor.to_dense()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if _is_projected(tensor):
        with torch.autocast(tensor.device.type, enabled=False):
            tensor = sum(_projected_blocks(tensor), torch.zeros(())) / math.sqrt(_DIRECTIONS)
    return tensor.to("cpu", torch.float64 if tensor.element_size() == 8 else torch.float32, copy=True).flatten()


def _projected_blocks(tensor: Tensor) -> Iterator[Tensor]:
    """In blocks along the longer side, so that neither the directions nor a widened copy is ever large."""
    exact, generator = torch.promote_types(tensor.dtype, torch.float32), torch.Generator().manual_seed(0)
    matrix = tensor if tensor.is_sparse else tensor.flatten(1)
    matrix = matrix if len(matrix) > matrix.shape[1] else matrix.T
    for start in range(0, len(matrix), _BLOCK):
        count = min(_BLOCK, len(matrix) - start)
        directions = torch.randn(count, _DIRECTIONS, generator=generator).to(matrix.device, exact)
        if matrix.is_sparse:
            rows = matrix.indices()[0] - start
            inside = (rows >= 0) & (rows < count)
            yield matrix.values()[inside].to(exact).T @ directions[rows[inside]]
        else:
            yield matrix[start : start + count].to(exact).T @ directions


def weighted_sum(terms: Iterable[tuple[float, Sketch]]) -> Sketch:
    """Sum ``weight * sketch``. A weight of zero drops its term, even one of NaNs."""
    total: Sketch = {}
    for weight, term in terms:
        if weight:
            for name, values in term.items():
                total[name] = total.get(name, 0) + weight * values.double()
    return total


def length(values: Sketch) -> float:
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=torch.float64) for part in values.values()))


def relative_error(found: Sketch, expected: Sketch) -> float:
    """The relative L2 distance; infinite when ``found`` is not finite or has other shapes."""
    if any(values.shape != expected[name].shape for name, values in found.items() if name in expected):
        return math.inf
    distance = length(weighted_sum([(1.0, found), (-1.0, expected)]))
    error = distance / (length(expected) or 1.0)
    return error if math.isfinite(error) else math.inf


def distances(found: Sketch, expected: Sketch) -> dict[str, float]:
    """The L2 distance for each tensor; infinite where ``found`` is not finite or has another shape."""
    gaps = {}
    for name in found.keys() | expected.keys():
        own, known = found.get(name, torch.zeros(())), expected.get(name, torch.zeros(()))
        is_alike = own.shape == known.shape or not (own.ndim and known.ndim)
        gaps[name] = float((own.double() - known).norm().nan_to_num(math.inf, math.inf)) if is_alike else math.inf
    return gaps


def inputs_of(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def nodes_below(start: Node | None) -> Iterator[Node]:
    """Each node of the autograd graph that ``start`` depends on, once, and the nearest first."""
    nodes, seen = [] if start is None else [start], set()
    for node in nodes:
        if node not in seen:
            seen.add(node)
            nodes += inputs_of(node)
            yield node


def with_dense_gradients(module: nn.Module) -> list[nn.Parameter]:
    """The trained weights whose gradient is as large as they are."""
    tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    sparse = {table.weight for table in tables if table.sparse}
    return [weight for weight in module.parameters() if weight.requires_grad and weight not in sparse]


def take_gradients(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Remove the gradients from their parameters and return the (parameter, gradient) pairs."""
    taken = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in taken:
        parameter.grad = None
    return taken


def add_gradients(taken: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Give taken gradients back, on top of any that their parameters have by now."""
    for parameter, gradient in taken:
        parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


@contextmanager
def gradients_set_aside(parameters: list[Tensor]) -> Iterator[None]:
    """Gradients made inside are dropped, and the earlier ones come back."""
    earlier = take_gradients(parameters)
    try:
        yield
    finally:
        take_gradients(parameters)
        add_gradients(earlier)
