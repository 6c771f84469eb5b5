"""LoRA beside each other technique: the same gradients, and the other one still acts."""

import logging

import pytest
from torch.utils.data import DataLoader, TensorDataset

from lit_efficient import (
    ActivationCheckpointing,
    AveragedAccumulation,
    BatchScaling,
    ChunkedLoss,
    Compile,
    FlashAttention,
    LoRA,
    MicroBatching,
)
from tests.support.adapters import build
from tests.support.models import in_batches
from tests.support.training import assert_same_gradients, fit, sgd

OTHERS = {
    "pieces": (lambda: [MicroBatching(size=3)], "cut; gradient error"),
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
    with caplog.at_level(logging.INFO, "lit_efficient"):
        together = fit(module, batches, *callbacks(), LoRA(quantize=quantize), accelerator=accelerator)
    assert_same_gradients(together, fit(module, batches, LoRA(quantize=quantize), accelerator=accelerator))
    assert sign in caplog.text
    assert not together.no_effect


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_efficient_strategy(quantize, accelerator, caplog):
    module, batches = build("llama", sgd)
    options = {"validation": batches, "accelerator": accelerator}
    with caplog.at_level(logging.INFO, "lit_efficient"):
        efficient = fit(module, batches, LoRA(quantize=quantize), strategy="efficient", **options)
    assert_same_gradients(efficient, fit(module, batches, LoRA(quantize=quantize), **options))
    assert all(part in caplog.text for part in ("tokens at a time", "fused", "weighted by", "peak"))


def test_compiled_blocks_have_no_graph_break(accelerator, caplog):
    module, batches = build("llama", sgd)
    compile_ = Compile(backend="aot_eager" if accelerator == "cpu" else "inductor")
    with caplog.at_level(logging.INFO, "lit_efficient"):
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
