"""Compares gradients without holding two of them, and sets live gradients aside."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

Sketch = dict[str, Tensor]
"""Small linear images of named tensors. Sums of sketches are sketches of sums, and lengths are kept on average."""

_DIRECTIONS = 16
_KEPT_WHOLE = 4096


def sketch(tensors: Mapping[str, Tensor | None]) -> Sketch:
    """Project each large tensor onto fixed random directions. Every entry takes part, so sparse errors show."""
    return {name: _project(tensor.detach()) for name, tensor in tensors.items() if tensor is not None}


def sketch_bytes(tensors: Iterable[Tensor]) -> int:
    """The host memory that one sketch takes."""
    return 4 * sum(
        _DIRECTIONS * min(len(each), each[0].numel()) if _is_projected(each) else each.numel() for each in tensors
    )


def _is_projected(tensor: Tensor) -> bool:
    return tensor.numel() > _KEPT_WHOLE and tensor.ndim > 1


def _project(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if _is_projected(tensor):
        matrix = tensor.flatten(1).to(torch.promote_types(tensor.dtype, torch.float32))
        matrix = matrix if matrix.shape[1] >= matrix.shape[0] else matrix.T
        directions = torch.randn(matrix.shape[1], _DIRECTIONS, generator=torch.Generator().manual_seed(0))
        with torch.autocast(matrix.device.type, enabled=False):
            tensor = matrix @ directions.to(matrix) / math.sqrt(_DIRECTIONS)
    return tensor.to("cpu", torch.float64 if tensor.element_size() == 8 else torch.float32, copy=True).flatten()


def weighted_sum(terms: Iterable[tuple[float, Sketch]]) -> Sketch:
    """Sum ``weight * sketch``. A weight of zero drops its term, even one of NaNs."""
    total: Sketch = {}
    for weight, term in terms:
        if weight:
            for name, values in term.items():
                total[name] = total.get(name, 0) + weight * values.double()
    return total


def length(values: Sketch) -> float:
    return math.sqrt(sum(float(part.double().square().sum()) for part in values.values()))


def relative_error(found: Sketch, expected: Sketch) -> float:
    """The relative L2 distance; infinite when ``found`` is not finite or has other shapes."""
    if any(values.shape != expected[name].shape for name, values in found.items() if name in expected):
        return math.inf
    distance = length(weighted_sum([(1.0, found), (-1.0, expected)]))
    error = distance / (length(expected) or 1.0)
    return error if math.isfinite(error) else math.inf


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
