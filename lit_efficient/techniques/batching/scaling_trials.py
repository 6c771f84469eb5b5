"""This module searches for the size of ``BatchScaling``, with trials on whole batches from the training loader.

``scaling`` then gives the loader the size that was found.
"""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lit_efficient.compat import private
from lit_efficient.core import aligned_sizes, log, timer, tree
from lit_efficient.core.budget import budget_of
from lit_efficient.core.devices import is_out_of_memory, is_synchronous, release_memory
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.footprint import Footprint
from lit_efficient.core.gradients import take_gradients
from lit_efficient.core.meter import bytes_of
from lit_efficient.core.steps import index_arguments, loss_of
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching import loaders
from lit_efficient.techniques.batching.layout import LayoutReader, OpaqueLayout
from lit_efficient.techniques.batching.measuring import measure
from lit_efficient.techniques.batching.trial import Failure, OverLimitError, attempt, backward, has_lazy_weights, trial

_MARGIN, _PRECISION = 0.1, 0.03
_WORTHWHILE_GAIN = 1.05
_TIMINGS = _STEPS_IN_A_ROW = 3
_PASSES_OF_AN_UPDATE = 5
"""An update takes about as long as this many passes over the gradients."""


class SizeSearch:
    """A search predicts a size from the smaller ones before it loads it, so that no trial goes far over the limit."""

    def __init__(self, run: Run, loader: DataLoader[Any]) -> None:
        self._trainer, self._module, self._loader = run.trainer, run.module, loader
        self.budget = budget_of(run)
        self._rows_for_one = 0.0
        self._failure: str | None = None
        self._least: Footprint | None = None
        self._ran_dry = False
        """Whether a stream had too few samples for some size."""
        self.needs: dict[int, Footprint] = {}
        """The memory of each size that has fitted."""

    @cached_property
    def _fixed(self) -> Footprint:
        return self.budget.fixed()

    def best(self, goal: str, first: int, usual: int, cap: int, cap_reason: str) -> tuple[int, str]:
        """The size from ``first`` to ``cap``, and the reason for it. ``usual`` is the loader's own."""
        if (most := self._largest(first, usual)) == usual:
            if goal == "fastest":
                fastest, most = self._fastest(most, cap)
                if fastest <= (1 - _MARGIN) * most:
                    return fastest, "larger batches were no faster"
            most = self._largest(most, cap)
        if most == cap:
            return most, cap_reason
        # Each worker fills its own batches from its share of a stream.
        size = self._with_margin(most // (max(1, self._loader.num_workers) if self._ran_dry else 1), first)
        while size > first and size not in self.needs and not self._fits(size):
            size = self._with_margin(size, first)
        if self._ran_dry:
            return size, f"the stream has about {most} samples"
        return size, f"{most} is the most that fits, less a margin"

    def smallest(self, usual: int) -> int:
        """Start small, since nothing is known yet; but BatchNorm or `squeeze()` may need more than a row."""
        if has_lazy_weights(self._module):
            raise ValueError("lazy layers get their shapes in the first step")
        for size in dict.fromkeys((1, min(2, usual), usual)):
            try:
                fits = self._fits(size)
                break
            except Exception as error:
                if size == usual or isinstance(error, SettingsError):
                    raise
        if self._ran_dry:
            raise ValueError("the loader has no batch")
        if not fits:
            raise self.budget.error(f"A training step on a batch of {size}", self._least or self._fixed, self._failure)
        return size

    def _largest(self, good: int, cap: int) -> int:
        """It doubles before it bisects, so that no size is tried that is far above one that has fitted."""
        bad = cap + 1
        while good < cap and bad - good > max(1, _PRECISION * good * (bad <= cap)):
            size = min(2 * aligned_sizes.power_of_two(good), cap) if bad > cap else (good + bad) // 2
            good, bad = (size, bad) if self._fits(size) else (good, size)
        return good

    def _fastest(self, size: int, cap: int) -> tuple[int, int]:
        """Double until twice in a row that brings no clear gain. Gives the fastest size, and the largest that ran."""
        best, best_speed, misses = size, size / self._seconds(size), 0
        while size < cap and misses < 2 and self._fits(larger := min(2 * aligned_sizes.power_of_two(size), cap)):
            size, speed, misses = larger, larger / self._seconds(larger), misses + 1
            if speed > _WORTHWHILE_GAIN * best_speed:
                best, best_speed, misses = size, speed, 0
        return best, size

    def _with_margin(self, size: int, fewest: int) -> int:
        multiples = aligned_sizes.multiples(self.budget.device, str(self._trainer.precision))
        return max(fewest, aligned_sizes.round_down(max(1, int((1 - _MARGIN) * size)), multiples))

    def _fits(self, size: int) -> bool:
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

    def _seconds(self, size: int) -> float:
        """Of a step with its update, which a larger batch spreads over more rows."""
        timings = [attempt(partial(self._time, self._load(size))) for _ in range(_TIMINGS)]
        return min((each for each in timings if not isinstance(each, Failure)), default=math.inf)

    def _predicted(self, size: int) -> float:
        """On the line through the two nearest sizes. The peak is convex, so above them that runs low if anything."""
        nearest = sorted(self.needs, key=lambda known: abs(known - size))[:2]
        if len(nearest) < 2:
            return 0
        first, second = (self.needs[each].total for each in nearest)
        return first + (second - first) * (size - nearest[0]) / (nearest[1] - nearest[0])

    def _measure(self, size: int) -> bool:
        batch = self._load(size)
        if batch is None or self._is_short(batch, size):
            self._ran_dry = True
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
        if not loaders.is_stream(self._loader) or isinstance(layout, OpaqueLayout):
            return False
        self._rows_for_one = self._rows_for_one or layout.count / size  # a collate function may pack samples
        return self._rows_for_one == 1 and layout.count < size

    def _load(self, size: int) -> Any:
        batch = loaders.first_batch(self._loader, size)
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
