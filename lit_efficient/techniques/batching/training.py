"""This module runs the forward and backward of one training batch, through Lightning's own calls and in their order.

The gradients of earlier batches are set aside meanwhile. So a batch that runs out of memory can be taken back, and its
own gradient can be scaled once its total weight is known. An engine that shards takes each gradient in at once, so
there every micro-batch gets its final share before its backward.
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
from lit_efficient.core.steps import loss_of
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching.denominators import Weight, read_loss, silence_if_empty, weight_in_graph
from lit_efficient.techniques.batching.joining import Mean, Part, Total
from lit_efficient.techniques.batching.layout import Layout, MicroBatch, OpaqueLayout
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import Recording
from lit_efficient.techniques.batching.split_check import SplitCheck
from lit_efficient.techniques.batching.weighting import BySamples, Summed, Weighting, obstacle_in
from lit_efficient.techniques.batching.window import WeightedMean, Window, is_one, stepped_weights
from lit_efficient.techniques.batching.work import Work


class TrainingWork(Work):
    """One instance serves all batches of a run. Each begins with ``start``."""

    def __init__(self, run: Run, ranks: Ranks, check: SplitCheck, *, splits_any_step: bool) -> None:
        self._trainer, self._module, self._ranks, self._check = run.trainer, run.module, ranks, check
        self._splits_any_step = splits_any_step
        self.window = Window(run.trainer, ranks, adds_up=check.asked.weight_by == "sum")
        self._usual_total: Number = 0.0
        self._has_obstacle: bool | None = None
        self._has_told_of_skips = False

    def start(self, closure: private.TrainingClosure, layout: Layout) -> None:
        self._closure, self._rows = closure, None if isinstance(layout, OpaqueLayout) else layout.count
        self._stepped = stepped_weights(self._trainer)
        self._weights = list(dict.fromkeys([*private.weights_of(self._module), *self._stepped]))
        self._closes = private.optimizer_steps_now(self._trainer)
        self.window.open_if_due()
        if self._has_obstacle is None:
            self._has_obstacle = obstacle_in(self._module) is not None

    @override
    def make_room(self) -> None:
        self._closure.zero_grad()  # the last update's gradients

    @override
    def after_check(self) -> None:
        if self._check.rule is not None and (self._check.is_exact or self._splits_any_step):
            self.window.has_given_up = False

    @override
    def begin(self, *, is_split: bool) -> None:
        self._is_split, self._window = is_split, self.window.copy()
        self._mean = WeightedMean(self._trainer, self._usual_total)
        self._weight: Weight | None = Weight(0.0)
        self._is_sum = False
        self._losses: list[Part] = []
        self._output: Any = None
        self._gradless_loss: Tensor | None = None
        self._earlier: list[tuple[Tensor, Tensor]] | None = None

    @override
    def run(self, micro_batch: MicroBatch, recording: Recording, *, counts: bool = True) -> set[Hashable]:
        output = self._closure.step(micro_batch.batch)
        loss = loss_of(output)
        if self._is_split:
            recording.hold_output(micro_batch, output)
        elif counts:
            self._output = output
        self._closure.zero_grad()
        if self._earlier is None:
            self._earlier = [] if self._ranks.in_lockstep else take_gradients(self._weights)
        if loss is None or not loss.requires_grad:
            self._skip(loss)
            recording.end_micro_batch(micro_batch, {None: 0.0, BySamples(): float(len(micro_batch.rows))})
            return set()
        if not counts:
            self._window.weigh(Weight(0.0), share=0.0)
            silence_if_empty(loss, 0.0)
            self._backward(loss, 0.0)
            return set()
        if not self._is_split:
            self._run_whole(micro_batch, loss)
            recording.end_micro_batch(micro_batch, {None: 1.0})
            return set()
        return self._run_part(micro_batch, loss, recording)

    @override
    def undo(self) -> None:
        self._output = self._gradless_loss = None
        self._closure.zero_grad()  # the last update's gradients would take the room of the next try
        if self._earlier is not None:
            take_gradients(self._weights)
            add_gradients(self._earlier)
        self._earlier = None

    @override
    def keep(self, returned: dict[str, Any] | None) -> Any:
        trainer, output, self._output = self._trainer, self._output, None
        if not self._losses and self._gradless_loss is not None:
            self._gradless_loss.backward()  # raises torch's own error, as the plain step would
        if self._losses and self._is_split:
            joined = (Total() if self._is_sum else Mean())(self._losses)
            output = joined if returned is None else {"loss": joined, **returned}
        self._finish_gradients()
        self.window, self._earlier = self._window, None
        del self._closure
        # With no loss a gradient scaler would drop the other batches of the optimizer step, and ranks would part ways.
        needs_loss = self._closes and getattr(trainer.precision_plugin, "scaler", None) is not None
        if output is None and (trainer.world_size > 1 or (needs_loss and self._has_gradients)):
            output = torch.zeros((), device=trainer.strategy.root_device)
        if (loss := loss_of(output)) is not None:
            trainer.precision_plugin.post_backward(loss, self._module)
        return output

    @property
    def _has_gradients(self) -> bool:
        return any(weight.grad is not None for weight in self._weights)

    def _skip(self, loss: Tensor | None) -> None:
        if self._ranks.in_lockstep:
            raise SettingsError(
                "The loss of a micro-batch depends on no trained weight, but with sharded gradients every rank has to "
                "run backward for each. Return the model's output times zero, summed, where there is nothing to learn."
            )
        self._gradless_loss = self._gradless_loss if loss is None else loss
        if self._losses and not self._has_told_of_skips:
            self._has_told_of_skips = True
            log.info("MicroBatching: the step gave no loss for some micro-batches; the others make the batch.")

    def _weight_of_whole(self, batch: MicroBatch, loss: Tensor) -> Weight | None:
        """By the rule that a split batch would have, and without one by the loss's graph."""
        check = self._check
        rule = check.rule if check.is_exact or self._splits_any_step or check.asked.is_given else None
        if rule is None and not check.asked.is_given:
            return None if check.is_inexact or self._has_obstacle else weight_in_graph(loss, self._rows)
        reading = read_loss(loss)
        rule = rule or check.asked.rule(batch, reading)
        return None if isinstance(rule, Summed) else Weight(rule(batch, loss, reading))

    def _run_whole(self, batch: MicroBatch, loss: Tensor) -> None:
        window = self._window
        self._weight = self._weight_of_whole(batch, loss) if window.is_shared and window.needs_weights else None
        if self._weight is not None:
            silence_if_empty(loss, self._weight.count)
        self._losses.append(Part(loss.detach(), batch.rows, {None: 1.0}))
        self._backward(loss, window.weigh(self._weight) if self._ranks.in_lockstep else 1.0)

    def _run_part(self, micro_batch: MicroBatch, loss: Tensor, recording: Recording) -> set[Hashable]:
        reading, share = read_loss(loss), len(micro_batch.rows) / (self._rows or 1)
        rule = self._check.rule or self._check.asked.rule(micro_batch, reading)
        count, self._is_sum = rule(micro_batch, loss, reading), isinstance(rule, Summed)
        weights: dict[Weighting | None, Number] = {
            each: each(micro_batch, loss, reading) for each in self._check.joins.weightings
        }
        weights[None] = weights[BySamples()] if self._is_sum else count
        if self._ranks.in_lockstep:
            factor = self._window.weigh(None) if self._is_sum else self._window.weigh(Weight(count), share)
        else:
            factor = 1.0 if self._is_sum else count / self._mean.add(count, 1 / share)
        self._weight = None if self._is_sum else Weight(self._mean.total)
        # A count on an accelerator is not read, and an engine expects every backward.
        if isinstance(count, Tensor) or self._ranks.in_lockstep or count > 0:
            silence_if_empty(loss, count)
            self._backward(loss, factor)
        self._losses.append(Part(loss.detach(), micro_batch.rows, weights))
        recording.end_micro_batch(micro_batch, weights)
        return {reading.form}

    def _backward(self, loss: Tensor, factor: Number) -> None:
        with Attachments() as attachments, workspace.current().backward():
            # `on_after_backward` waits until the gradient is the whole batch's, and is known to be kept.
            attachments.set(self._trainer.precision_plugin, "post_backward", lambda loss, module: loss)
            batches = self._trainer.accumulate_grad_batches
            self._closure.backward(loss / batches if is_one(factor) else loss * (factor / batches))

    def _finish_gradients(self) -> None:
        """Add this batch's to the earlier ones. After the last batch, every rank has the optimizer step's gradient."""
        window, ranks = self._window, self._ranks
        if not ranks.in_lockstep:
            if self._losses and self._is_split and not self._has_gradients:
                # If no micro-batch had a label, the whole batch would give zeros, and the optimizer would step.
                add_gradients((each, torch.zeros_like(each)) for each in self._weights if each.requires_grad)
            factor = self._mean.correction * (window.weigh(self._weight) if window.is_shared else 1.0)
            if not is_one(factor):
                ranks.scale_gradients(self._weights, factor)
            add_gradients(self._earlier or ())
            self._usual_total = self._mean.total
        if self._closes:
            if not is_one(closing := window.closing_factor()):
                ranks.scale_gradients(self._stepped, closing)
            ranks.average_gradients()
