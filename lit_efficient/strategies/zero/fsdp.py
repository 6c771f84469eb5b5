"""Stages 2 and 3 on torch: FSDP2, which at stage 2 keeps the gathered weights from forward to backward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.footprint import Footprint, sharded
from lit_efficient.core.sharding import is_shard
from lit_efficient.strategies.zero.engine import StateDict
from lit_efficient.strategies.zero.lockstep import CPU, LockstepEngine, Shell
from lit_efficient.strategies.zero.optimizers import weights_of


class FsdpEngine(LockstepEngine):
    name = "FSDP2"
    gathers_in_forward = True

    @override
    def obstacle(self) -> str | None:
        if self._offload and self._precision == "16-mixed":
            return "the gradient scaler of 16-mixed cannot check gradients in host memory; use bf16-mixed or 32-true"
        return super().obstacle()

    @override
    def _shard(self, optimizer: Optimizer | None) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        self._refuse_other_holders()
        skeleton = self._skeleton
        # FSDP takes neither scalars nor, in every release, integers such as quantized weights.
        whole = {weight for weight in skeleton.weights if not weight.ndim or not weight.is_floating_point()}
        for weight in skeleton.weights:
            weight.data = weight.data.to(self._device if weight in whole else weight.device).contiguous()
            self._take_from_first_rank(weight)
        options: dict[str, Any] = {"mesh": init_device_mesh(self._device.type, (self._trainer.world_size,))}
        options["ignored_params"] = whole
        if self._offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self._device.type == "cuda")
        self._root = shell = Shell([self._module])
        self._units: list[Any] = [*skeleton.blocks, shell]
        for unit in self._units:
            replaced = [weight for weight in unit.parameters() if weight not in whole and not is_shard(weight)]
            fully_shard(unit, reshard_after_forward=self._stage == 3 and unit is not shell, **options)
            self._attachments.callback(private.forget_fsdp_state, unit)
            for weight in replaced:  # FSDP has moved it to the device, and made a new parameter of its share
                weight.data = weight.new_empty(0)
        self._shards = skeleton.replacements()
        for weight in whole:
            if weight.requires_grad:
                self._attachments.callback(weight.register_hook(self._averaged).remove)
        if optimizer is not None:
            _swap_weights(optimizer, self._shards)
            self._attachments.callback(_swap_weights, optimizer, {new: old for old, new in self._shards.items()})
            self._attachments.wrap(self._trainer.precision_plugin, "clip_grad_by_norm", self._clip_by_norm)

    def _refuse_other_holders(self) -> None:
        """FSDP replaces the parameters, so what is attached to the old ones would silently stop working."""
        names = {weight: name for name, weight in self._module.named_parameters()}
        held = [
            item
            for layer in self._module.modules()
            for attribute, value in vars(layer).items()
            if isinstance(value, list | tuple | set | dict) and attribute not in private.TORCHS_OWN_WEIGHT_LISTS
            for item in (value.values() if isinstance(value, dict) else value)
            if isinstance(item, nn.Parameter) and item in names
        ]
        for weight in (*held, *filter(private.has_gradient_hooks, names)):
            raise SettingsError(
                f"FSDP2 replaces {names[weight]}, but the module has a hook on that parameter or keeps it in a list. "
                "Look parameters up when they are needed, or use `stage: 1` with `engine: torch`."
            )

    def _averaged(self, gradient: Tensor) -> Tensor:
        return self._trainer.strategy.reduce(gradient.clone(), reduce_op="mean")

    def _clip_by_norm(self, _: object, optimizer: Optimizer, most: float) -> None:
        """torch's own function takes shards and whole tensors only apart, and shards only on the device."""
        gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
        squares = torch.zeros((), device=self._device)
        for are_shards in (True, False):
            parts = [_local(each) for each in gradients if is_shard(each) == are_shards]
            norm = nn.utils.get_total_norm(parts).to(squares)
            squares += norm.square() / (1 if are_shards else self._trainer.world_size)
        total = self._trainer.strategy.reduce(squares, reduce_op="sum").sqrt()
        self.scale_gradients((most / (total + 1e-6)).clamp(max=1))

    @override
    def scale_gradients(self, factor: float | Tensor) -> None:
        gradients = [_local(shard.grad) for shard in self._shards.values() if shard.grad is not None]
        private.scale_all(gradients, float(factor) if self._offload else factor)

    @override
    def after_evaluation(self) -> None:
        for unit in self._units:
            unit.reshard()

    @override
    def _gathered(self, weight: nn.Parameter) -> Tensor:
        return self._whole(self._shards[weight].detach())

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return (value.to(self._device).full_tensor() if is_shard(value) else value).to(CPU)  # type: ignore[attr-defined]

    @override
    def _estimate(self, plain: Footprint, share: float) -> Footprint:
        return sharded(plain, self._module, self._stage, share)

    @override
    def whole_state(self, optimizer: Optimizer) -> StateDict:
        whole = optimizer.state_dict()
        merged: dict[int, StateDict] = {}
        for index, state in sorted(whole["state"].items()):
            gathered = {key: self._whole(value) for key, value in state.items()}
            merged |= {index: gathered} if self._trainer.is_global_zero else {}
        return {**whole, "state": merged}

    @override
    def load_state(self, optimizer: Optimizer, whole: StateDict) -> None:
        shards = dict(enumerate(weights_of(optimizer)))
        own = {
            index: {key: self._cut_like(shards.get(index), value) for key, value in state.items()}
            for index, state in whole["state"].items()
        }
        optimizer.load_state_dict({**whole, "state": own})

    def _cut_like(self, shard: Any, value: Any) -> Any:
        from torch.distributed.tensor import distribute_tensor

        if not is_shard(shard) or not isinstance(value, Tensor) or value.shape != shard.shape:
            return value
        cut = distribute_tensor(value, shard.device_mesh, shard.placements, src_data_rank=None)
        return cut.to(shard.device, copy=True)  # a view would keep the whole alive


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_shard(tensor) else tensor


def _swap_weights(optimizer: Optimizer, replacements: dict[Any, Any]) -> None:
    optimizer.state.clear()
    for group in optimizer.param_groups:
        group["params"][:] = [replacements[weight] for weight in group["params"]]
