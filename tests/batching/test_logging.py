"""Logs, metrics and returned values are those of the unsplit batch."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm

from lit_efficient import MicroBatching
from lit_efficient.core import devices
from tests.support.memory import Tight
from tests.support.models import VOCABULARY, class_loss, gpt, mlp, table_batches, text_batches
from tests.support.training import Evaluated, fit


def assert_same_logs(module, batches, size=3, **options):
    split, plain = fit(module, batches, MicroBatching(size=size), **options), fit(module, batches, **options)
    assert len(split.micro_batches[0]) > 1
    assert len(split.logged) == len(plain.logged) > 0
    for found, expected in zip(split.logged, plain.logged, strict=True):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-7)
    return split, plain


def logging_step(task, batch):
    tokens, labels = batch
    logits = task.net(tokens)
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    mask = labels != -100
    task.log("loss", loss, on_epoch=True, prog_bar=True)
    task.log("by tokens", loss.item(), on_epoch=True, batch_size=int(mask.sum()))
    task.log("tokens", mask.sum().float(), on_epoch=True, reduce_fx="sum")
    task.log_dict(
        {
            "perplexity": loss.exp(),
            "token mean": logits[..., 0][mask].mean(),
            "row mean": logits[:, 0, 0].mean(),
            "count": mask.sum().float(),
            "rows": len(tokens),
            "largest": logits[mask].max(),
            "rms": logits[mask].square().mean().sqrt(),
            "rate": 0.1,
            "step number": task.global_step,
        }
    )
    if task.global_step == 2:
        task.log("sometimes", mask.sum().float())
    return loss


@pytest.mark.parametrize("accumulate", [1, 2])
def test_scalars_of_every_kind(accumulate, accelerator):
    batches = text_batches(4)
    if accumulate > 1:  # equal token counts, so that stock accumulation is exact as well
        assert len({int((labels != -100).sum()) for _, labels in batches}) == 1
    assert_same_logs(gpt(logging_step), batches, accumulate_grad_batches=accumulate, accelerator=accelerator)


def test_a_root_of_mean_squares_that_the_first_check_cannot_tell_from_a_mean(monkeypatch):
    monkeypatch.setattr("lit_efficient.core.devices._CPU", devices._ACCELERATOR)  # its micro-batches are nearly equal
    assert_same_logs(gpt(logging_step), text_batches(4))


def test_scalars_when_weights_stay_on_the_device(monkeypatch):
    monkeypatch.setattr("lit_efficient.core.devices.is_synchronous", lambda device: False)
    assert_same_logs(gpt(logging_step), text_batches(3))


def test_an_accuracy_beside_a_class_weighted_loss():
    def step(task, batch):
        task.log("accuracy", (task.net(batch[0]).argmax(1) == batch[1]).float().mean(), on_epoch=True)
        return class_loss(task, batch, weight=torch.tensor([0.2, 1.0, 3.3, 0.6]))

    assert_same_logs(mlp(step), table_batches(5))


def test_a_value_that_cannot_be_joined_is_reported(caplog):
    def step(task, batch):
        task.log("spread", batch[0].mean(1).std())
        return class_loss(task, batch)

    assert "logged 'spread'" in fit(mlp(step), table_batches(), MicroBatching(size=5)).messages[0]
    assert "logged 'spread'" in caplog.text


def metric_step(task, batch):
    logits, labels = task.net(batch[0]), batch[1]
    loss = F.cross_entropy(logits, labels)
    task.f1(logits, labels)
    task.log("f1", task.f1, on_step=True, on_epoch=True)
    task.log("auroc", task.auroc(logits, labels))
    task.log_dict(task.together(logits, labels))
    task.updated.update(logits, labels)
    task.log_dict(task.updated, on_step=False, on_epoch=True)
    task.mean_loss(loss)
    task.log("mean loss", task.mean_loss, on_step=True, on_epoch=True)
    task.rows.update(len(labels))
    task.log("rows", task.rows, on_step=False, on_epoch=True)
    return loss


def test_torchmetrics_objects(accelerator):
    classes = {"task": "multiclass", "num_classes": 4, "average": "macro"}
    together = tm.MetricCollection([tm.Precision(**classes), tm.Recall(**classes)])
    module = mlp(
        metric_step,
        f1=tm.F1Score(**classes),
        auroc=tm.AUROC(**classes),
        together=together,
        updated=together.clone(prefix="epoch "),
        mean_loss=tm.MeanMetric(),
        rows=tm.SumMetric(),
    )
    split, _ = assert_same_logs(module, table_batches(3), accelerator=accelerator)
    assert split.logged[-1]["rows"] == 30


class Largest(tm.Metric):
    """Sums each update's largest value, which micro-batches would add several of."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, values):
        self.total += values.max()

    def compute(self):
        return self.total


