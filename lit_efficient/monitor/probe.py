"""Counts FLOPs, and on a CPU memory, during a few real steps. Counting slows a step, so most are left alone."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_efficient.core import ambient, tree
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.meter import MemoryMeter, bytes_of
from lit_efficient.core.optimizer_memory import state_tensors
from lit_efficient.core.sharding import is_shard, lockstep_of
from lit_efficient.monitor.counting import Size
from lit_efficient.monitor.flops import FlopCounter

_SPACING = 4
_CLEARLY_LARGER = 1.03


class Probe:
    """Looks at optimizer steps 2, 8, 32 and so on. On a CPU also at the first batch, and at any that is the largest."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer, self._module, self._device = trainer, module, trainer.strategy.root_device
        self._meters_memory = self._device.type != "cuda"
        self._due, self._largest = 2, {"training": -1, "validation": -1}
        self._peak = self._flops = self._gradients = self._runs = 0
        self._work = 0.0
        self._engine = lockstep_of(trainer)
        self.score_bytes = self.most_cells = 0
        if not self._meters_memory:
            torch.cuda.reset_peak_memory_stats(self._device)

    @property
    def flops_per_work(self) -> float:
        return self._flops / self._work if self._work else 0.0

    def is_due(self, step: int, size: Size, *, updates: bool) -> bool:
        """``step`` counts the optimizer steps of this run from 1; ``updates`` is whether this batch ends one."""
        self.most_cells = max(self.most_cells, size.cells)
        if step < 2:
            return self._meters_memory and not self._runs
        is_scheduled = updates and step >= self._due
        self._due *= _SPACING if is_scheduled else 1
        return self._may_raise_peak("training", size.values) or is_scheduled

    def run_training(self, step: Callable[[], Any], batch: Any, work: float, is_in_model: Callable[[], bool]) -> Any:
        with FlopCounter(is_in_model) as counter:
            result = self._metered(step, batch)
        self._runs += 1
        if self._runs == 2 and self._meters_memory:
            self._flops, self._work = 0, 0.0  # techniques may not act on the first batch yet
        self._flops, self._work = self._flops + counter.flops, self._work + work
        self.score_bytes = max(self.score_bytes, counter.score_bytes)
        self.note_gradients()
        return result

    def run_validation(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Wraps ``validation_step``."""
        if not ambient.trials and self._may_raise_peak("validation", sum(map(Tensor.numel, tree.tensors(batch)))):
            return self._metered(lambda: step(batch, *args), batch)
        return step(batch, *args)

    def _may_raise_peak(self, stage: str, values: int) -> bool:
        """Only a batch larger than any before it can, and those soon become rare. CUDA keeps its own peak."""
        is_largest = self._meters_memory and values > _CLEARLY_LARGER * self._largest[stage]
        if is_largest:
            self._largest[stage] = values
        return is_largest

    def note_gradients(self) -> None:
        self._gradients = max(self._gradients, bytes_of(self._held()[1], self._device))

    def peak(self) -> int:
        return self._peak if self._meters_memory else torch.cuda.max_memory_allocated(self._device)

    def footprint(self, peak: float) -> Footprint:
        """Activations are what the other categories leave of the peak, so they include the batch and any scratch."""
        if self._engine is not None:  # which has made the module whole again by now
            weights, gradients, state = self._engine.bytes_on_device()
        else:
            weights, _, state = (bytes_of(group, self._device) for group in self._held())
            gradients = self._gradients
        gradients = min(gradients, max(0.0, peak - weights - state))
        return Footprint(weights, gradients, state, max(0.0, peak - weights - gradients - state))

    def _metered(self, step: Callable[[], Any], batch: Any) -> Any:
        if not self._meters_memory:
            return step()
        with closing(MemoryMeter(self._device)) as meter:
            meter.add([*self._held(), *map(_own_part, tree.leaves(batch).values())])
            try:
                with meter:
                    return step()
            finally:
                self._peak = max(self._peak, meter.peak)

    @torch.no_grad()
    def _held(self) -> list[list[Any]]:
        weights = list(self._module.parameters())
        state = [tensor for optimizer in self._trainer.optimizers for tensor in state_tensors(optimizer)]
        groups: list[list[Any]] = [[*weights, *self._module.buffers()], [weight.grad for weight in weights], state]
        return [[each.to_local() if is_shard(each) else each for each in group] for group in groups]


def _own_part(leaf: Any) -> Any:
    """Leave out a tensor that is a view of the whole dataset, or all of that would count."""
    return leaf if tree.is_plain(leaf) and leaf.untyped_storage().nbytes() <= 2 * leaf.nbytes else None
