"""8 experts at top-2 beside a dense MLP with the same active parameters, and their load over the quickstart's run."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from benchmarks import quickstart, techniques
from benchmarks.environment import describe_hardware, versions
from benchmarks.reporting import markdown
from lit_efficient import MixtureOfExperts
from lit_efficient.techniques.experts import converting
from lit_efficient.techniques.experts.finding import find_mlps
from lit_efficient.techniques.experts.routing import Balance

EXPERTS, TOP_K = 8, 2
IDLE = 0.05
# (tokens, width); an expert is four times as wide inside.
SHAPES = {"cpu": [(2048, 128), (2048, 384), (2048, 768)], "cuda": [(16384, 1024), (16384, 2048), (16384, 4096)]}


def _mlp(width: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)))


def _timed_pass(model: nn.Module, tokens: torch.Tensor) -> Callable[[], float]:
    gradient = torch.randn_like(tokens, dtype=torch.bfloat16 if tokens.is_cuda else None)

    def seconds() -> float:
        model.zero_grad()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            output = model(tokens)
        output.backward(gradient)
        if tokens.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return seconds


def speed(tokens: int, width: int, device: str, rounds: int) -> dict[str, Any]:
    """Forward and backward, with the balancing loss, in turns. A GPU runs under bf16 autocast."""
    with torch.device(device):
        dense, mixture = _mlp(width, TOP_K * 4 * width), _mlp(width, 4 * width)
        rows = torch.randn(tokens, width, requires_grad=True)
    converting.convert(mixture, converting.Mixture(find_mlps(mixture, None), EXPERTS, TOP_K))
    (router,) = converting.routers_in(mixture).values()
    router.balance = Balance(0.01)
    router.balance.loss_scale = torch.ones((), device=device)
    passes = [_timed_pass(model, rows) for model in (dense, mixture)]
    pairs = [[seconds() for seconds in passes] for _ in range(2 + rounds)][2:]
    dense_seconds = statistics.median(first for first, _ in pairs)
    return {"tokens": tokens, "width": width, "dense_seconds": dense_seconds, "ratios": [b / a for a, b in pairs]}


class Loads(Callback):
    def __init__(self) -> None:
        self.seen: list[tuple[float, float]] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        metrics = trainer.callback_metrics
        if "experts/min_load" in metrics:
            self.seen.append((metrics["experts/min_load"].item(), metrics["experts/max_load"].item()))


def training(run: quickstart.Run) -> dict[str, float]:
    """Each step's load is that of the least, or the most, used expert of any layer."""
    trainer = run.fit(MixtureOfExperts(experts=EXPERTS, top_k=TOP_K), loads := Loads())
    least, most = zip(*loads.seen[len(loads.seen) // 2 :], strict=True)
    return {
        "loss": trainer.callback_metrics["val_loss"].item(),
        "dense_loss": run.fit().callback_metrics["val_loss"].item(),
        "last_step_with_an_idle_expert": max((i for i, (low, _) in enumerate(loads.seen) if low < IDLE), default=-1),
        "least_load_in_second_half": min(least),
        "median_least_load_in_second_half": statistics.median(least),
        "most_load_in_second_half": max(most),
    }


def main(argv: list[str] | None = None) -> None:
    parser = quickstart.new_parser("experts", __doc__)
    parser.add_argument("--speed_only", action="store_true")
    options = parser.parse_args(argv)
    shapes, rounds = ([(64, 16)], 2) if options.tiny else (SHAPES[options.device], 15)
    report = {"hardware": describe_hardware(options.device), "versions": versions()}
    report["speed"] = [speed(tokens, width, options.device, rounds) for tokens, width in shapes]
    rows = [
        [
            f"{each['tokens']:,} × {each['width']:,}",
            f"{each['dense_seconds'] * 1000:.1f} ms",
            f"{statistics.median(each['ratios']):.2f} ({min(each['ratios']):.2f} to {max(each['ratios']):.2f})",
        ]
        for each in report["speed"]
    ]
    print(report["hardware"], markdown(["Tokens × width", "Dense", "Experts, × dense (range)"], rows), sep="\n")
    seeds = range(0 if options.speed_only else options.seeds)
    report["training"] = [training(quickstart.Run(options.device, seed, options.tiny)) for seed in seeds]
    for seed, result in enumerate(report["training"]):
        print(f"seed {seed}:", ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in result.items()))
    techniques.save(report, options.json)


if __name__ == "__main__":
    main()
