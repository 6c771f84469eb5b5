"""Micro-batches give the gradient of the unsplit batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_efficient import ChunkedLoss, MicroBatching
from tests.support import models
from tests.support.models import LENGTHS, class_loss, gpt, mlp, table_batches, text_batch, text_batches, token_loss
from tests.support.positions import Positions
from tests.support.training import Task, assert_same_gradients, error, fit

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.3, 0.6])


def compare(module, batches, *callbacks, **options):
    split = fit(module, batches, *callbacks, **options)
    assert_same_gradients(split, fit(module, batches, **options))
    assert not split.messages
    assert all(len(micro_batches) > 1 for micro_batches in split.micro_batches)
    return split


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "bert classifier", "t5", "vit"])
def test_transformers_models(name, chunked, accelerator):
    batches = [models.transformer_batch(name, seed) for seed in range(2)]
    callbacks = [MicroBatching(size=3), *([ChunkedLoss(chunk_tokens=7)] if chunked else [])]
    compare(models.transformer(name), batches, *callbacks, positions := Positions(), accelerator=accelerator)
    if name != "vit":
        assert positions.most("layer" if name != "gpt2" else ".h.") < 0.8 * batches[0]["input_ids"].numel()


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_hand_written_gpt_on_tuples(size, accelerator):
    split = compare(gpt(), text_batches(), MicroBatching(size=size), accelerator=accelerator)
    assert max(len(tokens) for tokens, _ in split.micro_batches[0]) <= size
    assert sum(len(tokens) for tokens, _ in split.micro_batches[0]) == len(LENGTHS)


def test_mlp(accelerator):
    split = compare(mlp(), table_batches(), MicroBatching(size=4), accelerator=accelerator)
    assert [len(labels) for _, labels in split.micro_batches[0]] == [4, 4, 2]


def per_token(task, batch):
    tokens, labels = batch
    return F.cross_entropy(task.net(tokens).transpose(1, 2), labels, reduction="none"), labels != -100


def masked_mean(task, batch):
    losses, mask = per_token(task, batch)
    return (losses * mask).sum() / mask.sum()


def clamped_mean(task, batch):
    losses, mask = per_token(task, batch)
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def mean_by_python_number(task, batch):
    losses, mask = per_token(task, batch)
    return losses.sum() / max(mask.sum().item(), 1) / 2


def mean_by_reciprocal(task, batch):
    losses, mask = per_token(task, batch)
    return losses.sum() * mask.sum().reciprocal()


def selected_mean(task, batch):
    losses, mask = per_token(task, batch)
    return losses[mask].mean()


def mean_of_row_sums(task, batch):
    return per_token(task, batch)[0].sum(1).mean()


def sum_over_a_constant(task, batch):
    return per_token(task, batch)[0].sum() / 100


def with_weight_decay_term(task, batch):
    return token_loss(task, batch) + 0.1 * task.net.embedding.weight.square().mean()


def row_by_row(task, batch):
    losses, _ = per_token(task, batch)
    return torch.stack([row.sum() for row in losses]).mean()


def skips_without_labels(task, batch):
    return token_loss(task, batch) if (batch[1] != -100).any() else None


def zero_without_labels(task, batch):
    return token_loss(task, batch) if (batch[1] != -100).any() else 0 * task.net(batch[0]).sum()


def constant_without_labels(task, batch):
    return token_loss(task, batch) if (batch[1] != -100).any() else torch.tensor(0.0)


TOKEN_LOSSES = {
    "mean": token_loss,
    "sum": partial(token_loss, reduction="sum"),
    "smoothed": partial(token_loss, label_smoothing=0.1),
    "class weights": partial(token_loss, weight=torch.linspace(0.1, 3, models.VOCABULARY)),
    **{
        step.__name__: step
        for step in (
            masked_mean,
            clamped_mean,
            mean_by_python_number,
            mean_by_reciprocal,
            selected_mean,
            mean_of_row_sums,
            sum_over_a_constant,
            with_weight_decay_term,
            row_by_row,
            skips_without_labels,
            zero_without_labels,
            constant_without_labels,
        )
    },
}


@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_weighting_is_inferred_with_masked_prompts_and_a_row_without_labels(name):
    batches = text_batches(prompts=[2, 20, 0, 1, 17, 6, 1, 5])
    compare(gpt(TOKEN_LOSSES[name]), batches, MicroBatching(size=1))


@pytest.mark.parametrize("name", ["mean", "smoothed", "masked_mean", "clamped_mean", "mean_by_reciprocal"])
def test_weights_that_stay_on_the_device(name, monkeypatch):
    """The accelerator's path, which never reads a weight and so cannot skip a micro-batch without labels."""
    monkeypatch.setattr("lit_efficient.core.devices.is_synchronous", lambda device: False)
    split = compare(gpt(TOKEN_LOSSES[name]), text_batches(prompts=[2, 20, 0, 1, 17, 6, 1, 5]), MicroBatching(size=1))
    assert len(split.micro_batches[0]) == len(LENGTHS)


