"""Computes the deferred tensors that are still alive when a step returns, or when an optimizer steps.

After that the weights change, and a recipe would no longer give what the step was promised.
"""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from lit_efficient.core.order import Stage
from lit_efficient.core.steps import Step
from lit_efficient.core.technique import Run
from lit_efficient.deferred import values
from lit_efficient.deferred.tensor import plain


class Lifetime:
    """Wraps each step and hooks the optimizers to do so. Packing and the chunked loss share one for the run."""

    def __init__(self, run: Run) -> None:
        self.pending: list[Callable[[], None]] = []
        """Other postponed work that is due at the same moments, such as filling a key-value cache."""
        run.steps.add(run.attachments, Stage.DEFERRED, self._step)
        run.attachments.enter_context(register_optimizer_step_pre_hook(self._before_update))

    def _step(self, step: Step, call: Callable[[], Any]) -> Any:
        try:
            output = call()
            if values.are_any_alive():
                output = plain(output, "a tensor that the step returns")
            self._finish("a tensor that outlives the step")
            return output
        finally:
            values.forget_all()
            self.pending.clear()

    def _before_update(self, *args: Any) -> None:
        self._finish("a tensor that is still held when an optimizer steps")

    def _finish(self, use: str) -> None:
        values.compute_all(use)
        while self.pending:
            self.pending.pop()()
