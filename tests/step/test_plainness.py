"""Under a limit that the batch does not fit, only a plain step is split. Every run ends as plain Lightning's does."""

import copy
import random
import re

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
from tests.support.same_run import LIMIT, is_split, same_run, tables, wide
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


PLAIN = {
    "a mean": class_loss,
    "a masked mean": masked_mean,
    "a sum": lambda task, batch: 0.01 * class_loss(task, batch, reduction="sum"),
    "logs and a metric": logs_the_usual,
    "a test for NaN": guarded,
    "a warm-up by the global step": lambda task, batch: class_loss(task, batch) * min(1.0, (task.global_step + 1) / 3),
    "a penalty on weights": lambda task, batch: class_loss(task, batch) + 0.1 * task.net[0].weight.norm(),
}


@pytest.mark.parametrize("name", PLAIN)
def test_an_ordinary_step_is_split_and_pays_for_no_recomputation(name, caplog):
    record = same_run(wide(PLAIN[name], f1=tm.F1Score("multiclass", num_classes=4, average="macro")), tables())
    assert is_split(record, tables()) == [True] * 3
    assert not re.search("checkpointing|slices", caplog.text)


def test_noise_for_each_row_is_plain():
    def denoises(task, batch):
        level, noise = torch.randint(10, (len(batch[0]),)), torch.randn_like(batch[0])
        return F.mse_loss(task.net(batch[0] + level[:, None] * noise), noise[:, :4])

    record = fit(wide(denoises), tables(), strategy=EfficientStrategy(memory_limit=LIMIT))
    assert is_split(record, tables()) == [True] * 3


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
    "a counter": (counts, "changes self.n.*task.n \\+= 1"),
    "a nested counter": (counts_deep_down, "changes self.state.*\\+= 1"),
    "Python's coin": (mixes_by(random.random), "generator of Python.*coin"),
    "NumPy's coin": (mixes_by(np.random.rand), "generator of Python.*coin"),
    "torch's coin": (mixes_by(lambda: torch.rand(1).item()), "one random draw for the whole batch.*torch.rand"),
    "in-batch negatives": (negatives, "rows interact.*task.net\\(batch\\[0\\]\\) @"),
    "a teacher's update": (follows_its_student, "writes to a weight.*lerp_"),
    "a teacher's new data": (rebinds_its_teacher, "writes to a weight.*teacher.data ="),
    "a metric that is read": (reads_a_metric, "reads or resets the metric total"),
    "a list": (appends, "changes self.kept.*append"),
    "a median": (logs_a_median, "logged 'median'"),
    "a cap on the loss": (lambda task, batch: class_loss(task, batch).clamp(max=9), "threshold.*clamp"),
    "a root of the loss": (lambda task, batch: class_loss(task, batch).sqrt(), "no sum over rows.*sqrt"),
    "its own zero_grad": (clears_gradients, "clears the gradients.*zero_grad"),
}


def with_state(step, **more):
    teacher = nn.Linear(6, 16).requires_grad_(False) if step not in (follows_its_student, rebinds_its_teacher) else None
    module = wide(step, n=0, state={"seen": {"steps": 0}}, kept=[], total=tm.SumMetric(), **more)
    module.teacher = teacher or copy.deepcopy(wide().net).requires_grad_(False)
    return module


@pytest.mark.parametrize("name", UNUSUAL)
def test_any_other_step_runs_whole_within_the_limit_and_the_report_gives_its_line(name, caplog):
    step, cause = UNUSUAL[name]
    limit = 2.5 if step in (negatives, follows_its_student, rebinds_its_teacher) else 1.5
    record = same_run(with_state(step), tables(4), limit=f"{limit}MiB", stored=("n", "state", "kept"))
    assert is_split(record, tables(4)) == [False] * 4
    assert re.search(cause, caplog.text)
    assert "up to a forward pass" in caplog.text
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
def test_a_step_that_changes_in_mid_run_is_split_only_until_then(name):
    module = with_state(LATE[name])
    module.teacher = copy.deepcopy(module.net).requires_grad_(False)
    record = same_run(module, tables(2), limit="2.5MiB", max_epochs=4, stored=["n"])
    split = is_split(record, tables(2))
    assert split[:4] == [True] * 4
    assert not any(split[5:])


