"""A mixture with the other techniques, on two ranks, and in checkpoints."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule

from lit_efficient import ActivationCheckpointing, Compile, EfficientMixin, LeanOptimizer, MixtureOfExperts
from lit_efficient.core.errors import SettingsError
from tests.model.experts.under_ddp import build
from tests.support.models import GPT, encoded, gpt, text_batches, token_loss, transformer
from tests.support.training import Task, assert_same_gradients, error, fit, loader_of, make_trainer

ADAMW = partial(torch.optim.AdamW, lr=0.01)


class Dense(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = GPT()

    def training_step(self, batch):
        return token_loss(self, batch)

    def validation_step(self, batch):
        self.log("loss", token_loss(self, batch))

    def configure_optimizers(self):
        return ADAMW(self.parameters())


class Mixed(EfficientMixin, Dense):
    pass


@pytest.fixture
def trained(tmp_path):
    trainer, module = make_trainer(MixtureOfExperts(experts=4, top_k=3)), Dense()
    trainer.fit(module, loader_of(text_batches(3)))
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    trainer.save_checkpoint(tmp_path / "all.ckpt")
    return module


@pytest.mark.parametrize("way", ["selective", "full", "own", "reentrant", "compiled"])
def test_recomputing_and_compiling_change_no_gradient_and_no_load(way, accelerator):
    module, batches = transformer("llama"), [encoded(seed=seed) for seed in range(2)]
    plain = fit(module, batches, MixtureOfExperts(aux_weight=1.0), accelerator=accelerator)
    callbacks = [ActivationCheckpointing(policy=way)] if way in ("selective", "full") else []
    if way == "compiled":
        callbacks = [Compile(backend="eager"), ActivationCheckpointing()]
    elif not callbacks:
        module.net.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    record = fit(module, batches, MixtureOfExperts(aux_weight=1.0), *callbacks, accelerator=accelerator)
    assert_same_gradients(record, plain)
    assert record.logged[1] == pytest.approx(plain.logged[1])
    assert not record.no_effect


def test_under_the_strategy_padding_is_packed_and_the_gradient_is_the_whole_batchs(caplog):
    module, batches = gpt(), text_batches(3)
    record = fit(module, batches, MixtureOfExperts(aux_weight=0), strategy="efficient")
    assert_same_gradients(record, fit(module, batches, MixtureOfExperts(aux_weight=0)))
    assert "positions computed" in caplog.text


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
def test_routing_is_checked_without_another_call_of_the_step(strategy, caplog):
    calls = []

    def step(task, batch):
        calls.append(None)
        return task.net(**batch).loss

    fit(Task(transformer("llama").net, step), [encoded()] * 2, MixtureOfExperts(), strategy=strategy)
    assert len(calls) == 2
    assert "equal experts give the dense outputs" in caplog.text
    assert "not checked" not in caplog.text


def test_an_optimizer_that_was_made_before_trains_the_experts():
    module, batches = gpt(optimizer=ADAMW), text_batches()
    expected = fit(module, batches, MixtureOfExperts(), LeanOptimizer(name="adafactor"))
    early = module.configure_optimizers()
    module.configure_optimizers = lambda: early
    make_trainer(MixtureOfExperts(), LeanOptimizer(name="adafactor")).fit(module, loader_of(batches))
    assert all(map(torch.equal, module.parameters(), expected.module.parameters()))


def test_two_ranks(tmp_path, pytestconfig):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, "-m", "tests.model.experts.under_ddp", str(tmp_path)]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=240)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    assert all(map(torch.equal, first, second))
    assert error(first[0], fit(*build(), MixtureOfExperts(aux_weight=0)).weights) < 1e-6


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    module, batches = gpt(optimizer=ADAMW), text_batches()
    fit(module, batches, MixtureOfExperts()).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    torch.load(path, weights_only=True)
    resumed = fit(module, batches, MixtureOfExperts(), ckpt_path=path, max_epochs=2)
    assert torch.equal(resumed.weights, fit(module, batches, MixtureOfExperts(), max_epochs=2).weights)


def test_the_mixin_and_the_callback_load_it(trained, tmp_path):
    batches, path = loader_of(text_batches(1)), tmp_path / "weights.ckpt"
    expected = make_trainer().validate(trained, batches, verbose=False)
    for module in (Mixed.load_from_checkpoint(path), copy.deepcopy(trained), pickle.loads(pickle.dumps(trained))):
        assert make_trainer().validate(module, batches, verbose=False) == expected
    trainer = make_trainer(MixtureOfExperts(experts=4, top_k=3))
    assert trainer.validate(Dense(), batches, ckpt_path=path, verbose=False) == expected


def test_a_second_fit_goes_on_with_the_same_experts(trained):
    before = dict(trained.named_parameters())
    make_trainer(MixtureOfExperts(experts=4, top_k=3)).fit(trained, loader_of(text_batches()))
    assert all(before[name] is weight for name, weight in trained.named_parameters())


def test_other_settings_than_the_checkpoints_are_refused(trained, tmp_path):
    batches, path = loader_of(text_batches()), tmp_path / "all.ckpt"
    with pytest.raises(SettingsError, match="`experts: 4` and `top_k: 3`"):
        make_trainer(MixtureOfExperts(experts=4)).fit(Dense(), batches, ckpt_path=path)
    with pytest.raises(SettingsError, match="list `MixtureOfExperts` again"):
        make_trainer().fit(Mixed(), batches, ckpt_path=path)


def test_a_newer_format_is_refused(trained):
    state = {key: value + 1 if key.endswith("_extra_state") else value for key, value in trained.state_dict().items()}
    with pytest.raises(SettingsError, match="Upgrade"):
        Mixed().load_state_dict(state)


def test_a_dense_checkpoint_goes_on_as_a_mixture(tmp_path):
    module, batches = gpt(optimizer=ADAMW), text_batches()
    fit(module, batches).trainer.save_checkpoint(path := tmp_path / "dense.ckpt")
    dense = fit(module, batches, ckpt_path=path, max_epochs=2)
    record = fit(module, batches, MixtureOfExperts(), ckpt_path=path, max_epochs=2)
    torch.testing.assert_close(record.outputs[0], dense.outputs[0])
    assert record.trainer.global_step == 4
    assert "the optimizer's state starts anew" in record.warned
