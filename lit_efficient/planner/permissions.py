"""Says what the planner may change: nothing that is excluded or set by hand, and the numbers only with consent."""

from collections.abc import Collection

import torch
from lightning.pytorch.plugins import Precision

from lit_efficient.compat import packages
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner.switches import SWITCHED
from lit_efficient.techniques.batching.sizing import INEXACT_SPLIT
from lit_efficient.techniques.channels_last import convolutions_in
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.precision.hardware import inspect_hardware

MIXED_PRECISION, LEAN_OPTIMIZER, WORKERS = "mixed_precision", "lean_optimizer", "workers"
ALLOWABLE = MIXED_PRECISION, LEAN_OPTIMIZER, INEXACT_SPLIT, WORKERS


class Permissions:
    """Applies the strategy's ``allow`` and ``exclude`` to a run. A technique is free if the planner may switch it."""

    def __init__(self, run: Run, allow: Collection[str], exclude: Collection[str]) -> None:
        self._run, self.allow, self.exclude = run, allow, [*exclude, *run.missing]
        self.free = [kind for kind in SWITCHED if self.is_free(kind)]
        self.has_convolutions = len(convolutions_in(run.module)) > 1
        self.why_not_mixed = _why_not_mixed(run)

    def is_free(self, kind: type[Technique]) -> bool:
        listed = self._run.find(kind)
        return kind.__name__ not in self.exclude and (listed is None or listed._origin == "strategy")

    def allows(self, entry: str) -> bool:
        return entry in self.allow

    @property
    def could_mix(self) -> bool:
        return self.why_not_mixed is None

    @property
    def may_swap_optimizer(self) -> bool:
        return self.allows(LEAN_OPTIMIZER) and self.is_free(LeanOptimizer)


def _why_not_mixed(run: Run) -> str | None:
    if type(run.trainer.precision_plugin) not in packages.both(Precision):
        return "the precision is set by hand"
    if any(weight.is_floating_point() and weight.dtype != torch.float32 for weight in run.module.parameters()):
        return "the weights are not in 32 bits"
    hardware = inspect_hardware(run.trainer.strategy.root_device)
    return f"{hardware.name} {hardware.reason}" if hardware.mode == "32-true" else None
