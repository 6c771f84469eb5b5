"""The speed-up that the strategy reports, beside one that is measured from outside against a plain Trainer.

A run goes round the same few batches, so any full round of steady steps does the same work.
"""

import argparse
import logging
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, versions
from benchmarks.reporting import markdown
from benchmarks.settling import is_timing
from benchmarks.workloads import bert, ragged_lm, translators
from examples.quickstart import DocstringData, SmallGPT
from lit_efficient import EfficientStrategy

BATCHES, _WARM_UP_STEPS, _PLANNED_STEPS = 8, 3, 10_000
_RATIO = re.compile(r"(\d+\.\d+)×\s+(?:as\s+fast\s+as\s+)?plain\s+Lightning")
Job = tuple[Callable[[], LightningModule], list[Any]]
"""What builds the module, and its batches."""


def quickstart(tiny: bool) -> Job:
    data = DocstringData(batch_size=4, max_length=32) if tiny else DocstringData()
    data.setup("fit")
    batches = [batch for _, batch in zip(range(BATCHES), data.train_dataloader(), strict=False)]
    return partial(SmallGPT, width=16, layers=2) if tiny else SmallGPT, batches


def compiled(tiny: bool) -> Job:
    build, batches = quickstart(tiny)

    def build_compiled() -> LightningModule:
        torch.compiler.reset()  # one run must not use up the recompilations of the next
        module = build()
        # Only its forward, since the compiler cannot trace the `self.log` in its step.
        module.forward = torch.compile(module.forward, dynamic=True, backend="eager" if tiny else "inductor")
        return module

    return build_compiled, batches


def docstrings(module: Any, rows: int, longest_row: int, tiny: bool) -> Job:
    """With fewer rows than in the comparison with peers, since a plain step has to take all of them at once."""
    scale = module.SCALES["tiny"] if tiny else replace(module.SCALES["cpu"], longest_row=longest_row)
    workload = module.load(replace(scale, batch_size=rows))
    return lambda: LanguageModel(workload.build_model()), list(map(workload.collate, workload.batches(BATCHES)))


def translator(load: Callable[..., Any], tiny: bool) -> Job:
    workload = load(BATCHES, tiny=tiny)
    return lambda: LanguageModel(workload.build_model()), workload.batches


JOBS: dict[str, Callable[[bool], Job]] = {
    "quickstart": quickstart,
    "ragged-lm": partial(docstrings, ragged_lm, 4, 192),
    "bert": partial(docstrings, bert, 16, 256),
    "whisper-tiny": partial(translator, translators.whisper),
    "t5-small": partial(translator, translators.t5),
    "compiled": compiled,
}


class SteadyRound(Callback):
    """Times one round of the batches, once the run is warm and the strategy has ended its own timing."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if trainer.global_step >= _WARM_UP_STEPS and not is_timing(trainer):
            self.ends.append(time.perf_counter())
        trainer.should_stop = len(self.ends) > BATCHES


@contextmanager
def overheard() -> Iterator[list[logging.LogRecord]]:
    """What the library logs, which then stays off the screen."""
    logging.getLogger().addHandler(handler := BufferingHandler(capacity=10_000))
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield handler.buffer
    finally:
        logging.getLogger().removeHandler(handler)


def run(job: Job, strategy: Any, place: dict[str, str]) -> tuple[float, float | None]:
    """The seconds of a steady round, and the last speed-up that the run has claimed."""
    (build, batches), clock = job, SteadyRound()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    seed_everything(0, verbose=False)
    with overheard() as records:
        trainer = Trainer(strategy=strategy, devices=1, max_steps=_PLANNED_STEPS, callbacks=[clock], **place, **quiet)
        trainer.fit(build(), DataLoader(batches * (_PLANNED_STEPS // BATCHES), batch_size=None))
    claims = _RATIO.findall("\n".join(record.getMessage() for record in records))
    return clock.ends[-1] - clock.ends[0], float(claims[-1]) if claims else None


def measure(job: Job, rounds: int, place: dict[str, str]) -> dict[str, list[Any]]:
    """The two swap places in each round, so that a drift in the machine's speed favours neither."""
    found: dict[str, list[Any]] = {"plain": [], "efficient": [], "reported": []}
    for index in range(rounds):
        for way in ("plain", "efficient")[:: -1 if index % 2 else 1]:
            seconds, claim = run(job, "auto" if way == "plain" else EfficientStrategy(exclude=["Compile"]), place)
            found[way].append(seconds)
            found["reported"] += [claim] * (way == "efficient")
    return found


def row(name: str, plain: list[float], efficient: list[float], reported: list[float | None]) -> list[str]:
    measured = sum(plain) / sum(efficient)
    rounds = ", ".join(f"{theirs / ours:.2f}" for theirs, ours in zip(plain, efficient, strict=True))
    return [
        name,
        f"{statistics.mean(plain) / BATCHES:.2f} s",
        ", ".join(f"{each:g}×" if each else "none" for each in reported),
        f"{measured:.2f}× ({rounds})",
        ", ".join(f"{each / measured - 1:+.0%}" if each else "none" for each in reported),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reported_gain", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to see that it runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(argv)
    place = {"accelerator": options.device, "precision": options.precision}
    report: dict[str, Any] = {"hardware": describe_hardware(options.device), "versions": versions()}
    print(report["hardware"], flush=True)
    header = ["Workload", "Plain step", "Reported, by round", "Measured (by round)", "Difference"]
    for name in options.only:
        seed_everything(0, verbose=False)
        report[name] = measure(JOBS[name](options.tiny), options.rounds, place)
        print(markdown(header, [row(name, **report[name])]), flush=True)
        techniques.save(report, options.json)


if __name__ == "__main__":
    main()
