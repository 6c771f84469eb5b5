"""The first steps of a run under `strategy: efficient`, in which plain steps and then candidates take turns."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_efficient.planner.callback import Planner
from lit_efficient.planner.speed_up import TIMED_STEPS


def is_timing(trainer: Trainer) -> bool:
    """Known from the end of the first batch on."""
    plans = (each._plan for each in trainer.callbacks if isinstance(each, Planner))
    return any(plan is not None and (plan._turns is not None or plan._speed_up.is_open) for plan in plans)


class NoPlainSteps(Callback):
    """The report times plain steps at fixed step numbers. The run counts on from after them, as if resumed."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.fit_loop.epoch_loop.batch_progress.total.ready += TIMED_STEPS.stop * trainer.accumulate_grad_batches


class StopWhenSettled(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop = not is_timing(trainer)
