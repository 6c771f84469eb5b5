"""Rows that interact only when they are rare or many, which no comparison on a few of them shows."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from tests.support.models import class_loss
from tests.support.same_run import is_split, same_run, tables, wide
from tests.support.training import Task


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


def with_rare_term(task, batch):
    each, is_rare = losses(task, batch), (batch[2] > 1).float()
    return each.mean() + (each * is_rare).sum() / is_rare.sum().clamp(min=1)


def logs_a_rank(task, batch):
    each = losses(task, batch)
    task.log("among the best", ((each[:, None] > each).sum(1) < 10).float().mean())
    return each.mean()


def for_large_batches(task, batch):
    loss = losses(task, batch).mean()
    return loss + task.net[0].weight.square().sum() if len(batch[0]) > 200 else loss


MIXING = {
    "a sum of weights": (lambda task, batch: (losses(task, batch) * batch[2] / batch[2].sum()).sum(), "acts on each"),
    "a maximum": (lambda task, batch: class_loss(task, (batch[0] / batch[2].max(), batch[1])), "acts on each"),
    "a class weight": (
        lambda task, batch: class_loss(task, batch[:2], weight=torch.stack([batch[2].mean(), *torch.ones(3)])),
        "acts on each",
    ),
    "a number": (lambda task, batch: (losses(task, batch) / (batch[2].mean().item() + 0.1)).mean(), None),
    "a hinge": (hinge, "compares rows.*unit @"),
    "a rank": (logs_a_rank, "compares rows"),
    "the worst rows": (lambda task, batch: losses(task, batch).topk(min(8, len(batch[0])))[0].mean(), "ranks.*topk"),
    "the first rows": (lambda task, batch: losses(task, batch)[:24].mean(), "by their place.*:24"),
    "a rare term": (with_rare_term, "different denominators"),
    "a term for large batches": (for_large_batches, "another way for more rows.*> 200"),
}


@pytest.mark.parametrize("name", MIXING)
def test_it_stays_whole(name, caplog):
    step, cause = MIXING[name]
    record = same_run(wide(step), rare_rows(), limit="2.5MiB")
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
    assert is_split(same_run(wide(step), tables(2)), tables(2)) == [True] * 2


def test_a_rank_in_validation():
    same_run(wide(evaluate=logs_a_rank), tables(1), validation=tables(1, rows=512))


def test_parts_with_different_numbers_of_rows_fit():
    def step(task, batch):
        return class_loss(task, batch[:2]) + task.net(batch[2]).square().mean()

    same_run(wide(step), [(x[:16], y[:16], x) for x, y in tables(2)])


STEPS = 0


class CountsInAGlobal(Task):
    def training_step(self, batch, batch_idx):
        global STEPS
        STEPS += 1
        return class_loss(self, batch) * STEPS

    def on_train_start(self):
        globals()["STEPS"] = 0


def test_a_global_counter(caplog):
    same_run(CountsInAGlobal(wide().net, None), tables())
    assert "STEPS += 1" in caplog.text


def lowers_its_rate(task, batch):
    task.optimizers().param_groups[0]["lr"] *= 0.7
    return class_loss(task, batch)


def counts_in_an_array(task, batch):
    task.seen[task.global_step] += 1
    return class_loss(task, batch) * task.seen.sum()


@pytest.mark.parametrize("step", [lowers_its_rate, counts_in_an_array])
def test_state_in_odd_places(step):
    record = same_run(wide(step, seen=np.zeros(100_000)), tables(), stored=["seen"])
    assert is_split(record, tables()) == [False] * 3


def test_a_counter_that_is_named_like_a_derived_weight():
    def step(task, batch):
        task.steps += 1
        return class_loss(task, batch)

    assert same_run(wide(step, steps=0, steps_g=0), tables()).module.steps == 3


class Opens(Callback):
    def __init__(self, make):
        self.make = make

    def on_train_start(self, trainer, module):
        module.more = self.make([torch.full((2, 6), float(each)) for each in range(3)])


@pytest.mark.parametrize("limit", [None, "1.5MiB"])
@pytest.mark.parametrize("make", [iter, itertools.cycle, lambda items: iter(DataLoader(items, batch_size=None))])
def test_an_iterator_on_the_module_loses_no_item(make, limit):
    module = wide(lambda task, batch: class_loss(task, batch) + task.net(next(task.more)).mean())
    assert type(same_run(module, tables(), Opens(make), limit=limit).module.more) is type(make([]))


@pytest.mark.parametrize("derive", [nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_derived_weight(derive):
    module = wide()
    derive(module.net[-1])
    with torch.no_grad():  # with a graph, the derived weight could not be copied
        module.net(torch.zeros(1, 6))
    record = same_run(module, tables(2))
    assert is_split(record, tables(2)) == [derive is nn.utils.weight_norm] * 2
