"""Profile a few steps of one contender, after its first."""

import argparse

import torch
from torch.profiler import profile

from benchmarks.contenders import parse_contender
from benchmarks.contenders.job import Job
from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS

_WARM_UP_STEPS = 2
_ROWS = 30


class Profiled(Observer):
    def __init__(self, settings: Settings) -> None:
        self.settings, self.profiler, self.steps = settings, profile(), 0

    def step_done(self) -> None:
        self.steps += 1
        if self.steps in (_WARM_UP_STEPS, _WARM_UP_STEPS + self.settings.steps):
            self.settings.wait_for_device()
            (self.profiler.start if self.steps == _WARM_UP_STEPS else self.profiler.stop)()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiling", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="ragged-lm")
    parser.add_argument("--scale", choices=["tiny", "cpu", "gpu"], default="cpu")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
    parser.add_argument("--contender", default="efficient", metavar="NAME[:SIZE]")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scale = WORKLOADS[options.workload].SCALES[options.scale]
    contender = parse_contender(options.contender, scale.contenders, scale.batch_size)
    workload, settings = WORKLOADS[options.workload].load(scale), Settings(device, options.precision, 1, options.steps)
    observer, batches = Profiled(settings), workload.batches(_WARM_UP_STEPS + options.steps)
    contender.load()(Job(workload, workload.build_model(), batches, contender.size, settings, observer))
    averages = observer.profiler.key_averages()
    for column in ["self_cpu_time_total", *["self_device_time_total"] * (device == "cuda")]:
        print(f"{options.steps} steps of {contender}, by {column}")
        print(averages.table(sort_by=column, row_limit=_ROWS, max_name_column_width=60))


if __name__ == "__main__":
    main()
