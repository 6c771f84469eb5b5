"""Compares the plan with the step as it would run without the planner, on a few rows."""

import copy
import math
from dataclasses import dataclass
from functools import partial

from lit_efficient.planner.switches import Switches
from lit_efficient.planner.time_budget import TimeBudget
from lit_efficient.planner.trial_runner import TrialError, TrialRunner
from lit_efficient.step.layout import Layout
from lit_efficient.trials.estimator import MemoryEstimator
from lit_efficient.trials.search import largest
from lit_efficient.trials.steps import Failure, attempt

_MOST_ROUNDS = 3


@dataclass(frozen=True)
class Comparison:
    speed: float | None = None
    """How many times as fast the plan is."""
    plain_bytes: float | None = None
    timed_rows: int = 0
    """0 if the speed is worked out from the positions that packing leaves."""


def compare_with_plain(runner: TrialRunner, setup: Switches, time_budget: TimeBudget, update: float) -> Comparison:
    """``update`` is the optimizer's seconds, if they are known. Nothing is decided by the result."""
    layout, plain = runner.layout, Switches(optimizer=setup.optimizer)
    (padded := copy.copy(layout)).packing = None
    if time_budget.is_too_short:
        is_only_packed = layout.packing is not None and not (setup.fraction or setup.sliced)
        return Comparison(padded.shape().tokens / layout.shape().tokens if is_only_packed else None)
    try:
        if setup == plain and layout.packing is None and len(runner.micro_batches(setup)) == 1:
            return Comparison()
        return _timed(runner, padded, setup, time_budget, update)
    except TrialError:
        return Comparison()
    finally:
        runner.slots.use(setup)


def _timed(runner: TrialRunner, padded: Layout, setup: Switches, time_budget: TimeBudget, update: float) -> Comparison:
    plain, whole, estimator = Switches(optimizer=setup.optimizer), padded.shape(), MemoryEstimator(runner.budget)
    runner.times_a_share |= not runner.is_held_back(setup)
    rows = min(padded.count, max(2, math.ceil(padded.count * runner.timed_rows(setup).shape.tokens / whole.tokens)))
    runner.slots.use(plain)
    room, few = runner.room(plain), (padded.for_trial(range(min(count, rows))) for count in (2, 1))
    if all(estimator.measure(sample, runner.trials, room) is not None for sample in few):
        return Comparison()
    rows = largest(1, rows, lambda count: estimator.peak(padded.shape(range(count))) <= room)
    sample, ours, theirs = padded.for_trial(range(rows)), (time_budget.step_seconds or math.inf) - update, math.inf
    for rounds in range(_MOST_ROUNDS):
        start = time_budget.spent
        runner.slots.use(plain)
        seconds = attempt(partial(runner.trials.time, sample.make, alone=True))
        if isinstance(seconds, Failure):
            return Comparison()
        theirs = min(theirs, seconds * padded.count / rows)
        if rounds or math.isinf(ours):  # the search has timed it once
            ours = min(ours, runner.seconds(setup))
        if not time_budget.covers(2 * (time_budget.spent - start)):
            break
    return Comparison((theirs + update) / (ours + update), runner.budget.need(estimator.peak(whole)).total, rows)
