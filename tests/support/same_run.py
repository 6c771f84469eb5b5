"""Compares a whole run with plain Lightning's: weights, buffers, logs, and what the module has stored."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import EfficientStrategy, MicroBatching
from tests.support.memory import peak_of_fit
from tests.support.models import class_loss
from tests.support.training import Evaluated, fit

LIMIT = "1.5MiB"


class Wide(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(16, 512), middle(), nn.Linear(512, 16)

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)).tanh())


def wide(step=class_loss, middle=nn.GELU, evaluate=None, depth=2, **attributes):
    """A batch of ``tables`` needs about twice ``LIMIT``."""
    net = nn.Sequential(nn.Linear(6, 16), *(Wide(middle) for _ in range(depth)), nn.Linear(16, 4))
    return Evaluated(net, step, evaluate=evaluate, **attributes)


def tables(count=3, rows=256):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(rows, 6, generator=generator), torch.randint(4, (rows,), generator=generator))
        for _ in range(count)
    ]


def seeded_fit(*args, **options):
    random.seed(0)
    np.random.seed(0)
    return fit(*args, **options)


def same_run(module, batches, *callbacks, limit=LIMIT, stored=(), tolerance=1e-5, allow=(), **options):
    """Fits under the strategy. Gives that record, after comparing it with the plain one."""
    strategy = EfficientStrategy(memory_limit=limit, allow=allow)
    found = seeded_fit(module, batches, *callbacks, strategy=strategy, **options)
    assert_same_run(found, seeded_fit(module, batches, *callbacks, **options), stored, tolerance)
    return found


def same_split_run(module, batches, *callbacks, limit=LIMIT, stored=(), tolerance=1e-5, **options):
    """As ``same_run``, under ``MicroBatching`` with a limit."""
    found = seeded_fit(module, batches, MicroBatching(memory_limit=limit), *callbacks, **options)
    assert_same_run(found, seeded_fit(module, batches, *callbacks, **options), stored, tolerance)
    return found


def assert_same_run(found, plain, stored=(), tolerance=1e-5):
    for own, known in zip(found.gradients, plain.gradients, strict=True):
        assert (own - known).norm() <= tolerance * known.norm()  # both are zero where the step skips its batch
    torch.testing.assert_close(found.module.state_dict(), plain.module.state_dict(), rtol=1e-4, atol=1e-5)
    assert found.logged == [pytest.approx(row, rel=1e-4, abs=1e-6, nan_ok=True) for row in plain.logged]
    for name in stored:
        torch.testing.assert_close(getattr(found.module, name), getattr(plain.module, name), rtol=1e-4, atol=1e-5)


def is_split(record, batches):
    """For each batch that reached backward, whether its last call had only some of its rows."""
    pairs = zip(record.micro_batches, batches * record.trainer.max_epochs, strict=True)
    return [len(seen[-1][0]) < len(batch[0]) for seen, batch in pairs if seen]


class Gradients(Callback):
    """In NumPy, which the meter does not count."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append(
            np.concatenate([each.grad.numpy().ravel() for each in module.parameters() if each.grad is not None])
        )


def assert_fits_exactly(module, batches, limit):
    """From the one line, by an independent meter, in one run."""
    found = Gradients()
    assert peak_of_fit(module, batches, found, strategy=EfficientStrategy(memory_limit=limit)) <= limit
    fit(module, batches, plain := Gradients())
    for own, known in zip(found.steps, plain.steps, strict=True):
        assert np.linalg.norm(own - known) <= 1e-5 * np.linalg.norm(known)
