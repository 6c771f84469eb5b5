"""Defines ``Planner``, the callback through which ``EfficientStrategy`` chooses its techniques."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.planner.permissions import Permissions
from lit_efficient.planner.plan import Plan
from lit_efficient.techniques.compiling.callback import Compile


class Planner(Technique):
    """Makes the ``Plan`` of a training run, and adds its rows to the report. Only the strategy adds this callback."""

    _stage = Stage.PLANNING
    _plan: Plan | None = None
    _planned_run: Run | None = None

    def __init__(self, allow: Collection[str], exclude: Collection[str], *, only_plans: bool, for_ddp: bool) -> None:
        self.allow, self.exclude, self.only_plans, self.for_ddp = allow, exclude, only_plans, for_ddp

    @override
    def _prepare(self, run: Run) -> None:
        plan = Plan(run, Permissions(run, self.allow, self.exclude), only_plans=self.only_plans, for_ddp=self.for_ddp)
        run.attachments.set(self, "_plan", plan)
        run.attachments.set(self, "_planned_run", run)

    @override
    def _apply(self, run: Run) -> Report:
        assert self._plan is not None
        self._plan.attach()
        return self._plan.rows

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._planned_run is not None and self._planned_run.report_waits:
            self._planned_run.report_waits = False
            self._planned_run.report()
        compiling = self._planned_run and self._planned_run.find(Compile)
        if compiling and compiling._origin == "strategy":
            compiling.on_train_end(trainer, pl_module)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plan": None, "_planned_run": None}
