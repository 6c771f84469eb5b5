"""The tiled policy of checkpointing."""

import re
from functools import partial

import pytest
import torch
import transformers as hf
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import ActivationCheckpointing, GradientCaching, SequencePacking
from tests.packing.families import batches_for, family
from tests.support.memory import MIB, peak_of_fit
from tests.support.models import GPT, own_loss, text_batch, token_loss
from tests.support.same_run import assert_fits_exactly
from tests.support.training import Task, assert_same_gradients, fit


def tiled(module, batches, *others, **options):
    found = fit(module, batches, ActivationCheckpointing(policy="tiled"), *others, **options)
    assert_same_gradients(found, fit(module, batches, **options))
    assert "ActivationCheckpointing" not in found.warned


def test_one_row_of_4096_tokens_fits_45_mib_from_the_one_line(caplog):
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=300, max_position_embeddings=4096, **sizes)
    module, tokens = (
        Task(hf.LlamaForCausalLM(config), own_loss, partial(torch.optim.AdamW, lr=1e-7)),
        torch.randint(1, 300, (1, 4096)),
    )
    batches = [{"input_ids": tokens, "labels": tokens}]
    assert_fits_exactly(module, batches * 2, 45 * MIB)
    assert "in tiles" in caplog.text


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "mixtral"])
def test_families(name, accelerator, caplog):
    tiled(family(name), batches_for(name, lengths=[200, 150] * 4), accelerator=accelerator)
    assert re.search(r"in up to ([2-9]|\d\d) tiles", caplog.text)


@pytest.mark.parametrize("others", [SequencePacking, lambda: GradientCaching(size=4)], ids=["packed", "in slices"])
def test_with_other_techniques(others, caplog):
    tiled(family("llama"), batches_for("llama", lengths=[200, 50] * 4), others())
    assert re.search(r"in up to ([2-9]|\d\d) tiles", caplog.text)


def test_torchs_own_blocks_need_less_than_with_the_full_policy():
    module = Task(GPT(positions=1024, layers=2), token_loss)
    for block in module.net.blocks.layers:
        block.linear1, block.linear2 = nn.Linear(16, 1024), nn.Linear(1024, 16)
    batches = [text_batch([512] * 4)]
    tiled(module, batches)
    full, in_tiles = (peak_of_fit(module, batches, ActivationCheckpointing(policy=each)) for each in ("full", "tiled"))
    assert in_tiles < 0.5 * full


def frozen_before_the_mlp(block):
    """The first MLP's input needs no gradient, as under LoRA."""
    blocks = [block(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(2)]
    net = nn.Sequential(nn.Embedding(50, 32).requires_grad_(False), *blocks)
    for each in blocks:
        each[0][0].requires_grad_(False)
    return net


def test_tiles_keep_no_input_that_needs_no_gradient_beyond_its_slice(caplog):
    net = frozen_before_the_mlp(lambda *layers: nn.Sequential(nn.Sequential(*layers), nn.LayerNorm(32)))
    net.extend([nn.Flatten(), nn.AdaptiveAvgPool1d(4)])
    module = Task(net, lambda task, tokens: task.net(tokens).sin().mean())

    def peak(rows):
        techniques = ActivationCheckpointing(policy="tiled"), GradientCaching(size=2)
        return peak_of_fit(module, [torch.randint(50, (rows, 512))], *techniques)

    inputs_of_the_added_rows = 48 * 512 * 32 * 4
    assert peak(64) - peak(16) < 0.2 * inputs_of_the_added_rows
    assert re.search(r"in up to ([2-9]|\d\d) tiles", caplog.text)


def test_an_input_that_needs_no_gradient_may_be_changed_in_place_after_its_tiles(caplog):
    class Adds(nn.Sequential):
        def __init__(self, *layers):
            super().__init__(nn.Sequential(*layers))

        def forward(self, x):
            if x.requires_grad:  # autograd saves it then, and refuses the change
                return x + self[0](x)
            x += self[0](x)
            return x

    module = Task(frozen_before_the_mlp(Adds), lambda task, tokens: task.net(tokens).sin().mean())
    tiled(module, [torch.randint(50, (1, 600))] * 2)
    assert re.search(r"in up to ([2-9]|\d\d) tiles", caplog.text)


def test_a_layer_that_mixes_positions_is_left_whole(caplog):
    class Smooths(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x).cumsum(1) / 100

    blocks = [nn.Sequential(Smooths(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)), nn.LayerNorm(4)) for _ in range(2)]
    tiled(Task(nn.Sequential(*blocks), lambda task, x: task.net(x).sin().mean()), [torch.randn(1, 600, 4)] * 2)
    assert "no per-token layer" in caplog.text


def test_binding_the_tiles_of_berts_blocks_does_not_get_them_checked_again(monkeypatch):
    steps, forward = [], hf.models.bert.modeling_bert.BertAttention.forward
    monkeypatch.setattr(
        hf.models.bert.modeling_bert.BertAttention,
        "forward",
        lambda *args, **kwargs: steps.append(step.now) or forward(*args, **kwargs),
    )

    class Step(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.now = index

    step, batch = Step(), batches_for("bert", lengths=[200, 50] * 4)[0]
    techniques = SequencePacking(), GradientCaching(size=4), ActivationCheckpointing(policy="tiled")
    fit(family("bert"), [batch] * 3, step, *techniques)
    assert steps.count(0) > steps.count(1) == steps.count(2)
