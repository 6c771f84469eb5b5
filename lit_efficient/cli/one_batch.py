"""What ``tune`` and ``estimate`` share: options, a ``fit`` that ends at its first batch, and the overlay's file."""

import argparse
import shlex
from pathlib import Path
from typing import Any, TypeVar

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy

from lit_efficient.cli.parser import OptionParser
from lit_efficient.cli.trainer_command import TrainerCommand
from lit_efficient.compat import packages
from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import callbacks_of
from lit_efficient.monitor.callback import EfficiencyMonitor
from lit_efficient.strategies.efficient import EfficientStrategy

Ending = TypeVar("Ending", bound=BaseException)

_LEFT_OUT = packages.both(Checkpoint, EfficiencyMonitor, ModelSummary, ProgressBar, SaveConfigCallback)


def parse(program: str, arguments: list[str], description: str, output: str) -> tuple[argparse.Namespace, list[str]]:
    """Return the subcommand's own options, and the other arguments, which are settings of ``fit``."""
    parser = OptionParser(
        "--config run.yaml --memory-limit 8GiB",
        prog=program,
        usage="%(prog)s --config FILE [--memory-limit LIMIT] [--output FILE] [--force] [settings of `fit`]",
        description=description,
        allow_abbrev=False,
    )
    parser.add_argument("--memory-limit", "--memory_limit", metavar="LIMIT", help="such as 8GiB or 90%%")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help=output)
    parser.add_argument("--force", action="store_true", help="replace the file that --output names")
    options, settings = parser.parse_known_args(arguments)
    memory_amount("--memory-limit", options.memory_limit)
    if (file := options.output) is not None:
        if file.is_dir() or not file.parent.is_dir():
            raise SettingsError(f"--output: {file} must be a file in a folder that exists.")
        if file.exists() and not options.force:
            raise SettingsError(f"--output: {file} exists. Name another file, or add --force to replace it.")
    return options, settings


def write_overlay(text: str, file: Path, program: str, settings: list[str], *, force: bool) -> None:
    try:
        with file.open("w" if force else "x", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        raise SettingsError(f"cannot write {file}: {error.strerror}. The plan was:\n{text}") from None
    command = shlex.join(["fit", *settings, "--config", str(file)])
    print(log.printable(f"\nThe plan is in {file}. To train with it:\n  {program} {command}"))


def is_ddp(settings: Namespace) -> bool:
    """Whether ``fit`` with these settings and the overlay runs under DDP."""
    strategy, devices = settings["strategy"], settings["devices"]
    if is_users_own(strategy):
        return type(strategy) in packages.both(DDPStrategy) or str(strategy).startswith("ddp")
    if devices in ("auto", "-1", -1):
        count = 1 if settings["accelerator"] == "cpu" else torch.cuda.device_count()
    elif isinstance(devices, str):  # "2", or a list as in "0,1"
        count = int(devices) if devices.isdigit() else len(devices.strip(", ").split(","))
    else:
        count = len(devices) if isinstance(devices, list) else devices
    return count > 1 or settings["num_nodes"] > 1


def is_users_own(strategy: object) -> bool:
    return not isinstance(strategy, EfficientStrategy) and strategy not in ("auto", EfficientStrategy.strategy_name)


class OneBatchCommand(TrainerCommand):
    """Runs ``fit`` on one device, without the loggers and callbacks that would write files or print."""

    def __init__(self, program: str, arguments: list[str]) -> None:
        super().__init__(program, "fit", arguments)

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.config["trainer.logger"] = False  # some start a run in the cloud as soon as they are built

    def adjust(self, settings: Namespace) -> None:
        """Change the Trainer's settings, in which ``callbacks`` is a list."""
        raise NotImplementedError

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings: Namespace = self.config_init["trainer"]
        listed = settings["callbacks"] or []
        listed = listed if isinstance(listed, list) else [listed]
        settings["callbacks"] = [each for each in listed if not isinstance(each, _LEFT_OUT)]
        self.adjust(settings)
        devices = settings["devices"]
        silent = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        silent["barebones"] = False  # it refuses even the stand-in for a logger
        one = {"devices": devices[:1] if isinstance(devices, list) else 1, "num_nodes": 1, "sync_batchnorm": False}
        trainer = super().instantiate_trainer(
            **kwargs | silent | one, logger=packages.twin(DummyLogger, self)(), profiler=None, num_sanity_val_steps=0
        )
        callbacks_of(trainer)[:] = [each for each in callbacks_of(trainer) if not isinstance(each, _LEFT_OUT)]
        return trainer

    def run_until(self, ending: type[Ending]) -> Ending:
        try:
            self.run()
        except ending as ended:
            return ended.with_traceback(None)
        raise SettingsError(
            "no batch came to plan on. Check that the loader is not empty and the run has steps left; a "
            "`training_step` that takes `dataloader_iter` cannot be planned."
        )
