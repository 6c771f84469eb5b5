"""Runs each batch inside Lightning's one step: proof when due, then the weighted pieces with their backward."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from lit_efficient.batching import sizing
from lit_efficient.batching.attempt import Attempt, Context
from lit_efficient.batching.checks import MOST_SAMPLE_ROWS
from lit_efficient.batching.layout import Layout, LayoutReader
from lit_efficient.batching.narrator import Narrator
from lit_efficient.batching.proof import Proof
from lit_efficient.batching.ranks import Ranks
from lit_efficient.batching.recording import Recorder
from lit_efficient.batching.replay import Replayer, Step, loss_of
from lit_efficient.batching.sizing import Plan, Sizer
from lit_efficient.batching.window import Window
from lit_efficient.core import log, private, workspace
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.technique import Run, Technique, module_hook
from lit_efficient.measure.gradients import add_gradients, take_gradients

_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class Stepper:
    """Without a ``sizer`` batches stay whole, and are only weighted against each other."""

    def __init__(self, run: Run, owner: Technique, weight_by: str, sizer: Sizer | None, *, cut: bool) -> None:
        self._trainer, self._sizer = run.trainer, sizer
        self._ranks = Ranks(run.trainer, run.module)
        self._proof = Proof(run.module, self._ranks, weight_by, cut=cut)
        self._window = Window(run.trainer, run.module, self._ranks)
        embeddings = workspace.large_embeddings(run.module)
        self._context = Context(run.trainer, run.module, self._window, self._proof, Recorder(run.module), embeddings)
        self._layouts = LayoutReader(module_hook(run.module, "efficient_split_batch"), run.trainer.strategy.root_device)
        self.narrator = Narrator(run, owner, self._proof, sizer)
        self._finished_gradients: list[tuple[Tensor, Tensor]] | None = None
        run.attachments.wrap(run.trainer.strategy, "training_step", self._training_step)
        run.attachments.wrap(run.trainer.strategy, "backward", self._backward)

    def _training_step(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._finished_gradients = None
        if self._sizer is None and not self._window.is_shared:
            return training_step(batch, *args)
        self._window.open_if_due()
        self._proof.batches += 1
        expected_rows = getattr(self._trainer.train_dataloader, "batch_size", None)
        layout = self._layouts.read(batch, expected_rows, with_floats=self._proof.looks_for_padded_floats)
        with self._ranks.alone():
            attempt = self._run_proven(layout, lambda piece: training_step(piece, *args))
        if attempt is None:
            self._window.is_open = False
            return training_step(batch, *args)
        return self._finish(attempt, layout)

    def _run_proven(self, layout: Layout, step: Step) -> Attempt | None:
        """Run the batch, after a check if this or any other rank needs one. ``None``: Lightning can run it as it is."""
        is_due = self._proof.is_due(layout, relied_on=self._relies_on_proof(plan := self._plan(layout)))
        while True:
            attempt = None if is_due else self._attempt(layout, plan, step)
            unmet: set[Hashable] = set() if attempt is None else attempt.unmet
            if self._proof.verdict.is_inexact or not self._ranks.any(is_due or bool(unmet)):
                return attempt
            if attempt is not None:
                attempt.undo()
            replayer = Replayer(self._trainer, self._context.module, self._context.recorder, step)
            self._proof.update(layout, replayer, self._sample_rows(layout), unmet)
            self.narrator.after_check()
            is_due, plan = False, self._plan(layout)

    def _plan(self, layout: Layout) -> Plan:
        verdict = self._proof.verdict
        if self._sizer is None or verdict.communicates or not (verdict.is_exact or self._sizer.is_explicit):
            return sizing.whole(layout)
        return self._sizer.plan(layout, self._proof.padding(layout), verdict.fewest_rows, for_speed=verdict.is_exact)

    def _relies_on_proof(self, plan: Plan) -> bool:
        return self._window.is_shared or not plan.is_whole

    def _sample_rows(self, layout: Layout) -> int:
        """A check needs a few rows together, even where pieces are to have one."""
        if self._sizer is None:
            return MOST_SAMPLE_ROWS
        return max(3, int(self._sizer.most_rows(layout.lengths(None)[0])[0]))

    def _attempt(self, layout: Layout, plan: Plan, step: Step) -> Attempt | None:
        self.narrator.before_batch(layout, plan, relied_on=self._relies_on_proof(plan))
        if not self._relies_on_proof(plan):
            return None
        attempt = Attempt(self._context, layout.count, undoable=not plan.is_whole or self._ranks.are_several)
        pieces = [layout.whole()] if plan.is_whole else layout.pieces(plan.groups, plan.padding)
        try:
            attempt.run(step, pieces, split=not plan.is_whole)
        except _SHAPE_ERRORS as error:
            if plan.padding is None or is_out_of_memory(error):
                raise
            failure = log.summary(error)
        else:
            return attempt
        # A width that no check met can be one that the model cannot take. Any other fault comes again, uncut.
        attempt.undo()
        self._proof.stop_cutting(f"kept from now on: the step failed without it ({failure})")
        self.narrator.after_check()
        return self._attempt(layout, self._plan(layout), step)

    def _finish(self, attempt: Attempt, layout: Layout) -> Any:
        output = attempt.keep()
        closes = private.optimizer_steps_now(self._trainer)
        self.narrator.after_batch(layout, attempt.skipped_rows, closes_window=closes)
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
        gradients, self._finished_gradients = self._finished_gradients, None
        if gradients is None:
            return backward(loss, *args, **kwargs)
        add_gradients(gradients)
        loss = self._trainer.precision_plugin.post_backward(loss, self._context.module)
        self._trainer.strategy.post_backward(loss)
        return loss
