"""A user's code, which knows nothing of lit_efficient. The tests copy it into the folder they run in."""

from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset


def loader(batch_size=4):
    rows = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(rows, rows.sum(1, keepdim=True)), batch_size=batch_size)


class Data(LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Net(LightningModule):
    def __init__(self, lr: float = 0.1, weight_decay: float = 0.0, width: int = 4, schedule: str = "", label: str = ""):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Linear(width, 1))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def setup(self, stage):
        Path(f"{stage.value}-{self.global_rank}.txt").write_text(self.hparams.get("label", ""))

    def training_step(self, batch):
        self.log("flat", 1.0, on_step=False, on_epoch=True)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch):
        return self.layers(batch[0])

    def on_train_epoch_start(self):
        if self.hparams.get("schedule") == "by_hand":
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, weight_decay=self.hparams.weight_decay)
        schedulers = {
            "step": lambda: lr_scheduler.StepLR(optimizer, 1, 0.5),
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs + 1),
            "cycle": lambda: lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=10),
            "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        }
        if self.hparams.schedule not in schedulers:
            return optimizer
        scheduler = schedulers[self.hparams.schedule]()
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "flat"}}


class OwnLoaders(Net):
    def train_dataloader(self):
        return loader()


class Forgetful(LightningModule):
    """Saves no hyperparameters."""

    def __init__(self, lr: float = 0.1, token: str = ""):
        super().__init__()
        self.lr = lr
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Body(torch.nn.Linear):
    def __init__(self, width: int = 2, scale: float = 1.0):
        super().__init__(3, width)


class Composed(Net):
    def __init__(self, body: torch.nn.Module, depth: int, lr: float = 0.1):
        super().__init__(lr=lr)
        self.body = body


class Note(Callback):
    def __init__(self, text: str = ""):
        if text == "crash":
            raise ValueError("a bug in the user's callback")


class Text(LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(torch.randint(50, (8, 256), generator=torch.Generator().manual_seed(0)), self.batch_size)


class Deep(LightningModule):
    """A row keeps about 0.5 MiB in each of six blocks."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16), nn.LayerNorm(16)) for _ in range(6)]
        self.net = nn.Sequential(nn.Embedding(50, 16), nn.Sequential(*blocks), nn.Linear(16, 50))

    def training_step(self, tokens):
        return torch.nn.functional.cross_entropy(self.net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
