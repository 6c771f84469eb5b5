"""The quickstart model trained with each optimizer: validation loss over three seeds, memory and step time."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks import quickstart, techniques
from benchmarks.environment import describe_hardware, versions
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.reporting import markdown
from lit_efficient import LeanOptimizer


@dataclass(frozen=True)
class Variant:
    name: str | None
    precision: str = "32-true"
    options: dict[str, Any] | None = None

    def __str__(self) -> str:
        details = [f"{key} {value}" for key, value in (self.options or {}).items()]
        return ", ".join([self.name or "AdamW", *details, *[self.precision] * (self.precision != "32-true")])

    def fit(self, run: quickstart.Run, *callbacks: Callback, **settings: Any) -> Trainer:
        lean = [LeanOptimizer(name=self.name, options=self.options)] if self.name else []
        return run.fit(*lean, *callbacks, precision=self.precision, **settings)


# Paging and Apex compute what `adamw_8bit` and `fused` do.
VARIANTS = (
    Variant(None),
    Variant("fused"),
    Variant("adamw_8bit"),
    Variant("lion_8bit", options={"lr": 6e-4, "weight_decay": 0.05}),
    Variant("adafactor"),
    Variant(None, "bf16-true"),
    Variant("adamw_bf16", "bf16-true"),
)


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.steps: list[float] = []
        self.updates: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._start = _now(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        self._update = _now(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        end = _now(trainer)
        self.steps.append(end - self._start)
        self.updates.append(end - self._update)


def _now(trainer: Trainer) -> float:
    if trainer.strategy.root_device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def state_bytes(state: Any) -> int:
    if isinstance(state, torch.Tensor):
        return state.nbytes
    return sum(map(state_bytes, state.values())) if isinstance(state, dict) else 0


def quality(variant: Variant, run: quickstart.Run) -> dict[str, float]:
    trainer = variant.fit(run)
    weights = sum(weight.numel() for weight in trainer.lightning_module.parameters())
    held = state_bytes(trainer.optimizers[0].state)
    return {"loss": trainer.callback_metrics["val_loss"].item(), "state_bytes_a_parameter": held / weights}


def cost(variant: Variant, run: quickstart.Run, steps: int) -> dict[str, float]:
    short = partial(variant.fit, run, limit_val_batches=0)
    short(watch := Stopwatch(), max_steps=steps)
    return {
        "step_seconds": statistics.median(watch.steps),
        "update_seconds": statistics.median(watch.updates),
        "peak_bytes": peak_tensor_bytes(partial(short, max_steps=3), run.device),
    }


def table(results: list[dict[str, Any]]) -> str:
    header = ["Optimizer", "Validation loss (range)", "Against AdamW", "State, bytes a parameter", "Peak memory"]
    baseline = statistics.mean(results[0]["losses"])
    rows = [
        [
            each["optimizer"],
            f"{statistics.mean(each['losses']):.3f} ({min(each['losses']):.3f} to {max(each['losses']):.3f})",
            f"{statistics.mean(each['losses']) / baseline - 1:+.1%}",
            f"{each['state_bytes_a_parameter']:.2f}",
            f"{each['peak_bytes'] / 2**20:,.1f} MiB",
            f"{each['step_seconds'] * 1000:.1f} ms ({each['update_seconds'] * 1000:.2f})",
        ]
        for each in results
    ]
    return markdown([*header, "Step (update)"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = quickstart.new_parser("optimizers", __doc__)
    parser.add_argument("--processes", type=int, default=1, help="for the long runs, which are not timed")
    parser.add_argument("--only", nargs="+", choices=sorted({each.name for each in VARIANTS if each.name}))
    options = parser.parse_args(argv)
    variants = [each for each in VARIANTS if not options.only or each is VARIANTS[0] or each.name in options.only]
    runs = [quickstart.Run(options.device, seed, options.tiny) for seed in range(options.seeds)]
    jobs = zip(*((variant, run) for variant in variants for run in runs), strict=True)
    report = {"hardware": describe_hardware(options.device), "versions": versions(), "results": []}
    if options.processes == 1:
        trained = list(map(quality, *jobs))
    else:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(options.processes, context, torch.set_num_threads, (1,)) as pool:
            trained = list(pool.map(quality, *jobs))
    for index, variant in enumerate(variants):
        seeds = trained[index * len(runs) : (index + 1) * len(runs)]
        result = {"optimizer": str(variant), "losses": [each.pop("loss") for each in seeds], **seeds[0]}
        report["results"].append(result | cost(variant, runs[0], steps=3 if options.tiny else 50))
    print(report["hardware"], table(report["results"]), sep="\n")
    techniques.save(report, options.json)


if __name__ == "__main__":
    main()
