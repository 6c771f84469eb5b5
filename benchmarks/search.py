"""What `size: auto` costs, and how near its choice comes to the best size of a full sweep."""

import argparse
import json
import logging
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.environment import describe_hardware, versions
from benchmarks.workloads import ragged_lm
from lit_efficient import ChunkedLoss, MicroBatching

AUTO = "auto"


@dataclass(frozen=True)
class Workload:
    build_model: Callable[[], nn.Module]
    batches: list[dict[str, Tensor]]
    sizes: list[int]
    chunks_loss: bool = False


def language(scale_name: str, steps: int) -> Workload:
    workload = ragged_lm.load(ragged_lm.SCALES[scale_name])
    batches = [ragged_lm.pad_rows(rows) for rows in workload.batches(1 + steps)]
    return Workload(workload.build_model, batches, _halvings(workload.scale.batch_size, scale_name), chunks_loss=True)


def images(scale_name: str, steps: int) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    side, width, layers, rows = {"tiny": (16, 32, 1, 8), "cpu": (96, 192, 4, 64), "gpu": (224, 768, 12, 128)}[
        scale_name
    ]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = ViTConfig(
        image_size=side, patch_size=16 if side > 96 else 8, num_attention_heads=4, num_labels=10, **sizes
    )
    batch = {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}
    return Workload(lambda: ViTForImageClassification(config), [batch] * (1 + steps), _halvings(rows, scale_name))


WORKLOADS = {"ragged-lm": language, "vit": images}


def _halvings(rows: int, scale_name: str) -> list[int]:
    """Every power of two; on a GPU the four largest, since smaller ones take long and only lose."""
    return [rows >> shift for shift in range(4 if scale_name == "gpu" else rows.bit_length())]


class StepTimes(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = self._now()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(self._now() - self._start)

    def _now(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()


def run(workload: Workload, size: int | str, device: str) -> tuple[list[float], int]:
    """The seconds of each step, and the most rows that a piece was allowed."""
    times, batching = StepTimes(), MicroBatching(size=size)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [batching, times, *([ChunkedLoss()] if workload.chunks_loss else [])]
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(LanguageModel(workload.build_model()), DataLoader(workload.batches, batch_size=None))
    if size == AUTO:
        size = batching._stored["micro_batching"]["size"] or workload.sizes[0]
    return times.seconds, size


def compare(workload: Workload, rounds: int, device: str) -> dict[str, Any]:
    """Every round runs all sizes and a new search, in an order that rotates."""
    contenders = [*workload.sizes, AUTO]
    run(Workload(workload.build_model, workload.batches[:1], [], workload.chunks_loss), workload.sizes[0], device)
    first, later, choices = defaultdict(list), defaultdict(list), []
    for index in range(rounds):
        start = index * len(contenders) // rounds
        for size in contenders[start:] + contenders[:start]:
            seconds, chosen = run(workload, size, device)
            print(f"Round {index + 1} of {rounds}: size {size}, {sum(seconds):.2f} s", file=sys.stderr, flush=True)
            first[size].append(seconds[0])
            later[size].append(statistics.mean(seconds[1:]))
            choices += [chosen] * (size == AUTO)
    step = {size: statistics.median(seconds) for size, seconds in later.items()}
    best = min(workload.sizes, key=step.__getitem__)
    nearest = [min(workload.sizes, key=lambda size: abs(size - choice)) for choice in choices]
    extra = [tuned - by_hand for tuned, by_hand in zip(first[AUTO], first[best], strict=True)]
    return {
        "seconds_per_step": step,
        "best": best,
        "choices": choices,
        "choice_against_best": [step[size] / step[best] for size in nearest],
        "search_in_steps": [seconds / step[best] for seconds in extra],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--scale", choices=["tiny", "cpu", "gpu"], default="gpu" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--steps", type=int, choices=range(1, 100), metavar="N", default=2, help="after the first")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(argv)
    device = "cuda" if options.scale == "gpu" else "cpu"
    report: dict[str, Any] = {"hardware": describe_hardware(device), "versions": versions()}
    print(f"Hardware: {report['hardware']}")
    for name in options.workloads:
        with warnings.catch_warnings(action="ignore"):
            workload = WORKLOADS[name](options.scale, options.steps)
            result = report[name] = compare(workload, options.rounds, device)
        steps = ", ".join(f"{size}: {seconds:.2f}" for size, seconds in result["seconds_per_step"].items())
        print(f"\n{name}\n  seconds a step, by size: {steps}\n  best: {result['best']}; chosen: {result['choices']}")
        print("  time of the choice against the best:", *(f"{each:.2f}" for each in result["choice_against_best"]))
        print("  cost of the search in steps:", *(f"{each:.1f}" for each in result["search_in_steps"]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    for logger in ("lit_efficient", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    main()
