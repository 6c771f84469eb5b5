"""The one LightningModule, and the one call of `fit`, that `stock` and `efficient` share."""

import logging
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.ragged_lm import LEARNING_RATE, Batch, pad_rows


class LanguageModel(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, weight_decay=0.0)


class TellObserver(Callback):
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.steps_told = 0

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.observer.gradients_ready()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self.steps_told:
            self.steps_told = trainer.global_step
            self.observer.step_done()


def fit(
    model: nn.Module, batches: list[Batch], settings: Settings, observer: Observer, *, loader_rows: int, strategy: str
) -> None:
    """Load `loader_rows` rows at a time, and accumulate as many of those as make one batch."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    trainer = Trainer(
        strategy=strategy,
        accelerator=settings.device,
        devices=1,
        precision=settings.precision,
        accumulate_grad_batches=len(batches[0]) // loader_rows,
        max_epochs=1,
        callbacks=[TellObserver(observer)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = [row for batch in batches for row in batch]
    trainer.fit(LanguageModel(model), DataLoader(rows, loader_rows, collate_fn=pad_rows))
