"""LoRA beside each other technique: the same gradients, and the other one still acts."""

import logging

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_efficient import (
    ActivationCheckpointing,
    AveragedAccumulation,
    BatchScaling,
    ChunkedLoss,
    Compile,
    FlashAttention,
    Float8Precision,
    LeanOptimizer,
    LoRA,
    MicroBatching,
    MixtureOfExperts,
)
from lit_efficient.core.errors import SettingsError
from tests.support.adapters import adapted_layers, build
from tests.support.models import in_batches
from tests.support.training import assert_same_gradients, error, fit, sgd

OTHERS = {
    "micro-batches": (lambda: [MicroBatching(size=3)], "positions computed"),
    "chunked loss": (lambda: [ChunkedLoss()], "tokens at a time"),
    "attention": (lambda: [FlashAttention()], "SDPA"),
    "selective": (lambda: [ActivationCheckpointing()], "selective: keeps"),
    "all": (
        lambda: [MicroBatching(size=3), ChunkedLoss(), FlashAttention(), ActivationCheckpointing(policy="full")],
        "full: keeps",
    ),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize(("name", "quantize"), [("llama", None), ("llama", "nf4"), ("gpt", "int8")])
def test_exact_techniques_stay_exact(name, quantize, other, accelerator, caplog):
    (module, batches), (callbacks, sign) = build(name, sgd), OTHERS[other]
    with caplog.at_level(logging.DEBUG, "lit_efficient"):
        together = fit(module, batches, *callbacks(), LoRA(quantize=quantize), accelerator=accelerator)
    assert_same_gradients(together, fit(module, batches, LoRA(quantize=quantize), accelerator=accelerator))
    assert sign in caplog.text
    assert not together.no_effect


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_efficient_strategy(quantize, accelerator, caplog):
    module, batches = build("llama", sgd)
    options = {"validation": batches, "accelerator": accelerator}
    with caplog.at_level(logging.DEBUG, "lit_efficient"):
        efficient = fit(module, batches, LoRA(quantize=quantize), strategy="efficient", **options)
    assert_same_gradients(efficient, fit(module, batches, LoRA(quantize=quantize), **options))
    assert all(part in caplog.text for part in ("fused", "positions computed"))


def test_compiled_blocks_have_no_graph_break(accelerator, caplog):
    module, batches = build("llama", sgd)
    compile_ = Compile(backend="aot_eager" if accelerator == "cpu" else "inductor")
    with caplog.at_level(logging.DEBUG, "lit_efficient"):
        compiled = fit(module, batches, LoRA(quantize="nf4"), compile_, accelerator=accelerator)
    assert_same_gradients(compiled, fit(module, batches, LoRA(quantize="nf4"), accelerator=accelerator))
    assert "graphs, 0 breaks" in caplog.text


def test_averaged_accumulation():
    module, batches = build("gpt", sgd)
    halves = [half for batch in batches for half in in_batches(batch, 4)]
    accumulated = fit(module, halves, LoRA(), AveragedAccumulation(), accumulate_grad_batches=2)
    assert_same_gradients(accumulated, fit(module, batches, LoRA()))


def test_batch_scaling():
    module, (batch,) = build("gpt", sgd, count=1)
    data = TensorDataset(*batch)
    scaled = fit(module, DataLoader(data, 1), LoRA(quantize="nf4"), BatchScaling(max_size=4))
    assert_same_gradients(scaled, fit(module, DataLoader(data, 4), LoRA(quantize="nf4")))


@pytest.mark.parametrize("name", ["fused", "adamw_8bit", "adafactor"])
def test_a_lean_optimizer_trains_the_adapters_and_resumes(name, accelerator, tmp_path):
    module, batches = build("gpt")
    options = {"lr": 0.01} if name == "adafactor" else {"min_8bit_size": 64} if name == "adamw_8bit" else None

    def run(*callbacks, **settings):
        return fit(module, batches, LoRA(quantize="nf4"), *callbacks, accelerator=accelerator, **settings)

    lean = LeanOptimizer(name=name, options=options)
    first = run(lean)
    assert set(first.trainer.optimizers[0].state) == {each for each in first.module.parameters() if each.requires_grad}
    assert all(each.any() for name, each in first.module.named_parameters() if "lora_B" in name)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    resumed = run(lean, ckpt_path=tmp_path / "a.ckpt", max_epochs=2)
    unbroken = run(*[lean] * (name != "fused"), max_epochs=2)
    assert error(resumed.gradients[-1], unbroken.gradients[-1]) < 1e-3


def test_float8_takes_the_frozen_layers_and_leaves_the_adapters_and_the_head(accelerator, caplog):
    pytest.importorskip("torchao")
    module, batches = build("llama", sgd, count=2)

    def run(lora):
        plugins = Float8Precision(emulate=accelerator == "cpu")
        return fit(module, batches, lora, plugins=plugins, accelerator=accelerator)

    assert 0 < error(run(LoRA(rank=16)).gradients[0], fit(module, batches, LoRA(rank=16)).gradients[0]) < 0.2
    assert "10 of 15 in" in caplog.text
    assert "no linear layer qualifies" in run(LoRA(quantize="nf4")).no_effect[0]
    module.net.lm_head = nn.Linear(16, 112, bias=False)
    module.net.config.vocab_size = 112
    caplog.clear()
    run(LoRA(targets="lm_head"))
    assert "10 of 15 in" in caplog.text


def test_experts_train_in_full_beside_adapters_and_resume(accelerator, tmp_path):
    module, batches = build("llama")

    def run(**settings):
        callbacks = LoRA(also_train="mlp", quantize="nf4"), MixtureOfExperts(experts=3)
        return fit(module, batches, *callbacks, accelerator=accelerator, **settings)

    first = run()
    experts = first.module.net.model.layers[0].mlp.up_proj.weight
    assert not torch.equal(experts[0], experts[1])
    assert len(adapted_layers(first.module)) == 8
    assert not first.no_effect
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert error(run(ckpt_path=tmp_path / "a.ckpt", max_epochs=2).gradients[-1], run(max_epochs=2).gradients[-1]) < 1e-3


def test_experts_that_lora_freezes_warn_and_cannot_be_targets():
    module, batches = build("llama")
    assert "name the MLPs in `also_train`" in fit(module, batches, LoRA(), MixtureOfExperts()).no_effect[0]
    with pytest.raises(SettingsError, match=r"up_proj, which is no linear layer.*`also_train`"):
        fit(module, batches, LoRA(targets="up_proj"), MixtureOfExperts())
