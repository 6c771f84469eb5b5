"""A model whose matrices are large enough to be quantized, and runs of it with a lean optimizer."""

import torch
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import LeanOptimizer
from lit_efficient.core.optimizer_memory import state_tensors
from tests.support.models import class_loss, table_batches
from tests.support.training import Task, fit

BATCHES = table_batches(3, rows=32)


def two_groups(parameters, kind=torch.optim.AdamW, **settings):
    parameters = list(parameters)
    matrices, vectors = ([each for each in parameters if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "name": "matrices"}, {"params": vectors, "lr": 5e-4, "weight_decay": 0.0}]
    return kind(groups, **{"lr": 1e-3, "weight_decay": 0.1, **settings})


def scheduled(make_scheduler, make_optimizer=two_groups):
    def configure(parameters):
        optimizer = make_optimizer(parameters)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make_scheduler(optimizer), "interval": "step"}}

    return configure


def warm_up_then_cosine(optimizer):
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=2), schedulers.CosineAnnealingLR(optimizer, 8, 1e-5)]
    return schedulers.SequentialLR(optimizer, parts, [2])


WARM_UP = scheduled(warm_up_then_cosine)


def wide(optimizer=WARM_UP):
    net = nn.Sequential(nn.Linear(6, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))
    return Task(net, class_loss, optimizer)


class Rates(Callback):
    """The groups' rates at each optimizer step."""

    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen += [float(group["lr"]) for group in optimizer.param_groups]


def fit_with(name, module, *callbacks, options=None, batches=BATCHES, **settings):
    """``name=None`` is the plain run."""
    if name == "adamw_bf16":
        settings.setdefault("precision", "bf16-true")
    lean = [] if name is None else [LeanOptimizer(name=name, options=options)]
    return fit(module, batches, *lean, *callbacks, **settings)


def state_bytes(record):
    return sum(each.nbytes for each in state_tensors(record.trainer.optimizers[0]))
