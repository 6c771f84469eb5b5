"""With ``save="adapters"`` a checkpoint holds what is trained, and loads only onto the same frozen weights."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn

from lit_efficient import EfficientMixin, LoRA, MixtureOfExperts
from lit_efficient.core.errors import SettingsError
from tests.support.adapters import Served, assert_same_bits, build, outputs
from tests.support.training import error, fit, loader_of, make_trainer


def small(**settings):
    return LoRA(save="adapters", **settings)


def saved(record, folder, **options):
    record.trainer.save_checkpoint(folder / "a.ckpt", **options)
    return folder / "a.ckpt"


def predicted(module, batches, path, lora, **options):
    return make_trainer(lora, **options).predict(copy.deepcopy(module), loader_of(batches), ckpt_path=path)[0].float()


@pytest.mark.parametrize("weights_only", [False, True])
def test_it_holds_no_frozen_weight(weights_only, tmp_path):
    module, batches = build("llama", count=1)
    path = saved(fit(module, batches, small(also_train="model.norm")), tmp_path, weights_only=weights_only)
    file = torch.load(path, weights_only=True)
    assert [key for key, each in file["state_dict"].items() if torch.is_tensor(each)] == ["net.model.norm.weight"]
    parts = {key for layer in file["lit_efficient_lora"]["layers"].values() for key in layer}
    assert parts == {"lora_A.weight", "lora_B.weight"}


@pytest.mark.parametrize(
    ("name", "settings", "precision", "other"),
    [
        ("llama", {}, "32-true", None),
        ("gpt", {"quantize": "nf4", "also_train": "norm1"}, "bf16-true", None),
        ("gpt", {"quantize": "int8", "targets": "linear1"}, "32-true", lambda: EMAWeightAveraging(decay=0.5)),
        ("convolutional", {"targets": ["Conv2d", "Linear"]}, "32-true", EMAWeightAveraging),
        ("gpt", {}, "32-true", lambda: MixtureOfExperts(experts=2, aux_weight=0)),
    ],
    ids=["plain", "nf4 in bf16", "averaged int8", "averaged BatchNorm", "frozen experts"],
)
def test_a_resumed_run_equals_an_unbroken_one(name, settings, precision, other, accelerator, tmp_path):
    module, batches = build(name, count=2)

    def train(*callbacks, **options):
        callbacks = [small(**settings), *callbacks, *([other()] if other else [])]
        return fit(module, batches, *callbacks, precision=precision, accelerator=accelerator, **options)

    train(saver := ModelCheckpoint(tmp_path), enable_checkpointing=True)
    resumed, unbroken = train(max_epochs=2, ckpt_path=saver.best_model_path, seed=1), train(max_epochs=2)
    exactly = {"rtol": 0, "atol": 0} if accelerator == "cpu" else {}
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), **exactly)


def test_a_frozen_weight_that_the_run_changes_is_stored(tmp_path):
    module, batches = build("gpt", count=2)

    def step(task, batch):
        task.net.head.weight.data.mul_(0.9)
        return module.step(task, batch)

    changing = Served(module.net, step, module.make_optimizer)
    record = fit(changing, batches, small())
    assert_same_bits(fit(changing, batches, small(), ckpt_path=saved(record, tmp_path)).module, record.module)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_it_evaluates_in_any_precision_and_under_either_setting(quantize, accelerator, tmp_path):
    module, batches = build("llama", count=2)
    record = fit(module, batches, small(quantize=quantize), accelerator=accelerator)
    path, expected = saved(record, tmp_path), outputs(record.module, batches[0])
    assert error(predicted(module, batches, path, LoRA(quantize=quantize)), expected) < 1e-5
    for cast, precision in ((nn.Module.bfloat16, "bf16-true"), (nn.Module.half, "16-true")):
        found = predicted(cast(copy.deepcopy(module)), batches, path, small(quantize=quantize), precision=precision)
        assert error(found, expected) < 0.1
    for method in (record.trainer.validate, record.trainer.test):  # on the module that has the adapters already
        assert method(record.module, loader_of(batches), ckpt_path=path, verbose=False)[0]["loss"] > 0


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_another_base_is_refused(quantize, tmp_path):
    module, batches = build("mlp")
    record = fit(module, batches, small(quantize=quantize))
    path = saved(record, tmp_path)
    module.load_state_dict(record.module.state_dict())
    with pytest.raises(SettingsError, match=r"not the base .*: its net.0.\w+ has other values. Build the module"):
        fit(module, batches, small(quantize=quantize), ckpt_path=path)
    with pytest.raises(SettingsError, match=r"it has no net\.0\."):
        fit(*build("gpt"), small(quantize=quantize), ckpt_path=path)


def test_no_load_gives_an_untrained_model(tmp_path):
    class Mixed(EfficientMixin, Served):
        pass

    module, batches = build("mlp")
    record = fit(module, batches, small())
    path = saved(record, tmp_path)
    state = torch.load(path, weights_only=True)["state_dict"]
    with pytest.raises(RuntimeError, match="holds no frozen weights"):
        make_trainer().predict(module, loader_of(batches), ckpt_path=path)
    with pytest.raises(RuntimeError, match="holds no frozen weights"):
        record.module.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"expected torch\.Tensor"):
        module.net.load_state_dict({key.removeprefix("net."): each for key, each in state.items()}, strict=False)
    with pytest.raises(SettingsError, match="holds no frozen weights"):
        Mixed.load_from_checkpoint(path, strict=False, net=module.net, step=None)


def test_an_unknown_form_is_named():
    with pytest.raises(SettingsError, match="Did you mean 'adapters'"):
        LoRA(save="adapter")