@pytest.mark.parametrize("kind", [tm.MeanMetric, Largest])
def test_an_update_that_is_too_large_to_hold_back(kind):
    """A few rows of it are small, so the check has to go by the whole batch's size."""

    def step(task, batch):
        task.log("large", task.large(batch[0].abs().repeat(1, 2000)))
        return class_loss(task, batch)

    module, batches = mlp(step, large=kind()), table_batches(2, rows=64)
    if kind is Largest:
        assert "metric 'large' may not add up" in fit(module, batches, MicroBatching(size=16)).messages[0]
    else:
        assert not assert_same_logs(module, batches, 16)[0].messages


def returning_step(task, batch):
    tokens, labels = batch
    logits = task.net(tokens)
    return {
        "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        "first": logits[:, 0].argmax(-1),
        "labels": labels,
        "shifted labels": labels[:, 1:],
        "flat labels": labels.flatten(),
        "names": [f"token {token}" for token in tokens[:, 0].tolist()],
        "nested": {"tokens": (labels != -100).sum(), "pair": (tokens[:, 0], tokens[:, 1].cpu().numpy())},
        "histogram": labels[labels != -100].bincount(minlength=VOCABULARY),
        "note": "same for all",
        "logits": logits,
    }


def test_returned_dicts(accelerator):
    module, batches = gpt(returning_step), text_batches()
    split = fit(module, batches, MicroBatching(size=3), accelerator=accelerator)
    plain = fit(module, batches, accelerator=accelerator)
    for found, expected in zip(split.outputs, plain.outputs, strict=True):
        assert list(found) == list(expected)
        for name in ("names", "note"):
            assert found.pop(name) == expected.pop(name)
        torch.testing.assert_close(found, expected)


def test_none_for_the_whole_batch_skips_it_and_still_logs():
    def step(task, batch):
        task.log("mean", batch[0].mean())
        return None if task.trainer.fit_loop.epoch_loop.batch_idx == 1 else class_loss(task, batch)

    split, plain = assert_same_logs(mlp(step, optimizer=torch.optim.Adam), table_batches(3))
    assert split.outputs[1] == plain.outputs[1] == {}
    torch.testing.assert_close(split.weights, plain.weights, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("stage", ["training", "validation"])
def test_a_metric_that_guesses_whether_it_gets_logits(stage):
    def step(task, batch):
        logits = 3 * task.net(batch[0])[:, 0]
        task.auroc.update(logits, batch[1] % 2)
        task.log("auroc", task.auroc, on_step=False, on_epoch=True)
        return F.binary_cross_entropy_with_logits(logits, batch[1] % 2 * 1.0)

    tight, batches = Tight(step, 16), table_batches(2, 16)
    module = Evaluated(
        mlp().net, tight if stage == "training" else class_loss, evaluate=tight, auroc=tm.AUROC("binary")
    )
    options = {"validation": batches} if stage == "validation" else {}
    plain = fit(module, batches, **options)
    tight.most = 3
    assert fit(module, batches, MicroBatching(), **options).logged[-1] == pytest.approx(plain.logged[-1])
