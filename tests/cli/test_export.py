"""``export``, and LoRA from a config."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from lit_efficient import LoRA, MixtureOfExperts
from tests.support.adapters import Served, build, outputs
from tests.support.training import error, fit, loader_of, make_trainer

pytest.importorskip("peft")


def trained(name, **settings):
    """Leaves a.ckpt, and returns the plain module, a batch and the adapted module's outputs."""
    module, batches = build(name)
    record = fit(module, batches, LoRA(**settings))
    record.trainer.save_checkpoint("a.ckpt")
    return module, batches[0], outputs(record.module, batches[0])


def export(command, output, *arguments):
    return command("export", "--ckpt_path", "a.ckpt", "--output", output, *arguments)


def test_a_config_with_a_top_level_optimizer_trains_resumes_and_validates(command):
    lora = ("--trainer.callbacks+", "lit_efficient.LoRA", "--trainer.callbacks.quantize", "nf4")
    settings = (*lora, "--optimizer", "torch.optim.Adam", "--lr_scheduler", "ExponentialLR", "--lr_scheduler.gamma=0.5")
    command.succeeds("fit", *settings)
    command.succeeds("fit", *settings, "--ckpt_path", "saved/last.ckpt", "--trainer.max_epochs", "2")
    saved = command.last_checkpoint()
    assert [int(state["step"]) for state in saved["optimizer_states"][0]["state"].values()] == [4] * 4
    assert all(parts["lora_B.weight"].any() for parts in saved["lit_efficient_lora"]["layers"].values())
    losses = [command.succeeds("validate", *each, "--ckpt_path", "saved/last.ckpt").out for each in (lora, ())]
    assert len({round(float(each.split("loss")[-1].replace("│", " ").split()[0]), 4) for each in losses}) == 1


def test_a_checkpoint_with_only_adapters_resumes_and_merges_on_the_base_that_its_config_builds(command):
    Path("lora.yaml").write_text("trainer: {callbacks+: [{class_path: LoRA, init_args: {quantize: nf4}}]}")
    command.succeeds("fit", "--config=lora.yaml", "--trainer.max_epochs=2")
    expected = command.last_checkpoint()["state_dict"]
    small, last = ("--config=lora.yaml", "--trainer.callbacks.save=adapters"), "--ckpt_path=saved/last.ckpt"
    command.succeeds("fit", *small)
    command.succeeds("fit", *small, last, "--trainer.max_epochs=2")
    command.succeeds("export", last, "--output=weights.pt")
    torch.testing.assert_close(torch.load("weights.pt"), expected, rtol=0, atol=0)

    assert "Add the run's `--config`" in command("export", last, "--output=other.pt").err
    assert "to a Trainer that lists LoRA" in command.fails("validate", last)
    assert "not the base" in command.fails("validate", *small, last, "--seed_everything=2")
    assert "not the base" in command.fails("export", last, "--output=other.pt", "--config={seed_everything: 2}")


@pytest.mark.parametrize("file", ["weights.pt", "new/weights.safetensors"])
def test_merged_weights_of_a_tied_model_load_strictly(command, file):
    from safetensors.torch import load_file

    module, batch, expected = trained("llama", quantize="nf4")
    assert "module.net.load_state_dict" in export(command, file, "--submodule", "net").out
    module.net.load_state_dict(torch.load(file, weights_only=True) if file.endswith("pt") else load_file(file))
    assert error(outputs(module, batch), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "settings", "root"),
    [
        ("llama", {"rank": 2, "alpha": 5}, "net"),
        ("llama", {"targets": "layers.1.mlp", "also_train": ["lm_head", "model.norm"]}, "net"),
        ("gpt2", {}, "net"),
        ("bert classifier", {"targets": ["word_embeddings", "query"], "also_train": "classifier"}, "net"),
        ("gpt", {}, ""),
        ("mlp", {}, ""),
        ("convolutional", {"targets": "Conv2d", "also_train": "Linear"}, ""),
        ("llama", {"save": "adapters", "targets": "layers.1.mlp", "also_train": ["lm_head", "model.norm"]}, "net"),
        ("convolutional", {"save": "adapters", "targets": "Conv2d", "also_train": "4.bias"}, ""),
        ("gpt", {"save": "adapters"}, ""),
    ],
    ids=str,
)
def test_peft_loads_the_adapters_onto_the_base(command, name, settings, root, recwarn, request):
    from peft import PeftModel

    module, batch, expected = trained(name, **settings)
    advice = export(command, "adapter", "--format", "adapter").out
    PeftModel.from_pretrained(module.get_submodule(root), "adapter")
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    torch.backends.mha.set_fastpath_enabled("set_fastpath_enabled(False)" not in advice)
    assert error(outputs(module, batch), expected) < 1e-5
    assert not [each for each in recwarn if "missing" in str(each.message)]


