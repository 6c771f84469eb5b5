"""The one LightningModule, and the one call of `fit`, that `stock` and `efficient` share."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.contenders.job import Job
from benchmarks.workloads.base import LEARNING_RATE


class LanguageModel(LightningModule):
    def __init__(self, model: nn.Module, *, fused: bool | None = None) -> None:
        super().__init__()
        self.model, self.fused = model, fused

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=self.fused)


class TellObserver(Callback):
    def __init__(self, job: Job) -> None:
        self.observer, self.steps = job.observer, len(job.batches)
        self.steps_told = 0

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.observer.gradients_ready()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self.steps_told:
            self.steps_told = trainer.global_step
            self.observer.step_done()
            trainer.should_stop = self.steps_told == self.steps


def fit(
    job: Job,
    *,
    loader_rows: int,
    strategy: Any = "auto",
    is_tuned: bool = False,
    planned_steps: int = 0,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Load `loader_rows` rows at a time, and accumulate as many of those as make one batch.

    The loader is as long as a run of `planned_steps`, which is stopped after the job's batches.
    """
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*(LeafSpec|worker processes in total).*")
    trainer = Trainer(
        strategy=strategy,
        accelerator=job.settings.device,
        devices=1,
        precision=job.settings.precision,
        accumulate_grad_batches=len(job.batches[0]) // loader_rows,
        max_epochs=1,
        callbacks=[TellObserver(job), *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    workload = job.workload
    rows = workload.dataset(workload.batches(max(planned_steps, len(job.batches))))
    loader = DataLoader(rows, loader_rows, collate_fn=workload.collate, num_workers=workload.best_workers * is_tuned)
    trainer.fit(LanguageModel(job.model, fused=is_tuned or None), loader)
