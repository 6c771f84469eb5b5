"""The process of one variant: ``fit``, with a monitor, and with all that it writes kept in its own folder.

Its arguments are that folder, and then those of ``fit``.
"""

import math
import sys
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from typing_extensions import override

from lit_efficient import EfficiencyMonitor
from lit_efficient.cli.compare.outcome import Outcome
from lit_efficient.cli.trainer_command import TrainerCommand
from lit_efficient.compat import packages
from lit_efficient.compat.bases import Callback
from lit_efficient.core import log
from lit_efficient.core.technique import callbacks_of


class VariantCommand(TrainerCommand):
    def __init__(self, folder: Path, arguments: list[str], outcome: Outcome) -> None:
        self._folder, self._outcome = folder, outcome
        super().__init__("lightning", "fit", arguments)

    @override
    def parse_arguments(self, parser: Any, args: Any) -> None:
        super().parse_arguments(parser, args)
        if type(self.config["seed_everything"]) is not int:
            self.config["seed_everything"] = 0
        self._outcome.seed = self.config["seed_everything"]
        # The config's own folders and loggers belong to the user's real runs.
        self.config["trainer.default_root_dir"] = str(self._folder)
        self._logs = self.config["trainer.logger"] is not False
        self.config["trainer.logger"] = False

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(
            logger=self._logs and packages.twin(CSVLogger, self)(self._folder, "", ""), **kwargs
        )
        callbacks = callbacks_of(trainer)
        if not any(isinstance(each, EfficiencyMonitor) for each in callbacks):
            callbacks.insert(1, EfficiencyMonitor())
        callbacks.insert(1, Recorder(self._folder, self._outcome))
        return trainer


class Recorder(Callback):
    """Saves the outcome as the run goes on. It comes before checkpoint callbacks, to change their folder in time."""

    def __init__(self, folder: Path, outcome: Outcome) -> None:
        self._folder, self._outcome = folder, outcome
        self._before_validation: dict[str, Any] = {}
        self._started = 0.0

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Any] = callbacks_of(trainer)
        for callback in callbacks:
            if packages.is_a(callback, ModelCheckpoint):
                callback.dirpath = self._folder / "checkpoints"
            if (
                packages.is_a(callback, ModelCheckpoint) or packages.is_a(callback, EarlyStopping)
            ) and callback.monitor:
                self._outcome.watched.setdefault(callback.monitor, callback.mode)
        self._outcome.price_per_hour = _monitor(trainer).price_per_hour
        self._save(trainer)
        self._started = time.perf_counter()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        logged = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if value is not self._before_validation.get(name) and value.numel() == 1
        }
        finite = {name: value for name, value in logged.items() if math.isfinite(value)}
        self._outcome.validations.append((time.perf_counter() - self._started, finite))
        self._save(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        summary = _monitor(trainer)._summary
        self._outcome.seconds = time.perf_counter() - self._started
        self._outcome.efficiency = {} if summary is None else summary.metrics
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            self._outcome.save(self._folder)


def _monitor(trainer: Trainer) -> EfficiencyMonitor:
    return [each for each in callbacks_of(trainer) if isinstance(each, EfficiencyMonitor)][-1]


def main() -> None:
    folder, outcome = Path(sys.argv[1]), Outcome()
    try:
        VariantCommand.build(folder, sys.argv[2:], outcome).run()
    except Exception as error:
        # The ranks of `ddp_spawn` have saved to the file, but not to this process's outcome.
        outcome = max(outcome, Outcome.load(folder), key=lambda each: len(each.validations))
        outcome.failure = str(error) if packages.is_a(error, MisconfigurationException) else log.summary(error)
        outcome.save(folder)
        raise


if __name__ == "__main__":
    main()
