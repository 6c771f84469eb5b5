"""Checkpoints load into the plain module, and resume to the bit."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lit_efficient import AutoPrecision, LoRA
from lit_efficient.core.errors import SettingsError
from tests.support.adapters import assert_same_bits, build, outputs
from tests.support.models import class_loss, table_batches
from tests.support.training import Task, error, fit, loader_of, make_trainer

FORMS = [None, "nf4", "int8"]


def saved(record, path):
    record.trainer.save_checkpoint(path / "a.ckpt")
    return path / "a.ckpt"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"quantize": form}) for name in ("llama", "gpt2", "gpt") for form in FORMS),
        ("t5", {"quantize": "nf4", "targets": ["q", "v"]}),
        ("gpt", {"targets": "linear1", "quantize": "nf4", "also_train": "head"}),
        ("bert classifier", {"targets": ["word_embeddings", "query"], "also_train": "classifier"}),
        ("convolutional", {"targets": ["Conv2d", "Linear"]}),
    ],
    ids=str,
)
def test_the_plain_module_loads_it_strictly_and_gives_the_adapted_outputs(name, settings, accelerator, tmp_path):
    plain, batches = build(name)
    record = fit(plain, batches, LoRA(**settings), accelerator=accelerator)
    before, adapted = outputs(plain, batches[0]), outputs(record.module, batches[0])
    plain.load_state_dict(torch.load(saved(record, tmp_path), weights_only=True)["state_dict"], strict=True)
    assert error(outputs(plain, batches[0]), adapted) < 1e-5 < 1e-2 < error(before, adapted)


def test_a_layer_that_is_held_twice_has_one_adapter(tmp_path):
    shared = nn.Linear(6, 6)
    plain = Task(nn.Sequential(shared, nn.Tanh(), shared), class_loss)
    record = fit(plain, batches := table_batches(), LoRA())
    assert record.module.net[0] is record.module.net[2]
    assert_same_bits(fit(plain, batches, LoRA(), ckpt_path=saved(record, tmp_path)).module, record.module)
    plain.load_state_dict(record.module.state_dict())
    assert error(outputs(plain, batches[0]), outputs(record.module, batches[0])) < 1e-5


@pytest.mark.parametrize(("quantize", "precision"), [*((form, "32-true") for form in FORMS), ("nf4", "bf16-true")])
def test_a_resumed_run_equals_an_unbroken_one_whatever_weights_it_starts_with(
    quantize, precision, accelerator, tmp_path
):
    module, batches = build("gpt")
    lora, options = LoRA(quantize=quantize, also_train="norm1"), {"precision": precision, "accelerator": accelerator}
    unbroken = fit(module, batches, lora, max_epochs=2, **options)
    path = saved(fit(module, batches, lora, **options), tmp_path)
    for weight in module.parameters():
        nn.init.normal_(weight)
    resumed = fit(module, batches, lora, max_epochs=2, ckpt_path=path, seed=1, **options)
    if accelerator == "cpu":
        assert_same_bits(resumed.module, unbroken.module)
    assert error(resumed.weights, unbroken.weights) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "targets"), [("llama", None), ("convolutional", ["Conv2d", "Linear"])], ids=str)
def test_a_run_with_tf32_and_large_adapters_resumes(name, targets, tmp_path, request):
    """Its merged weights are checked against a merge on the host."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    module, batches = build(name)

    def run(**options):
        lora = LoRA(targets=targets, alpha=256)
        return fit(module, batches, lora, plugins=AutoPrecision(), accelerator="cuda", **options)

    first = run()
    assert_same_bits(run(ckpt_path=saved(first, tmp_path)).module, first.module)


@pytest.mark.parametrize("with_lora", [True, False])
@pytest.mark.parametrize("weights_only", [True, False])
def test_validate_test_and_predict_from_a_checkpoint(with_lora, weights_only, tmp_path):
    module, batches = build("llama")
    saver = ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    record = fit(module, batches, LoRA(quantize="nf4"), saver, validation=batches, enable_checkpointing=True)

    def run(method):
        trainer = make_trainer(*[LoRA(quantize="nf4")] * with_lora)
        return getattr(trainer, method)(copy.deepcopy(module), loader_of(batches), ckpt_path=saver.best_model_path)

    for method in ("validate", "test"):
        assert run(method)[0]["loss"] == pytest.approx(record.logged[-1]["loss"], rel=1e-6)
    assert error(run("predict")[0], outputs(record.module, batches[0])) < 1e-5


def test_the_same_trainer_goes_back_to_an_earlier_checkpoint(tmp_path):
    module, batches = build("llama")
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    record = fit(module, batches, LoRA(quantize="nf4"), saver, max_epochs=2, enable_checkpointing=True)
    record.trainer.test(record.module, loader_of(batches), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert_same_bits(record.module, fit(module, batches, LoRA(quantize="nf4")).module)


def test_an_adapted_module_loads_plain_weights():
    plain, batches = build("gpt")
    adapted = fit(plain, batches, LoRA()).module
    kept = copy.deepcopy(adapted)
    adapted.load_state_dict(adapted.state_dict())
    assert_same_bits(adapted, kept)
    adapted.load_state_dict(state := plain.state_dict())
    assert error(outputs(adapted, batches[0]), outputs(plain, batches[0])) < 1e-6
    del state["net.blocks.layers.0.linear1.weight"]
    state["net.blocks.layers.0.linear2.weight"] = torch.ones(1, 32)
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*0.linear1.weight". .*size mismatch.*0.linear2.weight'):
        adapted.load_state_dict(state)


def test_loading_plain_weights_over_trained_quantized_ones_warns():
    plain, batches = build("mlp")
    adapted = fit(plain, batches, LoRA(quantize="int8")).module
    with pytest.warns(UserWarning, match="rounds most"):
        adapted.load_state_dict(plain.state_dict())
    assert error(outputs(adapted, batches[0]), outputs(plain, batches[0])) < 0.02


def test_a_plain_checkpoint_evaluates_under_lora_but_does_not_resume(tmp_path):
    module, batches = build("mlp")
    record = fit(module, batches)
    path = saved(record, tmp_path)
    predictions = make_trainer(LoRA()).predict(copy.deepcopy(module), loader_of(batches), ckpt_path=path)
    assert torch.equal(predictions[0], outputs(record.module, batches[0]))
    with pytest.raises(SettingsError, match="trained without LoRA"):
        fit(module, batches, LoRA(), ckpt_path=path)


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({"rank": 4, "alpha": 8}, None, "`rank` 8, not 4; `alpha` 16, not 8"),
        ({"quantize": "nf4"}, None, "`quantize` null, not nf4"),
        ({"targets": "net.0"}, None, "has net.3.lora_A.weight, which this run lacks"),
        ({}, lambda file: file["lit_efficient_lora"]["layers"]["net.3"].pop("lora_B.weight"), "lacks net.3.lora_B"),
        ({}, lambda file: file["lit_efficient_lora"].update(version=3), "Upgrade lit_efficient"),
        ({}, lambda file: file["lit_efficient_lora"].pop("layers"), "damaged: .* lacks 'layers'"),
        ({}, lambda file: file["state_dict"]["net.0.weight"].mul_(1.01), "net.0.weight was changed"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(settings, edit, message, tmp_path):
    module, batches = build("mlp")
    path = saved(fit(module, batches, LoRA()), tmp_path)
    if edit is not None:
        edit(file := torch.load(path, weights_only=True))
        torch.save(file, path)
    with pytest.raises(SettingsError, match=message):
        fit(module, batches, LoRA(**settings), ckpt_path=path)
