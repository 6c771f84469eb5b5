"""A model that costs next to nothing, for timing what goes on around a step."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.environment import silence


class Toy(LightningModule):
    """Each step also sleeps for `seconds`, as a host does that waits for its accelerator."""

    def __init__(self, seconds: float = 0.0) -> None:
        super().__init__()
        self.embedding, self.seconds = nn.Embedding(16, 4), seconds

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        if self.seconds:
            time.sleep(self.seconds)
        return self.embedding(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def timed_fit(
    module: LightningModule, loader: DataLoader, *callbacks: Callback, **options: Any
) -> tuple[float, Trainer]:
    """Return the seconds of all of `fit`, and its trainer."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with silence():
        trainer = Trainer(callbacks=list(callbacks), devices=1, **quiet, **options)
        start = time.perf_counter()
        trainer.fit(module, loader)
    return time.perf_counter() - start, trainer
