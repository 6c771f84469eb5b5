"""The modes and numbers that layers hold, in a form that changes when an earlier check may no longer hold."""

import math
from collections.abc import Hashable

from torch import Tensor, nn

from lit_efficient.core import private


def magnitude(number: float) -> Hashable:
    """A term that passed a check with one factor is as exact with a factor a few times as large."""
    return (number > 0, math.frexp(number)[1] // 2) if number and math.isfinite(number) else str(number + 0.0)


def settings_of(module: nn.Module) -> Hashable:
    """Such as ``training``, which weights are frozen, or a factor that a hook has set for this epoch."""
    found: list[Hashable] = [weight.requires_grad for weight in private.weights_of(module)]
    for layer in private.layers_of(module):
        for name, value in (*vars(layer).items(), *private.own_buffers(layer)):
            if type(value) is bool and name[0] != "_":
                found.append(value)
            elif type(value) in (int, float) and name[0] != "_":
                found.append(magnitude(float(value)))
            elif type(value) is Tensor and value.shape in ((), (1,)) and value.is_floating_point():
                found.append(None if hasattr(layer, "metric_state") else magnitude(float(value.detach())))
    return tuple(found)
