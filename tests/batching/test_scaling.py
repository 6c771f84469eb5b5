"""``BatchScaling``."""

import gc
import itertools
import weakref

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset

from lit_efficient import BatchScaling, MemoryLimitError, MicroBatching
from lit_efficient.core import timer
from lit_efficient.core.errors import SettingsError
from tests.support.memory import MIB, At, Tight, peak_of_fit
from tests.support.models import class_loss, mlp, table_batch, table_batches
from tests.support.same_run import wide
from tests.support.training import Notes, Task, fit, make_trainer


def loader(rows=1000, batch_size=2, **options):
    return DataLoader(TensorDataset(*table_batch(rows)), batch_size, **options)


def size_of(record):
    return record.trainer.train_dataloader.batch_sampler.batch_size


class Stream(IterableDataset):
    """Can be read only once."""

    def __init__(self, length=None):
        self.rows = ((torch.full((6,), float(row)), row % 4) for row in itertools.islice(itertools.count(), length))

    def __iter__(self):
        return self.rows


class Scheduled(Task):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.count_steps(self))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        return loader(shuffle=True)


def scheduled(step, middle=None, count_steps=lambda task: task.trainer.estimated_stepping_batches):
    return Scheduled(mlp(middle=middle).net, step, count_steps=count_steps)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_it_keeps_a_margin_below_a_size_that_ran(where, accelerator):
    tight = Tight(class_loss, 100, where)

    tried = []
    tighten = At({0: lambda: (tried.extend(tight.seen), setattr(tight, "most", 95))})
    record = fit(mlp(tight), loader(), BatchScaling(), tighten, accelerator=accelerator)
    assert size_of(record) == 88
    assert 88 in tried
    assert sum(len(micro_batches[0][0]) for micro_batches in record.micro_batches) == 1000


@pytest.mark.parametrize(("rows", "max_size", "expected"), [(50, None, 50), (1000, 8, 8), (1000, 100, 100), (1, 9, 1)])
def test_it_stops_at_the_dataset_and_at_max_size(rows, max_size, expected):
    tight = Tight(class_loss, 10**9)
    assert size_of(fit(mlp(tight), loader(rows), BatchScaling(max_size=max_size))) == expected == max(tight.seen)


def test_an_endless_stream_stops_at_a_stated_cap_and_loses_no_sample(caplog):
    record = fit(mlp(), DataLoader(Stream(), 2), BatchScaling(), max_steps=2)
    assert "8192 rows, was 2: the cap for a stream" in caplog.text
    assert torch.cat([micro_batches[0][0][:, 0] for micro_batches in record.micro_batches]).tolist() == list(
        range(2 * 8192)
    )


@pytest.mark.parametrize(("options", "size"), [({"val_check_interval": 10}, 100), ({"limit_train_batches": 0.25}, 250)])
def test_settings_that_count_batches_stay_valid(options, size):
    assert size_of(fit(mlp(), loader(), BatchScaling(), **options)) == size


class Rows(IterableDataset):
    def __iter__(self):
        return zip(*table_batch(20), strict=True)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_short_stream_read_by_a_worker(drop_last):
    record = fit(mlp(), DataLoader(Rows(), 2, num_workers=1, drop_last=drop_last), BatchScaling())
    assert size_of(record) == len(record.micro_batches[0][0][0]) == 16


def test_a_short_stream_bounds_the_size():
    record = fit(mlp(), DataLoader(Stream(50), 2, drop_last=True), BatchScaling())
    assert [micro_batches[0][0][:, 0].tolist() for micro_batches in record.micro_batches] == [list(range(50))]


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
def test_the_run_equals_one_given_that_batch_bit_for_bit(strategy):
    module = scheduled(Tight(class_loss, 100), nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.3)))
    scaled = fit(module, loader(968, shuffle=True), BatchScaling(), max_epochs=2, strategy=strategy)
    by_hand = fit(module, loader(968, size_of(scaled), shuffle=True), max_epochs=2, strategy=strategy)
    assert scaled.trainer.lr_scheduler_configs[0].scheduler.total_steps == scaled.trainer.global_step == 22
    assert all(map(torch.equal, scaled.module.state_dict().values(), by_hand.module.state_dict().values()))


def test_a_schedule_counted_from_the_modules_own_loader():
    module, trainer = (
        scheduled(class_loss, count_steps=lambda task: len(task.train_dataloader())),
        make_trainer(BatchScaling(max_size=100)),
    )
    trainer.fit(module)
    assert trainer.lr_scheduler_configs[0].scheduler.total_steps == trainer.global_step == 10
    assert module.train_dataloader().batch_size == 2


