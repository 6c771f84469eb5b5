"""Compares a setup's gradient with the plain step's, on real rows."""

import math
from dataclasses import dataclass, replace
from functools import partial

from lit_efficient.planner.switches import Switches
from lit_efficient.planner.trial_runner import TrialRunner
from lit_efficient.step.check import Replay
from lit_efficient.step.layout import Layout
from lit_efficient.step.sampling import shrinking, unlike_rows
from lit_efficient.trials.gradients import relative_error
from lit_efficient.trials.steps import Failure, attempt

_TOLERANCE_IN_32_BITS = 1e-3
_TOLERANCE_IN_16_BITS = 5e-2


@dataclass(frozen=True)
class Confirmation:
    is_refuted: bool
    outcome: str


class Confirmer:
    """Works in full precision, so it judges the exact techniques and not the rounding that the user has allowed."""

    def __init__(self, runner: TrialRunner) -> None:
        self._runner, self._check = runner, runner.planner.check(runner.step)
        self._reference: tuple[Layout, Replay] | None = None

    def confirm(self, setup: Switches) -> Confirmation:
        plain = Switches(mixed=setup.mixed, optimizer=setup.optimizer)
        self._reference = self._reference or self._plain_run(plain)
        if self._reference is None:
            return Confirmation(False, "not compared: no plain step that fits gives a gradient")
        sample, expected = self._reference
        self._runner.board.use(setup)
        found = self._check.replay(sample)
        if isinstance(found, Failure):
            return Confirmation(not found.out_of_memory, f"its check failed ({found.summary})")
        self._runner.board.use(plain)
        result, width = (
            self._check.compare(found.gradient, expected),
            f" of {sample.width} columns" * bool(sample.width),
        )
        outcome = f"error {result.error:.1e} against the plain step, on {sample.count} row(s){width}"
        return Confirmation(not result.passed, outcome)

    def _plain_run(self, plain: Switches) -> tuple[Layout, Replay] | None:
        layout, splitting = self._runner.layout, self._runner.planner.splitting
        count = max(2, splitting.fewest_rows if splitting else 1)
        self._runner.board.use(plain)
        for reach in (0.6, -0.2):  # short rows may have no labels
            for sample in shrinking(layout, unlike_rows(layout, count, reach), count):
                packing, sample.packing = sample.packing, None
                replay, sample.packing = self._check.reference(sample), packing
                if isinstance(replay, Replay) and replay.has_gradient:
                    return sample, replay
        return None


def confirm_compiled(runner: TrialRunner, eager: Switches) -> Confirmation:
    """Compiled code runs only outside the usual checks, so this one is at the run's precision, with its dropout."""
    gradients, sample = [], runner.timed_rows(eager)
    for setup in (eager, replace(eager, compiled=True)):
        runner.board.use(setup)
        outcome = attempt(partial(runner.trials.gradient, sample.make, compiled=setup.compiled))
        if isinstance(outcome, Failure):
            return Confirmation(True, f"its trial failed ({outcome.summary})")
        gradients.append(outcome)
    error = relative_error(*reversed(gradients))
    trainer = runner.run.trainer
    is_coarse = "16" in str(trainer.precision) or trainer.strategy.root_device.type != "cpu"  # TF32
    tolerance = _TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE_IN_32_BITS
    return Confirmation(not math.isfinite(error) or error > tolerance, f"gradient error {error:.1e} against eager")
