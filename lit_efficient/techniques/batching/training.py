"""This module puts ``MicroBatching`` into the training loop, in the place of the optimizer's closure.

The step, ``zero_grad`` and backward stay Lightning's own calls, in their order. The gradients of earlier batches are
set aside meanwhile. So a batch that runs out of memory can be taken back, and its gradient can be scaled once its total
weight is known. ZeRO takes each gradient in at once, so there a micro-batch gets its final share before its backward.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, workspace
from lit_efficient.core.devices import Number
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.gradients import add_gradients, take_gradients
from lit_efficient.core.report import Applied
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.steps import TRAINING, loss_of
from lit_efficient.core.technique import Run, Technique
from lit_efficient.techniques.batching.denominators import Weight, read_loss, silence_if_empty, weight_in_graph
from lit_efficient.techniques.batching.executor import Executor, Shortage
from lit_efficient.techniques.batching.joining import Mean, Part, Total
from lit_efficient.techniques.batching.layout import Layout, MicroBatch, OpaqueLayout
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import Recording, record
from lit_efficient.techniques.batching.sizing import SizeSettings
from lit_efficient.techniques.batching.weighting import BySamples, Summed, Weights, obstacle_in
from lit_efficient.techniques.batching.window import ShortEpochWarning, WeightedMean, Window, is_one, stepped_weights


class TrainingExecutor(Executor):
    """This executor runs backward for each micro-batch, and weights the gradients as those of one large batch."""

    def __init__(self, run: Run, owner: Technique, settings: SizeSettings, weight_by: str) -> None:
        ranks = Ranks(run.trainer, run.module)
        ranks.refuse_static_graph()
        super().__init__(run, owner, TRAINING, ranks, settings, weight_by)
        if run.accumulates and not ranks.in_lockstep:  # earlier gradients are set aside while a batch runs
            self._sizer.budget.copies_of_gradients += 1
        self._window = Window(run.trainer, ranks, adds_up=weight_by == "sum")
        self._short_epoch = ShortEpochWarning(run.trainer)
        step = run.trainer.strategy.training_step  # without the wrappers of later stages
        self._step = lambda batch: step(batch, *self._closure.arguments)
        self._first_rows: int | None = None
        self._usual_total: Number = 0.0
        self._earlier: list[tuple[Tensor, Tensor]] | None = None
        """The gradients of earlier batches, once the running attempt has set them aside."""
        self._gradless_loss: Tensor | None = None
        self._has_obstacle = self._has_told_of_skips = False
        private.around_closures(run.trainer, run.attachments, self._run_closure)

    def rows(self) -> list[tuple[str, str]]:
        """The rows of the report."""
        rows, window = self._report.rows(), self._window
        if window.is_shared and window.has_given_up:
            rows.append(("optimizer step", "Lightning's weights: no others are known to give one large batch"))
        elif window.is_shared:
            rows.append(Applied("optimizer step", window.describe(self._first_rows or 0)))
        if self._ranks.in_lockstep:
            rows.append(("out of memory", "no retry, and evaluation stays whole: ranks run in step"))
        return rows

    def _run_closure(self, closure: private.TrainingClosure) -> Any:
        layout = self._layouts.read(closure.batch, getattr(self._trainer.train_dataloader, "batch_size", None))
        self._closure, self._rows = closure, None if isinstance(layout, OpaqueLayout) else layout.count
        if self._first_rows is None:
            self._first_rows = sum(self._ranks.gather(self._rows or 0))
            self._has_obstacle = obstacle_in(self._module) is not None
        self._weights = list(dict.fromkeys([*private.weights_of(self._module), *stepped_weights(self._trainer)]))
        self._sizer.see(layout)
        self._window.open_if_due()
        with self._ranks.alone():
            output = self._execute(layout)
        del self._closure
        self._short_epoch.after_batch(layout.count)
        return output

    @override
    def _run_check(self, layout: Layout) -> None:
        super()._run_check(layout)
        if self._check.rule is not None and (self._check.is_exact or self._settings.splits_any_step):
            self._window.has_given_up = False

    @override
    def _attempt(self, layout: Layout, groups: list[range]) -> tuple[Recording, Shortage | None, bool]:
        self._mean = WeightedMean(self._trainer, self._usual_total)
        self._weight: Weight | None = Weight(0.0)
        self._losses: list[Part] = []
        fillers = self._ranks.passes_to_add(len(groups))
        outcome = super()._attempt(layout, groups)
        for _ in range(fillers):
            self._run_filler(layout.sample(min(groups, key=len)))
        return outcome

    @override
    def _call(self, micro_batch: MicroBatch, recording: Recording) -> set[Hashable]:
        output = self._closure.step(micro_batch.batch)
        loss = self._trainable_loss(output)
        if self._is_split:
            recording.hold_output(output)
        else:
            self._output = output
        self._closure.zero_grad()
        if self._earlier is None:
            self._earlier = [] if self._ranks.in_lockstep else take_gradients(self._weights)
        if loss is None:
            recording.end_micro_batch({None: 0.0, BySamples(): float(len(micro_batch.rows))})
            return set()
        return (self._backward_of_part if self._is_split else self._backward_of_whole)(micro_batch, loss, recording)

    @override
    def _clear(self) -> None:
        super()._clear()
        self._closure.zero_grad()
        if self._earlier is not None:
            take_gradients(self._weights)
            add_gradients(self._earlier)
        self._earlier = self._gradless_loss = None

    @override
    def _finish(self, returned: dict[str, Any] | None) -> Any:
        trainer, output, closes = self._trainer, self._output, private.optimizer_steps_now(self._trainer)
        if not self._losses and self._gradless_loss is not None:
            self._gradless_loss.backward()  # raises torch's own error, as the plain step would
        if self._losses and self._is_split:
            joined = (Total() if self._weight is None else Mean())(self._losses)
            output = joined if returned is None else {"loss": joined, **returned}
        if not self._ranks.in_lockstep:
            self._add_to_earlier_gradients()
        self._earlier = self._gradless_loss = None
        if closes:
            if not is_one(closing := self._window.closing_factor()):
                self._ranks.scale_gradients(stepped_weights(trainer), closing)
            self._ranks.average_gradients()
        # With no loss a gradient scaler would drop the other batches of the optimizer step, and ranks would part ways.
        needs_loss = closes and getattr(trainer.precision_plugin, "scaler", None) is not None
        if output is None and (trainer.world_size > 1 or (needs_loss and self._has_gradients)):
            output = torch.zeros((), device=trainer.strategy.root_device)
        if (loss := loss_of(output)) is not None:
            trainer.precision_plugin.post_backward(loss, self._module)
        return output

    @property
    def _has_gradients(self) -> bool:
        return any(weight.grad is not None for weight in self._weights)

    def _trainable_loss(self, output: Any) -> Tensor | None:
        """Return the step's loss, or ``None`` if the step has skipped these rows, or returned a constant for them."""
        loss = loss_of(output)
        if loss is not None and loss.requires_grad:
            return loss
        if self._ranks.in_lockstep:
            raise SettingsError(
                "The loss of a micro-batch depends on no trained weight, but with sharded gradients every rank has to "
                "run backward for each. Return the model's output times zero, summed, where there is nothing to learn."
            )
        self._gradless_loss = self._gradless_loss if loss is None else loss
        if self._losses and not self._has_told_of_skips:
            self._has_told_of_skips = True
            log.info("MicroBatching: the step gave no loss for some micro-batches; the others make the batch.")
        return None

    def _run_filler(self, sample: Layout) -> None:
        """Run a pass that counts for nothing, since another rank has more micro-batches."""
        saved = SavedState(Contents(self._module), [self._module], self._sizer.budget.device)
        with record(self._metrics, self._rows or 1, split=True):
            if (loss := self._trainable_loss(self._closure.step(sample.batch))) is not None:
                self._window.weigh(Weight(0.0), share=0.0)
                silence_if_empty(loss, 0.0)
                self._backward(loss, 0.0)
        saved.restore()

    def _weight_of_whole(self, batch: MicroBatch, loss: Tensor) -> Weight | None:
        """Weigh an unsplit batch by the rule that a split one would have, or without a rule by the loss's graph."""
        check = self._check
        rule = check.rule if check.is_exact or self._settings.splits_any_step or check.asked.is_given else None
        if rule is None and not check.asked.is_given:
            return None if check.is_inexact or self._has_obstacle else weight_in_graph(loss, self._rows)
        reading = read_loss(loss)
        rule = rule or check.asked.rule(batch, reading)
        return None if isinstance(rule, Summed) else Weight(rule(batch, loss, reading))

    def _backward_of_whole(self, batch: MicroBatch, loss: Tensor, recording: Recording) -> set[Hashable]:
        window = self._window
        self._weight = self._weight_of_whole(batch, loss) if window.is_shared and window.needs_weights else None
        if self._weight is not None:
            silence_if_empty(loss, self._weight.count)
        self._backward(loss, window.weigh(self._weight) if self._ranks.in_lockstep else 1.0)
        self._losses.append(Part(loss.detach(), batch.rows, {None: 1.0}))
        recording.end_micro_batch({None: 1.0})
        return set()

    def _backward_of_part(self, micro_batch: MicroBatch, loss: Tensor, recording: Recording) -> set[Hashable]:
        reading, share = read_loss(loss), len(micro_batch.rows) / (self._rows or 1)
        rule = self._check.rule or self._check.asked.rule(micro_batch, reading)
        count, is_sum = rule(micro_batch, loss, reading), isinstance(rule, Summed)
        weights: Weights = {each: each(micro_batch, loss, reading) for each in self._check.joins.weightings}
        weights[None] = weights[BySamples()] if is_sum else count
        if self._ranks.in_lockstep:
            factor = self._window.weigh(None) if is_sum else self._window.weigh(Weight(count), share)
        else:
            factor = 1.0 if is_sum else count / self._mean.add(count, 1 / share)
        self._weight = None if is_sum else Weight(self._mean.total)
        # A count on an accelerator is not read, and sharded ranks expect every backward.
        if isinstance(count, Tensor) or self._ranks.in_lockstep or count > 0:
            silence_if_empty(loss, count)
            self._backward(loss, factor)
        self._losses.append(Part(loss.detach(), micro_batch.rows, weights))
        recording.end_micro_batch(weights)
        return {reading.form}

    def _backward(self, loss: Tensor, factor: Number) -> None:
        with Attachments() as attachments, workspace.current().backward():
            # `on_after_backward` waits until the gradient is the whole batch's, and is known to be kept.
            attachments.set(self._trainer.precision_plugin, "post_backward", lambda loss, module: loss)
            batches = self._trainer.accumulate_grad_batches
            self._closure.backward(loss / batches if is_one(factor) else loss * (factor / batches))

    def _add_to_earlier_gradients(self) -> None:
        if self._losses and self._is_split and not self._has_gradients:
            # If no micro-batch had a label, the whole batch would give zeros, and the optimizer would step.
            add_gradients((each, torch.zeros_like(each)) for each in self._weights if each.requires_grad)
        factor = self._mean.correction * (self._window.weigh(self._weight) if self._window.is_shared else 1.0)
        if not is_one(factor):
            self._ranks.scale_gradients(self._weights, factor)
        add_gradients(self._earlier or ())
        self._usual_total = self._mean.total
