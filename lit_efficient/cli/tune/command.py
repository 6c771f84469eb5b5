"""Runs ``fit`` with the planner up to its first batch, and writes the plan as an overlay."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy

from lit_efficient.cli.trainer_command import TrainerCommand
from lit_efficient.cli.tune import display
from lit_efficient.core import packages
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.pages import free_name
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import callbacks_of
from lit_efficient.monitor.callback import EfficiencyMonitor
from lit_efficient.planner.overlay import RESET
from lit_efficient.planner.running import PlannedError
from lit_efficient.strategies.efficient import EfficientStrategy

_DEFAULT_NAME = "tuned"
_NOT_FOR_PLANNING = packages.both(Checkpoint, EfficiencyMonitor, ModelSummary, ProgressBar, SaveConfigCallback)


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    options, settings = _parse(f"{program} {subcommand}", arguments)
    command = _PlanningCommand.build(program, settings, options.memory_limit)
    try:
        command.run()
    except PlannedError as planned:
        plan = planned
    else:
        raise SettingsError(
            "no batch came to plan on. Check that the loader is not empty and the run has steps left; a "
            "`training_step` that takes `dataloader_iter` cannot be planned."
        )
    print(display.describe(plan))
    file = options.output or Path(free_name(".", _DEFAULT_NAME, ".yaml"))
    text = plan.overlay.replace(RESET, "") if command.keeps_strategy else plan.overlay
    try:
        with file.open("w" if options.force else "x", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        raise SettingsError(f"cannot write {file}: {error.strerror}. The plan was:\n{text}") from None
    print(f"\n{display.next_step(program, settings, file)}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}. For example: {self.prog} --config run.yaml --memory-limit 8GiB")


def _parse(program: str, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = _Parser(
        prog=program,
        usage="%(prog)s --config FILE [--memory-limit LIMIT] [--output FILE] [--force] [settings of `fit`]",
        description="Find the fastest way to train that fits, without training, and write it as a config.",
        allow_abbrev=False,
    )
    parser.add_argument("--memory-limit", "--memory_limit", metavar="LIMIT", help="such as 8GiB or 90%%")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: tuned.yaml, or the next free name")
    parser.add_argument("--force", action="store_true", help="replace the file that --output names")
    options, settings = parser.parse_known_args(arguments)
    memory_amount("--memory-limit", options.memory_limit)
    if (file := options.output) is not None:
        if file.is_dir() or not file.parent.is_dir():
            raise SettingsError(f"--output: {file} must be a file in a folder that exists.")
        if file.exists() and not options.force:
            raise SettingsError(f"--output: {file} exists. Name another file, or add --force to replace it.")
    return options, settings


def _is_ddp(settings: Namespace) -> bool:
    """Whether ``fit`` with these settings and the overlay runs under DDP."""
    strategy, devices = settings["strategy"], settings["devices"]
    if not isinstance(strategy, EfficientStrategy) and strategy not in ("auto", EfficientStrategy.strategy_name):
        return type(strategy) in packages.both(DDPStrategy) or (
            isinstance(strategy, str) and strategy.startswith("ddp")
        )
    if devices in ("auto", "-1", -1):
        count = 1 if settings["accelerator"] == "cpu" else torch.cuda.device_count()
    elif isinstance(devices, str):  # "2", or a list as in "0,1"
        count = int(devices) if devices.isdigit() else len(devices.strip(", ").split(","))
    else:
        count = len(devices) if isinstance(devices, list) else devices
    return count > 1 or settings["num_nodes"] > 1


class _PlanningCommand(TrainerCommand):
    """On one device, and with nothing that writes files."""

    def __init__(self, program: str, arguments: list[str], memory_limit: str | None) -> None:
        self._memory_limit, self.keeps_strategy = memory_limit, False
        super().__init__(program, "fit", arguments)

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.config["trainer.logger"] = False  # some start a run in the cloud as soon as they are built

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings: Namespace = self.config_init["trainer"]
        own = settings["strategy"]
        is_ours = isinstance(own, EfficientStrategy)
        self.keeps_strategy = not is_ours and own not in ("auto", EfficientStrategy.strategy_name)
        given = {name: getattr(own, name) for name in ("memory_limit", "allow", "exclude")} if is_ours else {}
        strategy = EfficientStrategy(**given | ({"memory_limit": self._memory_limit} if self._memory_limit else {}))
        strategy._only_plans, strategy._plans_for_ddp = True, _is_ddp(settings)
        devices = settings["devices"]
        silent = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        silent["barebones"] = False  # it refuses even the stand-in for a logger
        listed = settings["callbacks"] or []
        kept = [
            each
            for each in (listed if isinstance(listed, list) else [listed])
            if not isinstance(each, _NOT_FOR_PLANNING)
        ]
        settings["callbacks"] = kept
        one = {"devices": devices[:1] if isinstance(devices, list) else 1, "num_nodes": 1, "sync_batchnorm": False}
        trainer = super().instantiate_trainer(
            **kwargs | silent | one,
            strategy=strategy,
            logger=packages.twin(DummyLogger, self)(),
            profiler=None,
            num_sanity_val_steps=0,
        )
        callbacks_of(trainer)[:] = [each for each in callbacks_of(trainer) if not isinstance(each, _NOT_FOR_PLANNING)]
        return trainer
