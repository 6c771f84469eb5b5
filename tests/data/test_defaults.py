"""Under `strategy: efficient` every batch is plain Lightning's, unless the user asks for workers."""

import multiprocessing
import random
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lit_efficient import DataPreloading, EfficientStrategy
from tests.data.loaders import Numbers, Reader, both, read, shuffled


class Labelled(Numbers):
    def __init__(self):
        super().__init__()
        self.labels = [0.0] * len(self)

    def __getitem__(self, index):
        return index, torch.tensor(self.labels[index])


def relabel(module):
    module.trainer.train_dataloader.dataset.labels[20:] = [float(module.global_step)] * 28


def relabelled(allow=(), **options):
    def loader():
        return DataLoader(Labelled(), 4, shuffle=True, **options)

    return both(loader, allow=allow, module=partial(Reader, on_step=relabel))


def test_a_slow_dataset_whose_labels_are_rewritten_in_mid_epoch():
    plain, seen = relabelled()
    assert (seen.module.values, seen.workers) == (plain.module.values, 0)
    assert seen.log.count("`allow: [workers]` would give it 4, for up to 4.0× the speed") == 1


@pytest.mark.parametrize(("persistent", "workers"), [(False, 4), (True, 1)])
def test_more_workers_hold_the_same_copy_as_the_loaders_own_would(persistent, workers):
    plain, seen = relabelled(num_workers=1, persistent_workers=persistent)
    assert seen.module.values == plain.module.values
    assert (max(seen.module.workers[:12]), seen.module.workers[13]) == (1, workers)


@pytest.mark.parametrize("how", ["allow", "callbacks"])
def test_workers_can_be_asked_for(how):
    _, seen = both(shuffled(), *[DataPreloading()] * (how == "callbacks"), allow=["workers"] * (how == "allow"))
    assert seen.module.workers[-2] == 4


def queue_of(rows):
    queue = multiprocessing.SimpleQueue()
    for row in rows:
        queue.put(row)
    return queue


@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_a_validation_stream_that_one_worker_reads_from_a_queue(limit):
    queue = queue_of([*range(64), None])

    class Stream(IterableDataset):
        def __iter__(self):
            while not queue.empty() and (row := queue.get()) is not None:
                yield row, torch.zeros(())

    validation = partial(DataLoader, Stream(), 4, num_workers=1)
    seen = read(shuffled(), validation=validation, strategy=EfficientStrategy(memory_limit=limit), max_epochs=1)
    assert [row for rows, _ in seen.module.validated for row in rows] == [*range(64)]


class Global:
    """What no attribute of a dataset leads to."""

    queue = None
    calls = 0


def from_a_queue():
    Global.queue = queue_of(range(96))
    return shuffled(lambda _: -1 if Global.queue.empty() else Global.queue.get(), num_workers=1)()


def counted(_):
    Global.calls += 1
    return Global.calls


def with_own_generator():
    generator = np.random.default_rng(0)
    return shuffled(lambda _: generator.random() < 0.02, num_workers=1)()


def with_own_state():
    loaded = []
    return shuffled(lambda index: loaded.append(index) or len(loaded) > 40, num_workers=1)()


def from_shared_memory():
    labels = torch.zeros(48).share_memory_()
    return shuffled(lambda index: labels[index], num_workers=1)()


KEEP_THEIR_WORKERS = {
    "augmentation": ("draws random numbers", shuffled(lambda _: torch.rand(()), num_workers=1)),
    "of one sample": ("draws random numbers", shuffled(lambda index: index != 7 or random.random(), num_workers=1)),
    "own generator": ("draws random numbers", with_own_generator),
    "own state": ("changes the dataset", with_own_state),
    "worker's id": ("which worker", shuffled(lambda _: get_worker_info().id, num_workers=1)),
    "worker count": ("which worker", shuffled(lambda _: get_worker_info().num_workers, num_workers=1)),
    "global counter": ("which worker", shuffled(counted, num_workers=1)),
    "queue": ("uses a queue", from_a_queue),
    "shared memory": ("other processes share", from_shared_memory),
    "out of order": ("in_order=False", shuffled(num_workers=1, in_order=False)),
}


@pytest.mark.parametrize("kind", KEEP_THEIR_WORKERS)
def test_no_workers_are_added_where_they_would_change_a_batch(kind):
    reason, loader = KEEP_THEIR_WORKERS[kind]
    plain, seen = both(loader, allow=())
    assert (seen.module.values, seen.workers) == (plain.module.values, 1)
    assert reason in seen.log


def test_augmentation_that_begins_in_a_later_epoch_gets_the_draws_it_would_have():
    def augment(module):
        if module.current_epoch == 2:
            module.trainer.train_dataloader.dataset.value = lambda _: torch.rand(())

    plain, seen = both(shuffled(num_workers=1), allow=(), module=partial(Reader, on_epoch=augment), max_epochs=3)
    assert seen.module.values == plain.module.values
    assert seen.module.workers[1::12] == [1, 4, 1]


@pytest.mark.parametrize(("allow", "workers"), [((), 0), ("workers", 4)])
def test_a_replayed_plan_asks_for_workers_only_if_they_were_allowed(allow, workers, tmp_path):
    logger = CSVLogger(tmp_path, name="", version="")
    read(shuffled(), strategy=EfficientStrategy(allow=allow), logger=logger, max_epochs=1)
    callbacks = yaml.safe_load((tmp_path / "plan.yaml").read_text())["trainer"]["callbacks+"]
    (entry,) = (each for each in callbacks if each["class_path"] == "lit_efficient.DataPreloading")
    replayed = read(shuffled(), DataPreloading(**entry.get("init_args", {})), max_epochs=1)
    assert (replayed.workers, replayed.reasons) == (workers, [])
