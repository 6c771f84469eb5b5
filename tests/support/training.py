"""Trains through a real Trainer, and keeps what tests compare."""

import copy
import warnings
from collections import UserList
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

from lit_efficient import NoEffectWarning

EXACT = 1e-5


class Notes(UserList):
    """What a test sees of every call of a step. A list would be the step's state, which trials and retries put back."""

    def __new__(cls, *args):  # an object that is made in its own way is not looked into
        return super().__new__(cls)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


class Task(LightningModule):
    """A module that knows nothing of the library: ``step(task, batch)`` is its training step."""

    def __init__(self, net, step, optimizer=sgd, **attributes):
        super().__init__()
        self.net, self.step, self.make_optimizer = net, step, optimizer
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Evaluated(Task):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.evaluate(self, batch)

    def test_step(self, batch, batch_idx):
        return self.evaluate(self, batch)


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def log_hyperparams(self, params, *args, **kwargs):
        pass


@dataclass(eq=False, slots=True)
class Record(Callback):
    """In slots, so that what it keeps does not count toward a memory limit."""

    module: LightningModule = None
    trainer: Trainer = None
    gradients: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    micro_batches: list = field(default_factory=list)
    """For each batch, the batches of the real (not trial) calls of the step that reached backward."""
    warnings: list = field(default_factory=list)
    last_seen: Notes = field(default_factory=Notes)
    calls: int = 0
    """Of the training step, trials and retries included."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.micro_batches.append([])

    def on_before_backward(self, trainer, module, loss):
        self.micro_batches[-1].extend(self.last_seen[-1:] or [None])

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(flat(torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.outputs.append(outputs)

    @property
    def weights(self):
        return flat(self.module.parameters())

    @property
    def logged(self):
        return self.trainer.logger.rows

    @property
    def messages(self):
        """The text of the library's own warnings."""
        names = ("MicroBatching", "AveragedAccumulation", "ChunkedLoss", "BatchScaling", "An epoch")
        return [str(each.message) for each in self.warnings if str(each.message).startswith(names)]

    @property
    def warned(self):
        """The text of all warnings."""
        return "\n".join(str(each.message) for each in self.warnings)

    @property
    def no_effect(self):
        return [str(each.message) for each in self.warnings if each.category is NoEffectWarning]


def flat(tensors):
    whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors)
    return torch.cat([tensor.detach().to_dense().cpu().double().flatten() for tensor in whole])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def loader_of(batches):
    """A loader that yields these batches as they are."""
    if isinstance(batches, DataLoader):
        return batches
    return DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy)


def make_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 1,
        "logger": MemoryLogger(),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(callbacks=list(callbacks), **(defaults | options))


def fit(module, batches, *callbacks, validation=None, ckpt_path=None, seed=0, **options):
    """Fit a copy of ``module``."""
    record = Record(copy.deepcopy(module))
    record.trainer = make_trainer(record, *callbacks, **options)
    training_step = record.module.training_step

    def watched(batch, batch_idx):
        record.last_seen[:] = [batch]
        record.calls += 1
        return training_step(batch, batch_idx)

    record.module.training_step = watched
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as record.warnings:
        warnings.simplefilter("always")
        validation = None if validation is None else loader_of(validation)
        record.trainer.fit(record.module, loader_of(batches), validation, ckpt_path=ckpt_path)
    del record.module.training_step
    return record


def assert_same_gradients(found, expected, tolerance=EXACT):
    assert len(found.gradients) == len(expected.gradients) > 0
    errors = [error(*pair) for pair in zip(found.gradients, expected.gradients, strict=True)]
    assert all(each < tolerance for each in errors), errors
