"""Puts a planner and the executor into Lightning's training and evaluation loops."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from typing_extensions import override

from lit_efficient.core import host, log, packages, private
from lit_efficient.core.attach import Attachments
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.generators import generators_restored
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching.accumulator import GradientAccumulator
from lit_efficient.techniques.batching.evaluation import EvaluationWork
from lit_efficient.techniques.batching.evaluation_planner import EvaluationPlanner
from lit_efficient.techniques.batching.executor import StepExecutor
from lit_efficient.techniques.batching.fast_path import FastPath
from lit_efficient.techniques.batching.layout import Layout, LayoutReader, OpaqueLayout
from lit_efficient.techniques.batching.manual import ManualExecutor
from lit_efficient.techniques.batching.packing import Packer, Packs
from lit_efficient.techniques.batching.planner import StepPlanner
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import Recorder
from lit_efficient.techniques.batching.report import RunReport
from lit_efficient.techniques.batching.sizing import Sizer
from lit_efficient.techniques.batching.splitting import Splitting
from lit_efficient.techniques.batching.training import TrainingWork
from lit_efficient.techniques.batching import peek
from lit_efficient.core.budget import Budget
from lit_efficient.techniques.batching.iterators import release_iterators
from lit_efficient.techniques.batching.trial_steps import Step, attempt, index_arguments
from lit_efficient.techniques.batching.trial import CommunicatesError, trial


class TrainingLoop:
    """Without a ``sizer`` batches stay whole, and without ``weight_by`` they keep Lightning's weights."""

    def __init__(
        self, run: Run, owner: Technique, weight_by: str | None, sizer: Sizer | None, limit: int | None
    ) -> None:
        trainer, module, self._trainer = run.trainer, run.module, run.trainer
        by_hand = not module.automatic_optimization
        self._ranks, recorder = Ranks(trainer, module, reduces=not by_hand), Recorder(module)
        splitting = None if weight_by is None else Splitting(module, self._ranks, weight_by, may_split=bool(sizer))
        # To undo a batch, the gradients of the earlier batches of its optimizer step are kept apart from its own.
        budget = Budget(trainer, module, limit, copies_of_gradients=1 + run.accumulates)
        self.report = RunReport(run, owner, splitting, sizer)
        packer = None if by_hand and trainer.world_size > 1 else _packer(run, "training")
        self.planner = StepPlanner(run, self._ranks, recorder, budget, self.report, packer, splitting, sizer)
        self._executor = StepExecutor(module, self.planner, self._ranks, recorder)
        self._accumulator = GradientAccumulator(
            trainer, module, self._ranks, weight_by=weight_by, sets_aside=self.planner.can_retry
        )
        self._layouts, self._fast_path = LayoutReader(trainer, module), FastPath(module)
        self._step = trainer.strategy.training_step  # without the wrappers of later stages
        self._manual = ManualExecutor(self.planner, self._step) if by_hand else None
        if by_hand:
            run.attachments.wrap(trainer.strategy, "training_step", self._run_by_hand)
        else:
            private.around_closures(trainer, run.attachments, self._closure)
        run.attachments.callback(release_iterators)
        host.remember_originals(run)
        run.services[TrainingLoop] = self

    def read(self, batch: Any) -> Layout:
        layout = self._layouts.read(batch, getattr(self._trainer.train_dataloader, "batch_size", None))
        self.planner.see(layout)
        if self._manual is not None and index_arguments(self._trainer.lightning_module.training_step):
            self._manual.look_ahead(layout, private.batch_index(self._trainer))
        return layout

    def trial_step(self, *arguments: Any) -> Step:
        return self._manual.trials.step(*arguments) if self._manual else lambda batch: self._step(batch, *arguments)

    def _run_by_hand(self, step: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
        assert self._manual is not None
        output, plan = self._manual.run(layout := self.read(batch), *arguments)
        self.planner.after_batch(layout, plan)
        self.report.after_batch(layout, plan, 0)
        return output

    def _closure(self, closure: private.TrainingClosure) -> Any:
        if self._fast_path.suits(closure.batch) and not self.planner.is_shared:
            return self._fast_path.run(closure, partial(self._run, closure))
        return self._run(closure)

    def _run(self, closure: private.TrainingClosure) -> Any:
        start, planner, layout = time.perf_counter(), self.planner, self.read(closure.batch)
        self._accumulator.open_if_due()
        if planner.is_tight(layout) and self._accumulator.has_gradients:
            closure.zero_grad()  # the last update's gradients would leave trials no room
        work = TrainingWork(self._trainer, closure, self._accumulator, layout.count)
        with self._ranks.alone():
            output = self._executor.run(layout, work, self.trial_step(*closure.arguments))
        planner.after_batch(layout, work.plan)
        self.report.after_batch(layout, work.plan, work.skipped_rows)
        was_plain = work.plan.weighting is None and work.plan.packing is None and work.plan.slicing is None
        was_plain &= not layout.was_counted
        share = partial(planner.share_of_memory, layout)
        self._fast_path.note(layout.batch, time.perf_counter() - start, share, was_plain=was_plain)
        return output


@dataclass(frozen=True)
class _Loader:
    layouts: LayoutReader
    planner: EvaluationPlanner
    executor: StepExecutor

    def read(self, batch: Any) -> Layout:
        try:
            return self.layouts.read(batch, None)
        except Exception as error:  # `efficient_split_batch` may know only training's batches
            return OpaqueLayout(batch, log.summary(error))


class EvaluationLoop:
    """``training`` predicts training's memory, which is more than evaluation's; ``None`` outside ``fit``."""

    def __init__(
        self, run: Run, budget: Budget, training: StepPlanner | None = None, has_consent: bool = False
    ) -> None:
        self._run, self._budget, self._training, self._has_consent = run, budget, training, has_consent
        self._loaders: dict[tuple[str, int], _Loader] = {}
        self._validation_step = run.trainer.strategy.validation_step
        for stage in ("validation", "test", "predict"):
            if _takes_batches(getattr(run.module, f"{stage}_step")):
                run.attachments.wrap(run.trainer.strategy, f"{stage}_step", partial(self._step, stage))
        run.attachments.callback(release_iterators)
        if not run.fitting:
            host.remember_originals(run)
        run.services[EvaluationLoop] = self

    def check_before_training(self) -> None:
        """Have ``check_validation`` run before the first training step, when every hook has prepared the module."""
        pending = [self.check_validation]

        def check_first(hook: Callable[..., Any], *args: Any) -> None:
            hook(*args)
            while pending:
                pending.pop()()

        self._run.attachments.wrap(self._run.trainer.strategy, "on_train_batch_start", check_first)

    def check_validation(self) -> None:
        """Try a row of each validation loader, beside what training will keep in memory."""
        trainer, module = self._run.trainer, self._run.module
        if not trainer.enable_validation or not _takes_batches(module.validation_step):
            return
        if self._loaders and not self._budget.limit.is_users:
            return  # without a limit, a sanity check has shown all that a trial would
        given = trainer.val_dataloaders
        if given is None:
            with generators_restored(trainer.strategy.root_device):
                given = private.validation_source(trainer).dataloader()
        loaders = (given if packages.is_a(given, CombinedLoader) else CombinedLoader(given)).flattened
        if packages.is_a(given, CombinedLoader) and len(loaders) > 1:
            return  # its batches may be put together from all of them
        for index, loader in enumerate(loaders):
            args = index_arguments(module.validation_step) + ((index,) if len(loaders) > 1 else ())
            with suppress(CommunicatesError), trial(trainer, module), Attachments() as attachments, torch.no_grad():
                # Steps that save samples or predictions commonly leave that out in a sanity check.
                attachments.set(trainer.state, "stage", RunningStage.SANITY_CHECKING)
                module.eval()
                attempt(partial(self._try_loader, loader, index, args))

    def _try_loader(self, loader: Any, index: int, args: tuple[int, ...]) -> None:
        if (batch := peek.first_batch(loader)) is not None:
            state = self._loader("validation", index)
            layout = state.read(private.transferred(self._run.trainer, batch, index))
            if not isinstance(layout, OpaqueLayout):
                state.planner.check_one_row(layout, lambda rows: self._validation_step(rows, *args), self._budget.fixed)

    def _loader(self, stage: str, index: int) -> _Loader:
        if (stage, index) not in self._loaders:
            run, recorder = self._run, Recorder(self._run.module)
            planner = EvaluationPlanner(
                run, stage, recorder, self._budget, _packer(run, stage), self._is_at_risk, self._has_consent
            )
            ranks = Ranks(run.trainer, run.module, together=False)  # they may have different numbers of batches
            executor = StepExecutor(run.module, planner, ranks, recorder)
            self._loaders[stage, index] = _Loader(LayoutReader(run.trainer, run.module), planner, executor)
        return self._loaders[stage, index]

    def _step(self, stage: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        loader = self._loader(stage, args[1] if len(args) > 1 else 0)
        layout = loader.read(batch)
        if isinstance(layout, OpaqueLayout) and not (layout.can_be_tried and self._budget.has_asked_limit):
            return step(batch, *args)

        def on_rows(rows: Any) -> Any:
            return step(rows, *args)

        loader.executor.ranks.share_buffers()
        with Attachments() as attachments, loader.executor.ranks.alone():
            if self._is_at_risk(layout):  # trials never take this path, which holds all attention scores at once
                attachments.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            return loader.executor.run(layout, EvaluationWork(on_rows, f"{stage}_step"), on_rows)

    def _is_at_risk(self, layout: Layout) -> bool:
        if self._budget.has_asked_limit:
            return True
        estimator = self._training and self._training.fitter.estimator
        return bool(estimator and estimator.has_measured and estimator.peak(layout.shape()) > self._budget.room)


class Retrying(Technique):
    """Brought by a technique that may find a running step wrong, in case nothing else has brought an executor."""

    _stage = Stage.RETRY

    @override
    def _apply(self, run: Run) -> Report:
        if TrainingLoop not in run.services and own_loop(run) is None:
            TrainingLoop(run, self, None, None, None)
        return list


def own_loop(run: Run) -> str | None:
    """How the module takes over the training loop, if it does."""
    if not _takes_batches(run.module.training_step):
        return "`training_step` takes `dataloader_iter`, and so fetches its batches itself"
    return None


def refuse_own_loops(technique: Technique, run: Run, *, needs_backward: bool = True) -> None:
    obstacle = own_loop(run)
    if needs_backward and not run.module.automatic_optimization:
        obstacle = "the module uses manual optimization, and so calls backward and the optimizer itself"
    if obstacle is not None:
        raise SettingsError(
            f"{type(technique).__name__} cannot work here: {obstacle}. Use automatic optimization with a "
            "`training_step(batch, batch_idx)` that returns the loss, or remove the callback."
        )


def _takes_batches(step: Callable[..., Any] | None) -> bool:
    return step is not None and "dataloader_iter" not in inspect.signature(step).parameters


def _packer(run: Run, stage: str) -> Packer | None:
    packs = run.find(Packs)
    return None if packs is None else packs._packer(run, stage)
