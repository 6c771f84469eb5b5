"""The forward and backward of one training batch, through Lightning's own calls and in their order."""

from collections.abc import Hashable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_efficient.core import private, workspace
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import Number
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.batching.accumulator import GradientAccumulator
from lit_efficient.techniques.batching.denominators import LossReading, are_proportional, read_loss
from lit_efficient.techniques.batching.joining import Mean, Part, Total
from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.plan import Plan
from lit_efficient.techniques.batching.recording import Recording
from lit_efficient.techniques.batching.weighting import BySamples, Summed, Weighting
from lit_efficient.core.gradients import add_gradients, take_gradients
from lit_efficient.core.steps import loss_of


class TrainingWork:
    """To undo a batch, the gradients of the earlier batches of its optimizer step are set aside while it runs."""

    hook = "training_step"

    def __init__(
        self, trainer: Trainer, closure: private.TrainingClosure, accumulator: GradientAccumulator, rows: int
    ) -> None:
        self._trainer, self._closure, self._accumulator, self._rows = trainer, closure, accumulator, rows
        self._mark = accumulator.mark()
        self._earlier: list[tuple[Tensor, Tensor]] | None = None
        self._clear()

    def _clear(self) -> None:
        self._losses: list[Part] = []
        self._output: Any = None
        self.loss: Tensor | None = None
        self._gradless_loss: Tensor | None = None
        self._reading = LossReading()
        self._denominators: list[list[Number]] = []
        """Of each micro-batch of a loss with several terms, after its weight."""
        self.skipped_rows = 0
        self._overlaps: bool | None = None
        """Whether the ranks average their gradients during backward; ``None`` until they have agreed."""

    def begin(self, plan: Plan, *, sign: float = 1.0) -> None:
        self.plan, self._sign = plan, sign
        if plan.is_split:
            self._agree_on_overlap(is_ready=False)

    def end(self) -> None:
        self._agree_on_overlap(is_ready=False)

    def _agree_on_overlap(self, *, is_ready: bool) -> None:
        """Each rank says once in each attempt whether it is about to run the optimizer step's last backward."""
        ranks = self._accumulator.ranks
        if self._overlaps is None:
            is_possible = ranks.can_overlap and private.optimizer_steps_now(self._trainer)
            self._overlaps = is_possible and ranks.all_overlap(is_ready and not self._accumulator.holds_uncleared)

    def forward(self, micro_batch: MicroBatch, recording: Recording) -> set[Hashable]:
        output = self._closure.step(micro_batch.batch)
        self.loss = loss_of(output)
        recording.hold_output(micro_batch, output)
        self._output = None if self.plan.is_split else output
        if self.plan.weighting is None or self.loss is None or not self.loss.requires_grad:
            return set()
        self._reading = read_loss(self.loss)
        return {self._reading.form}

    def backward(self, micro_batch: MicroBatch, recording: Recording, *, counts: bool = True) -> None:
        self._closure.zero_grad()
        if self._earlier is None:
            self._accumulator.hold_uncleared()
            self._earlier = take_gradients(self._accumulator.parameters) if self._accumulator.sets_aside else []
        (loss, self.loss), (reading, self._reading) = (self.loss, None), (self._reading, LossReading())
        weights: dict[Weighting | None, Number] = {None: 1.0}
        self._agree_on_overlap(is_ready=loss is not None and loss.requires_grad)
        if loss is None or not loss.requires_grad:
            self._skip(micro_batch, loss)
            weights = {None: 0.0, BySamples(): float(len(micro_batch.rows))}
        elif not counts:
            read_loss(loss).silence_if_zero(loss.new_zeros(()))
            self._backward(loss * 0)
        else:
            if self.plan.weighting is None:
                self._backward(loss / (self._sign * self._trainer.accumulate_grad_batches))
            else:
                weights = self._weighted_backward(micro_batch, loss, reading)
            self._losses.append(Part(loss.detach(), micro_batch.rows, weights))
        recording.end_micro_batch(micro_batch, weights)

    def _skip(self, micro_batch: MicroBatch, loss: Tensor | None) -> None:
        if not self._accumulator.can_undo:
            raise SettingsError(
                "The loss of a micro-batch depends on no trained weight, but with sharded gradients every rank has to "
                "run backward for each. Return the model's output times zero, summed, where there is nothing to learn."
            )
        self._gradless_loss = self._gradless_loss if loss is None else loss
        self.skipped_rows += len(micro_batch.rows)

    def _weighted_backward(
        self, micro_batch: MicroBatch, loss: Tensor, reading: LossReading
    ) -> dict[Weighting | None, Number]:
        assert self.plan.weighting is not None
        accumulator = self._accumulator
        rule = accumulator.rule = accumulator.rule or self.plan.weighting(micro_batch, reading)
        weight = rule(micro_batch, loss, reading)
        if reading.terms > 1:
            self._denominators.append([weight, *reading.denominators])
        weights: dict[Weighting | None, Number] = {
            each: each(micro_batch, loss, reading) for each in self.plan.joins.weightings
        }
        # A weight on an accelerator is not read, and an engine or the other ranks expect every backward.
        runs_anyway = isinstance(weight, Tensor) or not accumulator.can_undo or self._overlaps
        if runs_anyway:
            reading.silence_if_zero(torch.as_tensor(weight, device=loss.device))
        if runs_anyway or weight > 0:
            self._backward(loss * (self._sign * accumulator.add(weight, len(micro_batch.rows) / self._rows)))
        return weights | {None: weights[BySamples()] if isinstance(rule, Summed) else weight}

    def _backward(self, loss: Tensor) -> None:
        with Attachments() as attachments, workspace.current().backward():
            # `on_after_backward` waits until the gradient is the whole batch's, and is known to be kept.
            attachments.set(self._trainer.precision_plugin, "post_backward", lambda loss, module: loss)
            if self._overlaps:
                factor = self._accumulator.final_factor()
                attachments.enter_context(self._accumulator.ranks.averaging())
                add_gradients((weight, gradient * factor) for weight, gradient in self._earlier or ())
                loss = loss * factor
            self._closure.backward(loss)

    def doubt(self) -> str | None:
        return None if are_proportional(self._denominators) else "the terms of its loss have different denominators"

    def undo(self) -> None:
        self._clear()
        self._closure.zero_grad()  # the last update's gradients would take the room of the next try
        if self._earlier is not None and self._accumulator.sets_aside:
            take_gradients(self._accumulator.parameters)
            add_gradients(self._earlier)
        self._earlier = None
        self._accumulator.go_back(self._mark)

    def keep(self, returned: dict[str, Any] | None) -> Any:
        trainer, accumulator, output = self._trainer, self._accumulator, self._output
        add_gradients([] if self._overlaps else self._earlier or [])
        if not self._losses and self._gradless_loss is not None:
            self._gradless_loss.backward()  # raises torch's own error, as the plain step would
        if self._losses and self.plan.weighting is not None:
            accumulator.give_zeros_if_empty()
        if self._losses and self.plan.is_split:
            joined = (Total() if isinstance(accumulator.rule, Summed) else Mean())(self._losses)
            output = joined if returned is None else {"loss": joined, **returned}
        closes = private.optimizer_steps_now(trainer)
        if closes:
            accumulator.close(is_averaged=bool(self._overlaps))
        # With no loss a gradient scaler would drop the other batches of the optimizer step, and ranks would part ways.
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        if output is None and (trainer.world_size > 1 or (closes and has_scaler and accumulator.has_gradients)):
            output = torch.zeros((), device=trainer.strategy.root_device)
        if (loss := loss_of(output)) is not None:
            trainer.precision_plugin.post_backward(loss, trainer.lightning_module)
        return output
