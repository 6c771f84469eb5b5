"""Steps built from parts that start at random, under random limits and failures, end as plain Lightning's do."""

import random
from dataclasses import dataclass
from queue import SimpleQueue
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import torchmetrics as tm
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import EfficientStrategy
from tests.support.same_run import same_run, tables, wide

STEPS = 6


def counter(task, work):
    task.n += 1
    work.factor = work.factor * min(1.0, task.n / 5)


def history(task, work):
    task.kept.append(work.inputs[:, 0].sum())


def centre(task, work):
    task.centre.lerp_(work.inputs.mean(0), 0.5)
    work.inputs = work.inputs - task.centre


def teacher(task, work):
    task.teacher.weight.data.lerp_(task.net[0].weight.data, 0.5)
    work.inputs = work.inputs + task.teacher(work.inputs)[:, :6]


def coin(task, work):
    work.inputs = (work.inputs + work.inputs.flip(0)) / 2 if random.random() < 0.5 else work.inputs


def schedule(task, work):
    work.factor = work.factor * (1 + task.global_step) / 3


def negatives(task, work):
    work.terms.append(0.3 * F.cross_entropy(work.logits @ work.logits.flip(1).T, torch.arange(len(work.logits))))


def spread(task, work):
    work.terms.append(work.logits.std(0).mean())


def summed(task, work):
    work.terms.append(1e-3 * work.logits.square().sum())


def of_some_rows(task, work):
    chosen = work.labels == 0
    work.terms.append((work.logits[:, 0] * chosen).sum() / chosen.sum().clamp(min=1))


def floor(task, work):
    work.terms.append((work.logits.square().mean() - 0.3).relu())


def logs(task, work):
    task.log_dict({"right": (work.logits.argmax(1) == work.labels).float().mean(), "top": work.logits.max()})


def median(task, work):
    task.log("median", work.logits.median(), on_epoch=True)


def metric(task, work):
    task.log("f1", task.f1(work.logits, work.labels))


def running_total(task, work):
    task.total.update(work.logits.detach().square().sum())
    task.log("total", task.total.compute())


def skips(task, work):
    work.skips = bool((work.inputs[:, 0] > 2.9).any()) and task.global_step % 2


BEFORE = [counter, history, centre, teacher, coin, schedule]
AFTER = [negatives, spread, summed, of_some_rows, floor, logs, median, metric, running_total, skips]


@dataclass
class Step:
    """Failures wait in queues, so that a retry does not bring back one that has happened."""

    starts: dict
    failures: dict

    def __call__(self, task, batch):
        index = task.trainer.fit_loop.epoch_loop.batch_idx
        work = SimpleNamespace(inputs=batch[0], labels=batch[1], factor=1.0, terms=[], skips=False)
        active = [part for part, start in self.starts.items() if index >= start]
        for part in (each for each in active if each in BEFORE):
            part(task, work)
        work.logits = task.net(work.inputs)
        for part in (each for each in active if each in AFTER):
            part(task, work)
        loss = work.factor * sum(work.terms, F.cross_entropy(work.logits, work.labels))
        task.log("loss", loss, on_epoch=True)
        if isinstance(task.trainer.strategy, EfficientStrategy):
            where = None if index not in self.failures or self.failures[index].empty() else self.failures[index].get()
            if where == "forward":
                fail()
            if where == "backward":
                work.logits.register_hook(fail)
        return None if work.skips else loss

    def __deepcopy__(self, memo):
        queues = {index: SimpleQueue() for index in self.failures}
        for index, where in self.failures.items():
            queues[index].put(where)
        return Step(self.starts, queues)


def fail(_=None):
    raise torch.OutOfMemoryError


class Thaws(Callback):
    def __init__(self, start):
        self.start = start

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.net[2].train(batch_idx >= self.start)


@settings(max_examples=10, phases=[Phase.explicit, Phase.generate])  # shrinking would take minutes
@example({counter: 0, teacher: 1}, {}, 0.7, 0)
@example({centre: 2, history: 0}, {2: "backward"}, None, STEPS)
@given(
    st.dictionaries(st.sampled_from(BEFORE + AFTER), st.integers(0, STEPS - 1), max_size=3),
    st.dictionaries(st.integers(0, STEPS - 1), st.sampled_from(["forward", "backward"]), max_size=2),
    st.sampled_from([None, 0.7, 0.9, 1.2]),
    st.integers(0, 3 * STEPS),
)
def test_any_step_ends_as_the_plain_run_does(starts, failures, mebibytes, batch_norm_trains_from):
    torch.manual_seed(0)
    failures = {} if teacher in starts else failures  # a second call does not put weights back
    metrics = {"f1": tm.F1Score("multiclass", num_classes=4), "total": tm.SumMetric()}
    module = wide(Step(starts, failures), n=0, kept=[], teacher=nn.Linear(6, 16).requires_grad_(False), **metrics)
    module.net.insert(2, nn.BatchNorm1d(16))
    module.register_buffer("centre", torch.zeros(6))
    limit = mebibytes and int(mebibytes * 2**20)
    # Slices of each block's rows fit every one of these limits, so a refusal is a failure.
    same_run(
        module, tables(STEPS, 96), Thaws(batch_norm_trains_from), limit=limit, stored=("n", "kept"), tolerance=1e-4
    )
