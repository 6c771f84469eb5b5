"""Optimizers and schedulers, and torchao."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.compat.attach import Attachments


def become(optimizer: Optimizer, other: Optimizer) -> None:
    """Give ``optimizer`` the class and attributes of ``other``. Its hooks stay, and schedulers still see its steps."""
    hooks = {name: value for name, value in vars(optimizer).items() if name.endswith("_hooks")}
    has_scheduler = hasattr(optimizer.step, "_wrapped_by_lr_sched")
    optimizer.__class__ = type(other)
    vars(optimizer).pop("step", None)
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    vars(optimizer).update(vars(other), **hooks)
    if has_scheduler:  # making one is the only way to have `step` wrapped as schedulers expect
        with Attachments() as attachments:
            attachments.set(optimizer, "param_groups", [])
            torch.optim.lr_scheduler.LambdaLR(optimizer, [])


def leave_unscaling_to_the_scaler(optimizer: Optimizer, attachments: Attachments) -> None:
    """An optimizer that was built fused would unscale inside its kernel, which is too late for clipping."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        attachments.set(optimizer, "_step_supports_amp_scaling", False)


def scale_from_the_host(scaler: Any, optimizers: list[Optimizer], attachments: Attachments) -> None:
    """A gradient scaler sends its factor to the host's gradients without waiting for it. The other way is safe."""

    def unscale(original: Any, optimizer: Optimizer, factor: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        return original(optimizer, factor.cpu(), found_inf.cpu(), allow_fp16)

    def before_fused_step(optimizer: Optimizer, *_: Any) -> None:
        given = {name: vars(optimizer).get(name) for name in ("grad_scale", "found_inf")}
        vars(optimizer).update({name: each.cpu() for name, each in given.items() if isinstance(each, Tensor)})

    attachments.wrap(scaler, "_unscale_grads_", unscale)
    for optimizer in optimizers:
        attachments.enter_context(optimizer.register_step_pre_hook(before_fused_step))


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those of a ``SequentialLR`` or ``ChainedScheduler``."""
    return getattr(scheduler, "_schedulers", [])


def scale_last_rates(scheduler: Any, factor: float) -> None:
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [rate * factor for rate in scheduler._last_lr]


def float8_matmul(*, emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """torchao's differentiable ``input @ weight`` in float8, without the layer class that would replace the user's."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    config = Float8LinearConfig(emulate=emulate)
    products = Float8Linear(1, 1, config=config, device="meta").linear_mm_config
    return lambda input, weight: matmul_with_hp_or_float8_args.apply(input, weight, products, config)
