"""``size="auto"``: the micro-batches that it makes, that finding them leaves no trace, and resuming."""

import weakref

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_efficient import MicroBatching
from lit_efficient.core import aligned_sizes
from lit_efficient.core.errors import SettingsError
from tests.support.memory import At, Tight
from tests.support.models import class_loss, mlp, table_batch, table_batches
from tests.support.same_run import LIMIT, tables, wide
from tests.support.training import Notes, assert_same_gradients, error, fit


def shuffled(rows=192, batch_size=64):
    return DataLoader(TensorDataset(*table_batch(rows)), batch_size, shuffle=True)


def sizes(record, step=-1):
    return [len(micro_batch[0]) for micro_batch in record.micro_batches[step]]


def decaying(parameters):
    optimizer = torch.optim.AdamW(parameters, lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=9)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize(("most", "micro_batches"), [(4, [4] * 16), (14, [8] * 8), (63, [32] * 2)])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_batch_is_kept_and_the_size_is_friendly(most, micro_batches, where):
    tight = Tight(class_loss, 64, where)
    module = mlp(tight)
    plain = fit(module, shuffled())
    tight.most = most
    found = fit(module, shuffled(), MicroBatching())
    assert [sizes(found, step)[-len(micro_batches) :] for step in range(2)] == [micro_batches] * 2
    assert_same_gradients(found, plain)


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
def test_a_tuned_run_equals_one_given_that_size_bit_for_bit(strategy, accelerator):
    module = mlp(Tight(class_loss, 8), nn.Dropout(0.3), optimizer=decaying)
    options = {"max_epochs": 3, "strategy": strategy, "accelerator": accelerator}
    tuned = fit(module, shuffled(), MicroBatching(), LearningRateMonitor(), **options)
    draw = torch.rand(1)
    by_hand = fit(module, shuffled(), MicroBatching(size=sizes(tuned)[0]), LearningRateMonitor(), **options)
    assert torch.equal(tuned.weights, by_hand.weights)
    assert tuned.logged == by_hand.logged
    assert draw == torch.rand(1)


def test_a_batch_that_stays_whole_is_the_plain_run_bit_for_bit():
    module = mlp(middle=nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.3)), optimizer=decaying)
    found, plain = (fit(module, shuffled(), *callbacks, max_epochs=2) for callbacks in ([MicroBatching()], []))
    assert all(map(torch.equal, found.module.state_dict().values(), plain.module.state_dict().values()))


def test_what_trials_made_is_dead_when_training_starts():
    made, alive = Notes(), Notes()

    def step(task, batch):
        alive.append(sum(each() is not None for each in made))
        hidden = task.net(batch[0])
        made.extend(
            weakref.ref(tensor) for tensor in (hidden, *(each.grad for each in task.parameters())) if tensor is not None
        )
        return nn.functional.cross_entropy(hidden, batch[1])

    class Remembers(torch.optim.Adam):
        def step(self, closure):
            super().step(closure)
            made.extend(weakref.ref(state["exp_avg"]) for state in self.state.values())

    record = fit(mlp(Tight(step, 8), optimizer=Remembers), shuffled(64), MicroBatching(size=64, memory_limit="1GiB"))
    assert len(alive) > 12
    assert alive[-len(record.micro_batches[0])] == 0


class TestResume:
    @pytest.fixture
    def saved(self, tmp_path):
        tight = Tight(class_loss, 8)
        module = mlp(tight, optimizer=decaying)
        record = fit(module, table_batches(3, rows=64), MicroBatching(), max_epochs=1)
        record.trainer.save_checkpoint(tmp_path / "saved.ckpt")
        tight.most = 64
        return module, tmp_path / "saved.ckpt"

    def test_a_batch_that_fits_now_is_whole_again(self, saved):
        (module, path), batches = saved, table_batches(3, rows=64)
        resumed = fit(module, batches, MicroBatching(), ckpt_path=path, max_epochs=3)
        assert sizes(resumed) == [64]
        unbroken = fit(module, batches, max_epochs=3)
        assert resumed.trainer.global_step == unbroken.trainer.global_step == 9
        assert error(resumed.weights, unbroken.weights) < 1e-5

    @pytest.mark.parametrize("callbacks", [[], [MicroBatching(size=1)]], ids=["plain", "by hand"])
    def test_any_split_resumes_with_the_same_step_total(self, saved, callbacks):
        module, path = saved
        resumed = fit(module, table_batches(3, rows=64), *callbacks, ckpt_path=path, max_epochs=2)
        assert resumed.trainer.global_step == 6
        assert not [each for each in resumed.warnings if "callback" in str(each.message)]

    def test_a_later_format_is_refused(self, saved):
        module, path = saved
        torch.save(torch.load(path, weights_only=True) | {"lit_efficient": {"version": 99}}, path)
        with pytest.raises(SettingsError, match="Upgrade"):
            fit(module, table_batches(3, rows=64), MicroBatching(), ckpt_path=path, max_epochs=2)

    def test_resuming_within_an_epoch_warns_as_plain_lightning_does(self, tmp_path):
        module, path = mlp(), tmp_path / "midway.ckpt"
        saver = ModelCheckpoint(tmp_path, "midway", every_n_train_steps=6)
        fit(module, shuffled(640), MicroBatching(), saver, enable_checkpointing=True)
        resumed = fit(module, shuffled(640), MicroBatching(), ckpt_path=path)
        assert resumed.trainer.global_step == 10
        assert any("dataloader is not resumable" in str(each.message) for each in resumed.warnings)


def test_a_size_that_stops_fitting_later_does_not_end_the_run():
    tight = Tight(class_loss, 64)
    record = fit(mlp(tight), shuffled(), MicroBatching(), At({1: lambda: setattr(tight, "most", 60)}))
    assert sizes(record) == [32, 32]


@pytest.mark.parametrize(
    ("size", "steps", "expected"),
    [(70, (4,), 64), (100, (4,), 100), (103, (8,), 96), (200, (64, 8), 192), (250, (64, 8), 248), (3, (4,), 2)],
)
def test_friendly_sizes(size, steps, expected):
    assert aligned_sizes.round_down(size, steps) == expected


@pytest.mark.parametrize(
    ("capability", "precision", "expected"),
    [
        ((8, 0), "32-true", (32, 4)),
        ((9, 0), "bf16-mixed", (64, 8)),
        ((9, 0), "transformer-engine", (128, 16)),
        ((7, 5), "16-mixed", (8,)),
    ],
)
def test_multiples_by_card(capability, precision, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert aligned_sizes.multiples(torch.device("cuda"), precision) == expected


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_a_batch_that_plainly_fits_gets_no_trial(limit, accumulate):
    record = fit(mlp(), table_batches(4), MicroBatching(memory_limit=limit), accumulate_grad_batches=accumulate)
    assert record.calls == 4


def test_trials_end_with_the_first_batch():
    calls = [fit(wide(), tables(count), MicroBatching(memory_limit=LIMIT)) for count in (1, 4)]
    assert len({each.calls - sum(map(len, each.micro_batches)) for each in calls}) == 1
