"""Trains on two ranks a module with a weight that its step does not use, and prints how that weight has changed."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

import lit_efficient  # noqa: F401


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(4, 1), nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.used(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.5)


if __name__ == "__main__":
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(strategy="efficient", accelerator="cpu", devices=2, max_epochs=1, **quiet)
    trainer.fit(model := Model(), DataLoader(torch.randn(32, 4), 4))
    print(f"The unused weight went from 1 to {model.unused.item()}.")
