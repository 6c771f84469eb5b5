"""What each rank holds under DDP and each stage of ZeroStrategy: ``python -m benchmarks.zero``."""

import argparse
import logging
import sys
import warnings

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.measuring.memory import held_bytes
from lit_efficient import ZeroStrategy

ENGINES = [(engine, stage) for engine in ("torch", "deepspeed") for stage in (1, 2, 3)]
VOCABULARY, LENGTH = 512, 16


class Encoder(LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(depth))
        )

    def training_step(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.embedding(tokens))).flatten(0, 1), tokens.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Gauge(Callback):
    """Looks twice in each step: when forward has ended, and before the update."""

    after_forward = before_update = 0

    def on_before_backward(self, *_: object) -> None:
        self.after_forward = held_bytes()

    def on_before_optimizer_step(self, *_: object) -> None:
        self.before_update = held_bytes()


def measure(strategy: str | ZeroStrategy, options: argparse.Namespace) -> tuple[float, float]:
    """Bytes a parameter, on the rank that holds most."""
    before, gauge = held_bytes(), Gauge()
    module = Encoder(options.width, options.depth)
    count = sum(weight.numel() for weight in module.parameters())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(strategy=strategy, devices=options.ranks, max_steps=2, callbacks=gauge, **quiet)
    trainer.fit(module, DataLoader(torch.randint(VOCABULARY, (2 * options.ranks, LENGTH))))
    held = torch.tensor([gauge.after_forward, gauge.before_update], device=trainer.strategy.root_device) - before
    return tuple((trainer.strategy.all_gather(held).reshape(-1, 2).amax(0) / count).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=24)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "lit_efficient"):
        logging.getLogger(name).setLevel(logging.WARNING)
    lines = ["| Engine | Stage | After forward | Before the update |", "| --- | --- | --- | --- |"]
    for engine, stage in [("DDP", ""), *ENGINES]:
        held = measure(ZeroStrategy(engine=engine, stage=stage) if stage else "ddp", options)
        lines.append(f"| {engine} | {stage} | {held[0]:.1f} | {held[1]:.1f} |")
    if torch.distributed.get_rank() == 0:
        sys.stdout.write("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
