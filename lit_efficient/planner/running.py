"""The plan of one run: made on the first batch, tightened for later ones, and saved."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_efficient.core import log, tree
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.report import Checked, Gain, GivenUp, Row, folder_of
from lit_efficient.core.saving import free_name
from lit_efficient.core.technique import Run
from lit_efficient.planner import optimizers
from lit_efficient.planner.cache import TimingCache
from lit_efficient.planner.findings import Findings
from lit_efficient.planner.fitting import Fitter
from lit_efficient.planner.overlay import as_yaml, overlay
from lit_efficient.planner.permissions import MIXED_PRECISION, Permissions
from lit_efficient.planner.planning import Planning
from lit_efficient.planner.search import Candidate
from lit_efficient.planner.slots import TechniqueSlots
from lit_efficient.planner.switches import Switches
from lit_efficient.planner.time_budget import TimeBudget
from lit_efficient.planner.trial_runner import TrialError, TrialRunner
from lit_efficient.step.layout import Layout, OpaqueLayout
from lit_efficient.step.loops import TrainingLoop, own_loop
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.optim import resuming
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.precision.auto import AutoPrecision
from lit_efficient.trials import limits
from lit_efficient.trials.steps import Step, index_arguments
from lit_efficient.trials.trial import CommunicatesError

_STORED_AS = "plan"
_MOST_FIXED_SHAPES = 3


@dataclass
class PlannedError(BaseException):
    """Ends a run that was only to plan. Not an ``Exception``, which the user's code might catch."""

    rows: list[tuple[str, str]]
    candidates: list[Candidate]
    chosen: Switches
    batch_rows: int
    overlay: dict[str, Any]