def test_the_adapter_folder_is_small_and_as_readable_as_any_file(command):
    module, *_ = trained("llama", rank=1, targets="q_proj")
    export(command, "adapter", "--format", "adapter")
    assert {each.stat().st_mode for each in Path("adapter").iterdir()} == {Path("base.yaml").stat().st_mode}
    assert Path("adapter/adapter_model.safetensors").stat().st_size < sum(w.nbytes for w in module.parameters()) / 20


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, ["base.yaml"], "base.yaml exists"),
        ({}, [".", "--format", "adapter"], "exists"),
        ({}, ["out"], "add `--format adapter`"),
        ({}, ["out", "--format", "peft"], "invalid choice"),
        ({}, ["base.yaml/out.pt"], "cannot write"),
        ({}, ["out.pt", "--submodule", "nets"], "Did you mean 'net'"),
        ({}, ["out.pt", "--ckpt_path", "b.ckpt"], "does not exist"),
        ({}, ["out.pt", "--ckpt_path", "base.yaml"], "not a checkpoint"),
        ({}, ["out", "--format", "adapter", "--submodule", "net.0"], "is not inside net.0"),
        ({"also_train": "bias"}, ["out", "--format", "adapter"], "Export the merged weights instead"),
    ],
    ids=str,
)
def test_a_mistake_is_named_and_leaves_no_file(command, settings, arguments, message):
    trained("mlp", **settings)
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    result = export(command, *arguments)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert message in result.err
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


def test_a_missing_adapter_key_is_an_error(command):
    trained("mlp")
    saved = torch.load("a.ckpt", weights_only=True)
    del saved["lit_efficient_lora"]["layers"]["net.0"]["lora_A.weight"]
    torch.save(saved, "a.ckpt")
    assert "the adapter on net.0 has only lora_B" in export(command, "out", "--format", "adapter").err
    del saved["lit_efficient_lora"]
    torch.save(saved, "a.ckpt")
    assert "has no LoRA adapters" in export(command, "out", "--format", "adapter").err
    assert export(command, "out.pt").code == 0


@pytest.mark.parametrize("quantize", [None, "int8", "nf4"])
def test_format_1_opens_as_the_docs_describe_it(command, quantize):
    """Written out by hand, so that no change to the writer can change it."""
    from peft import PeftModel
    from safetensors import safe_open

    down, up, scales = torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[0.5], [-1]]), torch.tensor([2.0, 4])
    base = torch.tensor([[2.0, -2, 0, 2], [0, 4, -4, 4]]) if quantize == "int8" else torch.tensor([[2.0, -2, 0, 2]] * 2)
    nibbles = torch.tensor([[0xF0, 0x7F] * 2 + [0x77] * 28], dtype=torch.uint8)
    frozen = {
        None: {"weight": base},
        "int8": {"codes": (127 * base / scales[:, None]).to(torch.int8), "scales": scales},
        "nf4": {"codes": nibbles, "scales": scales[:1]},
    }[quantize]
    settings = {"rank": 1, "alpha": 3, "dropout": 0.0, "targets": None, "also_train": None, "quantize": quantize}
    record = {"version": 1, "settings": settings, "also_changed": [], "attention": [], "transposed": False}
    record |= {"pretrained": {}, "layers": {"net.0": {**frozen, "lora_A.weight": down, "lora_B.weight": up}}}
    merged = base + 3 * up @ down
    saved = {"pytorch-lightning_version": "2.6.6", "state_dict": {"net.0.weight": merged}, "lit_efficient_lora": record}
    torch.save(saved, "a.ckpt")

    module, batch = Served(nn.Sequential(nn.Linear(4, 2, bias=False)), None), (torch.eye(4),)
    trainer = make_trainer(LoRA(rank=1, alpha=3, quantize=quantize))
    (found,) = trainer.predict(copy.deepcopy(module), loader_of([batch]), ckpt_path="a.ckpt")
    torch.testing.assert_close(found, merged.T)
    export(command, "adapter", "--format", "adapter")
    module.net[0].weight.data = base
    PeftModel.from_pretrained(module, "adapter")
    torch.testing.assert_close(outputs(module, batch), merged.T)
    with safe_open("adapter/adapter_model.safetensors", "pt") as file:
        assert file.metadata()["lit_efficient_export"] == "1"


def test_experts_go_only_into_merged_weights_which_say_what_they_need(command):
    module, batches = build("llama")
    fit(module, batches, LoRA(also_train="mlp"), MixtureOfExperts()).trainer.save_checkpoint("a.ckpt")
    assert "has experts" in export(command, "out", "--format", "adapter").err
    assert "EfficientMixin" in export(command, "out.safetensors").out
