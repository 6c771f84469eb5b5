"""Switches the user's optimizer to its fused kernel, in place, so that schedulers and parameter groups stay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import optimizer_memory
from lit_efficient.core.aside import aside
from lit_efficient.core.sharding import is_shard

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
# The settings that choose a path through a kernel.
_SETTINGS = ("weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "maximize", "lr_decay")
_PROBED_VALUES = 1027  # enough for a kernel's vector loop, with a remainder


def fuse(optimizer: Optimizer, attachments: Attachments, is_paused: Callable[[], bool] = bool) -> str | None:
    """Run the update as one kernel. Where that is not possible, return the reason."""
    if (obstacle := _why_not_fusable(optimizer)) is not None:
        return obstacle
    fusion = _Fusion(optimizer, is_paused)
    trained = [(group, [each for each in group["params"] if each.requires_grad]) for group in optimizer.param_groups]
    if not all(fusion.has_kernel(group, weights) for group, weights in trained):
        return "torch has no fused kernel that gives its updates on this device and dtype"
    attachments.callback(optimizer.register_step_pre_hook(fusion.before_step).remove)
    attachments.callback(optimizer.register_step_post_hook(fusion.after_step).remove)
    attachments.callback(fusion.after_step)
    optimizer_memory.fused.add(optimizer)
    attachments.callback(optimizer_memory.fused.discard, optimizer)
    return None


def _why_not_fusable(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in _FUSABLE:
        return "it has no fused form"
    groups = optimizer.param_groups
    if any(group.get("fused") for group in groups):
        return "it is fused already"
    if any(group.get(option) is not None for group in groups for option in ("fused", "foreach")):
        return "its `fused` or `foreach` was set by hand"
    if any(group.get("differentiable") or group.get("capturable") for group in groups):
        return "it is differentiable or capturable"
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if any(map(is_shard, weights)) and not isinstance(optimizer, torch.optim.Adam):
        return "torch has no fused kernel for its shards"
    if not all(
        (type(each) in (nn.Parameter, Tensor) or is_shard(each)) and each.is_floating_point() for each in weights
    ):
        return "some parameters are lazy, complex or of a special kind"
    return None


def _kernel_works(kind: Any, settings: dict[str, Any], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether two fused steps move real values as two plain ones do. On a CPU, fused SGD leaves 16 bits unmoved."""
    movements = []
    with aside(device):
        wave = torch.arange(_PROBED_VALUES, device=device).cos()
        start, gradient = (0.1 * wave).to(dtype), (wave.sign() + 0.5 * wave.flip(0)).to(dtype)
        try:
            for fused in (True, False):
                weight = nn.Parameter(start.clone())
                # A warm-up may not have raised the rate yet.
                optimizer = kind([{**settings, "params": [weight], "lr": 0.1}], fused=fused)
                for _ in range(2):
                    weight.grad = gradient.clone()
                    optimizer.step()
                movements.append(weight.float() - start.float())
        except (RuntimeError, TypeError):
            return False
        found, expected = movements
        return bool((found - expected).norm() <= max(1e-4, 4 * torch.finfo(dtype).eps) * expected.norm())


class _Fusion:
    """Sets ``fused`` only while the update runs.

    So checkpoints hold the user's own settings, and gradient scalers unscale and Lightning clips as they do for an
    unfused optimizer; with one that was built fused, Lightning refuses to clip.
    """

    def __init__(self, optimizer: Optimizer, is_paused: Callable[[], bool]) -> None:
        self._optimizer, self._is_paused = optimizer, is_paused
        self._fused: list[dict[str, Any]] = []
        self._works: dict[tuple[Any, ...], bool] = {}

    def has_kernel(self, group: dict[str, Any], weights: list[Tensor]) -> bool:
        """Whether fused kernels work for these weights. Each kind is tried once, in mid-run if it was frozen before."""
        settings = {key: group[key] for key in _SETTINGS if key in group}
        in_use = tuple(map(bool, settings.values()))
        kinds = {(weight.device, weight.dtype, in_use) for weight in weights}
        for device, dtype, _ in kinds - self._works.keys():
            self._works[device, dtype, in_use] = _kernel_works(type(self._optimizer), settings, device, dtype)
        return all(self._works[kind] for kind in kinds)

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._fuse()

        def closure_then_fuse() -> Any:
            loss = closure()  # the gradients decide
            self._fuse()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_fuse}

    def after_step(self, *_: Any) -> None:
        for group in self._fused:
            group["fused"] = None
        self._fused.clear()

    def _fuse(self) -> None:
        # The planner may have made it a leaner one since.
        for group in self._optimizer.param_groups if type(self._optimizer) in _FUSABLE else ():
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self._optimizer.state.get(weight, {}) for weight in weights]
            # Fused SGD starts all momentum buffers of a group together or not at all.
            is_in_step = len({state.get("momentum_buffer") is None for state in states}) <= 1
            fuses = group.get("fused") is None and is_in_step and _have_one_layout(weights, states)
            fuses = fuses and not self._is_paused() and self.has_kernel(group, weights)
            for weight, state in zip(weights, states, strict=True):
                # Fused kernels count on the device, others on the host.
                if "step" in state and state["step"].is_cpu == fuses and not (group.get("fused") or weight.is_cpu):
                    state["step"] = state["step"].to(weight.device if fuses else "cpu")
            if fuses:
                group["fused"] = True
                self._fused.append(group)


def _have_one_layout(weights: list[Any], states: list[dict[str, Any]]) -> bool:
    """Whether each weight, its gradient and its state lie alike in memory, as fused kernels walk them side by side."""
    for weight, state in zip(weights, states, strict=True):
        is_usual = weight.is_contiguous()
        if not (is_usual or (weight.ndim == 4 and weight.is_contiguous(memory_format=torch.channels_last))):
            return False
        for name, tensor in (("gradient", weight.grad), *state.items()):
            if name == "step" or tensor is None:
                continue
            if tensor.is_sparse or not (tensor.is_contiguous() if is_usual else tensor.stride() == weight.stride()):
                return False
    return True
