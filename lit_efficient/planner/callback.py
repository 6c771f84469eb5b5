"""The callback through which ``EfficientStrategy`` plans."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.planner.permissions import Permissions
from lit_efficient.planner.running import RunningPlan
from lit_efficient.techniques.compiling.callback import Compile


class Planner(Technique):
    _stage = Stage.PLANNING
    _plan: RunningPlan | None = None

    def __init__(self, allow: Collection[str], exclude: Collection[str], *, only_plans: bool, for_ddp: bool) -> None:
        self.allow, self.exclude, self.only_plans, self.for_ddp = allow, exclude, only_plans, for_ddp

    @override
    def _prepare(self, run: Run) -> None:
        run.attachments.set(
            self, "_plan", RunningPlan(run, Permissions(run, self.allow, self.exclude), self.only_plans)
        )

    @override
    def _apply(self, run: Run) -> Report:
        assert self._plan is not None
        self._plan.attach(for_ddp=self.for_ddp)
        return self._plan.rows

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        compiling = self._plan and not self._plan.setup.is_eager and self._plan.run.find(Compile)
        if compiling:
            compiling.on_train_end(trainer, pl_module)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plan": None}
