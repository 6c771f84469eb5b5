"""Keeps the memory model of training true, with trials on pieces that are known to fit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from lit_efficient.core.padding import Padding, guess_padding
from lit_efficient.step.ceiling import TRIES_AT_SMALLEST
from lit_efficient.step.layout import Layout, RowLayout
from lit_efficient.step.sizing import Plan, Sizer
from lit_efficient.trials.budget import Budget, Footprint
from lit_efficient.trials.meter import Shape
from lit_efficient.trials.steps import Failure, Measurement, StepTrials, attempt

_MOST_MEASUREMENTS = 16
_MOST_PER_BATCH = 4
_MUCH_LONGER = 1.5
_SKETCHES_IN_A_CHECK = 5


def smallest_pieces(layout: Layout, *, may_cut: bool) -> list[tuple[list[int], Padding | None]]:
    """To try in turn: whether one row or a cut row works is not known yet, and a short row may have no labels."""
    can_guess = may_cut and isinstance(layout, RowLayout) and layout.may_be_padded
    guess = guess_padding(layout.profile) if can_guess and isinstance(layout, RowLayout) else None
    order = np.argsort(layout.lengths(guess).sum(1), kind="stable").tolist()
    return [(order[:1], guess), (order[-1:], guess), (order[:1], None), (order[:2], None), (order[-4:], None)]


def longest_rows(layout: Layout, padding: Padding | None, count: int) -> list[int]:
    return np.argsort(-layout.lengths(padding).sum(1), kind="stable")[:count].tolist()


class Gauge:
    def __init__(self, sizer: Sizer, budget: Budget) -> None:
        self._trained: list[bool] = []
        self._sparse_per_cell = 0.0
        self._sizer, self.budget, self._model = sizer, budget, sizer.model
        self._trials_left = _MOST_MEASUREMENTS
        self.obstacle: str | None = None
        """Why nothing could be measured."""

    @property
    def has_measured(self) -> bool:
        return bool(self._model.shapes)

    def see(self, layout: Layout, module: nn.Module) -> None:
        trained = [weight.requires_grad for weight in module.parameters()]
        if trained != self._trained:  # unfrozen layers bring gradients, state and activations
            self._trained, self._trials_left = trained, _MOST_MEASUREMENTS
            self._model.clear()
        self.budget.see_batch(layout.batch)
        self._update_room(layout)

    def _update_room(self, layout: Layout) -> None:
        if self._sparse_per_cell:  # they grow with the whole batch, and adding a piece's makes a new tensor
            self.budget.sparse_gradients = 2 * self._sparse_per_cell * layout.count * layout.shape([0], None).extent
        self._sizer.room = self.budget.room

    def start(self, layout: Layout, trials: StepTrials, *, may_cut: bool) -> None:
        """Measure the smallest piece there is, and the optimizer. Everything else is predicted before it runs."""
        if self.budget.fixed.total > self.budget.limit.most:
            raise self.budget.error("Before any activations or optimizer state, training", self.budget.fixed)
        shortages = 0
        for rows, padding in smallest_pieces(layout, may_cut=may_cut) if self._trials_left > 0 else ():
            failure = self.measure(layout, rows, padding, trials, with_optimizer=True)
            if failure is None:
                self.obstacle = None
                return
            shortages += failure.out_of_memory
            if shortages == TRIES_AT_SMALLEST:
                raise self.budget.error("A training step on the smallest piece", self.budget.fixed, failure.summary)
            self.obstacle = f"trial steps fail ({failure.summary})"

    def check_longest(self, layout: Layout, padding: Padding | None, fewest_rows: int, trials: StepTrials) -> Footprint:
        """What the longest rows need when they run alone; measured if nothing so long has been, and it may fit."""
        rows = longest_rows(layout, padding, fewest_rows)
        shape, alone = layout.shape(rows, padding), len(rows) == layout.count
        longest = max(each.extent for each in self._model.shapes)
        is_doubtful = shape.extent > longest and not self._sizer.fits(shape.rows, shape.extent)
        if (is_doubtful or shape.extent > _MUCH_LONGER * longest) and self._trials_left > 0:
            hope = self.budget.need(self._model.peak(shape.rows, shape.extent, hopeful=True))
            # The meter stops a trial at the limit, one tensor late. Only the user's limit leaves room for that.
            if hope.total <= self.budget.limit.most or self.budget.limit.is_users:
                self.measure(layout, rows, padding, trials, most=self.budget.limit.most - self.budget.fixed.total)
        return self.budget.need(self._model.peak(shape.rows, shape.extent, alone=alone))

    def refine(self, layout: Layout, make_plan: Callable[[bool], Plan], trials: StepTrials) -> Plan:
        """Plan. While predictions from afar, which run high, hold the pieces back, measure one and plan again."""
        plan = make_plan(True)
        if self._trials_left <= 0 or len(plan.groups) == 1 or plan == make_plan(False):
            return plan
        for _ in range(min(_MOST_PER_BATCH, self._trials_left)):
            shapes = [layout.shape(group, plan.padding) for group in plan.groups]
            unknown = {
                self._model.peak(shape.rows, shape.extent): group
                for shape, group in zip(shapes, plan.groups, strict=True)
                if self._sizer.fits(shape.rows, shape.extent)
                and not self._sizer.fits(2 * shape.rows, shape.extent)
                and not self._model.is_near_a_measurement(shape.rows, shape.extent)
            }
            if not unknown or self.measure(layout, max(unknown.values(), key=len), plan.padding, trials) is not None:
                break
            plan = make_plan(True)
        return plan

    def confirm(self, layout: Layout, plan: Plan, trials: StepTrials) -> None:
        """Measure the piece that is predicted to need most, unless one like it has been."""
        for _ in range(min(2, self._trials_left)):
            shapes = {layout.shape(group, plan.padding): group for group in plan.groups}
            shape = max(shapes, key=lambda each: self._model.peak(each.rows, each.extent))
            if self._model.is_near_a_measurement(shape.rows, shape.extent) or not self._sizer.fits(
                shape.rows, shape.extent
            ):
                return
            if self.measure(layout, shapes[shape], plan.padding, trials) is not None:
                return

    def need(self, layout: Layout, plan: Plan) -> Footprint:
        shapes = [layout.shape(group, plan.padding) for group in plan.groups]
        return self.budget.need(
            max(self._model.peak(each.rows, each.extent, alone=len(shapes) == 1) for each in shapes)
        )

    def has_room_for_check(self, rows: int, extent: int, widening: float) -> bool:
        """Whether a check's trial fits. Its activations are ``widening`` times a step's, and so are 16-bit weights."""
        if not self.has_measured:
            return True
        fixed = self.budget.fixed
        held = replace(
            fixed, optimizer=self.budget.held_now().optimizer, activations=widening * self._model.peak(rows, extent)
        )
        copies = 2 * (fixed.weights + fixed.gradients) if widening > 1 and self.budget.has_half_weights else 0
        return held.total + copies + _SKETCHES_IN_A_CHECK * self.budget.bytes_of_a_sketch <= self.budget.limit.usable

    def measure(
        self,
        layout: Layout,
        rows: Sequence[int],
        padding: Padding | None,
        trials: StepTrials,
        *,
        with_optimizer: bool = False,
        most: float = math.inf,
    ) -> Failure | None:
        self._trials_left -= 1
        shape = layout.shape(rows, padding)
        outcome = attempt(
            lambda: trials.measure(
                lambda: layout.copy_of(rows, padding), shape, with_optimizer=with_optimizer, most=most
            )
        )
        if isinstance(outcome, Failure):
            return outcome
        self.budget.learn(outcome)
        self._add(layout, shape, outcome)
        return None

    def adopt(self, layout: Layout, module: nn.Module, measured: Mapping[Shape, Measurement]) -> None:
        """The techniques have changed, and these pieces were measured under the new ones."""
        self.see(layout, module)
        self._model.clear()
        self._trials_left = _MOST_MEASUREMENTS
        for shape, measurement in measured.items():
            self._add(layout, shape, measurement)

    def _add(self, layout: Layout, shape: Shape, measurement: Measurement) -> None:
        self._model.add(shape, measurement.timeline, measurement.chunk_growth)
        self._sparse_per_cell = measurement.sparse_gradients / (shape.rows * shape.extent)
        self._update_room(layout)
