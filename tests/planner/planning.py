"""Models whose memory and speed are known, and runs that look long but stop early."""

import torch
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import EfficientStrategy
from lit_efficient.planner.switches import Switches
from tests.support.models import adamw, class_loss, text_batch, token_loss
from tests.support.stacks import decoder
from tests.support.training import Task, fit


def deep(step=token_loss, **attributes):
    """A row of 256 tokens keeps about 0.5 MiB in each of six blocks; weights, gradients and state take 1.3 MiB."""
    return decoder(layers=6, width=32, step=step, **{"optimizer": adamw} | attributes)


def rows_of(length, count=2, rows=3):
    return [text_batch([length - 8 * row for row in range(rows)], seed) for seed in range(count)]


def with_batch_norm():
    """The whole batch of ``tables`` keeps about 0.6 MiB in each of six blocks."""
    blocks = [nn.Sequential(nn.Linear(16, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 16)) for _ in range(6)]
    return Task(nn.Sequential(nn.Linear(6, 16), nn.Sequential(*blocks), nn.Linear(16, 4)), class_loss)


def tables(*rows):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(count, 6, generator=generator), torch.arange(count) % 4) for count in rows]


class Clock:
    """Stands in for ``time``. It moves when a step sleeps on it, and by a tick at each reading."""

    now = 0.0

    @classmethod
    def sleep(cls, seconds):
        cls.now += seconds

    @classmethod
    def perf_counter(cls):
        cls.now += 1e-6
        return cls.now


class Slow:
    """A step that takes ``seconds(task, batch)`` on the ``Clock``, which decides any comparison of speed."""

    def __init__(self, seconds, step=token_loss):
        self.seconds, self.step = seconds, step

    def __call__(self, task, batch):
        Clock.sleep(self.seconds(task, batch))
        return self.step(task, batch)


class StopAfter(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.steps


def turns(batch, count=24):
    """Enough steps for a few comparisons, after those that time plain steps for the report."""
    return [batch] * (12 + count)


def planned(module, batches, *callbacks, steps=None, memory_limit=None, allow=(), exclude=(), **options):
    """With ``steps``, the planner sees a run of that length, which stops after the batches."""
    if steps is not None:
        options |= {"max_steps": steps, "max_epochs": -1}
        callbacks += (StopAfter(len(batches)),)
    strategy = EfficientStrategy(memory_limit=memory_limit, allow=allow, exclude=exclude)
    return fit(module, batches, *callbacks, strategy=strategy, **options)


def setup_of(record):
    checkpoint = {}
    for callback in record.trainer.callbacks:
        callback.on_save_checkpoint(record.trainer, record.module, checkpoint)
    return Switches.restored(checkpoint["lit_efficient"]["plan"]["setup"])
