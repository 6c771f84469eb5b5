"""This module measures the memory of a step in a trial, for ``MicroBatching`` and ``BatchScaling``."""

from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_efficient.core import workspace
from lit_efficient.core.gradients import with_dense_gradients
from lit_efficient.core.steps import loss_of
from lit_efficient.techniques.batching.trial import StepFunction, StoppingMeter, backward, trial
from lit_efficient.techniques.recomputation.room import GRADIENTS_IN_FLIGHT


class Measurement(NamedTuple):
    """A measurement holds the bytes that one call of the step has taken."""

    peak: float
    """The most bytes that the call held, beside weights and one set of gradients."""
    kept: float = 0
    """What it left behind: its outputs, and sparse gradients."""
    reserved: float = 0
    """What ``Fitting``, which sees only the forward pass, would take it to need."""


def measure(
    trainer: Trainer, module: LightningModule, step: StepFunction, batch: Any, most: float, *, trains: bool, split: bool
) -> Measurement:
    """Measure a trial step, which may change ``batch``. Above ``most`` bytes, it ends as if out of memory."""
    device = trainer.strategy.root_device
    with trial(trainer, module, pretends=True):
        for weight in with_dense_gradients(module) if trains else ():
            weight.grad = torch.zeros_like(weight)
        is_cuda, meter = device.type == "cuda", StoppingMeter(device, most)
        held = torch.cuda.memory_allocated(device) if is_cuda else 0
        highest = torch.cuda.max_memory_allocated(device) if is_cuda else 0
        with meter, workspace.shared(workspace.large_embeddings(module) if trains and split else [], device) as space:
            output = step(batch)
            reserved = meter.live + GRADIENTS_IN_FLIGHT * meter.largest * trains
            if trains:
                if (loss := loss_of(output)) is None:
                    raise ValueError("the step skips these rows")
                with space.backward():
                    backward(loss)
        meter.close()
        # A kernel's own scratch shows only in the allocator's peak, which is the user's and so is not reset.
        reached = torch.cuda.max_memory_allocated(device) if is_cuda else 0
        # In its benchmark mode cuDNN takes whatever is free, once for each shape, and makes do with less.
        by_allocator = reached - held if reached > highest and not torch.backends.cudnn.benchmark else 0
        return Measurement(max(meter.peak, by_allocator, 1), meter.live, reserved)