def test_reloaded_loaders_keep_the_size_and_validation_keeps_its_own():
    class Validated(Scheduled):
        def validation_step(self, batch, batch_idx):
            self.validated.append(len(batch[0]))

        def val_dataloader(self):
            return loader(40)

    module = Validated(mlp().net, class_loss, count_steps=lambda task: 100, validated=[])
    trainer = make_trainer(BatchScaling(max_size=100), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    trainer.fit(module)
    assert trainer.global_step == 30
    assert module.validated == [2] * 60


def test_subclasses_batch_samplers_and_workers():
    class Own(DataLoader):
        def __init__(self, rows):
            data = TensorDataset(*table_batch(rows))
            super().__init__(data, batch_sampler=BatchSampler(RandomSampler(data), 2, drop_last=True), num_workers=1)

    original = Own(100)
    record = fit(mlp(), original, BatchScaling(max_size=8))
    assert (type(record.trainer.train_dataloader), record.trainer.global_step) == (Own, 12)
    assert original.batch_sampler.batch_size == 2


def test_fastest_stops_where_speed_stops_rising(monkeypatch):
    tight = Tight(class_loss, 10**9)

    def seconds(work, device):
        calls = len(tight.seen)
        work()
        return max(32.0, tight.seen[-1]) * (len(tight.seen) - calls)

    monkeypatch.setattr(timer, "seconds", seconds)
    assert size_of(fit(mlp(tight), loader(10_000), BatchScaling(goal="fastest"))) == 32
    assert max(tight.seen) <= 128


def test_fastest_with_the_real_clock_returns_a_size_that_ran():
    tight = Tight(class_loss, 100)
    assert 2 <= size_of(fit(mlp(tight), loader(), BatchScaling(goal="fastest"))) <= 90


def test_the_limit_holds_in_the_search_too():
    assert 6 * MIB < peak_of_fit(wide(depth=8), loader(1000), BatchScaling(memory_limit="8MiB")) <= 8 * MIB


def test_it_shrinks_a_batch_that_does_not_fit_and_gives_up_below_one_row():
    assert size_of(fit(mlp(Tight(class_loss, 20)), loader(100, 64), BatchScaling())) == 16
    with pytest.raises(MemoryLimitError, match="a batch of 1 ran out of memory"):
        fit(mlp(Tight(class_loss, 0)), loader(), BatchScaling())


def test_other_errors_surface():
    module = mlp(Tight(class_loss, 20, error=lambda: RuntimeError("shapes cannot be multiplied")))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(module, loader(), BatchScaling())


def test_trial_optimizers_and_activations_are_dead_when_training_starts():
    made = Notes()

    def optimizer(parameters):
        made.append(weakref.ref(built := torch.optim.Adam(parameters)))
        return built

    def step(task, batch):
        made.append(weakref.ref(hidden := task.net(batch[0])))
        return nn.functional.cross_entropy(hidden, batch[1])

    class Looks(Callback):
        def on_train_start(self, trainer, module):
            self.alive = [each() for each in made if each() is not None]
            assert all(weight.grad is None for weight in module.parameters())

    gc.disable()
    try:
        record = fit(
            mlp(Tight(step, 100), optimizer=optimizer), loader(), BatchScaling(), looks := Looks(), strategy="efficient"
        )
    finally:
        gc.enable()
    assert looks.alive == record.trainer.optimizers


def test_a_resumed_run_keeps_the_batch_and_the_step_total(tmp_path):
    tight, path = Tight(class_loss, 100), tmp_path / "saved.ckpt"
    module = scheduled(tight)

    class Stops(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True

    fit(module, loader(), BatchScaling(), Stops(), max_epochs=3).trainer.save_checkpoint(path)
    tight.most = 500
    resumed = fit(module, loader(), BatchScaling(), ckpt_path=path, max_epochs=3)
    assert (size_of(resumed), resumed.trainer.global_step) == (88, 36)


def test_a_checkpoint_trained_without_it_keeps_its_batch(tmp_path):
    fit(mlp(), loader(20)).trainer.save_checkpoint(tmp_path / "plain.ckpt")
    resumed = fit(mlp(), loader(20), BatchScaling(), ckpt_path=tmp_path / "plain.ckpt", max_epochs=2)
    assert resumed.trainer.global_step == 20
    assert "trained without it" in resumed.no_effect[0]


def test_loaders_that_cannot_be_resized_warn():
    record = fit(mlp(), table_batches(3), BatchScaling())
    assert record.trainer.global_step == 3
    assert "not one DataLoader with a `batch_size`" in record.no_effect[0]


def test_with_micro_batching_a_later_shortage_is_survived():
    tight = Tight(class_loss, 100)
    record = fit(mlp(tight), loader(), MicroBatching(), BatchScaling(), At({2: lambda: setattr(tight, "most", 50)}))
    assert (size_of(record), record.trainer.global_step) == (88, 12)


@pytest.mark.parametrize("settings", [{"goal": "biggest"}, {"max_size": 0}, {"max_size": 2.5}])
def test_bad_settings(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        BatchScaling(**settings)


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


def test_a_dataset_that_pops_its_rows_loses_none():
    class Pops(Dataset):
        def __init__(self):
            self.rows = list(zip(*table_batch(8), strict=True))

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.rows.pop()

    assert fit(mlp(), DataLoader(Pops(), 2), BatchScaling(max_size=4)).trainer.global_step == 2


@pytest.mark.parametrize("own_generator", [False, True])
def test_the_search_leaves_the_order_of_the_rows(own_generator):
    def order(size, *callbacks):
        generator = torch.Generator().manual_seed(1) if own_generator else None
        record = fit(module, DataLoader(data, size, shuffle=True, generator=generator), *callbacks)
        return [batch[0].tolist() for (batch,) in record.micro_batches]

    module, data = mlp(), TensorDataset(*table_batch(20))
    assert order(2, BatchScaling(max_size=4)) == order(4)
