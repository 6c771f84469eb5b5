"""This module decides how many rows a micro-batch has: no more than the user allows, and no more than fit.

An accelerator's allocator stops a call that is too large, so there the real steps teach the size. A CPU's does not, and
sharded ranks cannot start a batch again, so there trials grow from one row until the size is known.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from lit_efficient.compat import private
from lit_efficient.core import aligned_sizes
from lit_efficient.core.budget import budget_of
from lit_efficient.core.meter import bytes_of
from lit_efficient.core.sharding import lockstep_of
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching.layout import HookLayout, Layout
from lit_efficient.techniques.batching.measuring import Measurement, measure
from lit_efficient.techniques.batching.trial import CommunicatesError, Failure, StepFunction, attempt, has_lazy_weights
from lit_efficient.techniques.recomputation.fitting import Fitter

INEXACT_SPLIT = "inexact_split"
"""The entry of a strategy's ``allow`` that permits micro-batches whose gradient is not the whole batch's."""

_MOST_TRIALS = 32
_LEAST_GROWTH, _MOST_GROWTH = 1.15, 8
_SHARE_OF_ROOM = 0.78
"""The share of the room that a micro-batch fills. With more, ``Fitting`` would count every call, and recompute."""
_ROWS_THAT_ANY_STEP_TAKES = 4
_BYTES_FOR_A_FEATURE = 32
"""More than any layer keeps for one feature of one position."""
_FIRST_PATIENCE, _MOST_PATIENCE = 2, 4096


@dataclass(frozen=True)
class SizeSettings:
    """These are the user's bounds on a micro-batch."""

    size: int | None = None
    max_tokens: int | None = None
    allows_inexact: bool = False

    @property
    def is_explicit(self) -> bool:
        return self.size is not None or self.max_tokens is not None

    @property
    def splits_any_step(self) -> bool:
        return self.is_explicit or self.allows_inexact

    def rows(self, layout: Layout) -> int:
        by_tokens = layout.count if self.max_tokens is None else self.max_tokens // (layout.width or 1)
        return max(1, min(layout.count, self.size or layout.count, by_tokens))


class _Known(NamedTuple):
    """This is the memory that one call of the step has taken."""

    rows: int
    row_size: int
    found: Measurement

    @property
    def values(self) -> int:
        return self.rows * self.row_size

    def bytes_for_a_row(self, row_size: int) -> float:
        """Bound the bytes of a row in a call that is no smaller. Attention grows with the square of a row's length."""
        return max(self.found.peak, self.found.reserved) / self.values * row_size * max(1, row_size / self.row_size)


class Backoff:
    """This bounds the values in a micro-batch after it has run out of memory.

    It doubles back after a while, and waits longer each time that fails.
    """

    def __init__(self) -> None:
        self.values = math.inf
        self._patience, self._wait, self._is_testing = _FIRST_PATIENCE, 0, False

    def after_shortage(self, rows: int, row_size: int) -> None:
        if self._is_testing:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
        self._is_testing, self._wait = False, self._patience
        self.values = min(self.values, math.ceil(rows / 2) * row_size)

    def after_batch(self, values: int) -> None:
        self._wait -= 1
        if self._wait < 0 and self.values < math.inf:
            self._is_testing = values > self.values
            self.values = 2 * self.values if self._is_testing else math.inf


