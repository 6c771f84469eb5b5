"""ChunkedLoss keeps values and gradients, and saves the logits' memory."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_efficient import ChunkedLoss, EfficientStrategy
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.loss.chunked_cross_entropy import LossOptions, chunked_cross_entropy
from tests.cases.runs import Products
from tests.support import models
from tests.support.meters import matmul_flops, peak_bytes
from tests.support.models import GPT, LENGTHS, VOCABULARY, gpt, mlp, table_batches, text_batch, text_batches, token_loss
from tests.support.same_run import assert_fits_exactly
from tests.support.training import Task, assert_same_gradients, fit, loader_of, make_trainer


@given(
    positions=st.integers(1, 20),
    chunk=st.integers(1, 25),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.2]),
    flags=st.tuples(*[st.booleans()] * 4),
    seed=st.integers(0, 99),
)
def test_the_function_equals_the_plain_loss(positions, chunk, reduction, smoothing, flags, seed):
    has_bias, has_class_weights, is_capped, is_frozen = flags
    torch.manual_seed(seed)
    hidden, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in [(positions, 5), (11, 5), (11,)])
    inputs = [
        hidden.requires_grad_(),
        *([] if is_frozen else [weight.requires_grad_()]),
        *[bias.requires_grad_()] * has_bias,
    ]
    bias = bias if has_bias else None
    target = torch.randint(11, (positions,))
    class_weights = torch.rand(11, dtype=torch.float64) if has_class_weights else None
    pointwise = (torch.tanh,) if is_capped else ()
    options = LossOptions(chunk, torch.float64, class_weights, reduction, smoothing, pointwise)
    found = chunked_cross_entropy(hidden, weight, bias, target, options)
    logits = F.linear(hidden, weight, bias)
    logits = logits.tanh() if is_capped else logits
    expected = F.cross_entropy(logits, target, class_weights, reduction=reduction, label_smoothing=smoothing)
    incoming = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    for _ in range(2):  # as with `retain_graph`
        torch.testing.assert_close(
            *(torch.autograd.grad(each, inputs, incoming, retain_graph=True) for each in (found, expected))
        )


def compare(module, batches, tolerance=1e-5, chunk_tokens=16, **options):
    chunked = fit(module, batches, ChunkedLoss(chunk_tokens=chunk_tokens), **copy.deepcopy(options))
    plain = fit(module, batches, **options)
    assert_same_gradients(chunked, plain, tolerance)
    for found, expected in zip(chunked.outputs, plain.outputs, strict=True):
        torch.testing.assert_close(found, expected, rtol=10 * tolerance, atol=tolerance)
    assert all(a == pytest.approx(b, rel=10 * tolerance) for a, b in zip(chunked.logged, plain.logged, strict=True))
    return chunked


def using(loss):
    return lambda task, batch: loss(task.net(batch[0]), batch[1])


def with_accuracy(task, batch):
    logits = task.net(batch[0])
    task.log("accuracy", (logits.detach().argmax(dim=-1) == batch[1]).float().mean())
    return F.cross_entropy(logits.view(-1, logits.size(-1)), batch[1].view(-1))


LAZY = {
    "flattened": token_loss,
    "transposed": using(lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels)),
    "permuted, per token": using(
        lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none").mean(1).square().sum()
    ),
    "shifted": using(
        lambda x, y: nn.CrossEntropyLoss()(x[..., :-1, :].contiguous().view(-1, VOCABULARY), y[:, 1:].reshape(-1))
    ),
    "sliced": using(lambda x, y: F.cross_entropy(x[:, 2], y[:, 2], label_smoothing=0.1)),
    "masked": using(lambda x, y: F.cross_entropy(x.float()[y != -100], target=y[y != -100], reduction="sum")),
    "temperature": using(lambda x, y: F.cross_entropy((x / 0.7).flatten(0, 1), y.flatten())),
    "twice": using(lambda x, y: F.cross_entropy(x[0], y[0]) + F.cross_entropy(x[1], y[1])),
    "argmax": with_accuracy,
}


@pytest.mark.parametrize("name", LAZY)
def test_hand_written_losses_never_compute_the_logits(name, caplog, accelerator):
    record = compare(Task(GPT(bias=True), LAZY[name]), text_batches(), accelerator=accelerator)
    assert not record.messages
    assert "97 classes, 16 tokens at a time" in caplog.text
    assert "in full" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "gemma2"])
def test_transformers_models(name, caplog, accelerator):
    batches = [models.transformer_batch(name, seed) for seed in range(2)]
    assert not compare(models.transformer(name), batches, accelerator=accelerator).messages
    assert not re.search("(head|decoder) in full", caplog.text)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, incoming):
        return incoming * 2


def plain_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def changed_in_place(logits, labels):
    flat, copied = logits.view(-1, VOCABULARY), logits.clone()
    logits[..., 0] = -5.0
    return F.cross_entropy(flat, labels.flatten()) + plain_loss(copied, labels)


def first_used_without_gradients(logits, labels):
    with torch.no_grad():
        confidence = logits.softmax(-1).max()
    return plain_loss(logits, labels) * confidence


def with_hook(logits, labels):
    logits.register_hook(lambda gradient: gradient * 3)
    return plain_loss(logits, labels)


OTHER_USES = {
    "z-loss": lambda x, y: plain_loss(x, y) + 0.1 * x.logsumexp(-1).square().mean(),
    "log_softmax": lambda x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()),
    "soft targets": lambda x, y: F.cross_entropy(
        x.flatten(0, 1), F.one_hot(y.clamp(min=0), VOCABULARY).flatten(0, 1).float()
    ),
    "some classes": lambda x, y: plain_loss(x[..., :50], y.clamp(max=49)),
    "concatenated": lambda x, y: plain_loss(torch.cat([x, x]), torch.cat([y, y])),
    "custom function": lambda x, y: plain_loss(Doubled.apply(x[:, 1:]), y[:, 1:]),
    "distribution": lambda x, y: -torch.distributions.Categorical(logits=x).log_prob(y.clamp(min=0)).mean(),
    "printed": lambda x, y: plain_loss(x, y) * bool(str(x)) * x.detach().numpy().ndim,
    "returned": lambda x, y: {"loss": plain_loss(x, y), "logits": x.detach()},
    "in place": changed_in_place,
    "no_grad": first_used_without_gradients,
    "hook": with_hook,
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_gets_the_real_logits(name):
    record = compare(gpt(using(OTHER_USES[name])), text_batches())
    assert all(type(value) is torch.Tensor for value in record.outputs[0].values())


def test_logits_that_the_module_keeps_have_the_values_of_their_step():
    def keeps(task, batch):
        logits = task.net(batch[0])
        task.kept.append(logits.detach())
        return plain_loss(logits, batch[1])

    module = gpt(keeps, kept=[])
    chunked, plain = fit(module, text_batches(), ChunkedLoss()), fit(module, text_batches())
    torch.testing.assert_close(torch.stack(chunked.module.kept), torch.stack(plain.module.kept))
    torch.testing.assert_close(copy.deepcopy(chunked.module).kept, plain.module.kept)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_under_checkpointing(reentrant):
    def step(task, batch):
        return plain_loss(checkpoint(task.net.head, task.net.hidden(batch[0]), use_reentrant=reentrant), batch[1])

    assert "under checkpointing" in compare(gpt(step), text_batches()).no_effect[0]


def test_a_compiled_model_is_left_alone():
    module = gpt()
    plain = fit(module, text_batches(3))
    graphs = []
    module.step = lambda task, batch: plain_loss(compiled(task.net, batch[0]), batch[1])
    compiled = torch.compile(lambda net, tokens: net(tokens), backend=lambda graph, _: graphs.append(graph) or graph)
    fit(module, text_batches(1))
    plain_graphs = len(graphs)
    record = fit(module, text_batches(3), ChunkedLoss())
    assert_same_gradients(record, plain)
    assert "compiled" in record.no_effect[0]
    assert len(graphs) <= 2 * plain_graphs


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16(precision, accelerator):
    assert not compare(gpt(), text_batches(1), tolerance=0.02, precision=precision, accelerator=accelerator).messages


def test_a_real_gradient_scaler_keeps_small_probabilities(accelerator):
    module = Task(GPT(vocabulary=30_000), token_loss)
    plugin = MixedPrecision("16-mixed", accelerator, torch.amp.GradScaler(accelerator, init_scale=2.0**14))
    batches = [text_batch([5, 9, 3], vocabulary=30_000)]
    record = fit(module, batches, ChunkedLoss(chunk_tokens=8), plugins=plugin, accelerator=accelerator)
    assert_same_gradients(record, fit(module, batches), tolerance=3e-3)
    assert not record.messages


def test_no_labels_at_all_gives_what_the_plain_loss_gives():
    record = fit(gpt(), [text_batch(prompts=LENGTHS)], ChunkedLoss())
    assert record.outputs[0]["loss"].isnan()
    assert not record.gradients[0].any()


def test_a_label_out_of_range_is_still_an_error():
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        fit(gpt(), [(text_batch()[0], text_batch()[0] + VOCABULARY)], ChunkedLoss())


class Validates(Task):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.step(self, batch), batch_size=1)


@pytest.mark.parametrize("name", ["hand-written", "llama"])
def test_the_peak_falls_below_one_copy_of_the_logits(name):
    tokens, labels = text_batch([64] * 8, vocabulary=8000)
    if name == "llama":
        module = Validates(models.transformer("llama", vocabulary=8000).net, models.own_loss)
        batches = [{"input_ids": tokens, "labels": labels}]
    else:
        module, batches = Validates(GPT(vocabulary=8000), token_loss), [(tokens, labels)]
    logits_bytes = tokens.numel() * 8000 * 4
    assert peak_bytes(lambda: fit(module, batches, validation=batches)) > 2 * logits_bytes
    assert (
        peak_bytes(lambda: fit(module, batches, ChunkedLoss(chunk_tokens=32), validation=batches)) < 0.4 * logits_bytes
    )

    results = []

    def validate(*callbacks):
        results.extend(make_trainer(*callbacks).validate(module, loader_of(batches), verbose=False))

    assert peak_bytes(partial(validate, ChunkedLoss(chunk_tokens=32))) < 0.2 * peak_bytes(validate)
    assert results[0] == pytest.approx(results[1], rel=1e-6)


def test_a_head_whose_gradient_has_room_only_in_backward_makes_it_there():
    net = nn.Sequential(nn.Embedding(4000, 8), nn.Linear(8, 320), nn.Linear(320, 4000, bias=False))
    module, batches = Task(net, token_loss), [text_batch([64] * 4, seed, vocabulary=4000) for seed in range(2)]
    weights, head = 4 * sum(each.numel() for each in net.parameters()), 2 * 256 * 320 * 4000
    assert_fits_exactly(module, batches, limit := int(2.8 * weights))
    flops = matmul_flops(lambda: fit(module, batches, strategy=EfficientStrategy(memory_limit=limit)))
    assert flops > matmul_flops(lambda: fit(module, batches)) + head  # the logits are computed twice


def test_ignored_positions_cost_no_arithmetic():
    def flops(*callbacks):
        batches = text_batches(4, lengths=[64] * 8, prompts=[56] * 8, vocabulary=8000)
        return matmul_flops(lambda: fit(module, batches, *callbacks))

    module = Task(GPT(vocabulary=8000), token_loss)
    assert flops(ChunkedLoss()) < 0.2 * flops()


def test_an_accelerator_skips_ignored_positions_after_batches_that_had_none(like_an_accelerator):
    batches = [text_batch([9] * 4), text_batch([9] * 4, seed=1), text_batch(prompts=[3] * 8)]
    compare(gpt(), batches)
    fit(gpt(), batches, ChunkedLoss(), products := Products(2))
    assert sum(products.rows(VOCABULARY)) == (batches[2][1] != -100).sum()


@pytest.mark.parametrize("head", ["head", "net.head", "*.h?ad", ["Linear"]])
def test_a_named_head(head, caplog):
    assert not fit(gpt(), text_batches(1), ChunkedLoss(head=head)).messages
    assert "net.head" in caplog.text


def test_a_head_built_in_configure_model():
    class Late(Task):
        def configure_model(self):
            self.net = self.net or GPT()

    assert not compare(Late(None, token_loss), text_batches()).messages


@pytest.mark.parametrize(
    ("head", "message"), [("haed", r"Did you mean 'head'.*net\.head"), ("embedding", "plain nn.Linear")]
)
def test_a_head_that_is_none(head, message):
    with pytest.raises(SettingsError, match=message):
        fit(gpt(), text_batches(1), ChunkedLoss(head=head))


def test_a_loss_that_is_no_cross_entropy_warns():
    record = compare(mlp(lambda task, batch: F.mse_loss(task.net(batch[0]), batch[0][:, :4])), table_batches())
    assert "is needed in full" in record.no_effect[0]
