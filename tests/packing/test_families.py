"""transformers' models give the plain gradients from one call of the step, and compute little but real tokens."""

import pytest
import torch

from lit_efficient import (
    ActivationCheckpointing,
    ChunkedLoss,
    Compile,
    FlashAttention,
    LoRA,
    MixtureOfExperts,
    SequencePacking,
)
from tests.packing.families import FAMILIES, LENGTHS, ONE_ROW, TARGET_LENGTHS, batches_for, family
from tests.support.models import own_loss
from tests.support.positions import Positions, packed_exactly
from tests.support.training import Evaluated, assert_same_gradients, fit

REAL = sum(LENGTHS)


def most(positions, name):
    """DeBERTa's queries and keys also project a table of relative positions."""
    return positions.most("value" if name == "deberta-v2" else "")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, accelerator, either_attention, caplog):
    record, positions = packed_exactly(family(name), batches_for(name), accelerator=accelerator)
    assert positions.calls == 1
    assert most(positions, name) <= (1.2 if accelerator == "cpu" or name in ONE_ROW else 1.6) * REAL
    assert ("trimmed groups" in caplog.text) == (name not in ONE_ROW)
    assert not record.no_effect


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "bert"])
def test_padding_on_the_left(name, either_attention):
    positions = packed_exactly(family(name), batches_for(name, left=True))[1]
    assert positions.most() <= 1.2 * REAL


def test_a_first_token_that_is_predicted_from_padding_which_sees_every_column():
    record = packed_exactly(family("bloom"), batches_for("bloom", left=True))[0]
    assert "would change its results" in record.no_effect[0]


def test_source_and_target_lose_their_own_padding():
    positions = packed_exactly(family("bart"), batches_for("bart"))[1]
    assert positions.most("encoder.layers") == positions.most("encoder_attn.k_proj") == REAL
    assert positions.most("decoder.layers.0.fc1") == sum(TARGET_LENGTHS)


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_targets_without_padding_leave_the_source_packed(name):
    batches = [batch | {"labels": batch["labels"][:, :2].contiguous()} for batch in batches_for(name)]
    assert packed_exactly(family(name), batches)[1].most("encoder.") <= 1.2 * REAL


def test_a_source_and_a_target_of_one_width_keep_what_either_has():
    batches = batches_for("t5", 3)
    batches[1]["labels"] = torch.nn.functional.pad(batches[1]["labels"], (0, 25), value=-100)
    packed_exactly(family("t5"), batches)


def test_a_model_built_for_eager_attention():
    assert packed_exactly(family("llama", attn_implementation="eager"), batches_for("llama"))[1].most() <= 1.2 * REAL


def test_hidden_states_come_padded():
    def step(task, batch):
        output = task.net(**batch, output_hidden_states=True)
        assert all(each.shape[:2] == batch["input_ids"].shape for each in output.hidden_states)
        return output.loss + (output.hidden_states[1].square().sum(-1) * batch["attention_mask"]).mean()

    assert packed_exactly(family("llama", step), batches_for("llama"))[1].most() == REAL


def test_a_model_called_twice_on_rows_of_other_lengths():
    def step(task, batch):
        first, second = (task.net.bert(**side).last_hidden_state[:, 0] for side in batch)
        return torch.nn.functional.cross_entropy(first @ second.T, torch.arange(len(first)))

    sides = [batches_for("bert", lengths=lengths) for lengths in (LENGTHS, TARGET_LENGTHS)]
    batches = [
        [{key: side[key] for key in ("input_ids", "attention_mask")} for side in pair]
        for pair in zip(*sides, strict=True)
    ]
    positions = packed_exactly(family("bert", step), batches)[1]
    assert (positions.calls, positions.most()) == (1, REAL + sum(TARGET_LENGTHS))


def test_a_router_loss_sees_the_padded_batch():
    record = packed_exactly(family("mixtral", output_router_logits=True), batches_for("mixtral"))[0]
    assert "router_logits are collected" in record.no_effect[0]


def test_a_step_that_goes_on_from_its_cache():
    def step(task, batch):
        output = task.net(**batch, use_cache=True)
        if task.global_step == 0:
            return output.loss
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        more = task.net(batch["input_ids"][:, :1], attention_mask=mask, past_key_values=output.past_key_values)
        return output.loss + more.logits.square().mean()

    packed_exactly(family("llama with a cache", step), batches_for("llama", 3))


def logs_its_loss(task, batch):
    task.log("loss", own_loss(task, batch), batch_size=1)


def logs_what_it_generates(task, batch):
    tokens = task.net.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=3)
    task.log("generated", tokens.float().mean())


@pytest.mark.parametrize("name", ["llama with a cache", "t5", "mamba"])
def test_validation(name):
    module, batches = Evaluated(family(name).net, own_loss, evaluate=logs_its_loss), batches_for(name, 3)
    record = fit(module, batches[:1], SequencePacking(), positions := Positions("validation_step"), validation=batches)
    assert positions.most() <= 1.2 * REAL
    assert record.logged[-1] == pytest.approx(fit(module, batches[:1], validation=batches).logged[-1])


def test_generation_in_validation():
    module = Evaluated(family("llama with a cache").net, own_loss, evaluate=logs_what_it_generates)
    batches = batches_for("llama", left=True)
    packed_exactly(module, batches, validation=batches)


OTHERS = {
    "checkpointing": lambda: [ActivationCheckpointing(policy="full")],
    "loss and attention": lambda: [ActivationCheckpointing(policy="selective"), ChunkedLoss(), FlashAttention()],
    "compiled blocks": lambda: [Compile(backend="aot_eager"), ActivationCheckpointing(policy="full")],
    "a compiled model": lambda: [Compile(backend="eager", scope="model")],
}


@pytest.mark.parametrize(
    ("name", "others"),
    [*(("llama with a cache", each) for each in OTHERS), *(("gemma2", each) for each in [*OTHERS][:3])],
)
def test_with_other_exact_techniques(name, others, caplog):
    record = fit(module := family(name), batches := batches_for(name), SequencePacking(), *OTHERS[others]())
    assert_same_gradients(record, fit(module, batches))
    assert "one packed row" in caplog.text or "trimmed groups" in caplog.text
    assert "runs padded" not in caplog.text


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_the_models_own_checkpointing(reentrant, either_attention):
    module = family("mistral")
    module.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert packed_exactly(module, batches_for("mistral"))[1].most() == REAL


@pytest.mark.parametrize("technique", [LoRA, MixtureOfExperts])
def test_with_techniques_that_change_the_model(technique):
    module, batches, positions = family("llama"), batches_for("llama", 3), Positions()
    assert_same_gradients(
        fit(module, batches, technique(), SequencePacking(), positions), fit(module, batches, technique())
    )
    assert positions.most("self_attn") == REAL


def test_under_mixed_precision(accelerator, caplog):
    options = {"precision": "bf16-mixed", "accelerator": accelerator, "tolerance": 0.03}
    record = packed_exactly(family("mistral"), batches_for("mistral"), **options)[0]
    assert "one packed row" in caplog.text
    assert not record.no_effect
