"""Compares a setup's gradient with the plain step's, on real rows."""

from dataclasses import dataclass
from functools import partial

import torch

from lit_efficient.core.devices import bytes_of_graphs
from lit_efficient.core.sizes import show
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.trial_runner import TrialRunner
from lit_efficient.step.check import Replay
from lit_efficient.step.layout import Layout
from lit_efficient.step.sampling import shrinking, unlike_rows
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.trials.gradients import relative_error
from lit_efficient.trials.steps import Failure, attempt

_TOLERANCE_IN_32_BITS = 1e-3
_TOLERANCE_IN_16_BITS = 5e-2
_CALLS_TO_A_REPLAY = 3  # a graph is warmed up, then recorded


@dataclass(frozen=True)
class Confirmation:
    is_refuted: bool
    outcome: str
    more_bytes: int = 0
    """What compiled code takes beyond eager code."""


class Confirmer:
    """Works in full precision, so it judges the exact techniques and not the rounding that the user has allowed."""

    def __init__(self, runner: TrialRunner) -> None:
        self._runner, self._check = runner, runner.planner.check(runner.step)
        self._reference: tuple[Layout, Replay] | None = None

    def confirm(self, setup: Switches) -> Confirmation:
        plain = setup.plain
        if setup.channels_last and self._reference is None:
            self._check.dtype = torch.float64
        self._reference = self._reference or self._plain_run(plain)
        if self._reference is None:
            return Confirmation(False, "not compared: no plain step that fits gives a gradient")
        sample, expected = self._reference
        self._runner.slots.use(setup)
        found = self._check.replay(sample)
        if isinstance(found, Failure):
            return Confirmation(not found.out_of_memory, f"its check failed ({found.summary})")
        self._runner.slots.use(plain)
        result, width = (
            self._check.compare(found.gradient, expected),
            f" of {sample.width} columns" * bool(sample.width),
        )
        outcome = f"error {result.error:.1e} against the plain step, on {sample.count} row(s){width}"
        return Confirmation(not result.passed, outcome)

    def _plain_run(self, plain: Switches) -> tuple[Layout, Replay] | None:
        layout, splitting = self._runner.layout, self._runner.planner.splitting
        count = max(2, splitting.fewest_rows if splitting else 1)
        self._runner.slots.use(plain)
        for reach in (0.6, -0.2):  # short rows may have no labels
            for sample in shrinking(layout, unlike_rows(layout, count, reach), count):
                packing, sample.packing = sample.packing, None
                replay, sample.packing = self._check.reference(sample), packing
                if isinstance(replay, Replay) and replay.has_gradient:
                    return sample, replay
        return None


def confirm_compiled(runner: TrialRunner, compiled: Switches) -> Confirmation:
    """Compiled code runs only outside the usual checks, so this one is at the run's precision, with its dropout."""
    trainer, eager = runner.run.trainer, compiled.without(Compile)
    device, outcomes, sample = trainer.strategy.root_device, {}, runner.timed_rows(eager)
    for setup in (eager, *[compiled] * (_CALLS_TO_A_REPLAY if compiled.graphs else 1)):
        runner.slots.use(setup)
        outcome = attempt(partial(runner.trials.gradient, sample.make, compiled=not setup.is_eager))
        if isinstance(outcome, Failure):
            return Confirmation(True, f"its trial failed ({outcome.summary})")
        outcomes[setup] = outcome
    (found, kept), (expected, kept_eagerly) = outcomes[compiled], outcomes[eager]
    error, is_coarse = relative_error(found, expected), "16" in str(trainer.precision) or device.type != "cpu"  # TF32
    if not error <= (_TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE_IN_32_BITS):
        return Confirmation(True, f"gradient error {error:.1e} against eager")
    growth = max(map(len, runner.micro_batches(eager))) / sample.shape.rows
    # A graph's pool lasts, so eager steps such as validation cannot use it.
    more = max(0, int(growth * (kept - kept_eagerly))) + bytes_of_graphs(device) * compiled.graphs
    if runner.peak(eager).total - runner.budget.for_graphs + more > runner.budget.limit.usable:
        return Confirmation(True, f"it needs {show(more)} more, which does not fit")
    if obstacle := runner.slots.why_idle(Compile):
        return Confirmation(True, obstacle)
    return Confirmation(False, f"gradient error {error:.1e} against eager", more)
