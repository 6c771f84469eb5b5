"""A loader that makes the step wait 80% of the time: what the monitor reads, and what DataPreloading saves."""

import argparse
import statistics
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.environment import describe_hardware
from benchmarks.techniques import save
from benchmarks.workloads.toy import Toy, timed_fit
from lit_efficient import DataPreloading, EfficiencyMonitor

BATCH_SIZE = 4
WAIT_IN_STEPS = 4


class Slow(Dataset):
    """Sleeps as if it read from storage, and keeps the time that this process has spent in it."""

    seconds_spent = 0.0

    def __init__(self, samples: int, seconds: float) -> None:
        self.samples, self.seconds = samples, seconds

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Tensor:
        start = time.perf_counter()
        time.sleep(self.seconds)
        Slow.seconds_spent += time.perf_counter() - start
        return torch.randint(16, (8,))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preloading", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--step_seconds", type=float, default=0.025)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(argv)
    if min(options.batches, options.rounds) < 1 or options.step_seconds <= 0:
        parser.error("--batches, --step_seconds and --rounds must be above 0")
    dataset = Slow(BATCH_SIZE * options.batches, WAIT_IN_STEPS * options.step_seconds / BATCH_SIZE)

    def fit(*callbacks: DataPreloading, **limits: int) -> dict[str, float]:
        Slow.seconds_spent = 0.0
        seconds, trainer = timed_fit(
            Toy(options.step_seconds),
            DataLoader(dataset, BATCH_SIZE, shuffle=True),
            EfficiencyMonitor(report=False),
            *callbacks,
            accelerator=options.device,
            max_epochs=1,
            **limits,
        )
        reported = float(trainer.callback_metrics["efficiency/data_wait_fraction"])
        return {"seconds": seconds, "reported_wait": reported, "timed_wait": Slow.seconds_spent / seconds}

    fit(max_steps=2)  # imports and the device's start-up
    rounds = [{"plain": fit(), "preloaded": fit(DataPreloading())} for _ in range(options.rounds)]
    ratios = [each["preloaded"]["seconds"] / each["plain"]["seconds"] for each in rounds]
    print(f"hardware: {describe_hardware(options.device)}")
    for kind in ("plain", "preloaded"):
        median = {name: statistics.median(each[kind][name] for each in rounds) for name in rounds[0][kind]}
        print(f"{kind}: {median['seconds']:.2f} s; the monitor reports a wait of {median['reported_wait']:.1%}")
        if kind == "plain":
            print(f"plain: by the dataset's own clock the wait is {median['timed_wait']:.1%}")
    print(f"time with preloading: {statistics.median(ratios):.2f} of plain ({min(ratios):.2f} to {max(ratios):.2f})")
    save({"rounds": rounds, "ratios": ratios}, options.json)


if __name__ == "__main__":
    main()
