"""Datasets that tell which process loaded them, and a run that keeps what the module saw."""

import logging
import time
import warnings
from dataclasses import dataclass, field

import psutil
import torch
from lightning.pytorch import LightningModule, seed_everything
from torch.utils.data import Dataset

from lit_efficient import NoEffectWarning
from tests.support.training import make_trainer


def children():
    return {child.pid for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE}


class Numbers(Dataset):
    """Sample ``i`` is (i, value(i)), and takes ``delay`` seconds."""

    def __init__(self, size=48, delay=0.0, value=float):
        self.size, self.delay, self.value = size, delay, value

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        return index, torch.as_tensor(self.value(index), dtype=torch.float32)


class Reader(LightningModule):
    """Its dropout draws from the global generator between batches."""

    def __init__(self, on_step=None, on_epoch=None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 8)
        self.on_step, self.on_epoch = on_step, on_epoch
        self.ids, self.values, self.validated, self.workers, self.before = [], [], [], [], children()

    def on_train_epoch_start(self):
        if self.on_epoch:
            self.on_epoch(self)

    def training_step(self, batch, batch_idx):
        ids, values = batch["main"] if isinstance(batch, dict) else batch
        self.ids.append(ids.tolist())
        self.values.append(values.tolist())
        self.workers.append(len(children() - self.before))
        if self.on_step:
            self.on_step(self)
        return torch.nn.functional.dropout(self.layer(values.reshape(-1, 1) / 100)).square().mean()

    def validation_step(self, batch, batch_idx):
        self.validated.append((batch[0].tolist(), len(children() - self.before)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@dataclass
class Seen(logging.Handler):
    module: Reader
    generator: torch.Tensor = None
    lines: list = field(default_factory=list)
    reasons: list = field(default_factory=list)
    __hash__ = object.__hash__

    def __post_init__(self):
        super().__init__()

    def emit(self, record):
        self.lines.append(record.getMessage())

    @property
    def log(self):
        return "\n".join(self.lines)

    @property
    def workers(self):
        return max(self.module.workers)


def read(make_loader, *callbacks, validation=None, module=Reader, ckpt_path=None, **options):
    seed_everything(0, verbose=False)
    seen = Seen(module())
    logging.getLogger("lit_efficient").addHandler(seen)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = make_trainer(*callbacks, **{"max_epochs": 3, **options})
            trainer.fit(seen.module, make_loader(), validation and validation(), ckpt_path=ckpt_path)
    finally:
        logging.getLogger("lit_efficient").removeHandler(seen)
    seen.generator = torch.get_rng_state()
    seen.reasons = [str(each.message) for each in caught if each.category is NoEffectWarning]
    assert children() <= seen.module.before
    return seen


def both(make_loader, *callbacks, **options):
    """The runs without and with the callbacks, which must have seen the same samples in the same order."""
    plain, preloaded = read(make_loader, **options), read(make_loader, *callbacks, **options)
    assert preloaded.module.ids == plain.module.ids != []
    return plain, preloaded
