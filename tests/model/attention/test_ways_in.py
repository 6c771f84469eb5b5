"""Direct calls, ``nn.MultiheadAttention``, eager transformers models, and attention that cannot be replaced."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_by_name

from lit_efficient import FlashAttention
from tests.support.attention import BF16, compared, decoder, fit_and_read, operators, runs_fused, stack, three_axes
from tests.support.models import LENGTHS, encoded, gpt, mlp, table_batches, text_batches, transformer, transformer_batch
from tests.support.training import Task, fit, loader_of, make_trainer


def scaled_in_place(*tensors):
    return three_axes(*tensors).mul_(2)


def strided(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key.mT.contiguous().mT, value).view(-1).view(query.shape)


def narrow_keys(query, key, value, mask):
    return imported_by_name(query[..., :5], key[..., :5], value)


def mask_of_three_axes(query, key, value, mask):
    places = torch.arange(query.shape[2])
    return F.scaled_dot_product_attention(query, key, value, attn_mask=-0.1 * (places - places[:, None]).abs()[None])


@pytest.mark.parametrize("attend", [scaled_in_place, strided, narrow_keys, mask_of_three_axes])
def test_calls_that_were_silently_quadratic(attend):
    assert "SDPA flash" in compared(stack(attend), text_batches()).text
    assert not runs_fused(lambda: fit(stack(attend), text_batches(1)))
    assert runs_fused(lambda: fit(stack(attend), text_batches(1), FlashAttention()))


@pytest.mark.parametrize("hold", [lambda function: function, lambda function: partial(function, is_causal=True)])
def test_a_layer_that_holds_the_function(card, hold):
    gpu, module = card("fa2"), stack(hold(F.scaled_dot_product_attention))
    held = compared(module, text_batches(1)).module.net.blocks[0].attend
    assert getattr(held, "func", held) is imported_by_name
    assert len(gpu.calls) == 2


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_a_mask_that_is_a_tensor_subclass():
    def attend(query, key, value, mask):
        bias = causal_lower_right(query.shape[2], query.shape[2] + 3)
        key, value = (torch.cat([each[:, :, :3], each], 2) for each in (key, value))
        return F.scaled_dot_product_attention(query, key, value, bias)

    assert "SDPA, as the model calls it" in compared(stack(attend), text_batches(1)).text


def test_function_transforms_get_torchs_own(card):
    gpu = card("fa2")
    compared(stack(lambda *tensors: torch.vmap(F.scaled_dot_product_attention)(*tensors[:3])), text_batches(1))
    assert not gpu.calls


@pytest.mark.parametrize(
    ("module", "batches", "reason"),
    [
        (lambda: gpt(dropout=0.3), text_batches(), "the CPU has no fused kernel with attention dropout"),
        (lambda: transformer("bert", 0.3), [transformer_batch("bert")], "no fused kernel with attention dropout"),
        (lambda: transformer("t5"), [transformer_batch("t5")], "learned bias|transformers has no"),
        (lambda: multihead(indexes, dropout=0.3), [torch.ones(6, 6, 16).cumsum(0).sin()], "attention dropout"),
    ],
)
def test_quadratic_attention_says_why(module, batches, reason):
    assert re.search(f"quadratic attention, as .*({reason})", compared(module(), batches).text)


class Attends(nn.Module):
    def __init__(self, use, **options):
        super().__init__()
        self.use, self.attention = use, nn.MultiheadAttention(16, 2, **options)
        nn.init.normal_(self.attention.out_proj.bias if options.get("bias", True) else torch.empty(0))
        nn.init.normal_(self.attention.in_proj_bias if options.get("bias", True) else torch.empty(0))


def multihead(use, **options):
    return Task(Attends(use, **options), lambda task, batch: task.net.use(task.net.attention, batch).sin().mean())


def vectors():
    return [torch.randn(6, 6, 16, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]


PADDING = torch.arange(6) >= torch.tensor([6, 2, 4, 5, 1, 3])[:, None]
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def indexes(layer, x):
    return layer(x, x, x)[0]


def unpacks(layer, x):
    output, _ = layer(x, x, x, key_padding_mask=PADDING, attn_mask=FUTURE)
    return output


def crosses(layer, x):
    return layer(x, x[:4, :, :5], x[:4, :, 5:12], PADDING[:, :4], need_weights=False)[0]


def mixes_masks(layer, x):
    additive = torch.zeros(12, 6, 6).masked_fill(FUTURE, -torch.inf)
    return layer(x, x.cos(), x.cos(), PADDING, False, additive, is_causal=True)[0]


def hints(layer, x):
    return layer(x, x, x, attn_mask=FUTURE, is_causal=True, need_weights=False)[0]


def has_no_rows(layer, x):
    return layer(x[0], x[1], x[1], need_weights=False)[0]


@pytest.mark.parametrize(
    ("use", "options"),
    [
        (indexes, {}),
        (unpacks, {"batch_first": True}),
        (unpacks, {"bias": False}),
        (crosses, {"kdim": 5, "vdim": 7}),
        (mixes_masks, {"batch_first": True}),
        (hints, {}),
        (hints, {"add_bias_kv": True, "add_zero_attn": True}),
        (has_no_rows, {}),
    ],
)
def test_multihead_attention(card, use, options):
    module = multihead(use, **options)
    assert "MultiheadAttention" in compared(module, vectors()).text
    assert runs_fused(lambda: fit(module, vectors()[:1], FlashAttention()))
    gpu = card("fa4")
    compared(module, vectors())
    assert len(gpu.calls) == (0 if "add_bias_kv" in options else 2)


def test_a_whole_transformer(card):
    def step(task, x):
        masks = {"tgt_mask": FUTURE, "tgt_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
        return task.net(x, x.cos(), src_key_padding_mask=PADDING, **masks).sin().mean()

    gpu = card("fa2")
    compared(Task(nn.Transformer(16, 2, 1, 1, 16, 0.0, batch_first=True), step), vectors())
    assert [call.tokens for call in gpu.calls] == [21] * 6


def returns_both(layer, x):
    return layer(x, x, x)


def uses_weights(layer, x):
    output, weights = layer(x, x, x)
    return output.mean() + weights


def uses_them_further_up(layer, x):
    return returns_both(layer, x)[1]


def reads_them_in_a_closure(layer, x):
    _output, _weights = layer(x, x, x)
    return (lambda: _weights)()


def reads_them_in_a_hook(layer, x):
    kept = []
    with layer.register_forward_hook(lambda layer, inputs, outputs: kept.append(outputs[1])):
        return layer(x, x, x)[0].mean() + kept[0]


@pytest.mark.parametrize("use", [uses_weights, uses_them_further_up, reads_them_in_a_closure, reads_them_in_a_hook])
def test_weights_that_are_used_are_computed(use):
    found = compared(multihead(use), vectors())
    assert "pass `need_weights=False`" in found.text
    assert "written out" not in found.text
    assert len(found.no_effect) == 1


@pytest.mark.parametrize("versions", [[], ["fa2"]])
def test_dropout_is_off_in_evaluation(card, versions):
    gpu, module, outputs = card(*versions), multihead(indexes, dropout=0.5), []
    module.validation_step = lambda x: outputs.extend(indexes(module.net.attention, x) for _ in range(2))
    make_trainer(FlashAttention()).validate(module, loader_of(vectors()[:1]), verbose=False)
    assert torch.equal(*outputs)
    assert [call.dropout for call in gpu.calls] == [0, 0] * len(versions)
    make_trainer(FlashAttention(), max_steps=1).fit(module.train(), loader_of(vectors()))
    assert [call.dropout for call in gpu.calls[2:]] == [0.5] * len(versions)


def test_an_eager_transformers_model(card):
    module = decoder(attn_implementation="eager")
    found = compared(module, [encoded()])
    assert found.module.net.config._attn_implementation == "eager"
    assert "LlamaAttention × 2" in found.text
    assert "written out" not in found.text
    assert "aten::_scaled_dot_product_flash_attention_for_cpu_backward" in operators(
        lambda: fit(module, [encoded()], FlashAttention())
    )
    gpu = card("fa2")
    compared(module, [encoded()])
    assert [(call.tokens, call.heads) for call in gpu.calls] == [(sum(LENGTHS), (4, 2))] * 2


def test_an_eager_transformers_model_under_autocast(card):
    gpu, module = card("fa2", exact=False), decoder(attn_implementation="eager", initializer_range=0.05)
    compared(module, [encoded()], precision="bf16-mixed", tolerance=BF16)
    assert len(gpu.calls) == 2


def attention_entropy(task, batch):
    output = task.net(**batch, output_attentions=True)
    return output.loss + sum(weights.square().mean() for weights in output.attentions)


@pytest.mark.parametrize(
    ("family", "options", "left", "step", "reason"),
    [
        ("Gemma2", {"attn_logit_softcapping": 0.5}, False, None, "quadratic attention"),
        ("Llama", {}, True, None, "hides every key from some query"),
        ("Llama", {}, False, attention_entropy, "attention weights may be collected"),
    ],
)
def test_eager_attention_that_does_more_stays(card, family, options, left, step, reason):
    gpu, module = card("fa2"), decoder(family, attn_implementation="eager", **options)
    module.step = step or module.step
    found = compared(module, [encoded(left=left)])
    assert reason in found.text
    assert "written out" not in found.text
    assert not gpu.calls


def test_eager_attention_is_checked_before_it_is_replaced(card, monkeypatch):
    from transformers.models.llama import modeling_llama

    def with_a_cap(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
        return original(module, query.clamp(-20, 20), key, value, attention_mask, scaling, dropout)

    gpu, original = card("fa2"), modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", with_a_cap)
    assert "more than a softmax" in compared(decoder(attn_implementation="eager"), [encoded()]).text
    assert not gpu.calls
    assert modeling_llama.eager_attention_forward is with_a_cap


def by_hand(query, key, value, mask):
    scores = (query @ key.mT / 3).masked_fill(torch.ones(24, 24, dtype=torch.bool).triu(1), -torch.inf)
    return F.dropout(scores.softmax(-1), 0.1) @ value


def by_einsum(query, key, value, mask):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", query, key).softmax(-1), value)


@pytest.mark.parametrize("attend", [by_hand, by_einsum])
def test_hand_written_attention_is_pointed_at(attend):
    found = compared(stack(attend, layers=3), text_batches(1))
    assert "net.blocks.0 and 2 more (Block)" in found.text
    assert "call `F.scaled_dot_product_attention`" in found.no_effect[0]


def test_a_model_without_attention_warns():
    found = fit_and_read(mlp(middle=nn.Softmax(-1)), table_batches(), FlashAttention())
    assert "none found" in found.no_effect[0]
    assert "written out" not in found.text


def with_penalty(module, first_weight):
    """From the second step on, so that no check on the first batch can know of it."""
    step = module.step

    def penalized(task, batch):
        loss = step(task, batch)
        if task.global_step:
            (gradient,) = torch.autograd.grad(loss, first_weight(task.net), create_graph=True)
            loss = loss + 100 * gradient.square().sum()
        return loss

    module.step = penalized
    return module


def on_itself(query, key, value, mask):
    flat = query.flatten(0, 1)
    return F.scaled_dot_product_attention(flat, flat, flat.sin()).view(query.shape)


@pytest.mark.parametrize("kernel", ["sdpa", "sdpa by sequence", "fa2"])
@pytest.mark.parametrize(
    ("module", "first_weight", "batches"),
    [
        (lambda: stack(scaled_in_place), lambda net: net.embedding.weight, text_batches),
        (lambda: stack(on_itself), lambda net: net.embedding.weight, text_batches),
        (lambda: stack(mask_of_three_axes), lambda net: net.embedding.weight, text_batches),
        (lambda: multihead(unpacks), lambda net: net.attention.in_proj_weight, vectors),
        (
            lambda: decoder(attn_implementation="eager"),
            lambda net: net.model.embed_tokens.weight,
            lambda: [encoded()] * 2,
        ),
    ],
    ids=["three axes", "one tensor", "bias", "multihead", "eager"],
)
def test_attention_that_had_a_second_derivative_keeps_it(module, first_weight, batches, kernel, card, request):
    if kernel == "fa2":
        card("fa2")
    elif kernel != "sdpa":
        request.getfixturevalue("everything_is_long")
    assert not compared(with_penalty(module(), first_weight), batches(), tolerance=1e-4).no_effect
