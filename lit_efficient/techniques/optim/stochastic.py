"""Defines AdamW for bf16 weights. torchao's rounds only the weights at random, so its second moment hardly decays."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.devices import traits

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
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        alike: dict[tuple[float, torch.device, torch.dtype], list[list[Tensor]]] = {}
        for weight in (each for each in group["params"] if each.grad is not None):
            if not (state := self.state[weight]):
                state.update(
                    step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            state["step"] += 1
            tensors = [weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]]
            tensors = list(map(torch.view_as_real, tensors)) if weight.is_complex() else tensors
            alike.setdefault((float(state["step"]), weight.device, weight.dtype), []).append(tensors)
        for (step, device, _), members in alike.items():
            update = partial(_compiled_update() if device.type == "cuda" else _update, *_numbers(step, group))
            for bucket in _buckets(members, traits(device).bucket_values):
                _update_together(update, bucket)

    def _seed(self, device: torch.device, attachments: Attachments) -> None:
        """Seed by the step's number, so that ranks and resumed runs round alike. The model's draws are unchanged."""
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        attachments.callback(generator.set_state, generator.get_state())
        generator.manual_seed(max((int(state["step"]) for state in self.state.values() if state), default=0))


def _numbers(step: float, group: dict[str, Any]) -> list[Tensor]:
    """Return the step's coefficients as tensors, so that one compiled graph serves every schedule."""
    rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    kept = 1 - rate * group["weight_decay"]
    numbers = kept, 1 - beta1, 1 - beta2, rate / (1 - beta1**step), (1 - beta2**step) ** -0.5, group["eps"]
    return [torch.tensor(each, dtype=torch.float32, device="cpu") for each in numbers]


def _buckets(members: list[list[Tensor]], most_values: int) -> Iterator[list[list[Tensor]]]:
    """Group small weights, since a call of the update costs the host more than copying them costs the device."""
    bucket: list[list[Tensor]] = []
    values = 0
    for member in members:
        if type(member[1]) is not Tensor or 2 * member[0].numel() > most_values:
            yield [member]
            continue
        if values + member[0].numel() > most_values:
            yield bucket
            bucket, values = [], 0
        bucket.append(member)
        values += member[0].numel()
    yield from [bucket] if bucket else []


def _update_together(update: Callable[..., None], bucket: list[list[Tensor]]) -> None:
    """Update the weights as flat tensors, so that one compiled graph serves every shape."""
    if len(bucket) == 1:
        is_flat = all(each.is_contiguous() for each in bucket[0])
        update(*(each.view(-1).detach() if is_flat else each for each in bucket[0]))
        return
    weights, gradients, means, squares = map(list, zip(*bucket, strict=True))
    flat = [private.flattened(each) for each in (weights, gradients, means, squares)]
    update(*flat)
    for targets, values in ((weights, flat[0]), (means, flat[2]), (squares, flat[3])):
        private.unflatten_into(targets, values)


@cache
def _compiled_update() -> Callable[..., None]:
    return torch.compile(_update, dynamic=True)


def _update(*tensors: Tensor) -> None:
    kept, new_in_mean, new_in_square, step_size, correction, eps, weight, gradient, exp_avg, exp_avg_sq = tensors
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
