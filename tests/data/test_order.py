"""The module sees the same samples in the same order, whatever the loader is made of."""

import random
import sqlite3
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, default_collate, get_worker_info

from lit_efficient import BatchScaling, DataPreloading, MicroBatching
from lit_efficient.techniques.data import draws
from tests.data.loaders import Numbers, Reader, both, read


def two():
    return DataPreloading(num_workers=2)


def shuffled(value=float, size=48, **options):
    return lambda: DataLoader(Numbers(size, value=value), 4, shuffle=True, **options)


class Counting(DataLoader):
    """Has its own constructor, and works on each batch in the main process."""

    def __init__(self):
        super().__init__(Numbers(), 4, shuffle=True)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        for ids, values in super().__iter__():
            yield ids, values + self.passes + torch.rand(())


class Picks:
    """A batch sampler that draws each batch when it is asked for it."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 12

    def __iter__(self):
        return (self.draw() for _ in range(len(self)))


SERVED = {
    "shuffled": shuffled(),
    "a short last batch": shuffled(size=46),
    "weighted": lambda: DataLoader(Numbers(), 4, sampler=WeightedRandomSampler(torch.arange(48.0), 40)),
    "drawn batch by batch": lambda: DataLoader(Numbers(), batch_sampler=Picks(lambda: random.sample(range(48), 4))),
    "unbatched": lambda: DataLoader([(torch.tensor([i]), torch.ones(1)) for i in range(12)], None, shuffle=True),
    "a lambda that collates": shuffled(collate_fn=lambda samples: default_collate(samples[::-1])),
    "a subclass": Counting,
    "asks for its worker": shuffled(lambda index: index + 100 * (get_worker_info() is not None)),
    "two loaders, one cycling": lambda: {"main": shuffled(size=24)(), "other": shuffled()()},
}


@pytest.mark.parametrize("kind", SERVED)
def test_workers_change_nothing(kind, accelerator):
    plain, preloaded = both(SERVED[kind], two(), accelerator=accelerator)
    assert preloaded.workers >= 2
    assert not preloaded.reasons
    assert preloaded.module.values == plain.module.values
    assert torch.equal(preloaded.module.layer.weight, plain.module.layer.weight)
    assert "other draws" not in preloaded.log


@pytest.mark.parametrize("noise", [lambda: torch.rand(()), lambda: torch.randn(()), np.random.rand, random.random])
def test_augmentations_get_fresh_draws_and_later_epochs_keep_their_order(noise):
    plain, preloaded = both(shuffled(lambda _: noise(), size=47), two())
    assert preloaded.module.workers[-2] == 2
    assert torch.equal(preloaded.generator, plain.generator)
    values = [value for batch in preloaded.module.values for value in batch]
    assert len(set(values)) == len(values)
    assert "random augmentations get other draws" in preloaded.log


def sometimes(index):
    return torch.rand(()) if torch.rand(()) < 0.5 else 0.0


def test_a_varying_number_of_draws_needs_a_shuffle_with_its_own_generator():
    plain, preloaded = both(shuffled(sometimes), two())
    assert preloaded.module.values == plain.module.values
    assert "generator=torch.Generator()" in preloaded.reasons[0]

    _, mended = both(lambda: shuffled(sometimes, generator=torch.Generator().manual_seed(0))(), two())
    _, single_epoch = both(shuffled(sometimes), two(), max_epochs=1)
    assert mended.module.workers[-2] == single_epoch.module.workers[-2] == 2


class OwnGenerator(Numbers):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return index, torch.tensor(self.rng.random(), dtype=torch.float32)


class Stream(IterableDataset):
    def __iter__(self):
        return (Numbers()[index] for index in torch.randperm(48).tolist())


class ByItself(DataLoader):
    def __iter__(self):
        return (default_collate([self.dataset[index] for index in keys]) for keys in self.batch_sampler)


class Database(Numbers):
    def __init__(self):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")


class Progress:
    """State that no attribute of the dataset shows."""

    steps = 0


def count_steps(module):
    Progress.steps = module.global_step


def by_progress():
    Progress.steps = 0
    return shuffled(lambda _: Progress.steps)()


REFUSED = {
    "dataset.rng": lambda: DataLoader(OwnGenerator(), 4, shuffle=True),
    "IterableDataset": lambda: DataLoader(Stream(), 4),
    "iterates by itself": lambda: ByItself(Numbers(), 4, shuffle=True),
    "not a DataLoader": lambda: Picks(lambda: (torch.randint(48, (4,)), torch.ones(4))),
    "depends on the steps": lambda: DataLoader(Numbers(), batch_sampler=Picks(lambda: torch.randint(9, (4,)).tolist())),
    "is a connection": lambda: DataLoader(Database(), 4),
    "more than the index": by_progress,
    "needs a gradient": shuffled(lambda _: torch.ones((), requires_grad=True)),
    "which worker": shuffled(lambda _: get_worker_info().id, num_workers=3),
    "has its own copy": lambda: DataLoader(OwnGenerator(), 4, num_workers=1),
    "further ahead": lambda: DataLoader(Numbers(), batch_sampler=Picks(lambda: [random.randrange(9)]), num_workers=1),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_workers_would_change_is_left_alone_with_the_reason(reason):
    plain, preloaded = both(REFUSED[reason], two(), module=partial(Reader, on_step=count_steps), max_epochs=2)
    assert preloaded.module.values == plain.module.values
    assert len(preloaded.reasons) == 1
    assert reason in preloaded.reasons[0]


@pytest.mark.parametrize("when", ["on_epoch", "on_step"])
def test_a_curriculum_takes_effect_at_once(when):
    def harden(module):
        module.trainer.train_dataloader.dataset.value = partial(np.add, module.global_step // 7)

    def rarely(module):
        if when == "on_epoch" or module.global_step % 7 == 0:
            harden(module)

    plain, preloaded = both(shuffled(), two(), module=partial(Reader, **{when: rarely}))
    assert preloaded.module.values == plain.module.values
    assert preloaded.module.workers[-2] == 2


def test_workers_do_not_share_a_position_in_an_open_file(tmp_path):
    (tmp_path / "values").write_bytes(bytes(range(48)))

    def value(index):
        file.seek(index)
        Numbers(delay=0.001)[0]
        return file.read(1)[0]

    with (tmp_path / "values").open("rb", buffering=0) as file:
        seen = read(shuffled(value), two(), max_epochs=1)
    assert seen.module.values == seen.module.ids
    assert seen.module.workers[-2] == 2


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_with_too_few_workers_gets_more(persistent, accelerator):
    loader = shuffled(lambda _: torch.rand(()), num_workers=1, persistent_workers=persistent)
    plain, preloaded = both(loader, DataPreloading(num_workers=3), accelerator=accelerator)
    assert preloaded.workers >= 3
    assert torch.equal(preloaded.generator, plain.generator)
    values = [value for batch in preloaded.module.values for value in batch]
    assert len(set(values)) == len(values)
    assert "other draws" in preloaded.log


@pytest.mark.parametrize(
    "options", [{"limit_train_batches": 7}, {"reload_dataloaders_every_n_epochs": 1}, {"num_sanity_val_steps": 2}]
)
def test_with_validation_in_mid_epoch(options):
    noisy = shuffled(lambda _: torch.rand(()))
    plain, preloaded = both(noisy, two(), validation=noisy, val_check_interval=6, max_epochs=2, **options)
    assert [ids for ids, _ in preloaded.module.validated] == [ids for ids, _ in plain.module.validated]
    assert max(workers for _, workers in preloaded.module.validated) == 4


@pytest.mark.parametrize("step", [5, 12])
def test_after_a_resume(step, tmp_path):
    noisy = shuffled(lambda _: torch.rand(()))
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=step)
    read(noisy, two(), saver, max_steps=step, enable_checkpointing=True)
    _, preloaded = both(noisy, two(), ckpt_path=tmp_path / "saved.ckpt")
    assert preloaded.workers == 2


@pytest.mark.parametrize("other", [partial(MicroBatching, size=2), partial(BatchScaling, max_size=6)])
def test_beside_the_techniques_that_read_the_loader(other):
    plain, preloaded = (read(shuffled(), other(), *more, validation=shuffled()) for more in ([], [two()]))
    assert torch.equal(preloaded.module.layer.weight, plain.module.layer.weight)
    assert preloaded.workers == 2


@settings(max_examples=25)
@given(before=st.integers(0, 700), floats=st.integers(0, 3000), normals=st.integers(0, 40))
def test_skipping_counted_draws_leaves_the_generators_where_drawing_does(before, floats, normals):
    def start():
        draws.seed_all(before)
        torch.rand(before), np.random.rand(before), [random.random() for _ in range(before)]

    def following():
        return torch.rand(3).tolist(), np.random.rand(3).tolist(), random.random()

    start()
    with draws.counted() as drawn:
        torch.rand(floats), torch.randn(2 * normals), np.random.rand(floats), random.sample(range(99), normals)
    expected = following()
    start()
    draws.skip(drawn)
    assert following() == expected
