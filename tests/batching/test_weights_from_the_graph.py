"""The strategy weights accumulated batches as one large batch where the loss's graph shows how, and else not at all."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_efficient import AveragedAccumulation, ChunkedLoss
from tests.batching import test_gradients as losses
from tests.batching.test_callbacks import Fetches, Manual
from tests.batching.test_splitting import in_batch_negatives, two_denominators
from tests.support.models import class_loss, gpt, in_batches, mlp, table_batch, table_batches, text_batch, token_loss
from tests.support.training import Task, assert_same_gradients, fit, loader_of, make_trainer

MEANS = ["mean", "smoothed", "class weights", "masked_mean", "clamped_mean", "mean_by_python_number", "selected_mean"]
MEANS += ["mean_of_row_sums", "row_by_row", "skips_without_labels", "zero_without_labels"]


def accumulated(module, batches, *callbacks, **options):
    """Three batches, in a window of four."""
    record = fit(module, batches, *callbacks, strategy="efficient", accumulate_grad_batches=4, **options)
    assert record.calls == len(batches)
    assert not record.messages
    return record


@pytest.mark.parametrize("name", MEANS)
def test_means_over_tokens(name):
    module, batch = gpt(losses.TOKEN_LOSSES[name]), text_batch(prompts=[2, 20, 0, 3, 17, 12, 1, 5])
    assert_same_gradients(accumulated(module, in_batches(batch, 3)), fit(module, [batch]))


@pytest.mark.parametrize("step", [token_loss, losses.masked_mean])
def test_counts_that_stay_on_the_device(step, accelerator):
    module, batch = gpt(step), text_batch(prompts=[5, 23, 9, 0, 1, 2, 3, 4])
    assert_same_gradients(accumulated(module, in_batches(batch, 3), accelerator=accelerator), fit(module, [batch]))


def test_the_chunked_loss():
    module, batch = gpt(partial(token_loss, weight=torch.linspace(0.1, 3, 97))), text_batch()
    assert_same_gradients(accumulated(module, in_batches(batch, 3), ChunkedLoss()), fit(module, [batch]))


@pytest.mark.parametrize("name", sorted(losses.ROW_LOSSES.keys() - {"sum"}))
def test_means_over_rows_with_as_many_rows_as_classes(name):
    module, batch = mlp(losses.ROW_LOSSES[name]), table_batch(10)
    assert_same_gradients(accumulated(module, in_batches(batch, 4)), fit(module, [batch]))


def each_row(task, batch):
    return class_loss(task, batch, reduction="none")


def differences(task, batch):
    scores = task.net(batch[0])[:, 0]
    return (scores[:, None] - scores).square()


NO_MEANS = {
    "a sum": partial(class_loss, reduction="sum"),
    "a constant divisor": lambda task, batch: each_row(task, batch).sum() / 100,
    "a constant tensor": lambda task, batch: each_row(task, batch).sum() / torch.tensor(100.0),
    "a root of the count": lambda task, batch: each_row(task, batch).sum() / (len(batch[1]) + 1) ** 0.5,
    "a mean times its rows": lambda task, batch: class_loss(task, batch) * len(batch[1]),
    "a normalised loss": lambda task, batch: (loss := class_loss(task, batch)) / loss.detach(),
    "a root of the loss": lambda task, batch: class_loss(task, batch).sqrt(),
    "a mean and a sum": lambda task, batch: class_loss(task, batch) + task.net(batch[0]).square().sum(),
    "a mean over features": lambda task, batch: task.net(batch[0])[:, :3].square().sum(0).mean(),
    "in-batch negatives": in_batch_negatives,
    "detached keys": lambda task, batch: (task.net(batch[0]) @ task.net(-batch[0]).detach().T).exp().mean(),
    "pairs by broadcasting": lambda task, batch: differences(task, batch).mean(),
    "some pairs": lambda task, batch: differences(task, batch)[~torch.eye(len(batch[1]), dtype=torch.bool)].mean(),
    "pairs over their count": lambda task, batch: differences(task, batch).sum() / len(batch[1]) ** 2,
    "distances": lambda task, batch: F.pdist(task.net(batch[0])).mean(),
    "two tasks in turn": lambda task, batch: (
        class_loss(task, batch) if task.trainer.fit_loop.epoch_loop.batch_idx != 1 else task.net(batch[0]).mean()
    ),
}


@pytest.mark.parametrize("name", NO_MEANS)
def test_other_losses_keep_lightnings_weights(name):
    module, batches = mlp(NO_MEANS[name]), in_batches(table_batch(12), 5)
    assert_same_gradients(accumulated(module, batches), fit(module, batches, accumulate_grad_batches=4))


def test_unlike_denominators_keep_lightnings_weights_and_the_listed_callback_warns():
    module, batches = gpt(two_denominators), in_batches(text_batch(), 3)
    plain = fit(module, batches, accumulate_grad_batches=4)
    assert_same_gradients(accumulated(module, batches), plain)
    listed = fit(module, batches, AveragedAccumulation(), accumulate_grad_batches=4)
    assert_same_gradients(listed, plain)
    assert "different denominators" in listed.messages[0]


def test_a_term_that_joins_in_mid_window_gets_lightnings_share():
    def step(task, batch):
        return class_loss(task, batch) + (task.trainer.fit_loop.epoch_loop.batch_idx == 2) * each_row(task, batch).sum()

    module, batches = mlp(step), table_batches(7)
    assert_same_gradients(accumulated(module, batches), fit(module, batches, accumulate_grad_batches=4))


@pytest.mark.parametrize(
    ("step", "weight_by"), [(losses.mean_by_reciprocal, "tokens"), (losses.mean_of_row_sums, "samples")]
)
def test_weights_by_hand(step, weight_by):
    module, batch = gpt(step), text_batch()
    found = fit(module, in_batches(batch, 3), AveragedAccumulation(weight_by=weight_by), accumulate_grad_batches=3)
    assert_same_gradients(found, fit(module, [batch]))


def test_the_modules_own_weight():
    module, batch = losses.WeightedRows(mlp().net, losses.hidden_denominator), table_batch(12)
    assert_same_gradients(accumulated(module, in_batches(batch, 5)), fit(module, [batch]))


@pytest.mark.parametrize(
    ("kind", "options", "accumulate"), [(Manual, {}, 1), (Fetches, {}, 2), (Task, {"optimizer": torch.optim.LBFGS}, 2)]
)
def test_what_it_cannot_serve_runs_as_without_it(kind, options, accumulate):
    weights = []
    for strategy in ("auto", "efficient"):
        torch.manual_seed(0)
        module = kind(nn.Linear(6, 4), class_loss, **options)
        make_trainer(strategy=strategy, accumulate_grad_batches=accumulate).fit(module, loader_of(table_batches(3)))
        weights.append(module.net.weight)
    torch.testing.assert_close(*weights)
