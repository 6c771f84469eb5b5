"""Losses beyond cross-entropy that ChunkedLoss computes without the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_efficient import ChunkedLoss
from tests.model.test_chunked_loss import compare, using
from tests.support.memory import MIB, peak_of_fit
from tests.support.models import GPT, VOCABULARY, own_loss, text_batch, text_batches
from tests.support.same_run import assert_fits_exactly
from tests.support.training import Task


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1) * (labels >= 0)


def row_by_row(logits, labels):
    chosen = torch.gather(logits, dim=-1, index=labels.clamp(min=0)[..., None])[..., 0]
    return (torch.stack([torch.logsumexp(row, dim=-1) for row in logits]) - chosen).mean()


def with_entropy(logits, labels):
    log_probs = F.log_softmax(logits, dim=-1)
    return (log_probs.exp() * log_probs).sum(-1).mean() - picked(logits, labels).mean()


def indexed(logits, labels):
    flat = labels.flatten().clamp(min=-1)
    return -torch.log_softmax(logits.flatten(0, 1), 1)[torch.arange(len(flat), device=flat.device), flat].mean()


def with_metrics(task, batch):
    logits = task.net(batch[0])
    task.log("top 5", (logits.topk(5, dim=-1).indices == batch[1][..., None]).any(-1).float().mean())
    task.log("confidence", logits.softmax(-1).max(-1).values.mean())
    return -picked(logits, batch[1]).mean()


def masked_then_changed(logits, labels):
    allowed = torch.arange(VOCABULARY, device=labels.device) > 0
    masked = logits.masked_fill(~allowed, -1e4) / torch.linspace(1, 2, labels.shape[1], device=labels.device)[:, None]
    allowed.zero_()
    return F.cross_entropy(masked.flatten(0, 1), labels.flatten(), label_smoothing=0.0)


def soft(labels):
    return F.one_hot(labels.clamp(min=0), VOCABULARY) * 0.9 + 0.1 / VOCABULARY


LAZY = {
    "gather": using(lambda x, y: -picked(x, y).sum(1).mean()),
    "gather with a shorter index": using(lambda x, y: -picked(x, y[:, 1:]).mean()),
    "gather of two": using(lambda x, y: -x.log_softmax(2).gather(2, torch.stack([y, y // 2], 2).clamp(min=0)).mean()),
    "nll": using(lambda x, y: F.nll_loss(F.log_softmax(x, dim=-1).view(-1, VOCABULARY), y.view(-1))),
    "nll, transposed": using(lambda x, y: nn.NLLLoss()(nn.LogSoftmax(dim=1)(x.transpose(1, 2)), y)),
    "halves": using(lambda x, y: sum(-picked(*pair).mean() for pair in zip(x.chunk(2), y.chunk(2), strict=True))),
    "row by row": using(row_by_row),
    "entropy": using(with_entropy),
    "indexed": using(indexed),
    "metrics": with_metrics,
    "masked, with a temperature a position": using(masked_then_changed),
    "soft targets": using(lambda x, y: F.cross_entropy(x.flatten(0, 1), soft(y).flatten(0, 1))),
    "stored teacher": using(lambda x, y: F.kl_div(x.log_softmax(-1), soft(y), reduction="batchmean")),
    "bias outside": lambda task, batch: F.cross_entropy((task.net(batch[0]) + task.bias).transpose(1, 2), batch[1]),
}


@pytest.mark.parametrize("name", LAZY)
def test_the_logits_never_exist(name, caplog, accelerator):
    module = Task(GPT(bias=True), LAZY[name], bias=nn.Parameter(torch.randn(1, VOCABULARY)))
    assert not compare(module, text_batches(), accelerator=accelerator).messages
    assert "97 classes, 16 tokens at a time" in caplog.text
    assert "in full" not in caplog.text


def with_teacher(loss, vocabulary=VOCABULARY, after=lambda task: None):
    def step(task, batch):
        with torch.no_grad():
            known = task.teacher(batch[0])
        value = loss(task.net(batch[0]), known, batch[1])
        after(task)
        return value

    return Task(GPT(vocabulary), step, teacher=GPT(vocabulary).requires_grad_(False))


def dpo(logits, reference, labels):
    margins = (picked(logits[:, :-1], labels[:, 1:]) - picked(reference[:, :-1], labels[:, 1:])).sum(-1)
    chosen, rejected = margins.chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def distilled(logits, teacher, labels):
    return 4 * F.kl_div(F.log_softmax(logits / 2, -1), F.softmax(teacher / 2, -1), reduction="batchmean")


def masked_divergence(logits, teacher, labels):
    terms = F.kl_div(logits.log_softmax(-1), teacher.log_softmax(-1), reduction="none", log_target=True)
    return (terms * (labels >= 0)[..., None]).sum() / (labels >= 0).sum()


def reverse_by_hand(logits, teacher, labels):
    own = logits.float().log_softmax(-1)
    return (own.exp() * (own - teacher.float().log_softmax(-1))).sum(-1)[labels >= 0].mean()


@pytest.mark.parametrize("loss", [dpo, distilled, masked_divergence, reverse_by_hand])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_neither_do_a_teachers(loss, precision, caplog):
    compare(with_teacher(loss), text_batches(), 1e-5 if precision == "32-true" else 3e-2, precision=precision)
    assert all(f"{name}.head" in caplog.text for name in ("net", "teacher"))
    assert "in full" not in caplog.text


def test_a_teacher_that_moves_before_backward():
    def follow(task):
        for own, other in zip(task.teacher.parameters(), task.net.parameters(), strict=True):
            own.data.lerp_(other.data, 0.5)

    compare(with_teacher(distilled, after=follow), text_batches())


def test_bart(caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0.0}
    net = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=VOCABULARY, d_model=16, **sizes))
    net.final_logits_bias.normal_()
    batches = [{"input_ids": tokens, "labels": labels} for tokens, labels in text_batches()]
    assert not compare(Task(net, own_loss), batches).messages
    assert "in full" not in caplog.text


def test_a_regression_on_all_classes_is_exact():
    compare(Task(GPT(), using(lambda x, y: (x - soft(y)).square().mean())), text_batches())


@pytest.mark.parametrize("loss", [dpo, distilled])
def test_the_peak_with_a_large_vocabulary(loss):
    module, batches = with_teacher(loss, 32_000), [text_batch([64] * 8, vocabulary=32_000)]
    assert peak_of_fit(module, batches, ChunkedLoss(chunk_tokens=64)) < 0.5 * peak_of_fit(module, batches)


@pytest.mark.parametrize("loss", [dpo, distilled])
def test_the_one_line_keeps_a_limit(loss):
    module, batches = with_teacher(loss, 4000), [text_batch([64] * 8, seed, vocabulary=4000) for seed in range(2)]
    assert peak_of_fit(module, batches[:1]) > 30 * MIB
    assert_fits_exactly(module, batches, 12 * MIB)
