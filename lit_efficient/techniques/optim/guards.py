"""Keeps low precision from spoiling updates unnoticed."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, sharding
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Technique, callbacks_of
from lit_efficient.techniques.optim.rates import peak_rate
from lit_efficient.techniques.optim.stochastic import AdamWStochastic

# bf16 has 8 significant bits, so a step below about this share of a weight leaves it as it was.
_SMALLEST_BF16_STEP = 2**-8.5
_SAMPLE = 4096
_TO_32_BITS = "Load the model in 32 bits (for transformers, `dtype=torch.float32`) and use mixed precision"


def guard_scaling(trainer: Trainer, attachments: Attachments, *, hold_schedules: bool, watch: bool = True) -> None:
    """Let fused optimizers be clipped, and keep schedules in step with the updates that really happen."""
    for optimizer in trainer.optimizers:
        private.leave_unscaling_to_the_scaler(optimizer, attachments)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if watch and scaler is not None and scaler.is_enabled():
        skips = _Skips(scaler)
        attachments.wrap(trainer.precision_plugin, "optimizer_step", skips.watch)
        if hold_schedules:
            private.hold_step_schedules(trainer, attachments, lambda: skips.has_just_skipped)


class _Skips:
    """Notices when the gradient scaler skips an update, and warns once if gradients overflow even unscaled."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler
        self.has_just_skipped = self._has_warned = False

    def watch(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._scaler.get_scale()
        result = optimizer_step(*args, **kwargs)
        after = self._scaler.get_scale()
        self.has_just_skipped = after < before or after == 0
        if self.has_just_skipped and after < 1 and not self._has_warned:
            self._has_warned = True
            log.warn(
                "The gradients overflow fp16 even unscaled, so steps are being skipped and the model does not learn. "
                "Lower the learning rate, or use `precision: 32-true`."
            )
        return result


def is_checked_by_a_callback(trainer: Trainer) -> bool:
    """Whether the run has a ``LeanOptimizer``, which checks 16-bit weights itself once their optimizer is known."""
    return any(isinstance(each, Technique) and each._stage == Stage.OPTIMIZER for each in callbacks_of(trainer))


def check_half_weights(trainer: Trainer, module: LightningModule) -> None:
    """Say before training if 16-bit weights cannot take their updates."""
    names = {weight: name for name, weight in module.named_parameters()}
    for optimizer in (sharding.updater_of(trainer, each) for each in trainer.optimizers):  # DeepSpeed's has 32 bits
        rates = {
            weight: peak_rate(group)
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.requires_grad and weight in names and not nn.parameter.is_lazy(weight) and weight.numel()
        }
        if name := next((names[weight] for weight in rates if weight.dtype == torch.float16), None):
            fact = f"{name} is trained as an fp16 weight"
            if getattr(trainer.precision_plugin, "scaler", None) is not None:
                raise SettingsError(f"{fact}, whose gradients a scaler cannot unscale. {_TO_32_BITS}.")
            log.warn(f"{fact}: small gradients vanish, and Adam's update can turn NaN. {_TO_32_BITS}.")
        if not isinstance(optimizer, AdamWStochastic):
            # Without a rate, nothing is known about the size of the steps.
            known = {each: rate for each, rate in rates.items() if each.dtype == torch.bfloat16 and rate}
            _check_rounding(optimizer, known, names)


def _check_rounding(optimizer: Optimizer, rates: dict[Tensor, float], names: dict[Any, str]) -> None:
    if not rates:
        return
    if isinstance(optimizer, torch.optim.SGD):  # its steps depend on the gradients, and most are far below the rate
        fact = f"SGD's small updates of bf16 weights, such as {names[next(iter(rates))]}, will round away"
    else:
        shares = {weight: _share_stuck(weight, rate) for weight, rate in rates.items()}
        overall = sum(share * weight.numel() for weight, share in shares.items()) / sum(w.numel() for w in shares)
        worst = max(shares, key=shares.__getitem__)
        if overall < 0.05 and shares[worst] < 0.5:
            return
        fact = (
            f"At this learning rate the updates of {overall:.1%} of the bf16 weights will round away, among them "
            f"{shares[worst]:.0%} of {names[worst]}"
        )
    log.warn(f"{fact}. Add `LeanOptimizer` with `name: adamw_bf16`, which rounds at random. Or: {_TO_32_BITS}.")


def _share_stuck(weight: Tensor, rate: float) -> float:
    values = weight.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    sample = values.flatten()[:: max(1, values.numel() // _SAMPLE)]
    return float((sample.float().abs() * _SMALLEST_BF16_STEP > rate).sum()) / max(1, len(sample))
