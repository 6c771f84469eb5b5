"""Runs each batch inside Lightning's one step: proof when due, then the weighted pieces with their backward."""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import log, private, workspace
from lit_efficient.core.devices import is_out_of_memory, without_cudnn_attention
from lit_efficient.core.technique import Run, Technique
from lit_efficient.step import sizing
from lit_efficient.step.attempt import Attempt, Context
from lit_efficient.step.coasting import Coasting
from lit_efficient.step.layout import Layout, LayoutReader, RowLayout
from lit_efficient.step.narrator import Narrator
from lit_efficient.step.proof import Proof
from lit_efficient.step.ranks import Ranks
from lit_efficient.step.recording import Recorder
from lit_efficient.step.replay import Replayer
from lit_efficient.step.sampling import Room
from lit_efficient.step.sizing import Plan, Sizer
from lit_efficient.step.tuner import Tuner
from lit_efficient.step.window import Window
from lit_efficient.trials.gradients import add_gradients, take_gradients
from lit_efficient.trials.steps import Failure, Step, loss_of, release_memory

_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class Stepper:
    """Without a ``sizer`` batches stay whole, and are only weighted against each other."""

    def __init__(
        self, run: Run, owner: Technique, weight_by: str, sizer: Sizer | None, *, cut: bool, limit: int | None = None
    ) -> None:
        self._trainer, self._attachments = run.trainer, run.attachments
        self._shapes_vary = False
        self._stayed_whole_in: object = None
        self._ranks = Ranks(run.trainer, run.module)
        self.proof = Proof(run.module, self._ranks, weight_by, cut=cut)
        self._window = Window(run.trainer, run.module, self._ranks)
        embeddings = workspace.large_embeddings(run.module)
        self._context = Context(run.trainer, run.module, self._window, self.proof, Recorder(run.module), embeddings)
        self._layouts = LayoutReader(run.trainer, run.module)
        self.narrator = Narrator(run, owner, self.proof, sizer)
        self.tuner = None if sizer is None else Tuner(run, sizer, self.proof, self.narrator, limit)
        self.before_first_update: Callable[[], None] | None = None
        self._finished_gradients: list[tuple[Tensor, Tensor]] | None = None
        self._coasting = Coasting(run.module)
        self.inner_step = run.trainer.strategy.training_step
        run.attachments.wrap(run.trainer.strategy, "training_step", self._training_step)
        run.attachments.wrap(run.trainer.strategy, "backward", self._backward)

    def _training_step(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._finished_gradients = None
        if not self._window.is_shared:
            if self.tuner is None:
                return training_step(batch, *args)
            if self._coasting.suits(batch):
                plain, careful = training_step, partial(self._run_batch, training_step)
                return self._coasting.step(batch, lambda each: plain(each, *args), lambda each: careful(each, *args))
        return self._run_batch(training_step, batch, *args)

    def _run_batch(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._window.open_if_due()
        self.proof.batches += 1
        layout, before, start = self.read(batch), self._stayed_whole_in, time.perf_counter()
        with self._ranks.alone():
            attempt = self._run_proven(layout, lambda piece: training_step(piece, *args))
        if before is None or self._stayed_whole_in is not before:
            self._coasting.note_another_kind()
        else:
            seconds = time.perf_counter() - start
            self._coasting.note(layout.batch, self._window.parameters, seconds, partial(self._share_of_limit, layout))
        return self._finish(attempt, layout)

    def _share_of_limit(self, layout: Layout) -> float:
        tuner = self.tuner
        if tuner is None or not tuner.gauge.has_measured or tuner.sizer.ceiling.cells < math.inf:
            return math.inf
        return tuner.gauge.need(layout, sizing.whole(layout)).total / tuner.budget.limit.usable

    def read(self, batch: Any) -> Layout:
        expected_rows = getattr(self._trainer.train_dataloader, "batch_size", None)
        layout = self._layouts.read(batch, expected_rows, with_floats=self.proof.looks_for_padded_floats)
        self._prepare_for_varying_shapes(layout)
        return layout

    def check(self, layout: Layout, step: Step, unmet: Iterable[Hashable] = ()) -> None:
        room = Room() if self.tuner is None else self.tuner.room_for_checks(layout)
        self.proof.update(layout, self.replayer(step), room, unmet)
        self.narrator.after_check()

    def _prepare_for_varying_shapes(self, layout: Layout) -> None:
        """From the first batch that may be cut. Rows of one length keep torch's own choice of kernels."""
        if not self._shapes_vary and self.proof.may_be_cut(layout):
            self._shapes_vary = True
            self._attachments.enter_context(without_cudnn_attention())

    def _run_proven(self, layout: Layout, step: Step) -> Attempt:
        """Run the batch, after a check if this or any other rank needs one."""
        situation = self._situation(layout)
        is_as_before = situation is not None and situation == self._stayed_whole_in
        if self.tuner is not None and not is_as_before:
            self.tuner.prepare(layout, step)
        if self.proof.is_due(layout):
            plan = None
        else:
            plan = sizing.whole(layout) if is_as_before else self._plan(layout, step)
            if not is_as_before:
                self._stayed_whole_in = situation if plan.is_whole else None
        if plan is not None and self._relies_on_proof(plan) and self.proof.is_stale(layout):
            plan = None
        while True:
            attempt = None if plan is None else self._run_until_it_fits(layout, plan, step)
            unmet: set[Hashable] = set() if attempt is None else attempt.unmet
            if self.proof.verdict.is_inexact or not self._ranks.any(attempt is None or bool(unmet)):
                assert attempt is not None
                return attempt
            if attempt is not None:
                attempt.undo()
            self.check(layout, step, unmet)
            plan = self._plan(layout, step)

    def _situation(self, layout: Layout) -> object:
        """All that the plan of an unpadded batch depends on. To plan again would slow small models."""
        if not isinstance(layout, RowLayout) or self.tuner is None or self.proof.padding(layout) is not None:
            return None
        shapes = [(tensor.shape, tensor.dtype) for tensor in layout.rows.tensors.values()]
        trained = [weight.requires_grad for weight in self._window.parameters]
        return layout.structure, layout.count, shapes, trained, self.proof.verdict, self.tuner.sizer.ceiling.cells

    def replayer(self, step: Step) -> Replayer:
        return Replayer(self._trainer, self._context.module, self._context.recorder, step)

    def _plan(self, layout: Layout, step: Step) -> Plan:
        plan = sizing.whole(layout) if self.tuner is None else self.tuner.plan(layout, step)
        check, self.before_first_update = self.before_first_update, None
        if check is not None:
            check()
        return plan

    def _relies_on_proof(self, plan: Plan) -> bool:
        return self._window.is_shared or not plan.is_whole

    def _run_until_it_fits(self, layout: Layout, plan: Plan, step: Step) -> Attempt:
        failed_groups: list[list[int]] = []
        while True:
            self.narrator.before_batch(layout, plan, relied_on=self._relies_on_proof(plan))
            attempt = Attempt(self._context, layout.count, undoable=self.tuner is not None or self._ranks.are_several)
            try:
                pieces = [layout.whole(may_repeat=True)] if plan.is_whole else layout.pieces(plan.groups, plan.padding)
                attempt.run(step, pieces, split=not plan.is_whole)
                pairs = attempt.telling_pairs() if isinstance(layout, RowLayout) else []
                if not pairs:
                    return attempt
                attempt.undo()  # its gradients would leave the trials no room
                self.proof.learn_joins(layout, self.replayer(step), pairs)
                self.narrator.after_check()
                continue
            except Exception as error:
                failure = Failure(log.summary(error), is_out_of_memory(error))
                may_be_the_cut = plan.padding is not None and isinstance(error, _SHAPE_ERRORS)
                if self.tuner is None or not (failure.out_of_memory or may_be_the_cut):
                    raise
            # Past the `except` block, whose traceback holds the failed piece's activations.
            attempt.undo()
            if failure.out_of_memory:
                release_memory()
                failed = list(plan.groups[min(attempt.finished_pieces, len(plan.groups) - 1)])
                failed_groups.append(failed)
                self.tuner.shrink(layout, plan, failed, failure, tries=failed_groups.count(failed))
                self.narrator.after_running_out(len(failed))
            else:
                # A width that no check met can be one that the model cannot take. Any other fault comes again, uncut.
                self.proof.stop_cutting(f"kept from now on: the step failed without it ({failure.summary})")
                self.narrator.after_check()
            plan = self._plan(layout, step)

    def _finish(self, attempt: Attempt, layout: Layout) -> Any:
        output = attempt.keep()
        closes = private.optimizer_steps_now(self._trainer)
        self.narrator.after_batch(layout, attempt.skipped_rows, closes_window=closes)
        if self.tuner is not None:
            self.tuner.after_batch(layout)
        if closes:
            self._window.close()
        # With no loss Lightning would stop a DDP run, and a gradient scaler would drop the window's other batches.
        has_scaler = getattr(self._trainer.precision_plugin, "scaler", None) is not None
        if output is None and (self._ranks.are_several or (closes and has_scaler and self._window.has_gradients)):
            output = torch.zeros((), device=self._trainer.strategy.root_device)
        if loss_of(output) is not None:
            # Lightning's `zero_grad` comes next, and must find nothing.
            self._finished_gradients = take_gradients(self._window.parameters)
        return output

    def _backward(self, backward: Callable[..., Tensor], loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._finished_gradients is None:
            result = self._coasting.backward(partial(backward, loss, *args, **kwargs), self.proof.changing_buffers)
            if result is not None:
                return result
        gradients, self._finished_gradients = self._finished_gradients, None
        add_gradients(gradients or [])
        loss = self._trainer.precision_plugin.post_backward(loss, self._context.module)
        self._trainer.strategy.post_backward(loss)
        return loss
