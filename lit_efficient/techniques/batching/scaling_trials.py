"""This module tries whole batches of other sizes from the training loader, for ``BatchScaling``."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from lit_efficient.compat import private
from lit_efficient.core import log, timer, tree
from lit_efficient.core.budget import budget_of
from lit_efficient.core.devices import is_out_of_memory, is_synchronous, release_memory
from lit_efficient.core.errors import MemoryLimitError
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.gradients import take_gradients
from lit_efficient.core.meter import bytes_of
from lit_efficient.core.steps import index_arguments, loss_of
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching.layout import LayoutReader, OpaqueLayout
from lit_efficient.techniques.batching.measuring import measure
from lit_efficient.techniques.batching.peek import Peek
from lit_efficient.techniques.batching.trial import (
    Failure,
    OverLimitError,
    attempt,
    backward,
    has_lazy_weights,
    trial,
)

_TIMINGS = _STEPS_IN_A_ROW = 3
_PASSES_OF_AN_UPDATE = 5
"""An update takes about as long as this many passes over the gradients."""


class SizeTrials:
    """This measures and times batch sizes. Each is first predicted from others, so no trial goes far over the limit."""

    def __init__(self, run: Run, peek: Peek) -> None:
        self._trainer, self._module, self._peek = run.trainer, run.module, peek
        self.budget = budget_of(run)
        self._rows_for_one = 0.0
        self._failure: str | None = None
        self._least: Footprint | None = None
        self.ran_dry = False
        """Whether a stream had too few samples for some size."""
        self.needs: dict[int, Footprint] = {}
        """The memory that each size took, for the sizes that fitted."""

    @cached_property
    def _fixed(self) -> Footprint:
        return self.budget.fixed()

    def fits(self, size: int) -> bool:
        """Whether a step on ``size`` rows fits the limit. Any error other than running out of memory is raised."""
        if has_lazy_weights(self._module):
            raise ValueError("lazy layers get their shapes in the first step")
        self._failure = None
        if self._predicted(size) > self.budget.limit.usable:
            return False
        try:
            return self._measure(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._failure = None if isinstance(error, OverLimitError) else log.summary(error)
        release_memory()
        return False

    def seconds(self, size: int) -> float:
        """Time a step on ``size`` rows with its update, which a larger batch spreads over more rows."""
        timings = [attempt(partial(self._time, self._load(size))) for _ in range(_TIMINGS)]
        return min((each for each in timings if not isinstance(each, Failure)), default=math.inf)

    def error(self, size: int) -> MemoryLimitError:
        """Make the error for a run in which even the smallest size did not fit."""
        return self.budget.error(f"A training step on a batch of {size}", self._least or self._fixed, self._failure)

    def _predicted(self, size: int) -> float:
        """Predict the peak linearly from the two nearest sizes. It is convex, so above them this errs low."""
        nearest = sorted(self.needs, key=lambda known: abs(known - size))[:2]
        if len(nearest) < 2:
            return 0
        first, second = (self.needs[each].total for each in nearest)
        return first + (second - first) * (size - nearest[0]) / (nearest[1] - nearest[0])

    def _measure(self, size: int) -> bool:
        batch = self._load(size)
        if batch is None or self._is_short(batch, size):
            self.ran_dry = True
            return False
        # The loader has the next batch ready.
        need = replace(self._fixed, other=self._fixed.other + 2 * bytes_of(tree.tensors(batch), self.budget.device))
        # The first size is measured whatever it takes, so that an error can give its need.
        room = self.budget.limit.usable - need.total if self.needs else math.inf
        found = measure(self._trainer, self._module, self._step, batch, room, trains=True, split=False)
        need = replace(need, activations=max(found.peak + found.kept, found.reserved, self.budget.for_update()))
        self._least = self._least or need
        if need.total <= self.budget.limit.usable:
            self.needs[size] = need
        return size in self.needs

    def _is_short(self, batch: Any, size: int) -> bool:
        layout = LayoutReader(self._trainer, self._module).read(batch, size)
        if not self._peek.is_stream or isinstance(layout, OpaqueLayout):
            return False
        self._rows_for_one = self._rows_for_one or layout.count / size  # a collate function may pack samples
        return self._rows_for_one == 1 and layout.count < size

    def _load(self, size: int) -> Any:
        batch = self._peek.first_batch(size)
        with trial(self._trainer, self._module):
            return None if batch is None else tree.fresh(private.transferred(self._trainer, batch))

    def _step(self, batch: Any) -> Any:
        return self._trainer.strategy.training_step(batch, *index_arguments(self._module.training_step))

    def _time(self, batch: Any) -> float:
        device, weights = self.budget.device, private.weights_of(self._module)
        # In a run, the host queues the next step while the device still works on this one.
        count = 1 if is_synchronous(device) else _STEPS_IN_A_ROW

        def steps() -> None:
            for _ in range(count):
                take_gradients(weights)
                if (loss := loss_of(self._step(tree.fresh(batch)))) is not None:
                    backward(loss)

        with trial(self._trainer, self._module, pretends=True):
            seconds = timer.seconds(steps, device) / count
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            with torch.no_grad():
                one_pass = timer.seconds(partial(private.scale_all, gradients, 0.5), device)
        return seconds + _PASSES_OF_AN_UPDATE * one_pass / self._trainer.accumulate_grad_batches