@pytest.mark.parametrize("ignore", [0, -1, 255])
def test_any_ignore_index(ignore):
    module, positions = gpt(partial(token_loss, ignore_index=ignore)), Positions()
    compare(module, text_batches(ignore=ignore), MicroBatching(size=2), positions)
    assert positions.most() == sum(LENGTHS)


def shifted(task, batch):
    return F.cross_entropy(task.net(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0)


def test_a_bare_tensor_that_the_step_shifts():
    compare(gpt(shifted), [tokens for tokens, _ in text_batches()], MicroBatching(size=3))


def test_labels_one_column_shorter_than_the_inputs():
    module = gpt(lambda task, batch: token_loss(task, (batch[0][:, :-1], batch[1])))
    batches = [(tokens, tokens[:, 1:].masked_fill(tokens[:, 1:] == 0, -100)) for tokens, _ in text_batches()]
    compare(module, batches, MicroBatching(size=2), positions := Positions())
    assert positions.most() <= sum(LENGTHS)


ROW_LOSSES = {
    "class weights": partial(class_loss, weight=CLASS_WEIGHTS),
    "sum": partial(class_loss, reduction="sum"),
    "mse": lambda task, batch: F.mse_loss(task.net(batch[0]), batch[0][:, :4]),
    "bce": lambda task, batch: F.binary_cross_entropy_with_logits(task.net(batch[0]), F.one_hot(batch[1], 4).float()),
    "soft labels": lambda task, batch: F.cross_entropy(task.net(batch[0]), batch[0][:, :4].softmax(1)),
    "two means": lambda task, batch: class_loss(task, batch) + task.net(batch[0]).abs().mean(),
    "hinge, mostly zero": lambda task, batch: (
        (task.net(batch[0])[:, 0] * (batch[1] > 1)).square().sum() / len(batch[1])
    ),
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", ROW_LOSSES)
def test_losses_over_rows(name, size):
    compare(mlp(ROW_LOSSES[name]), table_batches(), MicroBatching(size=size))


@pytest.mark.parametrize(
    ("weight_by", "step"),
    [
        ("tokens", token_loss),
        ("samples", mean_of_row_sums),
        ("sum", sum_over_a_constant),
        ("Tokens", mean_by_reciprocal),
    ],
)
def test_weighting_by_hand(weight_by, step):
    compare(gpt(step), text_batches(), MicroBatching(size=3, weight_by=weight_by))


class WeightedRows(Task):
    def efficient_loss_weight(self, micro_batch):
        return micro_batch[0][:, 0].abs().sum()


def hidden_denominator(task, batch):
    weights = batch[0][:, 0].abs()
    return class_loss(task, batch, reduction="none") @ (weights / weights.sum())


def test_the_modules_own_loss_weight_wins():
    compare(WeightedRows(mlp().net, hidden_denominator), table_batches(), MicroBatching(size=3, weight_by="samples"))
    without_hook = fit(mlp(hidden_denominator), table_batches(), MicroBatching(size=3))
    assert "efficient_loss_weight" in without_hook.messages[0]


def test_a_compiled_loss_is_weighted_by_its_labels(caplog):
    compiled = torch.compile(lambda logits, labels: F.cross_entropy(logits, labels), backend="aot_eager", dynamic=True)
    module = gpt(lambda task, batch: compiled(task.net(batch[0]).flatten(0, 1), batch[1].flatten()))
    compare(module, text_batches(prompts=[2, 20, 0, 1, 7, 6, 1, 5]), MicroBatching(size=3, trim_padding=False))
    assert "entries of batch[1] that are not -100" in caplog.text


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_sees_the_whole_gradient(algorithm):
    options = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    module = gpt()
    split, plain = (
        compare(module, text_batches(), MicroBatching(size=3), **options),
        fit(module, text_batches(), **options),
    )
    start = torch.cat([weight.detach().flatten() for weight in module.parameters()])
    assert error(split.weights - start, plain.weights - start) < 1e-3
    assert error(split.weights - start, fit(module, text_batches()).weights - start) > 0.1


def test_lbfgs_runs_the_micro_batches_again_for_each_closure():
    module = mlp(optimizer=partial(torch.optim.LBFGS, max_iter=3)).double()
    batches = [(inputs.double(), labels) for inputs, labels in table_batches(1)]
    assert len(compare(module, batches, MicroBatching(size=3)).gradients) > 1


def test_sparse_gradients():
    module = Task(nn.Sequential(nn.Embedding(97, 8, sparse=True), nn.Linear(8, 97)), token_loss)
    compare(module, text_batches(), MicroBatching(size=3))


def test_a_batch_without_any_label_gives_zeros_not_nan():
    batches = [text_batch(), text_batch(prompts=LENGTHS), text_batch(seed=2)]
    module = gpt(optimizer=torch.optim.AdamW)
    split, plain = fit(module, batches, MicroBatching(size=3)), fit(module, batches)
    assert not split.gradients[1].any()
    assert error(split.gradients[2], plain.gradients[2]) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_itself_and_has_dropout(reentrant, caplog):
    module = models.transformer("gpt2", dropout=0.3)
    module.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    record = fit(module, [models.encoded()], MicroBatching(size=3), ChunkedLoss())
    assert not record.messages
    assert "one packed row" in caplog.text
