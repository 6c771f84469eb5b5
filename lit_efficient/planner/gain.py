"""Compares the plan with the step as it would run without the planner, on a few rows."""

import copy
import math
from dataclasses import dataclass
from functools import partial

from lit_efficient.planner.search import Candidate
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.time_budget import TimeBudget
from lit_efficient.planner.trial_runner import TrialError, TrialRunner
from lit_efficient.trials.estimator import MemoryEstimator, Sample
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
    plain_row_fits: bool = True


class Comparer:
    """Nothing is decided by its result. ``update`` is the optimizer's seconds, if they are known."""

    def __init__(
        self, runner: TrialRunner, time_budget: TimeBudget, candidates: list[Candidate], update: float
    ) -> None:
        self._runner, self._time_budget, self._update = runner, time_budget, update
        self._seconds = {each.setup: each.seconds for each in candidates}
        self._padded = copy.copy(runner.layout)
        self._padded.packing = None

    def compare(self, setup: Switches, plain: Switches) -> Comparison:
        runner, layout = self._runner, self._runner.layout
        if self._time_budget.is_too_short:
            is_only_packed = layout.packing is not None and not (setup.fraction or setup.sliced)
            return Comparison(self._padded.shape().tokens / layout.shape().tokens if is_only_packed else None)
        try:
            if layout.packing is None and len(runner.micro_batches(setup)) == 1:
                if setup == plain:
                    return Comparison()
                if {setup, plain} <= self._seconds.keys():  # the search has timed them side by side
                    speed, rows = self._seconds[plain] / self._seconds[setup], runner.timed_rows(setup).shape.rows
                    return Comparison(speed, runner.peak(plain).total, rows)
            return self._measured(setup, plain)
        except TrialError:
            return Comparison()
        finally:
            runner.slots.use(setup)

    def _measured(self, setup: Switches, plain: Switches) -> Comparison:
        runner, padded, estimator = self._runner, self._padded, MemoryEstimator(self._runner.budget)
        runner.times_a_share |= not runner.is_held_back(setup)
        share, room = runner.timed_rows(setup).shape.tokens / padded.shape().tokens, runner.room(plain)
        runner.slots.use(plain)
        for count in (min(2, padded.count), 1):
            if (failure := estimator.measure(padded.for_trial(range(count)), runner.trials, room)) is None:
                break
        else:
            return Comparison(plain_row_fits=not (failure and failure.out_of_memory))
        most = min(padded.count, max(2, math.ceil(share * padded.count)))
        rows = largest(1, most, lambda count: estimator.peak(padded.shape(range(count))) <= room)
        speed = self._speed(setup, plain, padded.for_trial(range(rows)))
        return Comparison(speed, runner.budget.need(estimator.peak(padded.shape())).total, rows)

    def _speed(self, setup: Switches, plain: Switches, sample: Sample) -> float:
        runner, time_budget = self._runner, self._time_budget
        ours, theirs = self._seconds.get(setup, math.inf), math.inf
        for rounds in range(_MOST_ROUNDS):
            start = time_budget.spent
            runner.slots.use(plain)
            if isinstance(seconds := attempt(partial(runner.trials.time, sample.make, alone=True)), Failure):
                raise TrialError(seconds.summary)
            theirs = min(theirs, seconds * self._padded.count / sample.shape.rows + self._update)
            if rounds or math.isinf(ours):
                ours = min(ours, runner.seconds(setup) + self._update)
            if not time_budget.covers(2 * (time_budget.spent - start)):
                break
        return theirs / ours
