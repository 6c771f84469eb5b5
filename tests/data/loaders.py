"""Datasets that tell which process loaded them, and a run that keeps what the module saw."""

import logging
import multiprocessing
import warnings
from dataclasses import dataclass, field

import torch
from lightning.pytorch import LightningModule, seed_everything
from torch.utils.data import DataLoader, Dataset

from lit_efficient import EfficientStrategy, NoEffectWarning
from tests.support.training import make_trainer


def children():
    return {child.pid for child in multiprocessing.active_children()}


class Numbers(Dataset):
    """Sample ``i`` is (i, value(i))."""

    def __init__(self, size=48, value=float):
        self.size, self.value = size, value

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.as_tensor(self.value(index), dtype=torch.float32)


def shuffled(value=float, size=48, **options):
    return lambda: DataLoader(Numbers(size, value), 4, shuffle=True, **options)


class Picks:
    """A batch sampler that draws each batch when it is asked for it."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 12

    def __iter__(self):
        return (self.draw() for _ in range(len(self)))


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
            trainer = make_trainer(*callbacks, **{"max_epochs": 2, **options})
            trainer.fit(seen.module, make_loader(), validation and validation(), ckpt_path=ckpt_path)
    finally:
        logging.getLogger("lit_efficient").removeHandler(seen)
    seen.generator = torch.get_rng_state()
    seen.reasons = [str(each.message) for each in caught if each.category is NoEffectWarning]
    assert children() <= seen.module.before
    return seen


def both(make_loader, *callbacks, allow=None, **options):
    """The runs without and with the callbacks, or with the strategy if ``allow`` is given. Their order is the same."""
    strategy = {} if allow is None else {"strategy": EfficientStrategy(allow=allow)}
    plain, preloaded = read(make_loader, **options), read(make_loader, *callbacks, **options, **strategy)
    assert preloaded.module.ids == plain.module.ids != []
    return plain, preloaded
