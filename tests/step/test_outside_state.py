"""A step may keep its state anywhere that its code names. Trials, limits and retries leave it as a plain run does."""

import itertools
import queue
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lit_efficient import ActivationCheckpointing, BatchScaling, EfficientStrategy, MicroBatching
from tests.support.models import class_loss, mlp
from tests.support.same_run import LIMIT, is_split, tables, wide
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


def warming_up(count, start, fails):
    has_failed = []

    def step(task, batch):
        factor = count(task) / 3 if task.global_step >= start else 1
        if fails and task.global_step == 2 and not has_failed:
            has_failed.append(True)
            raise torch.OutOfMemoryError
        return factor * class_loss(task, batch)

    return step


@pytest.mark.parametrize(("start", "limit"), [(0, LIMIT), (1, LIMIT), (0, None)], ids=["limit", "later", "retry"])
@pytest.mark.parametrize("place", PLACES)
def test_a_counter(place, start, limit, caplog):
    module, strategy = wide(warming_up(place(), start, False)), EfficientStrategy(memory_limit=limit)
    plain = fit(module, tables(), Counts())
    module.step = warming_up(place(), start, fails=limit is None)
    found = fit(module, tables(), Counts(), strategy=strategy)
    assert_same_gradients(found, plain)
    assert is_split(found, tables())[:2] == [bool(start), False]
    assert ("cannot be split exactly" if limit else "the batch starts again") in caplog.text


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


@pytest.mark.parametrize("limit", ["2MiB", None])
def test_a_layer_that_starts_to_write_to_its_weight(limit):
    now, has_failed = SimpleNamespace(), []

    class Clock(Callback):
        def on_train_batch_start(self, trainer, *_):
            now.step, now.is_ours = trainer.global_step, isinstance(trainer.strategy, EfficientStrategy)

    def step(task, batch):
        loss = class_loss(task, batch)
        if now.is_ours and now.step == 1 and limit is None and not has_failed:
            has_failed.append(True)
            raise torch.OutOfMemoryError
        return loss

    module = wide(step)
    module.net[1].middle = Decays(lambda: now.step > 0)
    found = fit(module, tables(), Clock(), strategy=EfficientStrategy(memory_limit=limit))
    assert has_failed or is_split(found, tables()) == [True, False, False]
    torch.testing.assert_close(found.module.state_dict(), fit(module, tables(), Clock()).module.state_dict())


def rows(count):
    return [(torch.randn(6), index % 4) for index in range(count)]


def queue_of(items):
    source = queue.Queue()
    for item in items:
        source.put(item)
    return source


class Pops(Dataset):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.source.pop() if isinstance(self.source, list) else self.source.get_nowait()


@pytest.mark.parametrize("kind", [list, queue_of])
def test_validation_loses_no_row_that_its_dataset_pops(kind):
    module = wide(evaluate=lambda task, batch: task.log("rows", len(batch[0]) * 1.0, reduce_fx="sum"))
    validation = DataLoader(Pops(kind(rows(8))), 4)
    record = fit(module, tables(1), MicroBatching(memory_limit="9MiB"), validation=validation)
    assert record.logged[-1]["rows"] == 8


def test_batch_scaling_leaves_a_queue_that_workers_read():
    class Stream(IterableDataset):
        def __init__(self):
            self.source = torch.multiprocessing.Queue()
            for item in [*range(16), None]:
                self.source.put(item)

        def __iter__(self):
            return ((torch.full((6,), 1.0 * each), 0) for each in iter(self.source.get, None))

    record = fit(mlp(), DataLoader(Stream(), 4, num_workers=1), BatchScaling())
    assert [int(row[0]) for (batch,) in record.micro_batches for row in batch[0]] == list(range(16))
    assert "queue" in record.no_effect[0]
