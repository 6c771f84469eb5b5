"""Rows that interact only when they are rare or many, which no comparison on a few of them shows."""

import re

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn

from lit_efficient import MicroBatching
from tests.fitting.test_unusual_steps import ORDINARY, UNUSUAL, with_state
from tests.support.models import class_loss
from tests.support.same_run import LIMIT, is_split, same_split_run, tables, wide
from tests.support.training import fit


def rare_rows():
    """Each with a weight, which differs for a few of the second batch."""
    batches = [(*batch, torch.ones(256)) for batch in tables(2)]
    batches[1][2][100:104] = 9
    return batches


def losses(task, batch):
    return class_loss(task, batch[:2], reduction="none")


def hinge(task, batch):
    unit = F.normalize(task.net(batch[0]) + batch[0][:, :4])
    return (unit @ unit.T - torch.eye(len(unit)) - 0.99).relu().sum(1).mean() + losses(task, batch).mean()


def logs_a_rank(task, batch):
    each = losses(task, batch)
    task.log("among the best", ((each[:, None] > each).sum(1) < 10).float().mean())
    return each.mean()


MIXING = {
    "a sum of weights": (lambda task, batch: (losses(task, batch) * batch[2] / batch[2].sum()).sum(), "acts on each"),
    "a maximum": (lambda task, batch: class_loss(task, (batch[0] / batch[2].max(), batch[1])), "acts on each"),
    "a class weight": (
        lambda task, batch: class_loss(task, batch[:2], weight=torch.stack([batch[2].mean(), *torch.ones(3)])),
        "acts on each",
    ),
    "a hinge": (hinge, "compares rows.*unit @"),
    "a rank": (logs_a_rank, "compares rows"),
    "the worst rows": (lambda task, batch: losses(task, batch).topk(min(8, len(batch[0])))[0].mean(), "ranks.*topk"),
    "the first rows": (lambda task, batch: losses(task, batch)[:24].mean(), "by their place.*:24"),
}


@pytest.mark.parametrize("name", MIXING)
def test_it_stays_whole(name, caplog):
    step, cause = MIXING[name]
    record = same_split_run(wide(step), rare_rows(), limit="2.5MiB")
    assert not is_split(record, rare_rows())[1]
    assert cause is None or re.search(cause, caplog.text)


def pairs_in_one_call(task, batch):
    scores = task.net(torch.cat([batch[0], batch[0].flip(1)]))[:, 0]
    return -F.logsigmoid(scores[: len(batch[0])] - scores[len(batch[0]) :]).mean()


def interleaved(task, batch):
    scores = task.net(torch.stack([batch[0], batch[0].flip(1)], 1).flatten(0, 1))[:, 0]
    return -F.logsigmoid(scores[::2] - scores[1::2]).mean()


def picks(task, batch):
    scores = task.net(batch[0]).T.contiguous().T.log_softmax(-1)
    return -scores[torch.arange(len(scores)), batch[1]][batch[1] != 0].mean() + 0 * scores[..., :2].sum()


def two_terms(task, batch):
    scores, counted = task.net(batch[0]), batch[1] > 0
    z_loss = (scores.logsumexp(1).square() * counted).sum() / counted.sum()
    return F.cross_entropy(scores, batch[1], ignore_index=0) + z_loss / 4


@pytest.mark.parametrize("step", [pairs_in_one_call, interleaved, picks, two_terms])
def test_code_that_only_moves_rows_about_is_split(step):
    assert is_split(same_split_run(wide(step), tables(2)), tables(2)) == [True] * 2


def test_a_rank_in_validation():
    same_split_run(wide(evaluate=logs_a_rank), tables(1), validation=tables(1, rows=512))


def test_parts_with_different_numbers_of_rows_fit():
    def step(task, batch):
        return class_loss(task, batch[:2]) + task.net(batch[2]).square().mean()

    same_split_run(wide(step), [(x[:16], y[:16], x) for x, y in tables(2)])


@pytest.mark.parametrize("derive", [nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_derived_weight(derive):
    module = wide()
    derive(module.net[-1])
    with torch.no_grad():  # with a graph, the derived weight could not be copied
        module.net(torch.zeros(1, 6))
    record = same_split_run(module, tables(2))
    assert is_split(record, tables(2)) == [derive is nn.utils.weight_norm] * 2


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_step_is_split_and_pays_for_no_recomputation(name, caplog):
    record = same_split_run(wide(ORDINARY[name], f1=tm.F1Score("multiclass", num_classes=4, average="macro")), tables())
    assert is_split(record, tables()) == [True] * 3
    assert not re.search("recomputed|slices", caplog.text)


def test_noise_for_each_row_is_split():
    def denoises(task, batch):
        level, noise = torch.randint(10, (len(batch[0]),)), torch.randn_like(batch[0])
        return F.mse_loss(task.net(batch[0] + level[:, None] * noise), noise[:, :4])

    record = fit(wide(denoises), tables(), MicroBatching(memory_limit=LIMIT))
    assert is_split(record, tables()) == [True] * 3


def test_a_table_that_a_layer_builds_at_its_first_call_is_no_reason_to_stay_whole():
    class Caches(nn.Module):
        table = None

        def forward(self, x):
            self.table = torch.arange(512).cos() if self.table is None else self.table
            return x * self.table

    assert is_split(same_split_run(wide(middle=Caches), tables()), tables()) == [True] * 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a counter", "updates n"),
        ("Python's coin", "generator of Python|rows interact"),
        ("in-batch negatives", "rows interact.*compares rows"),
        ("a metric that is read", "reads or resets the metric total"),
        ("a median", "logged 'median'"),
        ("a root of the loss", "gradient error"),
    ],
)
def test_other_steps_stay_whole_and_the_report_says_why(name, cause, caplog):
    record = same_split_run(with_state(UNUSUAL[name]), tables(2), limit="2MiB", stored=["n"])
    assert is_split(record, tables(2)) == [False] * 2
    assert re.search(f"cannot be split exactly.*({cause})", caplog.text)
