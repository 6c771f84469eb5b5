"""AdamW for bf16 weights. torchao's rounds only the weights at random, so its second moment hardly decays."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.core.attach import Attachments

_DROPPED = 2**16  # bf16 is the upper half of fp32


class AdamWStochastic(Optimizer):
    """Rounds bf16 weights and moments up or down at random, so that small changes add up on average."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), Attachments() as attachments:
            for device in {weight.device for group in self.param_groups for weight in group["params"]}:
                self._seed(device, attachments)
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        _step(weight, weight.grad, self.state[weight], group)
        return loss

    def _seed(self, device: torch.device, attachments: Attachments) -> None:
        """By the step's number: ranks then round alike, a resumed run repeats, and the model's draws are as before."""
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        attachments.callback(generator.set_state, generator.get_state())
        generator.manual_seed(max((int(state["step"]) for state in self.state.values() if state), default=0))


def _step(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    step, rate, (beta1, beta2) = float(state["step"]), float(group["lr"]), map(float, group["betas"])
    kept = 1 - rate * group["weight_decay"]
    numbers = kept, 1 - beta1, 1 - beta2, rate / (1 - beta1**step), (1 - beta2**step) ** -0.5, group["eps"]
    tensors = [weight, gradient, state["exp_avg"], state["exp_avg_sq"]]
    if weight.is_complex():
        tensors = list(map(torch.view_as_real, tensors))
    # Flat, and with the numbers as tensors, one compiled graph serves every shape and schedule.
    if all(each.is_contiguous() for each in tensors):
        tensors = [each.view(-1).detach() for each in tensors]
    update = _compiled_update() if weight.is_cuda else _update
    update(*tensors, *(torch.tensor(each, dtype=torch.float32, device="cpu") for each in numbers))


@cache
def _compiled_update() -> Callable[..., None]:
    return torch.compile(_update, dynamic=True)


def _update(weight: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *numbers: Tensor) -> None:
    kept, new_in_mean, new_in_square, step_size, correction, eps = numbers
    precise = torch.promote_types(weight.dtype, torch.float32)
    gradient, mean, square = (each.to(precise) for each in (gradient, exp_avg, exp_avg_sq))
    mean = mean + new_in_mean * (gradient - mean)
    square = square + new_in_square * (gradient.square() - square)
    _store(exp_avg, mean)
    _store(exp_avg_sq, square)
    _store(weight, kept * weight.to(precise) - step_size * mean / (correction * square.sqrt() + eps))


def _store(target: Tensor, values: Tensor) -> None:
    if target.dtype == torch.bfloat16:
        # Noise in the lower half carries into the upper one as often as the lower half is large.
        bits = torch.randint(_DROPPED, values.shape, dtype=torch.int32, device=values.device)
        rounded = bits.add_(values.view(torch.int32)).bitwise_and_(-_DROPPED).view(torch.float32)
        values = torch.where(values.isnan(), values, rounded)  # a carry could turn NaN into zero
    target.copy_(values)
