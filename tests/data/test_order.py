"""Workers that were asked for keep the order, whatever the loader is made of."""

import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, default_collate, get_worker_info

from lit_efficient import BatchScaling, DataPreloading, MicroBatching
from tests.data.loaders import Numbers, Picks, Reader, both, read, shuffled


def two():
    return DataPreloading(num_workers=2)


def noise(_):
    return torch.rand(()) + np.random.rand() + random.random()


def values_of(seen):
    return [value for batch in seen.module.values for value in batch]


class Counting(DataLoader):
    """Has its own constructor, and works on each batch in the main process."""

    def __init__(self):
        super().__init__(Numbers(), 4, shuffle=True)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        for ids, values in super().__iter__():
            yield ids, values + self.passes + torch.rand(())


SERVED = {
    "shuffled": shuffled(),
    "a short last batch": shuffled(size=46),
    "weighted": lambda: DataLoader(Numbers(), 4, sampler=WeightedRandomSampler(torch.arange(48.0), 40)),
    "drawn batch by batch": lambda: DataLoader(Numbers(), batch_sampler=Picks(lambda: random.sample(range(48), 4))),
    "unbatched": lambda: DataLoader([(torch.tensor([i]), torch.ones(1)) for i in range(12)], None, shuffle=True),
    "a lambda that collates": shuffled(collate_fn=lambda samples: default_collate(samples[::-1])),
    "a subclass": Counting,
    "its own generator": lambda: shuffled(generator=torch.Generator().manual_seed(0))(),
    "two loaders, one cycling": lambda: {"main": shuffled(size=24)(), "other": shuffled()()},
}


@pytest.mark.parametrize("kind", SERVED)
def test_workers_change_nothing(kind, accelerator):
    plain, preloaded = both(SERVED[kind], two(), accelerator=accelerator)
    assert preloaded.workers >= 2
    assert not preloaded.reasons
    assert preloaded.module.values == plain.module.values
    assert torch.equal(preloaded.module.layer.weight, plain.module.layer.weight)


def test_a_pass_that_is_cut_short_leaves_the_shuffles_generator_where_it_would_be():
    _, seen = both(
        lambda: shuffled(size=46, generator=torch.Generator().manual_seed(0))(), two(), limit_train_batches=10
    )
    assert seen.workers == 2


@pytest.mark.parametrize("own", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_draws_are_fresh_and_the_same_whenever_and_however_many_workers_start(own, seconds):
    loader = shuffled(noise, size=47, **own)
    starved, fixed = read(loader, DataPreloading()), read(loader, two())
    seconds.wait = 0
    fed = read(loader, DataPreloading())
    assert starved.workers >= 4 > fixed.workers >= 2 > fed.workers
    assert values_of(starved) == values_of(fixed) == values_of(fed)
    assert len(set(values_of(fed))) == 2 * 47
    assert fed.module.ids == read(shuffled(noise, size=47, **(own or {"num_workers": 1}))).module.ids


class Stream(IterableDataset):
    def __iter__(self):
        return (Numbers()[index] for index in torch.randperm(48).tolist())


class ByItself(DataLoader):
    def __iter__(self):
        return (default_collate([self.dataset[index] for index in keys]) for keys in self.batch_sampler)


def with_function(samples):
    return {"main": default_collate(samples), "function": lambda: None}


def drawn_batch_by_batch(**options):
    return lambda: DataLoader(Numbers(), batch_sampler=Picks(lambda: torch.randint(9, (4,)).tolist()), **options)


REFUSED = {
    "IterableDataset": lambda: DataLoader(Stream(), 4),
    "iterates by itself": lambda: ByItself(Numbers(), 4, shuffle=True),
    "not a DataLoader": lambda: Picks(lambda: (torch.randint(48, (4,)), torch.ones(4))),
    "draws at every batch": drawn_batch_by_batch(),
    "further ahead": drawn_batch_by_batch(num_workers=1),
    "needs a gradient": shuffled(lambda _: torch.ones((), requires_grad=True)),
    "cannot be pickled": shuffled(collate_fn=with_function),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_workers_cannot_serve_is_left_alone_with_the_reason(reason):
    plain, preloaded = both(REFUSED[reason], DataPreloading())
    assert preloaded.module.values == plain.module.values
    assert len(preloaded.reasons) == 1
    assert reason in preloaded.reasons[0]


def test_each_epoch_gets_a_fresh_copy_of_the_dataset():
    def harden(module):
        module.trainer.train_dataloader.dataset.value = partial(np.add, module.current_epoch)

    plain, preloaded = both(shuffled(), two(), module=partial(Reader, on_epoch=harden), max_epochs=3)
    assert preloaded.module.values == plain.module.values
    assert preloaded.module.workers[-2] == 2


def test_added_workers_are_set_up_by_the_loaders_own_function():
    def set_up(worker):
        get_worker_info().dataset.value = lambda _: -1

    assert read(shuffled(worker_init_fn=set_up), two(), max_epochs=1).module.values[1:] == [[-1] * 4] * 11


def test_workers_do_not_share_a_position_in_an_open_file(tmp_path):
    (tmp_path / "values").write_bytes(bytes(range(48)))

    def value(index):
        file.seek(index)
        time.sleep(0.001)
        return file.read(1)[0]

    with (tmp_path / "values").open("rb", buffering=0) as file:
        seen = read(shuffled(value), two(), max_epochs=1)
    assert seen.module.values == seen.module.ids
    assert seen.module.workers[-2] == 2


@pytest.mark.parametrize(
    "options", [{"limit_train_batches": 7}, {"reload_dataloaders_every_n_epochs": 1}, {"num_sanity_val_steps": 2}]
)
def test_with_validation_in_mid_epoch(options):
    noisy = shuffled(lambda _: random.random())
    plain, preloaded = both(noisy, two(), validation=noisy, val_check_interval=6, max_epochs=2, **options)
    assert [ids for ids, _ in preloaded.module.validated] == [ids for ids, _ in plain.module.validated]
    assert max(workers for _, workers in preloaded.module.validated) == 4


@pytest.mark.parametrize("step", [5, 12])
def test_after_a_resume(step, tmp_path):
    noisy = shuffled(lambda _: random.random())
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=step)
    read(noisy, two(), saver, max_steps=step, enable_checkpointing=True)
    _, preloaded = both(noisy, two(), ckpt_path=tmp_path / "saved.ckpt")
    assert preloaded.workers == 2


@pytest.mark.parametrize("other", [partial(MicroBatching, size=2), partial(BatchScaling, max_size=6)])
def test_beside_the_techniques_that_read_the_loader(other):
    plain, preloaded = (read(shuffled(), other(), *more, validation=shuffled()) for more in ([], [two()]))
    assert torch.equal(preloaded.module.layer.weight, plain.module.layer.weight)
    assert preloaded.workers == 2
