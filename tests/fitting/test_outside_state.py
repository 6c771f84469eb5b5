"""A step may keep its state anywhere. Under a limit, the strategy leaves it as a plain run does."""

import itertools
import queue
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lit_efficient import ActivationCheckpointing, EfficientStrategy
from tests.support.models import class_loss, mlp, table_batches
from tests.support.same_run import LIMIT, same_run, tables, wide
from tests.support.training import assert_same_gradients, fit

COUNT, STATE, HISTORY = 0, {}, []


def in_a_number():
    global COUNT
    COUNT = 0

    def count(task):
        global COUNT
        COUNT += 1
        return COUNT

    return count


def in_a_dict():
    STATE["seen"] = {"steps": 0}

    def count(task):
        STATE["seen"]["steps"] += 1
        return STATE["seen"]["steps"]

    return count


def in_a_long_list():
    HISTORY[:] = [None] * 5000
    return lambda task: HISTORY.append(None) or len(HISTORY) - 5000


def in_a_closure():
    steps = 0

    def count(task):
        nonlocal steps
        steps += 1
        return steps

    return count


def in_a_default_argument():
    def count(task, steps=[]):  # noqa: B006
        steps.append(None)
        return len(steps)

    return count


def in_a_tensor():
    steps = torch.zeros(())
    return lambda task: int(steps.add_(1))


def in_an_iterator():
    steps = itertools.count(1)
    return lambda task: next(steps)


def in_slots():
    @dataclass(slots=True)
    class Clock:
        ticks: int = 0

        def tick(self):
            self.ticks += 1
            return self.ticks

    clock = Clock()
    return lambda task: clock.tick()


class Counts(Callback):
    def __init__(self):
        self.counted = 0


def on_a_callback():
    def count(task):
        (callback,) = (each for each in task.trainer.callbacks if isinstance(each, Counts))
        callback.counted += 1
        return callback.counted

    return count


PLACES = [
    *(in_a_number, in_a_dict, in_a_long_list, in_a_closure, in_a_default_argument),
    *(in_a_tensor, in_an_iterator, in_slots, on_a_callback),
]


def warming_up(count):
    return lambda task, batch: count(task) / 3 * class_loss(task, batch)


@pytest.mark.parametrize("place", PLACES)
def test_a_counter(place):
    module = wide(warming_up(place()))
    plain = fit(module, tables(), Counts())
    module.step = warming_up(place())
    assert_same_gradients(fit(module, tables(), Counts(), strategy=EfficientStrategy(memory_limit=LIMIT)), plain)


@pytest.mark.parametrize("policy", ["full", "selective"])
def test_a_hook_inside_a_checkpointed_block_reports_once(policy):
    outputs, seen = [], SimpleNamespace(calls=0)

    def hook(layer, args, output):
        outputs.append(output.detach())
        seen.calls += 1

    module = wide()
    module.net[1].up.register_forward_hook(hook)
    record = fit(module, tables(), ActivationCheckpointing(policy=policy))
    assert not record.no_effect
    assert len(outputs) == seen.calls == 3


class Decays(nn.Module):
    def __init__(self, is_due):
        super().__init__()
        self.is_due, self.table = is_due, nn.Parameter(torch.ones(512), requires_grad=False)

    def forward(self, x):
        if self.is_due():
            self.table.data.mul_(0.9)
        return x * self.table.clone()


def test_a_layer_that_starts_to_write_to_its_weight():
    now = SimpleNamespace()

    class Clock(Callback):
        def on_train_batch_start(self, trainer, *_):
            now.step = trainer.global_step

    module = wide()
    module.net[1].middle = Decays(lambda: now.step > 0)
    same_run(module, tables(), Clock(), limit="3MiB")
    # One slice has written by the time that it shows, and the others would write again.
    with pytest.raises(RuntimeError, match=r"writes to a weight.*exclude: \[GradientCaching\]"):
        same_run(module, tables(), Clock(), limit="2MiB")


def lowers_its_rate(task, batch):
    task.optimizers().param_groups[0]["lr"] *= 0.7
    return class_loss(task, batch)


def counts_in_an_array(task, batch):
    task.seen[task.global_step] += 1
    return class_loss(task, batch) * task.seen.sum()


@pytest.mark.parametrize("step", [lowers_its_rate, counts_in_an_array])
def test_state_in_odd_places(step):
    record = same_run(wide(step, seen=np.zeros(100_000)), tables(), stored=["seen"])
    assert record.calls == 3


class Opens(Callback):
    def __init__(self, make):
        self.make = make

    def on_train_start(self, trainer, module):
        module.more = self.make([torch.full((2, 6), float(each)) for each in range(3)])


@pytest.mark.parametrize("make", [iter, itertools.cycle, lambda items: iter(DataLoader(items, batch_size=None))])
def test_an_iterator_on_the_module_loses_no_item(make):
    module = wide(lambda task, batch: class_loss(task, batch) + task.net(next(task.more)).mean())
    assert type(same_run(module, tables(), Opens(make)).module.more) is type(make([]))


class Tally:
    def __init__(self):
        self.rows, self.seen = 0, {"sizes": [], "sum": torch.zeros(())}

    def add(self, rows):
        self.rows += rows
        self.seen["sizes"].append(rows)
        self.seen["sum"] += rows


def test_a_step_that_is_called_again_counts_once_in_nested_objects():
    failures = queue.SimpleQueue()
    failures.put(torch.OutOfMemoryError("out of memory"))

    def step(task, batch):
        task.tallies["train"].add(len(batch[1]))
        task.metrics["rows"].update(len(batch[1]))
        if task.global_step == 1 and not failures.empty():
            raise failures.get()
        return class_loss(task, batch)

    module = mlp(step, tallies={"train": Tally()}, metrics={"rows": SumMetric()})
    found = fit(module, table_batches(3), strategy="efficient").module
    tally = found.tallies["train"]
    assert failures.empty()
    assert (tally.rows, tally.seen["sizes"], tally.seen["sum"]) == (30, [10] * 3, 30)
    assert found.metrics["rows"].compute() == 30
