"""What the benchmarks of single techniques share: a contender that is a list of callbacks, and its command line."""

import argparse
import json
import logging
import os
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

import lit_efficient
from benchmarks.comparison import compare, tokens_by_round
from benchmarks.contenders.job import Job
from benchmarks.contenders.lightning_fit import LanguageModel, TellObserver
from benchmarks.environment import describe_hardware, versions
from benchmarks.reporting import summarize, table
from benchmarks.settings import Settings
from benchmarks.settling import NoPlainSteps
from benchmarks.workloads.base import Scale, Workload


@dataclass(frozen=True)
class WithCallbacks:
    """A contender that fits whole batches. ``environment`` is set in its process before it starts."""

    name: str
    callbacks: tuple[Callback, ...] = ()
    strategy: str = "auto"
    environment: tuple[tuple[str, str], ...] = ()
    size: None = None

    def __str__(self) -> str:
        return self.name

    def load(self) -> Any:
        os.environ.update(self.environment)
        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", lit_efficient.NoEffectWarning)  # or the figures would be of something else
        return self._train

    def _train(self, job: Job) -> None:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        place = {"accelerator": job.settings.device, "devices": 1, "precision": job.settings.precision}
        callbacks = [TellObserver(job), NoPlainSteps(), *self.callbacks]
        trainer = Trainer(strategy=self.strategy, callbacks=callbacks, max_epochs=1, **place, **quiet)
        trainer.fit(LanguageModel(job.model), DataLoader(job.batches, None, collate_fn=job.workload.collate))


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--scale", choices=["tiny", "cpu", "gpu"], help="default: the one for the device")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], help="default: bf16-mixed on a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def choose(
    parser: argparse.ArgumentParser, options: argparse.Namespace, scales: dict[str, Scale]
) -> tuple[Scale, Settings]:
    on_gpu = options.device == "cuda"
    if (on_gpu or options.scale == "gpu") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; use --device cpu with --scale cpu")
    scale = scales[options.scale or ("gpu" if on_gpu else "cpu")]
    precision = options.precision or ("bf16-mixed" if on_gpu else "32-true")
    return scale, Settings(options.device, precision, scale.rounds, scale.steps)


def measure(contenders: list[WithCallbacks], workload: Workload, settings: Settings) -> dict[str, Any]:
    """Run the contenders in turns, and print the table."""
    report = {"workload": workload.describe(), "hardware": describe_hardware(settings.device), "versions": versions()}
    print("\n".join(f"{key}: {value}" for key, value in (report | asdict(settings)).items()), flush=True)
    results = summarize(compare(contenders, workload, settings), tokens_by_round(workload, settings))
    print(f"\n{table(results)}")
    return {**report, **asdict(settings), "results": results}


def save(report: dict[str, Any], file: Path | None) -> None:
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(report, indent=2) + "\n")
