"""The distance of a contender's first gradient from the true one."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from benchmarks.measuring.observer import Observer


class GradientError(Observer):
    """Sets `value` to the relative L2 error, over all parameters, of the first optimizer step's gradient."""

    def __init__(self, true_gradient: Mapping[str, ArrayLike]) -> None:
        self.true_gradient = true_gradient
        self.parameters: dict[str, Tensor] = {}
        self.value: float | None = None

    def watch(self, model: nn.Module) -> nn.Module:
        self.parameters = dict(model.named_parameters())
        return model

    def gradients_ready(self) -> None:
        if self.value is not None:
            return
        squared_error = squared_norm = 0.0
        # In NumPy, whose arrays do not count toward the peak of tensor memory that the same pass measures.
        for name, parameter in self.parameters.items():
            true = np.asarray(self.true_gradient[name])
            found = 0.0 if parameter.grad is None else parameter.grad.detach().cpu().numpy()
            squared_error += np.square(found - true).sum(dtype=np.float64)
            squared_norm += np.square(true).sum(dtype=np.float64)
        self.value = math.sqrt(squared_error / squared_norm)
