"""Compares a setup's gradient with the plain step's, on real rows."""

import math
from dataclasses import dataclass, replace
from functools import partial

from lit_efficient.planner.bench import Bench
from lit_efficient.planner.setup import Setup
from lit_efficient.step.layout import Layout
from lit_efficient.step.narrowing import WIDTHS, narrowed
from lit_efficient.step.replay import Replay
from lit_efficient.step.sampling import unlike_rows
from lit_efficient.trials.gradients import relative_error
from lit_efficient.trials.memory_model import MemoryModel
from lit_efficient.trials.steps import Failure, attempt

_TOLERANCE_IN_32_BITS = 1e-3
_TOLERANCE_IN_16_BITS = 5e-2


@dataclass(frozen=True)
class Confirmation:
    is_refuted: bool
    outcome: str


class Confirmer:
    """Works in full precision, so it judges the exact techniques and not the rounding that the user has allowed."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._replayer = bench, bench.stepper.replayer(bench.step)
        self._reference: tuple[Layout, Replay] | None = None

    def confirm(self, setup: Setup) -> Confirmation:
        plain = Setup(mixed=setup.mixed, optimizer=setup.optimizer)
        self._reference = self._reference or self._plain_run(plain)
        if self._reference is None:
            return Confirmation(False, "not compared: no plain step that fits gives a gradient")
        sample, expected = self._reference
        self._bench.board.use(setup)
        found = self._replay(sample)
        if isinstance(found, Failure):
            return Confirmation(not found.out_of_memory, f"its check failed ({found.summary})")
        error = relative_error(found.gradient, expected.gradient)
        self._bench.board.use(plain)
        tolerance = self._replayer.tolerance(error, expected, partial(sample.pieces, [range(sample.count)]))
        width = f" of {sample.width} columns" * bool(sample.width)
        return Confirmation(
            error > tolerance, f"error {error:.1e} against the plain step, on {sample.count} row(s){width}"
        )

    def _plain_run(self, plain: Setup) -> tuple[Layout, Replay] | None:
        bench, layout = self._bench, self._bench.layout
        padding, count = bench.padding(plain), max(2, bench.stepper.proof.verdict.fewest_rows)
        bench.board.use(plain)
        for reach in (0.6, -0.2):  # short rows may have no labels
            for sample in self._fitting(layout.sample(unlike_rows(layout, padding, count, reach), padding), plain):
                replay = self._replay(sample)
                if isinstance(replay, Replay) and replay.tells_something:
                    return sample, replay
        return None

    def _fitting(self, sample: Layout, plain: Setup) -> list[Layout]:
        """The sample if a plain step on it fits, and a few of its columns, which also predict that."""
        bench = self._bench
        narrow = [part for width in WIDTHS if (part := narrowed(sample, bench.padding(plain), width))]
        widening = 2 if plain.mixed or "16" in str(bench.run.trainer.precision) else 1
        room = (bench.budget.limit.usable - bench.budget.fixed.total + bench.budget.absent_state()) / widening
        for each in [*narrow, sample]:
            shape, full = each.shape(range(each.count), None), sample.shape(range(sample.count), None)
            piece = partial(each.copy_of, range(each.count), None)
            outcome = attempt(partial(bench.trials.measure, piece, shape, with_optimizer=False, most=room / 2))
            if not isinstance(outcome, Failure):
                (model := MemoryModel()).add(shape, outcome.timeline)
                return list(dict.fromkeys([sample, each] if model.peak(full.rows, full.extent) <= room else [each]))
        return []

    def _replay(self, sample: Layout) -> Replay | Failure:
        outcome = attempt(lambda: self._replayer.run(sample.pieces([range(sample.count)])))
        if isinstance(outcome, Failure) and not outcome.out_of_memory and self._replayer.can_lower_precision:
            self._replayer.full_precision = self._reference is not None
            return outcome if self._reference is not None else self._replay(sample)
        return outcome


def confirm_compiled(bench: Bench, eager: Setup) -> Confirmation:
    """Compiled code runs only outside the usual checks, so this one is at the run's precision, with its dropout."""
    gradients = []
    for setup in (eager, replace(eager, compiled=True)):
        bench.board.use(setup)
        outcome = attempt(partial(bench.trials.gradient, partial(bench.largest_piece, eager), compiled=setup.compiled))
        if isinstance(outcome, Failure):
            return Confirmation(True, f"its trial failed ({outcome.summary})")
        gradients.append(outcome)
    error = relative_error(*reversed(gradients))
    trainer = bench.run.trainer
    is_coarse = "16" in str(trainer.precision) or trainer.strategy.root_device.type != "cpu"  # TF32
    tolerance = _TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE_IN_32_BITS
    return Confirmation(not math.isfinite(error) or error > tolerance, f"gradient error {error:.1e} against eager")
