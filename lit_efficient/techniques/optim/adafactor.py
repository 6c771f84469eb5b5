"""Implements Adafactor (Shazeer and Stern, 2018) with the learning rate as its step size, so it follows a schedule.

torch's own multiplies the rate by each tensor's size, caps it by the step count, waits for the device twice a tensor,
and factors only the last two axes, which saves nothing for a convolution.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.techniques.optim.state import saved_states

_TINY = 1e-30


class Adafactor(Optimizer):
    """Keeps the mean square of a matrix's gradient by row and by column, in 32 bits, and no momentum.

    Args:
        lr: The largest root mean square of a tensor's step.
        weight_decay: Decoupled, as in AdamW.
        decay_rate: At step t the newest gradient has the weight ``t ** decay_rate`` in the mean.
        clip_threshold: A step whose root mean square exceeds this many times ``lr`` is scaled down to that.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        decay_rate: float = -0.8,
        clip_threshold: float = 1.0,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "decay_rate": decay_rate, "clip_threshold": clip_threshold}
        super().__init__(params, settings)

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None and weight.numel():
                        _update(weight, weight.grad, self.state[weight], group)
        return loss

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for weight, saved in saved_states(self, state_dict):
            for key, value in saved.items():
                self.state[weight][key] = value.to(weight.device, copy=True) if isinstance(value, Tensor) else value


def _update(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    state["step"] = state.get("step", 0) + 1
    newest = state["step"] ** group["decay_rate"]
    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).reshape(_as_matrices(weight.shape))

    def mean(name: str, squares: Tensor) -> Tensor:
        state[name] = state[name].lerp_(squares, newest) if name in state else squares
        return state[name].clamp(min=_TINY)

    if gradient.ndim == 1:
        step = mean("squares", gradient.square()).rsqrt_().mul_(gradient)
    else:
        rows, columns = (
            mean(name, gradient.norm(dim=axis, keepdim=True).square_().div_(gradient.shape[axis]))
            for name, axis in (("row_squares", -1), ("column_squares", -2))
        )
        step = (gradient * rows.div_(rows.mean(-2, keepdim=True)).rsqrt_()).mul_(columns.rsqrt_())
    excess = (step.norm() / (step.numel() ** 0.5 * group["clip_threshold"])).clamp_(min=1)
    if group["weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.addcdiv_(step.view(weight.shape), excess, value=-float(group["lr"]))


def _as_matrices(shape: torch.Size) -> tuple[int, ...]:
    """Return the shape to factor in: a vector, one matrix (as for a convolution), or a stack (as for experts)."""
    sizes = [size for size in shape if size > 1]
    if len(sizes) < 2:
        return (-1,)
    is_stack = len(sizes) == 3 and min(sizes[1:]) >= 32
    return tuple(sizes) if is_stack else (sizes[0], -1)
