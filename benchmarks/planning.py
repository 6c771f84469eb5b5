"""The plan of `strategy: efficient` beside the best of a grid over the same switches, and beside stock Lightning."""

import itertools
import math
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, silence, versions
from benchmarks.reporting import markdown
from benchmarks.workloads.unlike import WORKLOADS, Workload
from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    EfficientStrategy,
    FlashAttention,
    LeanOptimizer,
    MemoryLimitError,
    MicroBatching,
)
from lit_efficient.planner.switches import Switches
from lit_efficient.core.meter import StepMeter
from lit_efficient.techniques.batching.optimizer_trial import state_tensors

RUN_STEPS = 1000
"""What the planner takes the run's length to be. Compiling does not pay on a CPU in so few, so the grid has none."""
CHECKPOINTING = (None, ("full", 0.5), ("full", 1.0), ("selective", 1.0))
FINALISTS = 2


@dataclass(frozen=True)
class Point:
    size: int
    checkpointing: tuple[str, float] | None
    chunked: bool
    attention: bool

    def callbacks(self) -> list[Callback]:
        policy, fraction = self.checkpointing or ("full", 0)
        optional = {
            ActivationCheckpointing(policy=policy, fraction=fraction): fraction,
            ChunkedLoss(): self.chunked,
            FlashAttention(): self.attention,
        }
        return [MicroBatching(size=self.size), LeanOptimizer(), *(each for each, is_on in optional.items() if is_on)]


class Watch(Callback):
    """After the first step, meters each batch once if asked, and then times each `repeats` times."""

    __slots__ = ("_meter",)  # trials put a callback's other attributes back

    def __init__(self, repeats: int, *, meters: bool) -> None:
        self._first_timed, self._last = 1 + 2 * meters, 2 * meters + 2 * repeats
        self.peak, self.first_seconds, self.fastest = 0, 0.0, [math.inf, math.inf]
        self._meter: StepMeter | None = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        if 0 < index < self._first_timed:
            weights = list(module.parameters())
            held = [*weights, *(each.grad for each in weights), *state_tensors(trainer.optimizers[0]), *batch.values()]
            self._meter = StepMeter(module.device, held).__enter__()
        self._start = _now()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, out: Any, batch: Any, index: int) -> None:
        seconds = _now() - self._start
        if self._meter is not None:
            self._meter.__exit__(None, None, None)
            self._meter.close()
            self.peak, self._meter = max(self.peak, self._meter.peak), None
        elif index:
            self.fastest[index % 2] = min(self.fastest[index % 2], seconds)
        else:
            self.first_seconds = seconds
        trainer.should_stop = index >= self._last

    @property
    def seconds(self) -> float:
        return statistics.mean(self.fastest)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Runs:
    def __init__(self, workload: Workload, device: str, precision: str) -> None:
        self._workload, self._place = workload, {"accelerator": device, "devices": 1, "precision": precision}

    def __call__(
        self, callbacks: list[Callback], repeats: int, *, meters: bool, **options: Any
    ) -> tuple[Watch, Trainer]:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        watch = Watch(repeats, meters=meters)
        trainer = Trainer(callbacks=[watch, *callbacks], max_epochs=1, **self._place, **quiet, **options)
        loader = DataLoader(self._workload.batches * (RUN_STEPS // 2), batch_size=None)
        trainer.fit(LanguageModel(self._workload.build_model()), loader)
        return watch, trainer


def plan_of(trainer: Trainer) -> str:
    stored = next(each._stored for each in trainer.callbacks if getattr(each, "_stored", None))
    return str(Switches(**stored["plan"]["setup"]))


def grid(workload: Workload, run: Runs) -> dict[Point, Watch]:
    sizes = sorted({1, max(1, workload.rows // 4), workload.rows})
    switches = itertools.product(sizes, CHECKPOINTING, {False, workload.has_logits}, (False, True))
    return {point: run(point.callbacks(), 1, meters=True)[0] for point in itertools.starmap(Point, switches)}


def limits(points: dict[Point, Watch], stock: Watch) -> list[int]:
    """One that stock Lightning fits, one that needs checkpointing even for single rows, and their geometric mean."""
    least = min(watch.peak for watch in points.values())
    tight = (least + min(watch.peak for point, watch in points.items() if point.checkpointing is None)) / 2
    return [int(1.2 * stock.peak), int(math.sqrt(tight * stock.peak)), int(tight)]


def final(run: Runs, points: dict[Point, Watch], limit: int, rounds: int, *, with_stock: bool) -> dict[str, Any]:
    """The grid's best are timed again in turns with a new plan, since the best of many timings is partly luck."""
    fitting = sorted((point for point in points if points[point].peak <= limit), key=lambda each: points[each].seconds)
    rivals = {point: point.callbacks for point in fitting[:FINALISTS]} | ({"stock": list} if with_stock else {})
    seconds: dict[Any, list[float]] = {name: [] for name in rivals}
    plans = []
    for _ in range(rounds):
        watch, trainer = run([], 3, meters=True, strategy=EfficientStrategy(memory_limit=limit))
        plans.append(
            {"plan": plan_of(trainer), "seconds": watch.seconds, "peak": watch.peak, "first": watch.first_seconds}
        )
        for name, callbacks in rivals.items():
            seconds[name].append(run(callbacks(), 3, meters=False)[0].seconds)
    stock = seconds.pop("stock", None)
    best = min(seconds, key=lambda name: statistics.median(seconds[name]))
    return {"limit": limit, "plans": plans, "best": str(best), "best_seconds": seconds[best], "stock_seconds": stock}


def row(name: str, result: dict[str, Any]) -> list[str]:
    plans, stock = result["plans"], result["stock_seconds"]

    def against(rounds: list[float]) -> str:
        ratios = [plan["seconds"] / seconds for plan, seconds in zip(plans, rounds, strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    return [
        name,
        f"{result['limit'] / 2**20:,.0f} MiB",
        f"{max(plan['peak'] for plan in plans) / 2**20:,.0f} MiB",
        against(result["best_seconds"]),
        against(stock) if stock else "does not fit",
        f"{statistics.median(plan['first'] / plan['seconds'] - 1 for plan in plans):.0f}",
    ]


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("planning", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    options = parser.parse_args(argv)
    on_gpu = options.device == "cuda"
    scale, precision = (
        options.scale or ("gpu" if on_gpu else "cpu"),
        options.precision or ("bf16-mixed" if on_gpu else "32-true"),
    )
    report: dict[str, Any] = {"hardware": describe_hardware(options.device), "versions": versions()}
    rows = []
    for name in options.workloads:
        workload = WORKLOADS[name](scale)
        run, report[name] = Runs(workload, options.device, precision), []
        with silence():
            stock, points = run([], 1, meters=True)[0], grid(workload, run)
            for limit in limits(points, stock):
                try:
                    report[name].append(final(run, points, limit, options.rounds, with_stock=stock.peak <= limit))
                    rows.append(row(name, report[name][-1]))
                except MemoryLimitError:  # the grid's sizes need no room for a check
                    rows.append([name, f"{limit / 2**20:,.0f} MiB", "refused", "", "", ""])
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
        techniques.save(report, options.json)
    header = ["Model", "Limit", "Peak", "Time against the grid's best", "Against stock", "Planning, in steps"]
    print(report["hardware"], markdown(header, rows), sep="\n")


if __name__ == "__main__":
    main()
