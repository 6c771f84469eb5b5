"""What techniques need to know about a strategy that shards the model over the ranks."""

from abc import ABC, abstractmethod
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_efficient.core.blocks import find_blocks


class Lockstep(ABC):
    """An engine that communicates in every forward or backward, so that all ranks have to run as many of them.

    Every rank has to call each method at the same point.
    """

    @abstractmethod
    def whole_weights(self, device: torch.device | None = None) -> AbstractContextManager[Any]:
        """Inside, the module is plain and needs no other rank. Gradients that it gets are dropped.

        ``device`` is where the weights are needed, and the block is told whether they fit there. With ``None`` they are
        only to be read.
        """

    @abstractmethod
    def scale_gradients(self, factor: float | Tensor) -> None:
        """Multiply the gradients of the coming optimizer step."""

    @abstractmethod
    def bytes_on_device(self) -> tuple[float, float, float]:
        """About how much weights, gradients and optimizer state take on this rank's device at a step's peak."""


class Sharding(ABC):
    """A base of the strategy, which itself refuses the techniques that it cannot serve."""

    @abstractmethod
    def rows(self) -> list[tuple[str, str]]:
        """Its (subject, outcome) rows of the report."""

    @abstractmethod
    def updater_of(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer that does the arithmetic of ``optimizer``'s step, which may be the engine's own."""

    @abstractmethod
    def replacing_optimizers(self) -> AbstractContextManager[None]:
        """Inside, the optimizers may change their classes. Not under a ``Lockstep`` engine."""

    @property
    @abstractmethod
    def lockstep(self) -> Lockstep | None:
        """``None`` while each rank has all weights and gradients."""


def lockstep_of(trainer: Trainer) -> Lockstep | None:
    return trainer.strategy.lockstep if isinstance(trainer.strategy, Sharding) else None


def whole_weights(trainer: Trainer, device: torch.device | None = None) -> AbstractContextManager[Any]:
    """``Lockstep.whole_weights`` under any strategy."""
    lockstep = lockstep_of(trainer)
    return nullcontext(True) if lockstep is None else lockstep.whole_weights(device)


def updater_of(trainer: Trainer, optimizer: Optimizer) -> Optimizer:
    return trainer.strategy.updater_of(optimizer) if isinstance(trainer.strategy, Sharding) else optimizer


def replacing_optimizers(trainer: Trainer) -> AbstractContextManager[None]:
    return trainer.strategy.replacing_optimizers() if isinstance(trainer.strategy, Sharding) else nullcontext()


def is_shard(tensor: Tensor) -> bool:
    """Whether this is a ``DTensor``, without importing those."""
    return hasattr(tensor, "device_mesh")


def separable_blocks(module: nn.Module) -> list[nn.Module]:
    """The blocks that can be sharded by themselves, as they share no weight with a layer outside."""
    blocks = list(find_blocks("", None, module).values())
    inside = {layer for block in blocks for layer in block.modules()}
    users = Counter(weight for block in blocks for weight in block.parameters())
    users.update(weight for layer in module.modules() if layer not in inside for weight in layer.parameters(False))
    return [block for block in blocks if all(users[weight] == 1 for weight in block.parameters())]


def gathered_bytes(module: nn.Module) -> int:
    """The weights that a sharding engine has whole at once: those outside blocks, the running block and the next."""
    blocks = sorted(sum(weight.nbytes for weight in block.parameters()) for block in separable_blocks(module))
    return sum(weight.nbytes for weight in module.parameters()) - sum(blocks[:-2])
