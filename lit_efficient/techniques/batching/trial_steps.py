"""Trial steps that measure memory and time: forward, backward, the optimizer, and evaluation."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lit_efficient.core import log, private, workspace
from lit_efficient.core.devices import is_out_of_memory, is_synchronous
from lit_efficient.core.errors import MemoryLimitError, SettingsError
from lit_efficient.core.generators import generator_states
from lit_efficient.techniques.batching import timer, workload
from lit_efficient.core.gradients import Sketch, sketch, take_gradients, with_dense_gradients
from lit_efficient.core.meter import STOPPED, Kind, MemoryMeter, Shape, bytes_kept_for, bytes_of
from lit_efficient.techniques.batching.optimizer_trial import bytes_to_come, state_tensors, step_taken_back, trained_weights
from lit_efficient.techniques.batching.trial import CommunicatesError, Trial, trial
from lit_efficient.techniques.batching.workload import Workload

Step = Callable[[Any], Any]
"""One of the strategy's steps, for one batch or micro-batch."""

MakeBatch = Callable[[], AbstractContextManager[Any]]
"""Gives a fresh copy each time, since a step may change its batch. The step and its backward run in the block."""

Result = TypeVar("Result")

_STEPS_IN_A_ROW = 3


def loss_of(output: Any) -> Tensor | None:
    """The loss in what ``training_step`` returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not isinstance(loss, Tensor):
        raise SettingsError(
            "`training_step` must return a tensor, a dict with a tensor under 'loss', or None to skip the step."
        )
    return loss


def index_arguments(step: Callable[..., Any]) -> tuple[int, ...]:
    """What Lightning passes to one of the module's steps after the first batch: its index, if the step takes one."""
    return (0,) if is_param_in_hook_signature(step, "batch_idx", min_args=2) else ()


@dataclass(frozen=True)
class Failure:
    """A trial that raised. Holds no traceback, which would keep the trial's activations alive."""

    summary: str
    out_of_memory: bool = False

    @classmethod
    def stopped(cls) -> "Failure":
        return cls(STOPPED, out_of_memory=True)

    @property
    def is_real_shortage(self) -> bool:
        """As opposed to a trial that its meter has stopped."""
        return self.out_of_memory and STOPPED not in self.summary


def attempt(work: Callable[[], Result]) -> Result | Failure:
    """Run a trial. A fault of the user's step is not raised here: the real step meets it again."""
    try:
        return work()
    except (CommunicatesError, SettingsError, MemoryLimitError):
        raise
    except Exception as error:
        failure = Failure(log.summary(error), is_out_of_memory(error))
    if failure.out_of_memory:
        release_memory()
    return failure


