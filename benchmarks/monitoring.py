"""What EfficiencyMonitor costs on the ragged LM and in a very long run, and how right its FLOPs and memory are."""

import math
import warnings
from dataclasses import replace
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from benchmarks import techniques
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.settings import Settings
from benchmarks.techniques import WithCallbacks
from benchmarks.workloads import ragged_lm
from benchmarks.workloads.toy import Toy, timed_fit
from lit_efficient import EfficiencyMonitor

SCALES = {
    "tiny": replace(ragged_lm.SCALES["tiny"], batch_size=4),
    "cpu": replace(ragged_lm.SCALES["cpu"], batch_size=4, rounds=20, steps=1),
    "gpu": replace(ragged_lm.SCALES["gpu"], layers=8, rounds=10, steps=10),
}
READINGS = 10
STEPS_WATCHED_FOR_WAITS = 200
BATCHES_FOR_ACCURACY = 6


class ResidentMemory(Callback):
    def __init__(self, every: int) -> None:
        self.every, self.readings = every, []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self.every == 0:
            self.readings.append(psutil.Process().memory_info().rss)


class HostWaits(Callback):
    """Counts the steps in which torch warns that the host waits for the GPU."""

    def __init__(self) -> None:
        self.steps: set[int] = set()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = lambda *_: self.steps.add(trainer.global_step)  # `timed_fit` puts both back
        torch.cuda.set_sync_debug_mode("warn")

    def on_train_epoch_end(self, *_: Any) -> None:
        torch.cuda.set_sync_debug_mode("default")


def toy_fit(steps: int, device: str, *callbacks: Callback) -> float:
    rows = torch.randint(1, 16, (8, 32)) * (torch.arange(32) < 4 * torch.arange(1, 9)[:, None])
    loader = DataLoader([rows] * steps, batch_size=None)
    return timed_fit(Toy(), loader, *callbacks, accelerator=device, max_epochs=1)[0]


def long_run(steps: int, device: str) -> dict[str, Any]:
    """The step costs next to nothing, so the difference in time is the monitor's own."""
    memory, short = ResidentMemory(max(1, steps // READINGS)), max(1, steps // 20)
    toy_fit(2, device)
    plain = toy_fit(short, device) / short
    monitored = toy_fit(steps, device, EfficiencyMonitor(report=False), memory) / steps
    report = {"seconds_a_step": monitored - plain, "resident_bytes": memory.readings}
    print(f"A step takes {1000 * plain:.2f} ms without the monitor, and {1000 * monitored:.2f} ms with it.")
    print(f"Resident MiB every {memory.every:,} steps:", *(f"{size / 2**20:.1f}" for size in memory.readings))
    if device == "cuda":
        for name, callbacks in (("without", ()), ("with", (EfficiencyMonitor(report=False),))):
            toy_fit(STEPS_WATCHED_FOR_WAITS, device, waits := HostWaits(), *callbacks)
            report[f"steps_that_wait_{name}"] = len(waits.steps)
            print(f"The host waits in {len(waits.steps)} of {STEPS_WATCHED_FOR_WAITS} steps {name} the monitor.")
    return report


def analytic_flops(scale: ragged_lm.Scale, rows: int, length: int) -> int:
    """Six a weight and token, and the whole square of attention."""
    attention = 2 * scale.width**2 * (scale.heads + scale.kv_heads) // scale.heads
    weights = scale.layers * (attention + 3 * scale.width * scale.mlp_width) + scale.width * scale.vocabulary
    return rows * length * (6 * weights + 12 * scale.layers * scale.width * length)


def accuracy(workload: ragged_lm.RaggedLM, settings: Settings, strategy: str) -> dict[str, float]:
    """The monitor's figures over the independent ones. FLOPs are of a position that the strategy computes."""
    batches, logged = workload.batches(BATCHES_FOR_ACCURACY), {}
    monitor = EfficiencyMonitor(report=False, peak_flops=1e12)

    def fit() -> None:
        loader = DataLoader(batches, batch_size=None, collate_fn=ragged_lm.pad_rows)
        place = {"accelerator": settings.device, "precision": settings.precision, "strategy": strategy}
        trainer = timed_fit(LanguageModel(workload.build_model()), loader, monitor, max_epochs=1, **place)[1]
        logged.update({name.partition("/")[2]: float(value) for name, value in trainer.callback_metrics.items()})

    peak = peak_tensor_bytes(fit, settings.device)
    counted = 1e12 * logged["mfu"] / logged["tokens_per_second"]
    if strategy == "efficient":
        shapes = [(1, len(row)) for batch in batches for row in batch]
    else:
        shapes = [(len(batch), max(map(len, batch))) for batch in batches]
        counted *= 1 - logged["padding_fraction"]
    analytic = sum(analytic_flops(workload.scale, *shape) for shape in shapes) / sum(map(math.prod, shapes))
    ratios = {"flops": counted / analytic, "memory": logged["peak_memory_bytes"] / peak}
    print(f"{strategy}: FLOPs {ratios['flops']:.3f} of analytic, memory {ratios['memory']:.3f} of the allocator's peak")
    return ratios


def main(argv: list[str] | None = None) -> None:
    parser = techniques.new_parser("monitoring", __doc__)
    parser.add_argument("--steps", type=int, help="run a toy model for this many steps in place of the ragged LM")
    parser.add_argument("--accuracy", action="store_true", help="compare FLOPs and memory with independent figures")
    options = parser.parse_args(argv)
    scale, settings = techniques.choose(parser, options, SCALES)
    if options.steps is not None:
        if options.steps < 1:
            parser.error("--steps must be at least 1")
        techniques.save(long_run(options.steps, settings.device), options.json)
        return
    if options.accuracy:
        workload = ragged_lm.load(scale)
        techniques.save({name: accuracy(workload, settings, name) for name in ("auto", "efficient")}, options.json)
        return
    monitored = WithCallbacks("monitored", (EfficiencyMonitor(report=False),), "efficient")
    report = techniques.measure(
        [WithCallbacks("plain", strategy="efficient"), monitored], ragged_lm.load(scale), settings
    )
    without, with_monitor = (sum(result["round_seconds"]) for result in report["results"])
    report["cost"] = with_monitor / without - 1
    print(f"\nOver all rounds, with those in which it counts FLOPs, the monitor costs {report['cost']:+.1%}.")
    techniques.save(report, options.json)


if __name__ == "__main__":
    main()