class Sets(Callback):
    def __init__(self, change, step=3):
        self.change, self.step = change, step

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.change(module)


def test_batch_norm_that_starts_to_train():
    module = wide(middle=lambda: nn.BatchNorm1d(512).eval())
    record = same_run(module, tables(5), Sets(nn.Module.train), limit="3MiB")
    assert is_split(record, tables(5)) == [True] * 3 + [False] * 2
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
    assert is_split(record, tables(5)) == [True] * 3 + [False] * 2


class Rescales(nn.Module):
    """As LongRoPE does, once any row is past a threshold."""

    def forward(self, x):
        return x / 2 if x.abs().max() > 50 else x


def test_a_layer_that_branches_on_some_rows():
    batches = tables(3)
    batches[1][0][200] *= 500
    record = same_run(wide(middle=Rescales, depth=5), batches, limit="3MiB", tolerance=1e-4)
    assert is_split(record, batches)[:2] == [True, False]


def test_one_bad_row_skips_its_whole_batch_and_no_other():
    batches = tables(3)
    batches[1][0][200] = torch.nan
    record = fit(wide(guarded), batches, strategy=EfficientStrategy(memory_limit=LIMIT))
    assert [bool(each) for each in record.outputs] == [True, False, True]
    assert is_split(record, batches)[-1]


@pytest.mark.parametrize("stage", ["training", "validation"])
def test_a_metric_that_guesses_whether_it_gets_logits(stage):
    def step(task, batch):
        logits = 3 * task.net(batch[0])[:, 0]
        task.auroc.update(logits, batch[1] % 2)
        task.log("auroc", task.auroc, on_step=False, on_epoch=True)
        return F.binary_cross_entropy_with_logits(logits, batch[1] % 2 * 1.0)

    def tight(task, batch):
        if len(batch[0]) > 3 and task.trainer.is_short:
            raise torch.OutOfMemoryError
        return step(task, batch)

    class Short(Callback):
        def setup(self, trainer, *_, **__):
            trainer.is_short = isinstance(trainer.strategy, EfficientStrategy)

    module = wide(tight if stage == "training" else class_loss, evaluate=tight, auroc=tm.AUROC("binary"))
    options = {"validation": tables(2, 16)} if stage == "validation" else {}
    assert "auroc" in same_run(module, tables(2, 16), Short(), limit=None, **options).logged[-1]


def test_in_batch_negatives_in_validation(caplog):
    module = wide(evaluate=lambda task, batch: task.log("val_loss", negatives(task, batch)))
    batches = tables(2)
    assert "val_loss" in same_run(module, tables(1), limit="1.2MiB", validation=batches).logged[-1]
    assert "stay whole, with their layers in slices" in caplog.text
    assert (
        peak_of_fit(module, tables(1), validation=batches, strategy=EfficientStrategy(memory_limit="1.2MiB"))
        <= 1.2 * MIB
    )


def test_a_later_and_larger_batch_of_negatives():
    batches = [*tables(1, 32), *tables(2)]
    record = same_run(wide(negatives), batches, limit="2.5MiB")
    assert is_split(record, batches) == [False] * 3
    assert peak_of_fit(wide(negatives), batches, strategy=EfficientStrategy(memory_limit="2.5MiB")) <= 2.5 * MIB


def test_where_nothing_exact_fits_the_run_is_refused_unless_allowed():
    module = wide(middle=lambda: nn.BatchNorm1d(512))
    with pytest.raises(MemoryLimitError, match=r"(?s)BatchNorm.*allow: \[inexact_split\]"):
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

    assert is_split(same_run(wide(), tables(), StepsInBackward()), tables()) == [False] * 3


def test_a_list_on_the_class_keeps_no_entry_of_a_trial():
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


def test_a_table_that_a_layer_builds_at_its_first_call_is_no_reason_to_stay_whole():
    class Caches(nn.Module):
        table = None

        def forward(self, x):
            self.table = torch.arange(512).cos() if self.table is None else self.table
            return x * self.table

    assert is_split(same_run(wide(middle=Caches), tables()), tables()) == [True] * 3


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
    same_run(wide(PLAIN["a sum"]), tables(6), accumulate_grad_batches=accumulate)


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
