"""Runs one module with the strategy and with plain Lightning, and compares all that a user can see of the two."""

import copy
import random
import warnings
from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lit_efficient import EfficientStrategy
from tests.support.meters import peak_bytes

MIB = 2**20
QUIET = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Stepping(LightningModule):
    """``step(module, batch)`` serves as all four steps. They count their calls where nothing can take one back."""

    def __init__(self, net, step, **attributes):
        super().__init__()
        self.net, self.step, self.calls = net, step, SimpleQueue()
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        self.calls.put(None)
        return self.step(self, batch)

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.queue = SimpleQueue()

    def log_metrics(self, metrics, step=None):
        self.queue.put({name: float(value) for name, value in metrics.items()})

    def log_hyperparams(self, params, *args, **kwargs):
        pass


def drained(queue):
    return [queue.get() for _ in range(queue.qsize())]


@dataclass(eq=False, slots=True)
class Outcome(Callback):
    """Its gradients are in NumPy, so that they do not count as the run's memory."""

    module: LightningModule = None
    gradients: list = field(default_factory=list)
    logged: list = None
    returned: object = None
    calls: int = 0
    peak: int = None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        found = [each.grad.detach().numpy().ravel() for each in module.parameters() if each.grad is not None]
        self.gradients.append(np.concatenate(found))


def run(make, batches, *callbacks, stage="fit", metered=False, **options):
    """``make()`` gives the module."""
    outcome, rows = Outcome(), Rows()
    settings = {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1, "logger": rows, **QUIET}
    settings |= {"limit_val_batches": 0} if stage == "fit" else {}

    def work():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        outcome.module = make()
        trainer = Trainer(callbacks=[outcome, *callbacks], **settings | options)
        loader = DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy)
        with warnings.catch_warnings(action="ignore"):
            outcome.returned = getattr(trainer, stage)(outcome.module, loader, **_quietly(stage))

    outcome.peak = peak_bytes(work) if metered else work()
    outcome.logged, outcome.calls = drained(rows.queue), outcome.module.calls.qsize()
    return outcome


def _quietly(stage):
    return {"verbose": False} if stage in ("validate", "test") else {}


def same_as_plain(make, batches, *, limit=None, added=(), callbacks=list, **options):
    """``callbacks()`` are for both runs, and ``added`` for the strategy's alone. Gives that run, and the plain one."""
    plain = run(make, batches, *callbacks(), **options)
    strategy = EfficientStrategy(memory_limit=limit) if limit else "efficient"
    found = run(make, batches, *callbacks(), *added, strategy=strategy, **options)
    assert_same(found, plain)
    assert found.calls == plain.calls, (found.calls, plain.calls)
    return found, plain


def assert_same(found, plain):
    for own, known in zip(found.gradients, plain.gradients, strict=True):
        assert np.linalg.norm(own - known) <= 1e-4 * np.linalg.norm(known)
    assert_close(found.module.state_dict(), plain.module.state_dict())
    assert found.logged == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in plain.logged]
    assert_close(found.returned, plain.returned)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def within_limit(make, batches, limit, **options):
    """The same, by a meter that shares no code with the library. Plain Lightning has to need more."""
    found, plain = same_as_plain(make, batches, limit=limit, metered=True, **options)
    assert found.peak <= limit < plain.peak, (found.peak, limit, plain.peak)
    return found, plain


class AtStep(Callback):
    """Calls ``action(module)`` before one training step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.action(module)


class Products(Callback):
    """Sees the matrix products of one training batch's forward pass. A hook inside a block would stop its packing."""

    def __init__(self, batch_index):
        self.batch_index, self.mode = batch_index, _ProductShapes()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.batch_index:
            self.mode.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == self.batch_index:
            self.mode.__exit__(None, None, None)

    def on_exception(self, trainer, module, exception):
        if trainer.fit_loop.epoch_loop.batch_idx == self.batch_index:
            self.mode.__exit__(None, None, None)

    def rows(self, features):
        """Of each product that gives this many features."""
        return [rows for rows, columns in drained(self.mode.shapes) if columns == features]


class _ProductShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = SimpleQueue()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_product = func.overloadpacket.__name__ in ("mm", "addmm", "_linear_pointwise")
        if is_product and type(result) is Tensor and torch._C._current_graph_task_id() == -1:
            self.shapes.put((result.numel() // result.shape[-1], result.shape[-1]))
        return result
