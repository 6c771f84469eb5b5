"""This module weights accumulated batches and ranks as one large batch, inside Lightning's own loop.

It calls nothing a second time. It reads the loss that the step returns, multiplies it on its way into backward, and
corrects the gradients once, after the last backward of an optimizer step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import ambient, log
from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.rows import RowFinder
from lit_efficient.core.technique import Run
from lit_efficient.techniques.batching.denominators import Weight, read_loss, silence_if_empty, weight_in_graph
from lit_efficient.techniques.batching.layout import MicroBatch
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.weighting import AskedWeighting, obstacle_in
from lit_efficient.techniques.batching.window import ShortEpochWarning, Window, is_one, stepped_weights

_NO_MEAN = (
    "the loss's graph shows no mean that all batches share, as with in-batch negatives, terms with different "
    "denominators, or a compiled loss"
)


class Accumulation:
    """This does the work of ``AveragedAccumulation`` in one run. It warns only if the user has listed the callback."""

    def __init__(self, run: Run, weight_by: str, *, is_listed: bool) -> None:
        trainer = self._trainer = run.trainer
        self._module, self._is_listed = run.module, is_listed
        self._ranks, self._finder = Ranks(trainer, run.module), RowFinder()
        self._window = Window(trainer, self._ranks, adds_up=weight_by == "sum")
        self._asked = AskedWeighting(run.module, weight_by)
        self._short_epoch = ShortEpochWarning(trainer) if is_listed else None
        self._weight: Weight | None = None
        self._rows = 0
        self._first_rows: int | None = None
        self._obstacle: str | None = None
        self._is_sum = self._has_warned = False
        self._closed_at: tuple[int, int] | None = None
        run.attachments.wrap(trainer.strategy, "training_step", self._step)
        run.attachments.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)
        run.attachments.wrap(trainer.precision_plugin, "backward", self._backward)

    def rows(self) -> list[tuple[str, str]]:
        if not self._window.is_shared:
            return []
        if not self._window.has_given_up:
            return [Applied("optimizer step", self._window.describe(self._first_rows or 0))]
        row = "optimizer step", f"Lightning's weights: {self._cause}"
        return [GivenUp(*row) if self._is_listed else row]

    @property
    def _cause(self) -> str:
        return self._obstacle or ("the loss is a sum" if self._is_sum else _NO_MEAN)

    @property
    def _place(self) -> tuple[int, int]:
        return self._trainer.current_epoch, private.batch_index(self._trainer)

    @property
    def _acts(self) -> bool:
        """Whether this call is weighted. It is not in a trial, nor when an optimizer repeats a window's last batch."""
        is_repeated = self._closed_at == self._place and self._trainer.accumulate_grad_batches > 1
        return self._window.is_shared and not (ambient.trials or is_repeated)

    def _step(self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._acts:
            return step(batch, *args, **kwargs)
        self._window.open_if_due()
        if not self._window.needs_weights and self._first_rows is not None and not self._is_listed:
            return step(batch, *args, **kwargs)
        # Before the step, which may take its batch apart.
        found = self._finder.find(batch, getattr(self._trainer.train_dataloader, "batch_size", None))
        self._rows = 0 if found is None else found.count
        output = step(batch, *args, **kwargs)
        if self._first_rows is None:
            self._first_rows = sum(self._ranks.gather(self._rows))
            self._obstacle = obstacle_in(self._module)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._weight = None
        if isinstance(loss, Tensor) and loss.requires_grad and self._window.needs_weights:
            self._weight = self._weight_of(batch, loss)
        if self._short_epoch is not None:
            self._short_epoch.after_batch(self._rows)
        return output

    def _weight_of(self, batch: Any, loss: Tensor) -> Weight | None:
        if self._asked.is_given:
            whole, reading = MicroBatch(batch, range(self._rows or 1)), read_loss(loss)
            shown = weight_in_graph(loss, None) if self._asked.prefers_graph else None
            return Weight(self._asked.rule(whole, reading)(whole, loss, reading) if shown is None else shown.count)
        weight = None if self._obstacle else weight_in_graph(loss, self._rows or None)
        if weight is None:
            reading = read_loss(loss)
            self._is_sum = reading.has_sum and reading.terms == 1 and not reading.denominators
        return weight

    def _backward(self, backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self._acts:
            return backward(loss, *args, **kwargs)
        window, closes = self._window.copy(), private.optimizer_steps_now(self._trainer)
        is_alone = closes and window.is_empty
        factor = window.weigh(self._weight)
        if self._weight is not None and window.needs_weights:
            silence_if_empty(loss, self._weight.count)
        if is_alone:  # there are no earlier gradients to correct
            factor = factor * window.closing_factor()
        backward(loss if is_one(factor) else loss * factor, *args, **kwargs)
        self._window = window
        if closes:
            self._close(is_corrected=is_alone)
        return self._warn()

    def _optimizer_step(
        self, step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        def closure_that_closes() -> Any:
            loss = closure()
            if loss is None and self._acts and not self._window.is_empty:  # the window's last batch was skipped
                self._close(is_corrected=False)
                if getattr(self._trainer.precision_plugin, "scaler", None) is not None:
                    return torch.zeros(())  # or the scaler would drop the other batches too
            return loss

        return step(optimizer, closure_that_closes, *args, **kwargs)

    def _close(self, *, is_corrected: bool) -> None:
        if not is_corrected and not is_one(factor := self._window.closing_factor()):
            self._ranks.scale_gradients(stepped_weights(self._trainer), factor)
        self._closed_at = self._place
        self._window.open()

    def _warn(self) -> None:
        is_inexact = self._obstacle is not None or (self._window.has_given_up and not self._is_sum)
        if self._is_listed and is_inexact and not self._has_warned:
            self._has_warned = True
            fix = "" if self._obstacle else " `weight_by`, or `efficient_loss_weight(batch)`, can state the weights."
            log.warn(f"AveragedAccumulation cannot give the gradient of one large batch: {self._cause}.{fix}")
