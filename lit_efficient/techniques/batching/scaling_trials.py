"""Tries whole batches of other sizes from the training loader."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from lit_efficient.core import log, private, tree
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching.layout import LayoutReader, OpaqueLayout
from lit_efficient.core.budget import Budget
from lit_efficient.core.footprint import Footprint
from lit_efficient.techniques.batching.memory_model import MemoryModel
from lit_efficient.core.meter import Shape
from lit_efficient.techniques.batching.peek import Peek
from lit_efficient.techniques.batching.trial_steps import Failure, MakeBatch, StepTrials, attempt, index_arguments, release_memory
from lit_efficient.techniques.batching.trial import trial

_TIMINGS = 3


class SizeTrials:
    """A size is predicted from the smaller ones before it is loaded, and again before it runs."""

    def __init__(self, run: Run, peek: Peek, budget: Budget) -> None:
        self._run, self._peek = run, peek
        trainer, args = run.trainer, index_arguments(run.module.training_step)
        self._trials = StepTrials(trainer, run.module, lambda batch: trainer.strategy.training_step(batch, *args))
        self.budget = budget
        self._model = MemoryModel()
        self._shape: Shape | None = None
        self._bytes_per_row = self._rows_for_one = 0.0
        self.ran_dry = False
        """A stream had too few samples for some size."""
        self._optimizer_seconds: float | None = None
        self._failure: str | None = None
        self.needs: dict[int, Footprint] = {}
        """Of the sizes that ran."""

    def fits(self, size: int, *, with_optimizer: bool) -> bool:
        """Errors other than running out of memory pass."""
        self._failure = None
        if self._shape and not self._is_predicted_to_fit(replace(self._shape, rows=size)):
            return False
        try:
            return self._measure(size, with_optimizer)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._failure = log.summary(error)
        release_memory()
        return False

    def seconds(self, size: int) -> float:
        """Of a step with its update, which a larger batch spreads over more rows."""
        batch = self._load(size)
        if self._optimizer_seconds is None:
            update = self._trials.time_optimizer(_copies_of(batch))
            self._optimizer_seconds = update / self._run.trainer.accumulate_grad_batches
        timings = [attempt(lambda: self._trials.time(_copies_of(batch), alone=True)) for _ in range(_TIMINGS)]
        best = min((each for each in timings if not isinstance(each, Failure)), default=math.inf)
        return best + self._optimizer_seconds

    def error(self, size: int) -> MemoryLimitError:
        """For the smallest size, which did not fit."""
        need = self._need(self._shape) if self._shape else self.budget.fixed
        return self.budget.error(f"A training step on a batch of {size}", need, self._failure)

    def _measure(self, size: int, with_optimizer: bool) -> bool:
        batch = self._load(size)
        if batch is None:
            self.ran_dry = True
            return False
        self.budget.see_batch(batch)
        self._bytes_per_row = self.budget.batch_bytes / size
        layout = LayoutReader(self._run.trainer, self._run.module).read(batch, size)
        if (
            self._peek.is_stream
            and not isinstance(layout, OpaqueLayout)
            and self._rows_for_one == 1
            and layout.count < size
        ):
            self.ran_dry = True
            return False
        self._rows_for_one = self._rows_for_one or layout.count / size  # a collate function may pack samples
        shape = Shape(size) if isinstance(layout, OpaqueLayout) else replace(layout.shape(), rows=size)
        if not self._is_predicted_to_fit(shape):
            return False
        measurement = self._trials.measure(_copies_of(batch), shape, with_optimizer)
        self._model.add(shape, measurement.timeline, measurement.chunk_growth)
        self._shape = shape
        self.budget.learn(measurement)
        if not self._is_predicted_to_fit(shape):  # the optimizer's state was not there beside the activations
            return False
        self.needs[size] = self._need(shape)
        return True

    def _load(self, size: int) -> Any:
        batch = self._peek.first_batch(size)
        with trial(self._run.trainer, self._run.module):
            return None if batch is None else private.transferred(self._run.trainer, batch)

    def _need(self, shape: Shape) -> Footprint:
        self.budget.batch_bytes = int(self._bytes_per_row * shape.rows)
        return self.budget.need(self._model.peak(shape) if self._shape else 0)

    def _is_predicted_to_fit(self, shape: Shape) -> bool:
        return self._need(shape).total <= self.budget.limit.usable


def _copies_of(batch: Any) -> MakeBatch:
    return lambda: nullcontext(tree.fresh(batch))
