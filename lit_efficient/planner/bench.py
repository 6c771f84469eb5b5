"""Measures the memory and time of setups on one batch."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lit_efficient.core.padding import Padding
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner import optimizers
from lit_efficient.planner.setup import Setup
from lit_efficient.planner.switchboard import Switchboard
from lit_efficient.step import sizing
from lit_efficient.step.gauge import longest_rows, smallest_pieces
from lit_efficient.step.layout import Layout
from lit_efficient.step.stepper import Stepper
from lit_efficient.trials.budget import Footprint
from lit_efficient.trials.memory_model import MemoryModel
from lit_efficient.trials.meter import Shape
from lit_efficient.trials.steps import Failure, Measurement, Step, StepTrials, attempt

# A prediction from a short row runs high, so one up to this many times the room is still put to the test.
_WORTH_A_TRIAL = 1.5
_UNLIKE_SIZES = 1.5


class TrialError(Exception):
    """A setup does not work on this model."""


@dataclass
class _Memory:
    model: MemoryModel = field(default_factory=MemoryModel)
    measured: dict[Shape, Measurement] = field(default_factory=dict)
    too_large: dict[Shape, float] = field(default_factory=dict)
    """With the room that was too small."""
    idle: dict[type[Technique], str | None] = field(default_factory=dict)


class Bench:
    """Every trial of memory is stopped at the room that the limit leaves, and only what fits is timed."""

    def __init__(self, run: Run, stepper: Stepper, board: Switchboard, layout: Layout, step: Step) -> None:
        assert stepper.tuner is not None
        self.run, self.stepper, self.tuner, self.board = run, stepper, stepper.tuner, board
        self.layout, self.step, self.budget = layout, step, stepper.tuner.budget
        self.trials = StepTrials(run.trainer, run.module, step)
        self.optimizer = board.setup.optimizer
        """The one that is really in place."""
        self.knows_optimizer = True
        self.shortage: str | None = None
        """The last allocation that really failed."""
        self._smallest = smallest_pieces(layout, may_cut=stepper.proof.may_cut)
        self._has_run = False
        self._memories: dict[Setup, _Memory] = {}
        self.tuner.gauge.see(layout, run.module)
        self.follow_the_proof()

    @property
    def fewest_rows(self) -> int:
        return self.layout.count if self.tuner.stays_whole else self.stepper.proof.verdict.fewest_rows

    def expect_optimizer(self, name: str | None) -> None:
        """``name`` is in place now. The next trial that has room for its state measures it."""
        self.optimizer, self.knows_optimizer = name, False
        self.budget.expect_optimizer(optimizers.state_bytes(self.run, name))

    def need(self, setup: Setup, rows: int, *, at_any_cost: bool = False) -> Footprint:
        """The peak with the longest ``rows``; for 0, the smallest piece. ``at_any_cost`` ignores the user's limit."""
        memory, padding = self._memory(setup, at_any_cost), self.padding(setup)
        longest = longest_rows(self.layout, padding, rows) if rows else self._smallest[0][0]
        shape = self.layout.shape(longest, padding)
        if not memory.measured:
            return self._footprint(setup, math.inf)
        peak = partial(memory.model.peak, shape.rows, shape.extent, alone=shape.rows == self.layout.count)
        if peak() > self.room(setup) and shape not in memory.measured:
            if peak(hopeful=True) > _WORTH_A_TRIAL * self._guard(setup, at_any_cost):
                return self._footprint(setup, peak(hopeful=True))
            self._measure(setup, memory, longest, padding, at_any_cost)
        return self._footprint(setup, peak())

    def fits(self, setup: Setup, rows: int) -> bool:
        return self.need(setup, rows).total <= self.budget.limit.usable

    def has_room_for(self, setup: Setup, rows: list[int]) -> bool:
        """By prediction alone."""
        memory, shape = self._memory(setup), self.layout.shape(rows, self.padding(setup))
        return bool(memory.measured) and memory.model.peak(shape.rows, shape.extent) <= self.room(setup)

    def why_idle(self, kind: type[Technique], setup: Setup) -> str | None:
        """Why ``kind`` does nothing in ``setup``, if a trial has shown that."""
        return self._memory(setup).idle.get(kind)

    def start_again(self) -> None:
        self._smallest = smallest_pieces(self.layout, may_cut=self.stepper.proof.may_cut)

    def follow_the_proof(self) -> None:
        """A cut row may need no mask, and so says too little about rows that have to keep their padding."""
        (rows, guess), layout = self._smallest[0], self.layout
        is_kept = self.stepper.proof.verdict.finding is not None and self.tuner.padding(layout) is None
        if is_kept and layout.shape(rows, guess) != layout.shape(rows, None):
            self._smallest = [(rows, None) for rows, _ in self._smallest]
            self._memories.clear()

    def room(self, setup: Setup) -> float:
        """The bytes for activations."""
        return self.budget.room + self.saving(setup.optimizer)

    def saving(self, optimizer: str | None) -> float:
        if optimizer == self.optimizer:
            return 0
        return self.budget.fixed.optimizer - optimizers.state_bytes(self.run, optimizer)

    def padding(self, setup: Setup) -> Padding | None:
        if self.stepper.proof.verdict.finding is None:
            return self._smallest[0][1]
        return None if setup.uncut else self.tuner.padding(self.layout)

    def pieces(self, setup: Setup, *, by_memory: bool = True) -> sizing.Plan:
        """Those that the batch would run in."""
        verdict, sizer = self.stepper.proof.verdict, copy.copy(self.tuner.sizer)
        if self.tuner.stays_whole:
            return sizing.whole(self.layout)
        sizer.model, sizer.room = self._memory(setup).model, self.room(setup)
        padding = self.padding(setup)
        return sizer.plan(self.layout, padding, verdict.fewest_rows, for_speed=verdict.is_exact, by_memory=by_memory)

    def is_held_back(self, setup: Setup) -> bool:
        """Whether more memory could make it faster."""
        return bool(setup.fraction) or self.pieces(setup) != self.pieces(setup, by_memory=False)

    def shapes(self, setup: Setup) -> list[Shape]:
        plan = self.pieces(setup)
        return [self.layout.shape(group, plan.padding) for group in plan.groups]

    def peak(self, setup: Setup) -> Footprint:
        """Of the whole batch in its pieces."""
        shapes, model = self.shapes(setup), self._memory(setup).model
        return self._footprint(setup, max(model.peak(s.rows, s.extent, alone=len(shapes) == 1) for s in shapes))

    def seconds(self, setup: Setup) -> float:
        """Of the batch's forward and backward: its largest and smallest piece are timed, and the rest lie between."""
        if self.board.use(setup):
            self._time(*self._smallest[0], replace(setup, compiled=False), alone=False)
        plan = self.pieces(setup)
        cells = np.array([shape.rows * shape.extent for shape in self.shapes(setup)])
        smallest, largest = int(cells.argmin()), int(cells.argmax())
        most = self._time(plan.groups[largest], plan.padding, setup, alone=len(cells) == 1)
        if cells[largest] <= _UNLIKE_SIZES * cells[smallest]:
            return most * float(cells.sum() / cells[largest])
        least = self._time(plan.groups[smallest], plan.padding, setup, alone=False)
        return float(np.interp(cells, cells[[smallest, largest]], [least, most]).sum())

    def seconds_of_the_least(self, setup: Setup) -> float:
        """Of the smallest piece that runs; infinite if it no longer does."""
        self.board.use(setup)
        try:
            return self._time(*self._smallest[0], setup, alone=False)
        except TrialError:
            return math.inf

    def largest_piece(self, setup: Setup) -> Any:
        plan = self.pieces(setup)
        return self.layout.copy_of(max(plan.groups, key=len), plan.padding)

    def hand_over(self, setup: Setup) -> None:
        """Switch to ``setup``, and give the tuner what is known of its memory."""
        memory = self._memory(setup)
        if not self.knows_optimizer:
            self._measure(setup, memory, *self._smallest[0], False)
        self.board.use(setup)
        if self.tuner.measures and memory.measured:
            self.tuner.gauge.adopt(self.layout, self.run.module, memory.measured)

    def _footprint(self, setup: Setup, activations: float) -> Footprint:
        if setup.optimizer == self.optimizer:
            return self.budget.need(activations)
        state = optimizers.state_bytes(self.run, setup.optimizer)
        return replace(self.budget.fixed, optimizer=state, activations=activations)

    def _guard(self, setup: Setup, at_any_cost: bool) -> float:
        return self.budget.spare() if at_any_cost else self.room(setup)

    def _memory(self, setup: Setup, at_any_cost: bool = False) -> _Memory:
        """With at least the smallest piece measured, if that fits."""
        memory = self._memories.setdefault(replace(setup, compiled=False, optimizer=None, uncut=False), _Memory())
        while not memory.measured:
            try:
                self._measure(setup, memory, *self._smallest[0], at_any_cost)
                break
            except TrialError:
                if self._has_run or len(self._smallest) == 1:
                    raise
                del self._smallest[0]
        return memory

    def _measure(self, setup: Setup, memory: _Memory, rows: Any, padding: Padding | None, at_any_cost: bool) -> None:
        shape, most = self.layout.shape(rows, padding), self._guard(setup, at_any_cost)
        if most <= memory.too_large.get(shape, 0):
            return
        self.board.use(setup)
        with_optimizer = not self.knows_optimizer and setup.optimizer == self.optimizer and self.budget.room > 0
        piece = partial(self.layout.copy_of, rows, padding)
        limit = self.budget.limit
        leeway = math.inf if at_any_cost else limit.most - limit.usable + self.budget.absent_state()
        measure = partial(self.trials.measure, piece, shape, with_optimizer=with_optimizer, most=most, leeway=leeway)
        outcome = attempt(measure)
        if isinstance(outcome, Failure) and outcome.is_real_shortage:  # it may pass
            self.shortage, outcome = outcome.summary, attempt(measure)
        if isinstance(outcome, Failure):
            if not outcome.out_of_memory:
                raise TrialError(outcome.summary)
            memory.too_large[shape] = most
            return
        self._has_run = True
        memory.idle = {kind: self.board.why_idle(kind) for kind in setup.arguments()}
        self.knows_optimizer |= with_optimizer
        self.budget.learn(outcome)
        memory.measured[shape] = outcome
        memory.model.add(shape, outcome.timeline, outcome.chunk_growth)

    def _time(self, rows: Any, padding: Padding | None, setup: Setup, *, alone: bool) -> float:
        piece = partial(self.layout.copy_of, rows, padding)
        outcome = attempt(partial(self.trials.time, piece, alone=alone, compiled=setup.compiled))
        if isinstance(outcome, Failure):
            raise TrialError(outcome.summary)
        return outcome