class Sizer:
    """A sizer learns how much memory one step takes for a row, on the batches of one loader."""

    def __init__(self, run: Run, hook: str, settings: SizeSettings) -> None:
        self._run, self._hook, self.settings = run, hook, settings
        self.budget, self.backoff = budget_of(run), Backoff()
        self._multiples = aligned_sizes.multiples(self.budget.device, str(run.trainer.precision))
        # A size by hand with no limit starts at once.
        self._measures = self.budget.asked is not None or not settings.is_explicit
        self.uses_trials = self.budget.device.type != "cuda" or lockstep_of(run.trainer) is not None
        self._state: object = None
        self._trained: list[bool] = []
        self._last_need: float | None = None
        self._forget()

    def _forget(self) -> None:
        self._known: list[_Known] = []
        self._settled: list[int] = []
        self._most_values = math.inf
        self._trials_left = _MOST_TRIALS

    def see(self, layout: Layout) -> None:
        """Take note of a new batch. Call this before asking anything else about that batch."""
        trainer, weights = self._run.trainer, private.weights_of(self._run.module)
        trained = [weight.requires_grad for weight in weights]
        if trained != self._trained:  # layers that thaw bring gradients, state and activations
            self._trained = trained
            self._forget()
        # The first update may bring state, and so may a callback at an epoch's end.
        if (state := (trained, trainer.global_step > 0, trainer.current_epoch)) != self._state:
            self._state, self._is_lazy = state, has_lazy_weights(self._run.module)
            self.fixed = self.budget.fixed() if self._hook == TRAINING else self.budget.held()
            shapes = [] if self._is_lazy else [getattr(weight, "ds_shape", weight.shape) for weight in weights]
            self._features, self._weights = sum(max(shape, default=1) for shape in shapes), len(shapes)
        # A retry needs a copy of the batch.
        self._batch_bytes = self.budget.whole_batch = 2 * bytes_of(layout.tensors, self.budget.device)

    @property
    def room(self) -> float:
        return self.budget.limit.usable - self.fixed.total - self._batch_bytes

    @property
    def room_for_check(self) -> float:
        """The bytes that a check may take, including those of gradients and optimizer state that do not exist yet."""
        return self.budget.limit.usable - self.budget.held().total - self._batch_bytes

    def is_at_risk(self, layout: Layout) -> bool:
        """False if the batch would fit even if each of its values passed through every layer as a token does."""
        features = self._features + self._weights * (layout.width or 1) + layout.count
        return self._measures and _BYTES_FOR_A_FEATURE * layout.count * layout.row_size * features > self.room

    def rows(self, layout: Layout) -> int:
        """Return the most rows that a micro-batch of this batch may have."""
        asked, fitting = self.settings.rows(layout), self.rows_that_fit(layout)
        return asked if asked <= fitting else self._aligned(layout, fitting)

    def rows_that_fit(self, layout: Layout) -> int:
        most = self.backoff.values / layout.row_size
        if (self._known or self._settled) and self.is_at_risk(layout):
            most = min(most, self._predicted_rows(layout))
        return max(1, int(min(most, layout.count)))

    def wants_trials(self, layout: Layout) -> bool:
        if not (self.uses_trials and self._trials_left > 0 and layout.count > 1) or self._is_lazy:
            return False
        if any(known / 2 <= layout.row_size <= _LEAST_GROWTH * known for known in self._settled):
            return False
        return self.is_at_risk(layout) and self._predicted_rows(layout) < self.settings.rows(layout)

    def run_trials(self, layout: Layout, step: StepFunction) -> str | None:
        """Measure ever more rows, as far as the last trial predicts them to fit. If that fails, return the reason."""
        order, tried = layout.by_length(), 0
        while self._trials_left > 0 and (predicted := int(self._predicted_rows(layout))) < self.settings.rows(layout):
            rows = min(predicted, _MOST_GROWTH * tried or predicted) or (1 if self._known else 2 * tried or 1)
            rows = self._aligned(layout, rows)
            if rows <= _LEAST_GROWTH * tried:
                self._settled.append(layout.row_size)
                break
            outcome = self._measure(layout.sample(order[-rows:]), step)
            if isinstance(outcome, Failure) and outcome.out_of_memory:
                self._most_values = min(self._most_values, max(tried, rows // 2) * layout.row_size or math.inf)
                self._settled.append(layout.row_size)
                break
            # BatchNorm, `squeeze()` and some metrics fail on a single row.
            if isinstance(outcome, Failure) and (self._known or rows >= min(_ROWS_THAT_ANY_STEP_TAKES, layout.count)):
                self._trials_left = 0
                return None if self._known else outcome.summary
            tried = rows
        return None

    def after_call(self, layout: Layout, rows: int) -> None:
        """Learn from a real micro-batch, if ``Fitting`` has counted its activations."""
        fitter = self._run.services.get(Fitter)
        if not self.uses_trials and fitter is not None and (need := fitter.need(self._hook)) != self._last_need:
            self._last_need = need
            # A call with room to spare may be a short last one, which says little about the others.
            if need is not None and need > _SHARE_OF_ROOM * self.room:
                self._known = [_Known(rows, layout.row_size, Measurement(need))]

    def _aligned(self, layout: Layout, rows: int) -> int:
        """Round rows down to a fast multiple, except for sequences, whose matrices have rows × width lines anyway."""
        return rows if layout.width else aligned_sizes.round_down(rows, self._multiples)

    def _measure(self, sample: Layout, step: StepFunction) -> Measurement | Failure:
        self._trials_left -= 1
        work = partial(measure, self._run.trainer, self._run.module, step, sample.batch, self.room)
        try:
            outcome = attempt(partial(work, trains=self._hook == TRAINING, split=True))
        except CommunicatesError:
            return Failure("the step exchanges data with other ranks")
        if isinstance(outcome, Measurement):
            self._known.append(_Known(sample.count, sample.row_size, outcome))
        return outcome

    def _predicted_rows(self, layout: Layout) -> float:
        if not self._known:
            return 0
        for_a_row = min(each.bytes_for_a_row(layout.row_size) for each in self._known)
        room = self.room
        if layout.count * for_a_row <= room:
            return min(layout.count, self._most_values / layout.row_size)
        few, many = (pick(self._known, key=lambda each: each.values) for pick in (min, max))
        if many.values > few.values:
            # What the micro-batches leave adds up, and joining it makes a copy.
            kept = max(0, many.found.kept - few.found.kept) / (many.values - few.values)
            room -= 2 * kept * layout.count * layout.row_size
        return max(0, min(_SHARE_OF_ROOM * room / for_a_row, self._most_values / layout.row_size))


def divide(layout: Layout, rows: int, fewest: int) -> list[range]:
    """Divide a batch into runs of ``rows`` rows. The last two share theirs if the last has fewer than ``fewest``."""
    fewest = 1 if isinstance(layout, HookLayout) else fewest
    rows = max(rows, fewest)
    groups = [range(start, min(start + rows, layout.count)) for start in range(0, layout.count, rows)]
    if len(groups) > 1 and len(groups[-1]) < fewest:
        first, stop = groups[-2].start, layout.count
        middle = stop - (stop - first) // 2
        groups[-2:] = [range(first, middle), range(middle, stop)] if stop - middle >= fewest else [range(first, stop)]
    return groups
