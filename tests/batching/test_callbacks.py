"""Settings, refusals, and what the callbacks cost and leave behind."""

from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.overrides import TorchFunctionMode

from lit_efficient import AveragedAccumulation, ChunkedLoss, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.support.models import class_loss, gpt, mlp, table_batches, text_batches, token_loss
from tests.support.training import Task, fit, loader_of, make_trainer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 0}, "`size` must be a whole number of at least 1, or 'auto', not 0"),
        ({"size": True}, "not True"),
        ({"size": 2.5}, "not 2.5"),
        ({"size": "large"}, "not 'large'"),
        ({"max_tokens": -1}, "`max_tokens` must be"),
        ({"weight_by": "token"}, "Did you mean 'tokens'"),
        ({"trim_padding": "no"}, "must be true or false"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(SettingsError, match=message):
        MicroBatching(**settings)


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.step(self, batch))
        self.optimizers().step()


class Fetches(Task):
    def training_step(self, dataloader_iter):
        return class_loss(self, next(dataloader_iter)[0])


@pytest.mark.parametrize("callback", [partial(MicroBatching, size=2), AveragedAccumulation])
@pytest.mark.parametrize(("kind", "message"), [(Manual, "manual optimization"), (Fetches, "dataloader_iter")])
def test_modules_with_their_own_loop_are_refused(callback, kind, message):
    with pytest.raises(SettingsError, match=message):
        make_trainer(callback()).fit(kind(mlp().net, class_loss), loader_of(table_batches()))


@pytest.mark.parametrize("callback", [MicroBatching, AveragedAccumulation, ChunkedLoss])
def test_a_strategy_that_cannot_be_served_is_refused(callback):
    trainer = make_trainer(strategy=ModelParallelStrategy())
    trainer.callbacks.append(technique := callback())
    with pytest.raises(SettingsError, match="cannot work under ModelParallelStrategy"):
        technique.setup(trainer, mlp(), "fit")


def test_transfer_and_its_hooks_run_once_on_the_whole_batch():
    seen = []

    class Transfers(Task):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            seen.append(("before", len(batch[0])))
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            seen.append(("transfer", len(batch[0])))
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.append(("after", len(batch[0])))
            return batch

    record = fit(Transfers(mlp().net, class_loss), table_batches(), MicroBatching(size=2))
    assert seen == [("before", 10), ("transfer", 10), ("after", 10)] * 2
    assert record.trainer.global_step == 2


def test_a_training_step_without_batch_idx():
    class Short(Task):
        def training_step(self, batch):
            return class_loss(self, batch)

    trainer = make_trainer(MicroBatching(size=2))
    trainer.fit(Short(mlp().net, None), loader_of(table_batches()))
    assert trainer.global_step == 2


def test_a_size_that_changes_nothing_warns():
    assert "within `size`" in fit(mlp(), table_batches(), MicroBatching(size=64)).no_effect[0]


def test_a_dict_without_a_loss_is_lightnings_error():
    with pytest.raises(Exception, match="'loss'"):
        fit(mlp(lambda task, batch: {"cost": class_loss(task, batch)}), table_batches(), MicroBatching(size=2))


class CountsReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for an accelerator."""

    NAMES = frozenset({"item", "tolist", "cpu", "nonzero", "__float__", "__int__", "__index__"})

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **(kwargs or {}))


def logged_loss(task, batch):
    task.log("loss", loss := token_loss(task, batch), logger=False)
    return loss


def reads_per_step(count_reads, callbacks, **options):
    """How often each step reads from the device."""
    counts = []

    class Counted(Task):
        def optimizer_step(self, *args):
            counts.append(count_reads(lambda: super(Counted, self).optimizer_step(*args)))

    fit(Counted(gpt().net, logged_loss), text_batches(4), *callbacks, **options)
    return counts


@pytest.mark.parametrize("size", [1, 4])
def test_micro_batches_add_no_read_from_the_device(size, monkeypatch):
    def count_reads(work):
        with CountsReads() as reads:
            work()
        return reads.count

    monkeypatch.setattr("lit_efficient.core.devices.is_synchronous", lambda device: False)
    found = reads_per_step(count_reads, [MicroBatching(size=size, trim_padding=False)])
    assert found[2:] == [reads_per_step(count_reads, [])[-1]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 4])
def test_micro_batches_add_no_host_sync_on_cuda(size):
    def count_syncs(work):
        import warnings

        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(each.message) for each in caught)

    plain = reads_per_step(count_syncs, [], accelerator="cuda")[-1]
    callbacks = [MicroBatching(size=size, trim_padding=False)]
    assert reads_per_step(count_syncs, callbacks, accelerator="cuda")[-1] <= plain * (8 // size)
