"""Stages 1 to 3 on DeepSpeed, which updates flat shares of the weights with a twin of the user's optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.compat import packages, private
from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.sharding import gathered_bytes
from lit_efficient.strategies.zero import deepspeed_config
from lit_efficient.strategies.zero.engine import StateDict
from lit_efficient.strategies.zero.lockstep import CPU, LockstepEngine, Shell
from lit_efficient.strategies.zero.optimizers import narrowed_to, replace_step, settings_of, twin, weights_of
from lit_efficient.techniques.optim.fused import fuse

_HOOKS_ON_GRADIENTS = ("on_after_backward", "on_before_optimizer_step", "optimizer_step")


class DeepSpeedEngine(LockstepEngine):
    name = "DeepSpeed"
    _factor: float | Tensor = 1.0
    _most_norm: float | None = None
    _most_value: float | None = None

    @property
    @override
    def gathers_in_forward(self) -> bool:
        return self._stage == 3

    @override
    def obstacle(self) -> str | None:
        if self._precision not in ("32-true", "bf16-mixed", "bf16-true"):
            return f"it runs here in 32-true, bf16-mixed or bf16-true, not in {self._precision}"
        if is_overridden("configure_gradient_clipping", self._module, packages.twin(LightningModule, self._module)):
            return "the module's `configure_gradient_clipping` would find no gradients; use `gradient_clip_val`"
        try:
            self._deepspeed = deepspeed_config.import_for(self._device)
        except SettingsError as error:
            return str(error)
        return super().obstacle()

    @override
    def _shard(self, optimizer: Optimizer | None) -> None:
        assert optimizer is not None
        self._optimizer = optimizer
        self._attachments.enter_context(deepspeed_config.running(self._device))
        stepped = set(weights_of(optimizer))
        for weight in self._skeleton.weights:
            if weight.requires_grad and weight not in stepped:  # nothing would reduce or clear its gradient
                self._attachments.callback(weight.requires_grad_, True)
                weight.requires_grad_(False)
        self._root = self._engine = self._initialize(self._twin())
        self._attachments.callback(self._engine.destroy)
        self.updater_of(optimizer).register_step_pre_hook(self._finish_gradients)
        if self._offload:
            fuse(self.updater_of(optimizer), self._attachments)  # several times faster on the host
        replace_step(self._attachments, optimizer, self._update)
        for method, attribute in (("clip_grad_by_norm", "_most_norm"), ("clip_grad_by_value", "_most_value")):
            self._attachments.set(self._trainer.precision_plugin, method, partial(self._note_clipping, attribute))
        for hook in _HOOKS_ON_GRADIENTS:
            if is_overridden(hook, self._module, packages.twin(LightningModule, self._module)):
                log.warn(
                    f"DeepSpeed keeps the gradients to itself, so the module's `{hook}` cannot read or change them. If "
                    "it has to, use `engine: torch`."
                )

    @override
    def updater_of(self, optimizer: Optimizer) -> Optimizer:
        return self._engine.optimizer.optimizer

    def _note_clipping(self, attribute: str, optimizer: Optimizer, value: float) -> None:
        setattr(self, attribute, value)

    def _twin(self) -> Optimizer:
        groups = [
            {**settings_of(group), "params": [weight for weight in group["params"] if weight.requires_grad]}
            for group in self._optimizer.param_groups
        ]
        self._twin_groups = {index: group for index, group in enumerate(groups) if group["params"]}
        return twin(self._optimizer, list(self._twin_groups.values()))

    def _initialize(self, optimizer: Optimizer) -> Any:
        deepspeed, skeleton, dtype = self._deepspeed, self._skeleton, self._trained_dtype()
        pins = self._device.type == "cuda"
        config = deepspeed_config.config(skeleton, self._stage, dtype, offload=self._offload, pin=pins)
        # It sees only the blocks as layers, and gathers each at once, so a layer may read the weights of another.
        shell = Shell(skeleton.blocks, skeleton.outside_blocks)
        with deepspeed_config.starting(deepspeed, self._device):
            if self._stage == 3:
                for block in skeleton.blocks:
                    deepspeed.utils.set_z3_leaf_module(block, True)
                # Tensor by tensor, so that the device never holds the whole model.
                deepspeed.zero.Init(module=shell, config_dict_or_path=config, dtype=dtype, pin_memory=pins)
            engine = deepspeed.initialize(model=shell, optimizer=optimizer, config=config, dist_init_required=False)[0]
        if self._stage == 3:
            private.deepspeed_release_linear_weights(self._attachments)
            for weight in skeleton.outside_blocks:
                private.deepspeed_keep_until_update(weight)
        return engine

    def _trained_dtype(self) -> torch.dtype:
        floats = [weight for weight in self._skeleton.weights if weight.is_floating_point() or weight.is_complex()]
        if all(weight.dtype == torch.bfloat16 for weight in floats):
            return torch.bfloat16
        if any(weight.requires_grad and weight.dtype != torch.float32 for weight in floats):
            raise SettingsError(
                "DeepSpeed trains float32 weights, or a model that is all bfloat16. Convert the module to one of "
                "those, or use `engine: torch`."
            )
        return torch.float32

    def _update(self, own_step: Callable[[], Any]) -> None:
        with narrowed_to(self._optimizer, set()):
            own_step()  # for its hooks, and for schedulers, which check that it was called
        for index, group in self._twin_groups.items():
            group.update(settings_of(self._optimizer.param_groups[index]))
        self._engine.step()
        self._factor, self._most_norm, self._most_value = 1.0, None, None

    def _finish_gradients(self, optimizer: Optimizer, *_: object) -> None:
        """Only now are the gradients reduced and in reach. DeepSpeed calls this for each group."""
        factor = self._factor
        if self._most_norm is not None:
            norm = factor * private.deepspeed_gradient_norm(self._engine)
            factor = factor * (self._most_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in (flat.grad for flat in weights_of(optimizer) if flat.grad is not None):
            if isinstance(factor, Tensor) or factor != 1:
                gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)
            if self._most_value is not None:
                gradient.clamp_(-self._most_value, self._most_value)

    @override
    def scale_gradients(self, factor: float | Tensor) -> None:
        self._factor = self._factor * factor

    @override
    def after_evaluation(self) -> None:
        self._engine.empty_partition_cache()

    @override
    def _gathered(self, weight: nn.Parameter) -> Tensor:
        if self._stage < 3:
            return weight.detach()
        with self._deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().to(CPU, copy=True)

    @override
    def _estimate(self, plain: Footprint, share: float) -> Footprint:
        is_half = any(weight.requires_grad and weight.itemsize == 2 for weight in self._skeleton.weights)
        in_32_bits, gathered = share * (2 if is_half else 1), gathered_bytes(self._module)
        masters = in_32_bits * plain.gradients  # its own copies of the trained weights
        return Footprint(
            weights=share * plain.weights + gathered if self._stage == 3 else plain.weights,
            gradients=masters + (plain.gradients if self._stage == 1 else min(plain.gradients, gathered)),
            optimizer=masters + in_32_bits * plain.optimizer,
        )

    @override
    def whole_state(self, optimizer: Optimizer) -> StateDict:
        from lit_efficient.strategies.zero import deepspeed_state

        return deepspeed_state.gather(self._engine, optimizer)

    @override
    def load_state(self, optimizer: Optimizer, whole: StateDict) -> None:
        from lit_efficient.strategies.zero import deepspeed_state

        deepspeed_state.scatter(self._engine, optimizer, whole)
