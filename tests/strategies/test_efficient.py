"""``strategy: efficient``, and what a run leaves behind."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner

from lit_efficient import ChunkedLoss, EfficientStrategy, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.batching.test_callbacks import Manual
from tests.support.models import class_loss, gpt, mlp, table_batches, text_batch, text_batches, token_loss
from tests.support.positions import Positions
from tests.support.training import Task, assert_same_gradients, error, fit, loader_of, make_trainer

RAGGED = [text_batch([120] + [4, 6] * 10, seed) for seed in range(2)]


class Complete(Task):
    def validation_step(self, batch, batch_idx):
        self.log("val", self.step(self, batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])


def complete():
    return Complete(gpt().net, token_loss, torch.optim.AdamW)


def test_one_line_applies_everything_and_says_so(caplog, accelerator):
    module = gpt()
    record = fit(module, RAGGED, positions := Positions(), strategy="efficient", accelerator=accelerator)
    assert_same_gradients(record, fit(module, RAGGED))
    assert record.trainer.strategy.root_device.type == accelerator
    assert (positions.calls, positions.most("blocks")) == (1, 220)
    [table] = [each.message for each in caplog.records if "outcome" in each.message]
    for part in ("ChunkedLoss", "SGD", "fused", "gradient error", "one packed row"):
        assert part in table


def test_the_accelerator_is_the_one_that_auto_picks():
    trainers = [Trainer(strategy=strategy, devices=1, logger=False) for strategy in ("efficient", "auto")]
    assert trainers[0].strategy.root_device == trainers[1].strategy.root_device


def test_defaults_with_nothing_to_do_are_in_the_table_but_do_not_warn(caplog):
    module = mlp(middle=torch.nn.BatchNorm1d(12))
    record = fit(module, table_batches(), strategy="efficient")
    assert_same_gradients(record, fit(module, table_batches()))
    assert not record.messages
    assert "no repeated blocks" in caplog.text


def test_manual_optimization_is_packed_too(caplog):
    module = Manual(gpt().net, token_loss)
    assert_same_gradients(fit(module, RAGGED, strategy="efficient"), fit(module, RAGGED))
    assert "one packed row" in caplog.text


def test_a_listed_callback_wins_over_the_default():
    class Mine(MicroBatching):
        pass

    record = fit(gpt(), text_batches(), Mine(size=1), strategy="efficient")
    assert len(record.micro_batches[0]) == 8
    assert sum(isinstance(callback, MicroBatching) for callback in record.trainer.callbacks) == 1


def test_of_a_technique_listed_twice_the_last_is_used(caplog):
    assert len(fit(gpt(), text_batches(), MicroBatching(size=4), MicroBatching(size=1)).micro_batches[0]) == 8
    assert "listed more than once" in caplog.text


def test_exclude(caplog):
    fit(gpt(), RAGGED, strategy=EfficientStrategy(exclude=["sequencepacking", "MicroBatching"]))
    assert "SequencePacking" not in caplog.text
    with pytest.raises(SettingsError, match="Did you mean 'ChunkedLoss'"):
        EfficientStrategy(exclude=["ChunkLoss"])


@pytest.mark.parametrize("options", [{"devices": 2}, {"num_nodes": 2}])
def test_on_more_than_one_device_it_is_ddp(options):
    assert isinstance(Trainer(strategy="efficient", accelerator="cpu", **options).strategy, DDPStrategy)


def attributes(module):
    return {name: set(vars(layer)) for name, layer in module.named_modules()}


def test_after_fit_the_module_is_plain_and_fit_for_everything(tmp_path):
    module, plain = complete(), fit(complete(), RAGGED).module
    others = [ModelCheckpoint(tmp_path), EarlyStopping("val"), LearningRateMonitor(), EMAWeightAveraging()]
    trainer = make_trainer(*others, strategy="efficient", enable_checkpointing=True)
    trainer.fit(module, loader_of(RAGGED), loader_of(RAGGED))
    assert attributes(module) == attributes(plain)
    assert not {"training_step", "backward", "setup"} & set(vars(trainer.strategy))
    assert isinstance(trainer.callbacks[-1], ModelCheckpoint)

    stock = make_trainer()
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        expected = stock.validate(each, loader_of(RAGGED), verbose=False)[0]
        assert trainer.validate(each, loader_of(RAGGED), verbose=False)[0] == pytest.approx(expected)
        assert trainer.test(each, loader_of(RAGGED), verbose=False)[0] == pytest.approx(expected)
        assert trainer.predict(each, loader_of(RAGGED))[0].shape == (21, 120, 97)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader_of(RAGGED), loader_of(RAGGED))
    assert trainer.global_step == 4


def test_a_checkpoint_loads_without_the_library(tmp_path):
    fit(complete(), RAGGED, strategy="efficient").trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=True); assert 'lit_efficient' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    complete().load_state_dict(torch.load(path, weights_only=True)["state_dict"], strict=True)


@pytest.mark.parametrize(("before", "after"), [(1, 4), (None, 2), (2, None)])
def test_resume_with_another_micro_batch_size_or_without_the_library(before, after, tmp_path):
    def run(size, **options):
        if size is None:
            return fit(module, text_batches(), **options)
        return fit(module, text_batches(), MicroBatching(size=size), strategy="efficient", **options)

    module = gpt(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))
    run(before).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = run(after, max_epochs=3, ckpt_path=path)
    assert resumed.trainer.global_step == 6
    assert error(resumed.weights, run(None, max_epochs=3).weights) < 1e-6


def test_a_failed_run_detaches():
    def fails(task, batch):
        if task.global_step:
            raise KeyError("the user's own")
        return token_loss(task, batch)

    module, trainer = gpt(fails), make_trainer(strategy="efficient")
    with pytest.raises(KeyError, match="the user's own"):
        trainer.fit(module, loader_of(RAGGED))
    assert attributes(module) == attributes(fit(gpt(), RAGGED).module)
    assert "training_step" not in vars(trainer.strategy)


def test_callbacks_carry_nothing_over_to_another_model():
    callbacks = [MicroBatching(size=3), ChunkedLoss()]
    for module, batches in (
        (gpt(), text_batches()),
        (mlp(lambda t, b: class_loss(t, b, reduction="sum")), table_batches()),
    ):
        assert_same_gradients(fit(module, batches, *callbacks), fit(module, batches))


def test_lightnings_learning_rate_finder(tmp_path):
    module = gpt(lr=0.1)
    trainer = make_trainer(strategy="efficient", default_root_dir=tmp_path, max_epochs=2)
    assert (
        len(Tuner(trainer).lr_find(module, loader_of(RAGGED), num_training=4, update_attr=False).results["loss"]) == 4
    )
    trainer.fit(module, loader_of(RAGGED))
    assert trainer.global_step == 4
