"""Under a limit that the batch does not fit, any step is called once a batch, and ends as plain Lightning's does."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import EfficientStrategy, MemoryLimitError
from tests.support.memory import MIB, peak_of_fit
from tests.support.models import class_loss
from tests.support.same_run import LIMIT, same_run, tables, wide
from tests.support.training import fit


def negatives(task, batch):
    return F.cross_entropy(task.net(batch[0]) @ task.net(batch[0].flip(1)).T, torch.arange(len(batch[0])))


def logs_the_usual(task, batch):
    logits = task.net(batch[0])
    loss = F.cross_entropy(logits, batch[1])
    task.log_dict(
        {"loss": loss.item(), "perplexity": loss.exp(), "right": (logits.argmax(1) == batch[1]).float().mean()}
    )
    task.log("f1", task.f1(logits, batch[1]))
    return loss


def masked_mean(task, batch):
    losses, counted = F.cross_entropy(task.net(batch[0]), batch[1], reduction="none"), batch[1] > 0
    return (losses * counted).sum() / counted.sum().clamp(min=1)


def guarded(task, batch):
    loss = class_loss(task, batch)
    return None if torch.isnan(loss) else loss


ORDINARY = {
    "a mean": class_loss,
    "a masked mean": masked_mean,
    "a sum": lambda task, batch: 0.01 * class_loss(task, batch, reduction="sum"),
    "logs and a metric": logs_the_usual,
    "a test for NaN": guarded,
    "a warm-up by the global step": lambda task, batch: class_loss(task, batch) * min(1.0, (task.global_step + 1) / 3),
    "a penalty on weights": lambda task, batch: class_loss(task, batch) + 0.1 * task.net[0].weight.norm(),
}


def counts(task, batch):
    task.n += 1
    return class_loss(task, batch) * min(1.0, task.n / 10)


def counts_deep_down(task, batch):
    task.state["seen"]["steps"] += 1
    return class_loss(task, batch)


def mixes_by(coin):
    def step(task, batch):
        inputs = (batch[0] + batch[0].flip(0)) / 2 if coin() < 0.5 else batch[0]
        return class_loss(task, (inputs, batch[1]))

    return step


def follows_its_student(task, batch):
    for teacher, student in zip(task.teacher.parameters(), task.net.parameters(), strict=True):
        teacher.data.lerp_(student.data, 0.3)
    return F.mse_loss(task.net(batch[0]), task.teacher(batch[0].flip(1)))


def rebinds_its_teacher(task, batch):
    for teacher, student in zip(task.teacher.parameters(), task.net.parameters(), strict=True):
        teacher.data = 0.7 * teacher.data + 0.3 * student.data
    return F.mse_loss(task.net(batch[0]), task.teacher(batch[0].flip(1)))


def reads_a_metric(task, batch):
    task.total.update(len(batch[0]))
    task.log("so far", task.total.compute())
    return class_loss(task, batch)


def appends(task, batch):
    task.kept.append(batch[0][:, 0])
    return class_loss(task, batch)


def logs_a_median(task, batch):
    task.log("median", batch[0].median())
    return class_loss(task, batch)


def clears_gradients(task, batch):
    task.zero_grad()
    return class_loss(task, batch)


UNUSUAL = {
    "a counter": counts,
    "a nested counter": counts_deep_down,
    "Python's coin": mixes_by(random.random),
    "NumPy's coin": mixes_by(np.random.rand),
    "torch's coin": mixes_by(lambda: torch.rand(1).item()),
    "in-batch negatives": negatives,
    "a teacher's update": follows_its_student,
    "a teacher's new data": rebinds_its_teacher,
    "a metric that is read": reads_a_metric,
    "a list": appends,
    "a median": logs_a_median,
    "a root of the loss": lambda task, batch: class_loss(task, batch).sqrt(),
    "its own zero_grad": clears_gradients,
    "logs and a metric": logs_the_usual,
}


def with_state(step, **more):
    teacher = nn.Linear(6, 16).requires_grad_(False) if step not in (follows_its_student, rebinds_its_teacher) else None
    module = wide(step, n=0, state={"seen": {"steps": 0}}, kept=[], total=tm.SumMetric(), **more)
    module.f1 = tm.F1Score("multiclass", num_classes=4, average="macro")
    module.teacher = teacher or copy.deepcopy(wide().net).requires_grad_(False)
    return module


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_step_runs_once_a_batch_within_the_limit(name):
    step = UNUSUAL[name]
    limit = 2.5 if step in (negatives, follows_its_student, rebinds_its_teacher) else 1.5
    record = same_run(with_state(step), tables(4), limit=f"{limit}MiB", stored=("n", "state", "kept"))
    assert record.calls == 4
    assert not record.messages
    assert (
        peak_of_fit(with_state(step), tables(2), strategy=EfficientStrategy(memory_limit=f"{limit}MiB")) <= limit * MIB
    )


def from_epoch_2(late):
    return lambda task, batch: (late if task.current_epoch >= 2 else class_loss)(task, batch)


def over_a_constant(task, batch):
    count = len(batch[0]) if task.global_step < 4 else 100
    return class_loss(task, batch, reduction="sum") / count


LATE = {
    "a factor leaves zero": lambda task, batch: (
        class_loss(task, batch) + (task.global_step // 5) * 0.1 * class_loss(task, (batch[0].flip(0), batch[1]))
    ),
    "another divisor": over_a_constant,
    "a counter": from_epoch_2(counts),
    "a teacher's update": from_epoch_2(follows_its_student),
    "a median": from_epoch_2(logs_a_median),
}


@pytest.mark.parametrize("name", LATE)
def test_a_step_that_changes_in_mid_run(name):
    module = with_state(LATE[name])
    module.teacher = copy.deepcopy(module.net).requires_grad_(False)
    record = same_run(module, tables(2), limit="2.5MiB", max_epochs=4, stored=["n"])
    assert record.calls == 8


class Sets(Callback):
    def __init__(self, change, step=3):
        self.change, self.step = change, step

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.change(module)


def test_batch_norm_that_starts_to_train():
    module = wide(middle=lambda: nn.BatchNorm1d(512).eval())
    record = same_run(module, tables(5), Sets(nn.Module.train), limit="3MiB")
    assert record.calls == 5
    assert record.module.net[1].middle.num_batches_tracked == 2


class Blends(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 0.0

    def forward(self, x):
        return x - self.factor * x.roll(1, 0)


def test_a_layer_that_starts_to_mix_rows():
    change = Sets(lambda module: setattr(module.net[1].middle, "factor", 1.0))
    record = same_run(wide(middle=Blends, depth=5), tables(5), change, limit="3.5MiB")
    assert record.calls == 5


class Rescales(nn.Module):
    """As LongRoPE does, once any row is past a threshold."""

    def forward(self, x):
        return x / 2 if x.abs().max() > 50 else x


def test_a_layer_that_branches_on_some_rows():
    batches = tables(3)
    batches[1][0][200] *= 500
    record = same_run(wide(middle=Rescales, depth=5), batches, limit="3MiB", tolerance=1e-4)
    assert record.calls == 3


def test_one_bad_row_skips_its_whole_batch_and_no_other():
    batches = tables(3)
    batches[1][0][200] = torch.nan
    record = fit(wide(guarded), batches, strategy=EfficientStrategy(memory_limit=LIMIT))
    assert [bool(each) for each in record.outputs] == [True, False, True]


def test_in_batch_negatives_in_validation():
    module = wide(evaluate=lambda task, batch: task.log("val_loss", negatives(task, batch)))
    batches = tables(2)
    assert "val_loss" in same_run(module, tables(1), limit="1.2MiB", validation=batches).logged[-1]
    assert (
        peak_of_fit(module, tables(1), validation=batches, strategy=EfficientStrategy(memory_limit="1.2MiB"))
        <= 1.2 * MIB
    )


def test_a_later_and_larger_batch_of_negatives():
    batches = [*tables(1, 32), *tables(2)]
    record = same_run(wide(negatives), batches, limit="2.5MiB")
    assert record.calls == 3
    assert peak_of_fit(wide(negatives), batches, strategy=EfficientStrategy(memory_limit="2.5MiB")) <= 2.5 * MIB


def test_where_nothing_exact_fits_the_run_is_refused_unless_allowed():
    module = wide(middle=lambda: nn.BatchNorm1d(512))
    with pytest.raises(MemoryLimitError, match="MicroBatching"):
        fit(module, tables(), strategy=EfficientStrategy(memory_limit=LIMIT))
    record = fit(module, tables(), strategy=EfficientStrategy(memory_limit=LIMIT, allow="inexact_split"))
    assert "BatchNorm" in record.messages[0]
    assert len(record.micro_batches[0][0][0]) >= 64


def test_an_optimizer_that_steps_in_a_gradient_hook():
    def descend(weight):
        weight.data.sub_(0.1 * weight.grad)

    class StepsInBackward(Callback):
        def on_fit_start(self, trainer, module):
            for weight in module.parameters():
                weight.register_post_accumulate_grad_hook(descend)

    assert same_run(wide(), tables(), StepsInBackward()).calls == 3


def test_a_list_on_the_class_gets_one_entry_a_batch():
    class Keeps(type(wide())):
        losses, calls = [], 0

        def training_step(self, batch, batch_idx):
            self.losses.append(loss := class_loss(self, batch))
            type(self).calls += 1
            return loss

    fit(Keeps(wide().net, None), tables(), strategy=EfficientStrategy(memory_limit=LIMIT))
    assert len(Keeps.losses) == Keeps.calls == 3


def test_a_loss_that_is_a_metric_with_a_setting():
    class Scaled(tm.MeanSquaredError):
        scale = 1.0

        def compute(self):
            return self.scale * super().compute()

    def step(task, batch):
        task.criterion.scale = 1.0 + task.global_step
        return task.criterion(task.net(batch[0]), batch[0][:, :4].contiguous())

    same_run(wide(step, criterion=Scaled()), tables())


@pytest.mark.parametrize("step", [class_loss, counts])
def test_a_second_forward_pass_from_a_later_epoch_stays_within_the_limit(step):
    def grows(task, batch):
        return step(task, batch) + (class_loss(task, (-batch[0], batch[1])) if task.current_epoch else 0)

    same_run(with_state(grows), tables(2), max_epochs=2, stored=["n"])
    assert (
        peak_of_fit(with_state(grows), tables(2), max_epochs=2, strategy=EfficientStrategy(memory_limit=LIMIT))
        <= 1.5 * MIB
    )


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_summed_loss_keeps_lightnings_scale(accumulate):
    same_run(wide(ORDINARY["a sum"]), tables(6), accumulate_grad_batches=accumulate)


def test_batches_that_no_weights_make_one_keep_lightnings_weights():
    batches = [*tables(2, 64), *tables(1, 16)]
    same_run(wide(negatives), batches, limit=None, accumulate_grad_batches=2)


def test_one_seed_gives_one_run_whatever_the_clock_says(monkeypatch):
    weights = []
    for seed in range(3):
        noise = random.Random(seed)
        monkeypatch.setattr("lit_efficient.core.timer.seconds", lambda work, device, r=noise: (work(), r.random())[1])
        torch.manual_seed(0)
        strategy = EfficientStrategy(memory_limit=LIMIT, exclude="Compile")
        stop = Sets(lambda module: setattr(module.trainer, "should_stop", True), 1)
        record = fit(wide(middle=nn.Dropout), tables(), stop, strategy=strategy, max_steps=10**5, max_epochs=-1)
        weights.append(record.weights)
    assert all(torch.equal(each, weights[0]) for each in weights)
