"""This module puts ``MicroBatching`` into the validation, test and prediction loops.

A ``size`` is for training. Evaluation needs far less memory, so a batch is split only if it does not fit.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from typing_extensions import override

from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log
from lit_efficient.core.steps import STEPS, TRAINING, takes_batches
from lit_efficient.core.technique import Run, Technique
from lit_efficient.techniques.batching.executor import Executor
from lit_efficient.techniques.batching.layout import MicroBatch, OpaqueLayout
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import OUTPUT, Recording, evaluate
from lit_efficient.techniques.batching.sizing import SizeSettings


def attach_to_evaluation(run: Run, owner: Technique, *, allows_inexact: bool) -> None:
    """Send each evaluation step to the executor of its loader."""
    ranks = Ranks(run.trainer, run.module, together=False)  # they may have different numbers of batches

    @cache
    def executor_of(hook: str, loader_index: int) -> EvaluationExecutor:
        return EvaluationExecutor(run, owner, hook, ranks, SizeSettings(allows_inexact=allows_inexact))

    def around_step(hook: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if ambient.trials:
            return step(batch, *args)
        return executor_of(hook, args[1] if len(args) > 1 else 0).run(batch, lambda rows: step(rows, *args))

    for hook in STEPS:
        if hook != TRAINING and takes_batches(run.module, hook):
            run.attachments.wrap(run.trainer.strategy, hook, partial(around_step, hook))


class EvaluationExecutor(Executor):
    """This executor has no backward to run, and joins all that the micro-batches return."""

    def run(self, batch: Any, step: Callable[[Any], Any]) -> Any:
        try:
            layout = self._layouts.read(batch, None)
        except Exception as error:  # `efficient_split_batch` may know only training's batches
            layout = OpaqueLayout(batch, log.summary(error))
        self._step = step
        self._sizer.see(layout)
        self._ranks.share_buffers()
        with Attachments() as attachments, self._ranks.alone():
            if self._sizer.is_at_risk(layout) and self._sizer.uses_trials:
                # Trials never take this path, which holds all attention scores at once.
                attachments.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            return self._execute(layout)

    @override
    def _call(self, micro_batch: MicroBatch, recording: Recording) -> set[Hashable]:
        if self._is_split:
            recording.end_micro_batch(evaluate(self._step, micro_batch, recording))
        else:
            self._output = self._step(micro_batch.batch)
            recording.end_micro_batch({None: 1.0})
        return set()

    @override
    def _finish(self, returned: dict[str, Any] | None) -> Any:
        return (returned or {}).get(OUTPUT) if self._is_split else self._output
