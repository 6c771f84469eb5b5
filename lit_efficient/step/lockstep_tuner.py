"""Sizes pieces beside sharded state: activations are measured on gathered weights, and the rest is the engine's."""

from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import override

from lit_efficient.core.sharding import Lockstep
from lit_efficient.core.technique import Run
from lit_efficient.step import sizing
from lit_efficient.step.gauge import Gauge
from lit_efficient.step.layout import Layout, OpaqueLayout
from lit_efficient.step.narrator import Narrator
from lit_efficient.step.proof import Proof
from lit_efficient.step.sizing import Plan, Sizer
from lit_efficient.step.tuner import Tuner
from lit_efficient.trials.budget import Budget, Footprint
from lit_efficient.trials.limits import Limit, find_limit
from lit_efficient.trials.meter import Shape
from lit_efficient.trials.steps import Measurement, Step, StepTrials

_MUCH_LONGER = 1.5


class LockstepTuner(Tuner):
    """``prepare`` and ``plan`` run trials, and so need gathered weights."""

    def __init__(
        self, run: Run, engine: Lockstep, sizer: Sizer, proof: Proof, narrator: Narrator, asked: int | None
    ) -> None:
        super().__init__(run, sizer, proof, narrator, asked)
        self.budget = _ShardedBudget(run, engine, asked)
        self.gauge = Gauge(sizer, self.budget)
        self._longest = 0

    def wants_trials(self, layout: Layout) -> bool:
        if not self.measures or isinstance(layout, OpaqueLayout):
            return False
        extent = layout.shape(range(layout.count), None).extent
        is_longer = extent > _MUCH_LONGER * self._longest
        self._longest = extent if is_longer else self._longest
        return is_longer

    def plan_without_trials(self, layout: Layout) -> Plan:
        if self._proof.verdict.communicates or isinstance(layout, OpaqueLayout):
            return sizing.whole(layout)
        return self._plan(layout)

    def do_without_trials(self, reason: str) -> None:
        if self.measures and not self.gauge.has_measured:
            self._narrator.set_row("memory", f"not measured: {reason}")
            self._narrator.warn("unmeasured", f"MicroBatching cannot size pieces by memory: {reason}. Set `size`.")

    @override
    def _trials(self, step: Step) -> StepTrials:
        return _TrialsWithoutOptimizer(self._run.trainer, self._run.module, step)

    @override
    def _search(self, layout: Layout, plan: Plan, trials: StepTrials) -> None:
        if not self.sizer.is_explicit:
            self._narrator.set_row("size", "as many rows as fit: every piece costs an exchange between the ranks")


class _TrialsWithoutOptimizer(StepTrials):
    @override
    def measure(self, make_batch: Callable[[], Any], shape: Shape, **options: Any) -> Measurement:
        return super().measure(make_batch, shape, **(options | {"with_optimizer": False}))


class _ShardedBudget(Budget):
    def __init__(self, run: Run, engine: Lockstep, asked: int | None) -> None:
        super().__init__(run.trainer, run.module, asked, copies_of_gradients=1)
        self._fixed = Footprint(*engine.bytes_on_device())
        # Now, since gathered weights would count against what is free.
        held = torch.cuda.memory_allocated(self._device) if self._device.type == "cuda" else int(self._fixed.weights)
        self._limit: Limit | None = find_limit(asked, self._device, held, run.trainer.num_devices)

    @override
    def held_now(self) -> Footprint:
        return self._fixed

    @override
    def learn(self, measurement: Measurement) -> None:
        pass
