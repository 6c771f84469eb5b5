"""What the start of a run costs under `strategy: efficient`, with its checks and timing, against plain Lightning."""

import itertools
import statistics
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, versions
from benchmarks.reporting import markdown
from benchmarks.settling import is_timing
from benchmarks.workloads.toy import timed_fit
from benchmarks.workloads.unlike import WORKLOADS, Workload

STRATEGIES = {"plain": "auto", "efficient": "efficient"}
STEADY_STEPS = 6
"""An even number, since a workload's two batches take turns."""


class StepClock(Callback):
    """Notes when each step ends, and stops the run `STEADY_STEPS` after its start is over."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.steps_of_start = 1

    def setup(self, *_: Any, **__: Any) -> None:
        self._begin = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if is_timing(trainer):
            self.steps_of_start = len(self.ends) + 1

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() - self._begin)
        trainer.should_stop = len(self.ends) >= self.steps_of_start + STEADY_STEPS


@dataclass(frozen=True)
class Start:
    """Times are in seconds."""

    steps: int
    """The first, and those in which candidates are timed."""
    first_step: float
    """With the setup before it."""
    steady_step: float
    extra: float
    """What the start takes beyond as many steady steps."""


def measure(workload: Workload, strategy: str, run_steps: int, place: dict[str, Any]) -> Start:
    clock, loader = StepClock(), DataLoader(workload.batches * (run_steps // 2), batch_size=None)
    timed_fit(LanguageModel(workload.build_model()), loader, clock, strategy=strategy, max_epochs=1, **place)
    ends, steps = clock.ends, clock.steps_of_start
    if len(ends) < steps + STEADY_STEPS:
        raise SystemExit(f"A run of {run_steps} steps has too few steady ones. Give a higher --run-steps.")
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends[steps - 1 :])]
    steady = (statistics.median(seconds[::2]) + statistics.median(seconds[1::2])) / 2
    return Start(steps, ends[0], steady, ends[steps - 1] - steps * steady)


def row(name: str, plain: list[Start], efficient: list[Start]) -> list[str]:
    def spread(values: list[float], digits: int) -> str:
        return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    rounds = list(zip(plain, efficient, strict=True))
    costs = [(ours.extra - theirs.extra) / theirs.steady_step for theirs, ours in rounds]
    shares = [ours.steady_step / theirs.steady_step for theirs, ours in rounds]
    cost, saving = statistics.median(costs), 1 - statistics.median(shares)
    return [
        name,
        spread([ours.first_step / theirs.first_step for theirs, ours in rounds], 2),
        f"{statistics.median(each.steps for each in efficient):.0f}",
        spread(costs, 1),
        spread(shares, 2),
        f"{max(0, cost) / saving:.0f} steps" if saving > 0 else "never",
    ]


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("planning", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    parser.add_argument("--run-steps", type=int, default=1000, help="the run's length, which decides what is tried")
    options = parser.parse_args(argv)
    on_gpu = options.device == "cuda"
    place = {"accelerator": options.device, "precision": options.precision or ("bf16-mixed" if on_gpu else "32-true")}
    report: dict[str, Any] = {"hardware": describe_hardware(options.device), "versions": versions()}
    rows = []
    for name in options.workloads:
        workload = WORKLOADS[name](options.scale or ("gpu" if on_gpu else "cpu"))
        for strategy in STRATEGIES.values():  # imports and kernels, which only a process's first run would pay for
            measure(workload, strategy, 2 + STEADY_STEPS, place)
        starts: dict[str, list[Start]] = {kind: [] for kind in STRATEGIES}
        for _, kind in itertools.product(range(options.rounds), STRATEGIES):
            starts[kind].append(measure(workload, STRATEGIES[kind], options.run_steps, place))
        rows.append(row(name, **starts))
        report[name] = {kind: list(map(asdict, own)) for kind, own in starts.items()}
        techniques.save(report, options.json)
    header = ["Model", "First step against plain", "Steps of the start", "Its cost, in plain steps"]
    print(report["hardware"], markdown([*header, "Steady step against plain", "Won back after"], rows), sep="\n")


if __name__ == "__main__":
    main()