def release_memory() -> None:
    """After a failed allocation: the error's frames may have been part of a cycle."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@dataclass
class Measurement:
    timeline: np.ndarray
    chunk_growth: float
    gradients: int = 0
    optimizer: tuple[int, int] | None = None
    """The bytes of its state, and of what its step needs beside that."""
    kept: int = 0
    """What an evaluation step returns or stores."""
    sparse_gradients: int = 0
    workload: Workload = field(default_factory=dict)


class StepTrials:
    """``trains`` is false for a validation or test step."""

    def __init__(self, trainer: Trainer, module: LightningModule, step: Step, *, trains: bool = True) -> None:
        self._trainer, self._module, self._step, self.trains = trainer, module, step, trains
        self._device = trainer.strategy.root_device
        self._unseen_bytes = 0
        self.writes: bool | None = None
        """Whether the step writes to weights or large buffers; known once it has been measured."""
        self.draws = False
        """Whether a measured step drew random numbers."""

    def measure(
        self,
        make_batch: MakeBatch,
        shape: Shape,
        with_optimizer: bool,
        most: float = math.inf,
        leeway: float = math.inf,
        *,
        is_alone: bool = False,
    ) -> Measurement:
        """In training, gradients are there already: those of the last update, or of an earlier micro-batch.

        If it ``is_alone`` in its batch, they are gone in backward, and their room is free for the new ones.
        """
        weights = list(self._module.parameters()) if self.trains else []
        is_alone &= self._module.automatic_optimization
        with trial(self._trainer, self._module, pretends=True) as state:
            credit = bytes_of(with_dense_gradients(self._module), self._device) * (self.trains and is_alone)
            if self.trains and not is_alone:
                self._start_gradients()
            generators = generator_states(self._device)
            with workload.watching(self._module) as seen, self._metered(shape, most + credit, leeway) as meter:
                if credit:
                    self._start_gradients()
                result = self._run(make_batch, meter, clears=is_alone)
            self.draws |= generator_states(self._device) != generators
            self.writes = self.writes or state.needs_watching
            for weight in weights:
                if weight.grad is not None and not meter.was_reached(weight.grad):
                    weight.grad = None
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            found = Measurement(meter.timeline, meter.chunk_growth, bytes_of(gradients, self._device), workload=seen)
            found.timeline[:, Kind.OTHER] += self._unseen_bytes - credit
            found.sparse_gradients, found.kept = (
                sum(map(private.sparse_bytes, gradients)),
                meter.live * (not self.trains),
            )
            found.optimizer = self._optimizer_step(state, result) if with_optimizer else None
        return found

    def time(self, make_batch: MakeBatch, *, alone: bool, compiled: bool = False) -> float:
        """The seconds of forward and backward. ``alone``: as the batch's only micro-batch."""
        with trial(self._trainer, self._module, watched=self._needs_watching, compiled=compiled):
            if not alone:
                self._start_gradients()
            # In a run, the host queues the next step while the device still works on this one.
            steps = 1 if is_synchronous(self._device) else _STEPS_IN_A_ROW
            return (
                timer.seconds(lambda: [self._run(make_batch, clears=alone) for _ in range(steps)], self._device) / steps
            )

    def gradient(self, make_batch: MakeBatch, *, compiled: bool) -> tuple[Sketch, int]:
        """At the run's precision, and with the same random numbers every time. Also the bytes kept for backward."""
        kept: list[int] = []
        with trial(self._trainer, self._module, watched=self._needs_watching, compiled=compiled):
            self._run(make_batch, before_backward=lambda loss: kept.append(bytes_kept_for(loss)))
            return sketch({name: weight.grad for name, weight in self._module.named_parameters()}), kept[0]

    @property
    def _needs_watching(self) -> bool:
        return self.writes is not False or self._trainer.world_size > 1

    def time_optimizer(self, make_batch: MakeBatch) -> float:
        """The seconds of an update once the state exists; 0 for an optimizer that cannot be tried."""
        with trial(self._trainer, self._module) as state:
            loss = self._run(make_batch)

            def second_step(optimizer: Optimizer) -> float:
                with self._steps_taken_back(state, optimizer, loss) as step:
                    step()
                    return timer.seconds(step, self._device)

            outcomes = [attempt(partial(second_step, optimizer)) for optimizer in self._trainer.optimizers]
        return sum(outcome for outcome in outcomes if isinstance(outcome, float))

    def _start_gradients(self) -> None:
        for weight in with_dense_gradients(self._module):
            weight.grad = torch.zeros_like(weight)

    def _run(
        self,
        make_batch: MakeBatch,
        meter: MemoryMeter | None = None,
        *,
        clears: bool = False,
        before_backward: Callable[[Tensor], None] = lambda loss: None,
    ) -> Any:
        """Gives the loss, or what an evaluation step returns."""
        embeddings = workspace.large_embeddings(self._module) if self.trains and not clears else []
        with workspace.shared(embeddings, self._device, meter) as space, make_batch() as batch:
            output = self._step(batch)
            if not self.trains:
                return output
            if (loss := loss_of(output)) is None:
                raise ValueError("the step skips these rows")
            before_backward(loss)
            if clears:
                take_gradients(self._module.parameters())
            with space.backward():
                self._module.backward(loss)
        return loss.detach()

    @contextmanager
    def _metered(self, shape: Shape, most: float = math.inf, leeway: float = math.inf) -> Iterator[MemoryMeter]:
        is_cuda = self._device.type == "cuda"
        held, highest = (
            (torch.cuda.memory_allocated(self._device), torch.cuda.max_memory_allocated(self._device))
            if is_cuda
            else (0, 0)
        )
        with MemoryMeter(self._device, shape, self._module.parameters(), most, leeway) as meter:
            yield meter
        # Kernels' own scratch shows only in the allocator's peak, which is the user's and so is not reset.
        reached = torch.cuda.max_memory_allocated(self._device) if is_cuda else 0
        # Libraries' lasting workspaces are no part of a step.
        lasting = max(0, torch.cuda.memory_allocated(self._device) - held - meter.live) if is_cuda else 0
        # In its benchmark mode cuDNN takes whatever is free, once for each shape, and makes do with less.
        is_telling = reached > highest and not torch.backends.cudnn.benchmark
        self._unseen_bytes = max(0, reached - held - lasting - meter.peak) if is_telling else 0

    @contextmanager
    def _steps_taken_back(self, state: Trial, optimizer: Optimizer, loss: Tensor) -> Iterator[Callable[[], Any]]:
        state.stop_watching([*trained_weights(optimizer), *state_tensors(optimizer)])
        with step_taken_back(optimizer):
            # Not through the module's `optimizer_step`, which may also step schedules and averages.
            yield partial(optimizer.step, closure=lambda: loss)

    def _optimizer_step(self, state: Trial, loss: Tensor) -> tuple[int, int]:
        def metered_step(optimizer: Optimizer) -> tuple[int, int]:
            with self._steps_taken_back(state, optimizer, loss) as step, MemoryMeter(self._device) as meter:
                step()
                return bytes_of(state_tensors(optimizer), self._device), meter.peak

        kept = transient = 0
        for optimizer in self._trainer.optimizers:
            before = bytes_of(state_tensors(optimizer), self._device)
            outcome = attempt(partial(metered_step, optimizer))
            if isinstance(outcome, Failure):
                if outcome.out_of_memory:
                    raise torch.OutOfMemoryError(f"out of memory in the optimizer's step ({outcome.summary})")
                # It needs the real loop, or there is no room for the file: assume Adam's two moments.
                outcome = (max(before, 2 * bytes_of(trained_weights(optimizer), self._device)), 0)
            kept, transient = (
                kept + max(outcome[0], bytes_to_come(optimizer)),
                max(transient, outcome[1] - (outcome[0] - before)),
            )
        return kept, transient
