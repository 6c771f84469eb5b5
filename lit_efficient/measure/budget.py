"""The memory of a run by category, against its limit."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lit_efficient.core import tree
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.sizes import show
from lit_efficient.measure.gradients import sketch_bytes
from lit_efficient.measure.limits import Limit, find_limit
from lit_efficient.measure.meter import bytes_of
from lit_efficient.measure.optimizer_trial import state_tensors
from lit_efficient.measure.steps import Measurement
from lit_efficient.measure.trial import is_half


@dataclass(frozen=True)
class Footprint:
    """Bytes at the peak of a step."""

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


class Budget:
    """What stays on the device whatever the piece, and so how much room pieces have."""

    def __init__(
        self, trainer: Trainer, module: LightningModule, asked: int | None, *, copies_of_gradients: int
    ) -> None:
        self._trainer, self._module, self._asked = trainer, module, asked
        self.has_asked_limit = asked is not None
        self._device = trainer.strategy.root_device
        wrapper = trainer.strategy.model
        self._has_buckets = isinstance(wrapper, DistributedDataParallel)
        self._copies = copies_of_gradients + self._has_buckets
        self._limit: Limit | None = None
        self._fixed = Footprint()
        self._optimizer_step = 0
        self.batch_bytes = 0

    @property
    def limit(self) -> Limit:
        """Found at first use, when weights and restored state are in place."""
        if self._limit is None:
            held = self.held_now()
            trained = bytes_of((weight for weight in self._module.parameters() if weight.requires_grad), self._device)
            self._fixed = replace(held, gradients=trained * self._copies if self._trainer.optimizers else 0)
            self._limit = find_limit(self._asked, self._device, int(held.total), self._trainer.num_devices)
        return self._limit

    @property
    def fixed(self) -> Footprint:
        _ = self.limit
        return replace(self._fixed, other=self._fixed.other + self.batch_bytes)

    @property
    def room(self) -> float:
        """The bytes that plans may give to activations."""
        return self.limit.usable - self.fixed.total

    @property
    def has_half_weights(self) -> bool:
        return any(map(is_half, self._module.parameters()))

    @property
    def bytes_of_a_sketch(self) -> int:
        """Checks keep their sketches of gradients on the host."""
        trained = (weight for weight in self._module.parameters() if weight.requires_grad)
        return sketch_bytes(trained) if self._device.type == "cpu" else 0

    def held_now(self) -> Footprint:
        weights = list(self._module.parameters())
        state = [tensor for optimizer in self._trainer.optimizers for tensor in state_tensors(optimizer)]
        groups = ([*weights, *self._module.buffers()], [weight.grad for weight in weights], state)
        held = Footprint(*(bytes_of(group, self._device) for group in groups))
        if self._device.type != "cuda":
            return held
        return replace(held, other=max(0, torch.cuda.memory_allocated(self._device) - held.total - self.batch_bytes))

    def held_with(self, batch: Any) -> Footprint:
        """What is held while a step without gradients runs on ``batch``."""
        held = self.held_now()
        if self._device.type == "cuda":  # the allocator has counted every batch
            return replace(held, other=held.other + self.batch_bytes)
        buckets = self.fixed.gradients / self._copies if self._has_buckets else 0
        other = self.batch_bytes + bytes_of(tree.leaves(batch).values(), self._device)
        return replace(held, gradients=held.gradients + buckets, other=other)

    def see_batch(self, batch: Any) -> None:
        # For a loader of unknown length Lightning holds the next batch too, on the host.
        has_next = self._device.type == "cpu" and self._trainer.num_training_batches == float("inf")
        self.batch_bytes = (1 + has_next) * bytes_of(tree.leaves(batch).values(), self._device)

    def learn(self, measurement: Measurement) -> None:
        _ = self.limit
        # CUDA's libraries take their lasting workspaces at first use.
        self._fixed = replace(self._fixed, other=self.held_now().other)
        if measurement.optimizer is not None:
            state, self._optimizer_step = measurement.optimizer
            self._fixed = replace(self._fixed, gradients=measurement.gradients * self._copies, optimizer=state)

    def need(self, activations: float) -> Footprint:
        """The higher of a step's two peaks: in forward and backward, and in the optimizer."""
        fixed = self.fixed
        if self._optimizer_step > activations:
            return replace(fixed, optimizer=fixed.optimizer + self._optimizer_step)
        return replace(fixed, activations=activations)

    def error(self, what: str, need: Footprint, failure: str | None = None) -> MemoryLimitError:
        """Says what does not fit, and what would help. ``failure`` is the error of a real allocation."""
        gap = need.total - self.limit.most
        if failure is None:
            facts = f"{what} needs {need}, which is {show(gap)} over the limit of {self.limit}."
        else:
            facts = f"{what} ran out of memory ({failure}). Known needs: {need}; the limit is {self.limit}."
        remedies = _remedies(need, gap if failure is None else 0, in_16_bits="16" in str(self._trainer.precision))
        if self.limit.is_users and failure is None:
            remedies.append(f"a `memory_limit` of {show(1.05 * need.total)} or more")
        return MemoryLimitError("\n  - ".join([f"{facts} What would close the gap:", *remedies]))


def _remedies(need: Footprint, gap: float, *, in_16_bits: bool) -> list[str]:
    """The techniques that could each save ``gap`` bytes, the largest saving first; failing that, all that save any."""
    activations = need.activations or (0 if gap else need.total)  # unknown after a real failure
    savings = {
        "activation checkpointing, `ChunkedLoss` for a large vocabulary, or shorter rows": 0.7 * activations,
        "mixed precision (`precision: bf16-mixed`), which changes the numbers": 0 if in_16_bits else 0.4 * activations,
        "an optimizer with less state, such as 8-bit AdamW or Adafactor": 0.75 * need.optimizer,
        "LoRA, or freezing layers": 0.95 * (need.gradients + need.optimizer),
        "a smaller or quantized model": 0.7 * (need.weights + need.gradients + need.optimizer),
        "a smaller batch in the loader, with `accumulate_grad_batches`": 0.9
        * need.other
        * (need.other > 0.1 * need.total),
    }
    ranked = sorted((remedy for remedy in savings if savings[remedy]), key=savings.__getitem__, reverse=True)
    return [remedy for remedy in ranked if savings[remedy] >= gap] or [
        f"together with others: {each}" for each in ranked
    ]
