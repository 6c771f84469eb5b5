"""This module puts the executor of ``MicroBatching`` into Lightning's training and evaluation loops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log
from lit_efficient.core.budget import budget_of
from lit_efficient.core.report import Applied
from lit_efficient.core.steps import STEPS, TRAINING, takes_batches
from lit_efficient.core.technique import Run, Technique
from lit_efficient.techniques.batching.evaluation import EvaluationWork
from lit_efficient.techniques.batching.executor import Executor
from lit_efficient.techniques.batching.layout import Layout, LayoutReader, OpaqueLayout
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.report import StepReport
from lit_efficient.techniques.batching.sizing import Sizer, SizeSettings
from lit_efficient.techniques.batching.split_check import SplitCheck
from lit_efficient.techniques.batching.training import TrainingWork
from lit_efficient.techniques.batching.window import ShortEpochWarning, describe


class TrainingLoop:
    def __init__(self, run: Run, owner: Technique, weight_by: str, settings: SizeSettings) -> None:
        trainer = self._trainer = run.trainer
        self._ranks = ranks = Ranks(trainer, run.module)
        ranks.refuse_static_graph()
        if run.accumulates and not ranks.in_lockstep:  # the earlier batches' are set aside while one runs
            budget_of(run).copies_of_gradients += 1
        sizer, check = Sizer(run, TRAINING, settings), SplitCheck(run.module, ranks, weight_by)
        self._report = StepReport(run, owner, TRAINING, sizer, check)
        self._executor = Executor(run, TRAINING, ranks, sizer, check, self._report)
        self._work = TrainingWork(run, ranks, check, splits_any_step=settings.splits_any_step)
        self._layouts, self._short_epoch = LayoutReader(trainer, run.module), ShortEpochWarning(trainer)
        self._step = trainer.strategy.training_step  # without the wrappers of later stages
        self._first_rows: int | None = None
        private.around_closures(trainer, run.attachments, self._closure)

    def rows(self) -> list[tuple[str, str]]:
        rows, window = self._report.rows(), self._work.window
        if window.is_shared and window.has_given_up:
            rows.append(("optimizer step", "Lightning's weights: no others are known to give one large batch"))
        elif window.is_shared:
            rows.append(Applied("optimizer step", describe(self._trainer, self._first_rows or 0)))
        if self._ranks.in_lockstep:
            rows.append(("out of memory", "no retry, and evaluation stays whole: ranks run in step"))
        return rows

    def _closure(self, closure: private.TrainingClosure) -> Any:
        layout = self._layouts.read(closure.batch, getattr(self._trainer.train_dataloader, "batch_size", None))
        if self._first_rows is None:
            self._first_rows = sum(self._ranks.gather(0 if isinstance(layout, OpaqueLayout) else layout.count))
        self._executor.sizer.see(layout)
        self._work.start(closure, layout)
        with self._ranks.alone():
            output = self._executor.run(layout, self._work, lambda batch: self._step(batch, *closure.arguments))
        self._short_epoch.after_batch(layout.count)
        return output


class EvaluationLoop:
    """A ``size`` is for training. Evaluation needs far less memory, and is split only if it does not fit."""

    def __init__(self, run: Run, owner: Technique, *, allows_inexact: bool) -> None:
        self._run, self._owner, self._settings = run, owner, SizeSettings(allows_inexact=allows_inexact)
        self._ranks = Ranks(run.trainer, run.module, together=False)  # they may have different numbers of batches
        self._loaders: dict[tuple[str, int], tuple[LayoutReader, Executor]] = {}
        for hook in STEPS:
            if hook != TRAINING and takes_batches(run.module, hook):
                run.attachments.wrap(run.trainer.strategy, hook, partial(self._step, hook))

    def _step(self, hook: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if ambient.trials:
            return step(batch, *args)
        layouts, executor = self._of_loader(hook, args[1] if len(args) > 1 else 0)
        try:
            layout: Layout = layouts.read(batch, None)
        except Exception as error:  # `efficient_split_batch` may know only training's batches
            layout = OpaqueLayout(batch, log.summary(error))

        def on_rows(rows: Any) -> Any:
            return step(rows, *args)

        executor.sizer.see(layout)
        self._ranks.share_buffers()
        with Attachments() as attachments, self._ranks.alone():
            if executor.sizer.is_at_risk(layout) and executor.sizer.uses_trials:
                # Trials never take this path, which holds all attention scores at once.
                attachments.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            return executor.run(layout, EvaluationWork(on_rows), on_rows)

    def _of_loader(self, hook: str, index: int) -> tuple[LayoutReader, Executor]:
        if (hook, index) not in self._loaders:
            run = self._run
            sizer, check = Sizer(run, hook, self._settings), SplitCheck(run.module, self._ranks, "auto")
            executor = Executor(run, hook, self._ranks, sizer, check, StepReport(run, self._owner, hook, sizer, check))
            self._loaders[hook, index] = LayoutReader(run.trainer, run.module), executor
        return self._loaders[hook, index]
