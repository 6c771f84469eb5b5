"""Keeps validation and test batches within memory. They stay whole unless they do not fit."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.parallel import DistributedDataParallel

from lit_efficient.core import log, private
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.technique import Run
from lit_efficient.step.ceiling import TRIES_AT_SMALLEST, Ceiling
from lit_efficient.step.evaluation_pieces import EvaluationPieces
from lit_efficient.step.grouping import group_rows
from lit_efficient.step.layout import HookLayout, Layout, LayoutReader, OpaqueLayout
from lit_efficient.step.narrator import names_of
from lit_efficient.trials import peek
from lit_efficient.trials.budget import Budget, Footprint
from lit_efficient.trials.memory_model import MemoryModel
from lit_efficient.trials.snapshot import Snapshot, generators_restored
from lit_efficient.trials.steps import Failure, Step, StepTrials, attempt, index_arguments, release_memory
from lit_efficient.trials.trial import CommunicatesError, trial

_MOST_MEASUREMENTS = 8
# Lightning's loops hold batches of both loaders meanwhile.
_SHARE_OF_ROOM = 0.9


class Evaluator:
    """``training`` predicts training's memory, which is more than evaluation's; ``None`` outside ``fit``."""

    def __init__(self, run: Run, budget: Budget, training: MemoryModel | None) -> None:
        self._run, self._budget, self._training = run, budget, training
        self._loaders: dict[tuple[str, int], _LoaderState] = {}
        self._validation_step = run.trainer.strategy.validation_step
        for stage in ("validation", "test"):
            if "dataloader_iter" not in inspect.signature(getattr(run.module, f"{stage}_step")).parameters:
                run.attachments.wrap(run.trainer.strategy, f"{stage}_step", partial(self._step, stage))

    def check_before_training(self) -> None:
        """Have ``check_validation`` run in the first training step, when every hook has prepared the module."""
        pending = [self.check_validation]

        def check_first(step: Callable[..., Any], *args: Any) -> Any:
            while pending:
                pending.pop()()
            return step(*args)

        self._run.attachments.wrap(self._run.trainer.strategy, "training_step", check_first)

    def check_validation(self) -> None:
        """Before training: try a row of each validation loader, beside what training will keep in memory."""
        trainer, module = self._run.trainer, self._run.module
        takes_batches = "dataloader_iter" not in inspect.signature(module.validation_step).parameters
        if not trainer.enable_validation or not takes_batches or (self._loaders and not self._budget.limit.is_users):
            return  # without a limit, a sanity check has shown all that a trial would
        given = trainer.val_dataloaders
        if given is None:
            with generators_restored(trainer.strategy.root_device):
                given = private.validation_source(trainer).dataloader()
        loaders = (given if isinstance(given, CombinedLoader) else CombinedLoader(given)).flattened
        if isinstance(given, CombinedLoader) and len(loaders) > 1:
            return  # its batches may be put together from all of them
        for index, loader in enumerate(loaders):
            args = index_arguments(module.validation_step) + ((index,) if len(loaders) > 1 else ())
            with suppress(CommunicatesError), trial(trainer, module), Attachments() as attachments, torch.no_grad():
                # Steps that save samples or predictions commonly leave that out in a sanity check.
                attachments.set(trainer.state, "stage", RunningStage.SANITY_CHECKING)
                module.eval()
                attempt(partial(self._try_loader, loader, index, args))

    def _try_loader(self, loader: Any, index: int, args: tuple[int, ...]) -> None:
        batch = peek.first_batch(loader)
        if batch is not None:
            state = self._state("validation", index)
            layout = state.read(private.transferred(self._run.trainer, batch, index))
            if not isinstance(layout, OpaqueLayout):
                state.check_one_row(layout, lambda piece: self._validation_step(piece, *args), self._budget.fixed)

    def _state(self, stage: str, index: int) -> "_LoaderState":
        if (stage, index) not in self._loaders:
            self._loaders[stage, index] = _LoaderState(self._run, stage, self._budget)
        return self._loaders[stage, index]

    def _step(self, stage: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        state = self._state(stage, args[1] if len(args) > 1 else 0)
        layout = state.read(batch)
        with Attachments() as attachments:
            strategy, module = self._run.trainer.strategy, self._run.module
            if isinstance(layout, OpaqueLayout):
                return step(batch, *args)
            if isinstance(strategy.model, DistributedDataParallel):
                # It shares buffers once a batch, as in a plain step. Pieces go past it, since their number may differ.
                with Attachments() as briefly:
                    briefly.set(module, "forward", lambda _: None)
                    strategy.model(None)
                attachments.set(strategy, "model", module)
            predicts = self._is_at_risk(layout)
            if predicts:  # trials never take this path, which holds all attention scores at once
                attachments.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            return state.run(layout, lambda piece: step(piece, *args), predicts=predicts)

    def _is_at_risk(self, layout: Layout) -> bool:
        """A trial repeats what a step does outside the module, such as writing files, so it needs a reason."""
        if self._budget.has_asked_limit:
            return True
        if self._training is None or not self._training.shapes:
            return False
        return self._training.peak(layout.count, layout.shape([0], None).extent) > self._budget.room


class _LoaderState:
    """What is known about the batches of one loader. None of it bears on training."""

    def __init__(self, run: Run, stage: str, budget: Budget) -> None:
        self._run, self._stage, self._budget = run, stage, budget
        self._layouts = LayoutReader(run.trainer, run.module)
        self._pieces = EvaluationPieces(run.trainer, run.module)
        self._model, self._ceiling = MemoryModel(), Ceiling()
        self._trials_left = _MOST_MEASUREMENTS
        self._kept_per_cell = 0.0
        self._told: set[str] = set()

    def read(self, batch: Any) -> Layout:
        try:
            return self._layouts.read(batch, None, with_floats=False)
        except Exception as error:  # `efficient_split_batch` may know only training's batches
            return OpaqueLayout(batch, log.summary(error))

    def check_one_row(self, layout: Layout, step: Step, held: Footprint) -> None:
        extent = layout.shape([0], None).extent
        if not self._model.is_near_a_measurement(1, extent):
            failure = self._measure(layout, step, 1)
            failure = self._measure(layout, step, 2) if failure is not None and not failure.out_of_memory else failure
            if failure is not None and failure.out_of_memory:
                raise self._budget.error(f"A {self._stage} step on one row", held, failure.summary)
        need = replace(held, activations=self._model.peak(1, extent)) if self._model.shapes else held
        if need.total > self._budget.limit.most:
            raise self._budget.error(f"A {self._stage} step on one row", need)

    def run(self, layout: Layout, step: Step, *, predicts: bool) -> Any:
        extent = layout.shape([0], None).extent
        fitting = self._predicted_rows(layout, step, extent) if predicts else layout.count
        failures_at_smallest = 0
        while True:
            size = max(int(min(fitting, self._ceiling.cells / extent)), self._pieces.fewest_rows)
            if size < layout.count:
                self._learn(layout, step, size)
            snapshot = Snapshot(self._run.module, self._run.trainer.strategy.root_device)
            try:
                finish = self._run_once(layout, step, size)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failure = log.summary(error)
            snapshot.restore()
            release_memory()
            failures_at_smallest += size <= self._pieces.fewest_rows
            if failures_at_smallest >= TRIES_AT_SMALLEST:
                raise self._budget.error(f"A {self._stage} step on {size} row(s)", self._held(layout), failure)
            self._ceiling.lower(size, extent)
        self._ceiling.after_batch(layout.count * extent)
        if size < layout.count:
            self._tell_of_split(layout.count, size)
        return finish()

    def _run_once(self, layout: Layout, step: Step, size: int) -> Callable[[], Any]:
        """Returns what logs and gives the output, which must not be repeated."""
        if size >= layout.count:
            recording, output = self._pieces.run_whole(step, layout.whole(may_repeat=True))
            return lambda: (self._pieces.finish(recording), output)[1]
        fewest = 1 if isinstance(layout, HookLayout) else self._pieces.fewest_rows
        groups = group_rows(layout.lengths(None), lambda widths: np.full(len(widths), size), 0.0, fewest)
        recording = self._pieces.run(step, layout.pieces(groups))
        self._pieces.settle(step, layout, recording)
        return partial(self._pieces.finish, recording)

    def _learn(self, layout: Layout, step: Step, size: int) -> None:
        try:
            self._pieces.learn(step, layout, max(size, 2))
        except CommunicatesError:
            what = f"A {self._stage} step on {layout.count} rows, which exchanges data with other ranks,"
            raise self._budget.error(what, self._held(layout), "it cannot be split") from None

    def _predicted_rows(self, layout: Layout, step: Step, extent: int) -> int:
        held = self._held(layout)
        room = _SHARE_OF_ROOM * (self._budget.limit.usable - held.total)

        def outputs() -> float:
            return 2 * self._kept_per_cell * layout.count * extent  # those of the pieces, and joined

        def most_rows() -> int:
            if self._model.peak(layout.count, extent) <= room:
                return layout.count
            return max(1, int(self._model.most_rows(np.array([extent]), room - outputs())[0]))

        try:
            if not self._model.shapes and self._measure(layout, step, 1) is not None:
                self._measure(layout, step, 2)
            for _ in range(3 if self._model.shapes else 0):
                # Predictions from afar run high, so measure nearer before splitting on their word.
                rows = most_rows()
                is_final = rows >= layout.count or self._model.is_near_a_measurement(rows, extent)
                if is_final or self._measure(layout, step, rows) is not None:
                    break
        except CommunicatesError:
            self._trials_left = 0
        if not self._model.shapes:
            return layout.count
        least = replace(held, activations=self._model.peak(1, extent) + outputs())
        if self._model.peak(layout.count, extent) > room and least.total > self._budget.limit.most:
            error = self._budget.error(f"A {self._stage} step on single rows", least)
            self._warn_once("over the limit", f"MicroBatching goes over the limit for a batch. {error}")
        return most_rows()

    def _measure(self, layout: Layout, step: Step, count: int) -> Failure | None:
        if self._trials_left <= 0:
            return Failure("no trials are left")
        self._trials_left -= 1
        rows = range(min(count, layout.count))
        shape, trials = layout.shape(rows, None), StepTrials(self._run.trainer, self._run.module, step)
        outcome = attempt(lambda: trials.measure_evaluation(lambda: layout.copy_of(rows, None), shape))
        if isinstance(outcome, Failure):
            return outcome
        self._model.add(shape, outcome.timeline, outcome.chunk_growth)
        self._kept_per_cell = outcome.kept / (shape.rows * shape.extent)
        return None

    def _held(self, layout: Layout) -> Footprint:
        return self._budget.held_with(layout.batch)

    def _tell_of_split(self, rows: int, size: int) -> None:
        start = f"MicroBatching splits {self._stage} batches that do not fit in memory"
        inexact = names_of(self._pieces.joins.inexact)
        if "split" not in self._told:
            self._told.add("split")
            log.info(f"{start}: {rows} rows in pieces of {size}.")
        if inexact:
            self._warn_once(inexact, f"{start}, and the pieces' values do not give the whole batch's for {inexact}.")
        elif not self._pieces.is_checked:
            self._warn_once("unchecked", f"{start}, but has no room to check that their values give the whole batch's.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warn(message)