class RunningPlan:
    def __init__(self, run: Run, permissions: Permissions, only_plans: bool) -> None:
        self.run, self.permissions, self._only_plans = run, permissions, only_plans
        self.findings = run.services[Findings] = Findings()
        self._why_unplanned: str | None = "no batch has come"
        self._loop: TrainingLoop | None = None
        self._inexact_size: int | None = None
        self._rows = 0
        self._stored = run.restored.get(_STORED_AS, {})
        self._is_due = True
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._file: Path | None = None
        self._setting: list[Any] = []
        plugin = None
        if permissions.could_mix and permissions.allows(MIXED_PRECISION):
            run.attachments.set(run.trainer.strategy, "precision_plugin", plugin := AutoPrecision())
            run.attachments.callback(plugin.teardown)
        # The checkpoint's state is that optimizer's, on any hardware.
        lean = self._stored.get("setup", {}).get("optimizer") if permissions.may_swap_optimizer else None
        if lean is not None:
            (resumed := LeanOptimizer(name=lean))._origin = "strategy"
            run.replace(run.find(LeanOptimizer), resumed)
        first = Switches(chunked=ChunkedLoss in permissions.free, mixed=plugin is not None, optimizer=lean)
        self._slots = TechniqueSlots(run, permissions.free, first, plugin)

    @property
    def setup(self) -> Switches:
        return self._slots.setup

    def attach(self, *, for_ddp: bool) -> None:
        loop = self.run.services.get(TrainingLoop)
        if loop is not None and loop.planner.sizer is not None:
            self._loop = loop
            loop.planner.tighten = self._tighten
            if for_ddp:
                loop.planner.budget.expect_buckets()
        if self.permissions.is_free(LeanOptimizer) and self.run.trainer.ckpt_path is None:
            self.permissions.lean_optimizers = optimizers.lean_choices(self.run)
        if self.setup.optimizer is not None:  # the run that is resumed began with the user's own
            resuming.converted.update(self.run.trainer.optimizers)
        # The last hook before the step: the module has made its preparations, and the optimizer has not been entered.
        self.run.attachments.wrap(self.run.trainer.strategy, "on_train_batch_start", self._before_batch)

    def rows(self) -> list[tuple[str, str]]:
        findings, permissions = self.findings, self.permissions
        if self._why_unplanned is not None:
            return [GivenUp("plan", f"not planned: {self._why_unplanned}")]
        rows: list[tuple[str, str]] = [("plan", f"{self.acting}: {findings.how}"), *map(_note, findings.notes.items())]
        is_shown = {type(technique) for technique in self.run.techniques}
        dropped = {kind.__name__: why for kind, why in findings.dropped.items() if kind not in is_shown}
        rows += [(Row if why.startswith("no ") else GivenUp)(name, f"not used: {why}") for name, why in dropped.items()]
        if permissions.allows(MIXED_PRECISION) and not permissions.could_mix:
            rows.append(GivenUp(MIXED_PRECISION, f"not used: {permissions.why_not_mixed}"))
        assert self._loop is not None
        rows += [findings.gain(self.run, self._loop.report), findings.next_step(self.setup, permissions, self.run)]
        return rows + [("saved as", str(self._file))] * (self._file is not None)

    @property
    def acting(self) -> Switches:
        """The setup without a chunked loss that has found nothing to do."""
        return self.setup.without(ChunkedLoss) if ChunkedLoss in self.findings.dropped else self.setup

    def _before_batch(self, hook: Callable[..., None], batch: Any, batch_index: int) -> None:
        hook(batch, batch_index)
        if self.setup.cudnn_benchmark:
            self._shapes.add(tuple(each.shape for each in tree.tensors(batch) if not each.is_nested))
            if len(self._shapes) > _MOST_FIXED_SHAPES:  # cuDNN would time its kernels for each
                self._slots.use(replace(self.setup, cudnn_benchmark=False))
                log.info(f"Planner, step {self.run.trainer.global_step}: shapes vary; now {self.acting}.")
                self._save()
        if not self._is_due or any(map(nn.parameter.is_lazy, self.run.module.parameters())):
            return
        self._is_due = False
        self._why_unplanned = self._plan(batch, batch_index)
        if self._only_plans:
            if self._why_unplanned is not None:
                raise SettingsError(f"nothing can be planned: {self._why_unplanned}.")
            raise PlannedError(
                self.rows() + self._sizing(), self.findings.candidates, self.setup, self._rows, self._overlay()
            )
        self._save()

    def _plan(self, batch: Any, batch_index: int) -> str | None:
        """Returns why there can be no plan, if so."""
        loop, first = self._loop, self.setup
        if loop is None:
            return own_loop(self.run) or "trials need micro-batching, which is in `exclude`"
        layout, time_budget = loop.read(batch), TimeBudget(self.run.trainer, is_unlimited=self._only_plans)
        # Without rows each trial is a whole step, which a short run has no time for.
        is_worth_it = self.run.memory_limits or not time_budget.is_too_short
        if isinstance(layout, OpaqueLayout) and not (layout.can_be_tried and is_worth_it):
            return f"the batch cannot be split, since {layout.reason}"
        step = loop.trial_step(*(batch_index for _ in index_arguments(self.run.module.training_step)))
        self._setting = self._setting_for(layout, loop.planner.budget.asked)
        is_known = self._stored.get("setting") == self._setting and not self._only_plans
        stored, self._rows = Switches.restored(self._stored["setup"]) if is_known else None, layout.count
        runner = TrialRunner(self.run, loop.planner, self._slots, layout, step)
        try:
            cache = TimingCache(self.run, layout, self._setting)
            Planning(runner, self.permissions, time_budget, self.findings, cache).plan(first, stored)
        except (TrialError, CommunicatesError) as error:
            self._slots.use(replace(first, optimizer=runner.optimizer))
            self._setting = []  # a resumed run has no plan to reuse
            return f"trial steps fail ({error})"
        self._slots.close_unused()
        time_budget.show("finding the micro-batches")
        plan = loop.planner.plan(layout, step, None)
        if (
            plan.is_split
            and not plan.must_be_plain
            and loop.planner.splitting
            and loop.planner.splitting.keeps_whole(layout)
        ):
            self._inexact_size = len(plan.micro_batches[0])
        self.findings.how += f"; planned in {time_budget.spent:.1f} s"
        return None

    def _setting_for(self, layout: Layout, limit: int | None) -> list[Any]:
        """What a stored plan holds for."""
        trainer, device = self.run.trainer, self.run.trainer.strategy.root_device
        is_cuda = device.type == "cuda"
        name = torch.cuda.get_device_name(device) if is_cuda else f"{device.type}, {torch.get_num_threads()} threads"
        rows = getattr(trainer.train_dataloader, "batch_size", None) or layout.count
        permitted = (
            sorted(self.permissions.allow),
            [kind.__name__ for kind in self.permissions.free if kind is not ChannelsLast],
        )
        # Format 1 does not list ChannelsLast among them, so only its absence is noted.
        return [
            name,
            limits.total_memory(device),
            limit,
            str(trainer.precision),
            rows,
            *permitted,
            *[False] * (ChannelsLast not in self.permissions.free),
            *[trainer.world_size] * (trainer.world_size > 1),
        ]

    def _tighten(self, layout: Layout, step: Step | None) -> bool:
        assert self._loop is not None
        before, runner = self.setup, TrialRunner(self.run, self._loop.planner, self._slots, layout, step or _no_step)
        fitter = Fitter(runner, self.permissions.free, self.findings.dropped)
        if (setup := fitter.tighter(before)) == before:
            return False
        if step is not None:
            runner.take_over()
            if not runner.budget.knows_optimizer:  # other weights are trained now
                runner.expect_optimizer(runner.optimizer)
            try:
                runner.hand_over(setup := fitter.fit(before, runner.fewest_rows))
            except TrialError:
                setup = before
        self._slots.use(setup)
        self._slots.close_unused()
        if setup != before:
            log.info(f"Planner, step {self.run.trainer.global_step}: this batch needs more memory; now {self.acting}.")
            self._save()
        return setup != before

    def _sizing(self) -> list[tuple[str, str]]:
        return [row for row in self._loop.report.rows() if not isinstance(row, Gain)] if self._loop else []

    def _overlay(self) -> dict[str, Any]:
        assert self._loop is not None
        limit = self._loop.planner.budget.limit.most
        return overlay(self.run, self.acting, self.permissions, limit, self._inexact_size)

    def _save(self) -> None:
        self.run.stored[_STORED_AS] = {"setting": self._setting, "setup": asdict(self.setup)}
        folder = folder_of(self.run.trainer)
        if folder is None or self._why_unplanned is not None:
            return
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._file = self._file or Path(folder, free_name(folder, "plan", ".yaml"))
            self._file.write_text(as_yaml(self._overlay()), encoding="utf-8")
        except OSError as error:
            self._file = None
            log.warn(f"The plan cannot be saved with the logs ({log.summary(error)}). Checkpoints still hold it.")


def _note(row: tuple[str, str]) -> tuple[str, str]:
    kind = Checked if row[0] == "gradient" else GivenUp if row[1].startswith("not ") else Row
    return kind(*row)


def _no_step(batch: Any) -> None:
    """After a real failure the plan is tightened without trials."""
