"""The memory of a step by category, and what further means would leave of it."""

from dataclasses import dataclass, replace

from torch import nn

from lit_efficient.core.blocks import find_blocks
from lit_efficient.core.layers import is_transposed
from lit_efficient.core.sharding import gathered_bytes
from lit_efficient.core.sizes import show

_RANK = 8
_BYTES_IN_NF4 = 0.5 + 4 / 64


@dataclass(frozen=True)
class Footprint:
    """The bytes on the device at the peak of a step, by what holds them."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    other: float = 0
    """The batch, and on CUDA whatever else the process keeps there."""

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.other

    def __str__(self) -> str:
        names = {"optimizer": "optimizer state", "other": "batch and other"}
        parts = ", ".join(f"{names.get(name, name)} {show(size)}" for name, size in vars(self).items())
        return f"{show(self.total)} ({parts})"


def with_adapters(need: Footprint, module: nn.Module, *, quantized: bool) -> Footprint:
    """What ``need`` would be under ``LoRA`` at its defaults, with AdamW's state for the adapters."""
    holders = find_blocks("", None, module).values() or [module]
    layers = {each for holder in holders for each in holder.modules()}
    weights = [each.weight for each in layers if isinstance(each, nn.Linear) or is_transposed(each)]
    matrices = [each for each in weights if isinstance(each, nn.Parameter) and not nn.parameter.is_lazy(each)]
    adapters = 4 * _RANK * sum(sum(each.shape) for each in matrices)
    if not adapters:
        return need
    freed = sum(each.nbytes - _BYTES_IN_NF4 * each.numel() for each in matrices) * quantized
    return replace(need, weights=need.weights + adapters - freed, gradients=adapters, optimizer=2 * adapters)


def sharded(need: Footprint, module: nn.Module, stage: int, share: float, copies: int = 1) -> Footprint:
    """What ``need`` would be under ZeRO, on a device that keeps ``share`` of what is sharded (0 if offloaded).

    ``need`` counts ``copies`` of the gradients.
    """
    need, gathered, trained = (
        replace(need, optimizer=share * need.optimizer),
        gathered_bytes(module),
        need.gradients / copies,
    )
    if stage == 1:
        return need
    weights = need.weights * (1 + share) if stage == 2 else share * need.weights + min(gathered, need.weights)
    return replace(need, weights=weights, gradients=share * trained + min(trained, gathered))
