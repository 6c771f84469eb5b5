"""Validation and test batches are split when they do not fit, with the same metrics."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, TensorDataset

from lit_efficient import BatchScaling, ChunkedLoss, EfficientStrategy, MemoryLimitError, MicroBatching
from tests.fitting.test_prediction import OUTPUTS, Predicting, predict
from tests.support.memory import MIB, Tight, Untrained, peak_of_fit
from tests.support.meters import peak_bytes
from tests.support.models import (
    GPT,
    adamw,
    class_loss,
    gpt,
    mlp,
    ragged,
    table_batch,
    table_batches,
    text_batches,
    token_loss,
    wide_mlp,
)
from tests.support.same_run import same_split_run, tables, wide
from tests.support.training import Evaluated, Task, fit, loader_of, make_trainer


class Outputs(Callback):
    def __init__(self):
        self.all = []

    def on_validation_batch_end(self, trainer, module, outputs, *args):
        self.all.append(outputs)

    on_test_batch_end = on_validation_batch_end


def evaluated(task, evaluate, **attributes):
    return Evaluated(task.net, task.step, task.make_optimizer, evaluate=evaluate, **attributes)


def token_metrics(task, batch):
    logits, counted = task.net(batch[0]), batch[1] != -100
    loss = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
    task.accuracy.update(logits[counted], batch[1][counted])
    task.log_dict({"loss": loss, "perplexity": loss.exp(), "accuracy": task.accuracy, "first": logits[:, 0].mean()})
    task.log("tokens", counted.sum().float(), reduce_fx="sum")
    task.ids += batch[0][:, 0].tolist()
    return {"loss": loss, "predictions": logits.argmax(-1)}


def logged_loss(task, batch):
    task.log("loss", loss := task.step(task, batch))
    return loss


def evaluate(module, stage, batches, *callbacks, **options):
    module, outputs = copy.deepcopy(module), Outputs()
    metrics = getattr(make_trainer(outputs, *callbacks, **options), stage)(module, loader_of(batches), verbose=False)
    return module, metrics[0], outputs.all


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_split_batches_give_the_same_metrics_and_outputs(stage, accelerator, monkeypatch):
    # On CUDA, torch's fused inference path rounds otherwise than the ordinary one, which micro-batches take.
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: accelerator == "cpu")
    tight, batches = Tight(token_metrics, 8), text_batches(3)
    module = evaluated(gpt(), tight, accuracy=tm.Accuracy("multiclass", num_classes=97, top_k=30), ids=[])
    plain, expected, plain_outputs = evaluate(module, stage, batches, accelerator=accelerator)
    tight.most = 4
    found, metrics, outputs = evaluate(module, stage, batches, MicroBatching(), accelerator=accelerator)
    assert tight.failures
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert found.ids == plain.ids
    torch.testing.assert_close(outputs, plain_outputs)


@pytest.mark.parametrize("most", [2, 3])
@pytest.mark.parametrize("class_weights", [None, torch.tensor([1.0, 5.0, 0.2, 2.0])])
def test_class_weights_and_single_rows(most, class_weights):
    def step(task, batch):
        task.log("loss", class_loss(task, batch, weight=class_weights))

    tight = Tight(step, 10)
    module = evaluated(mlp(), tight)
    expected = evaluate(module, "validate", table_batches())[1]
    tight.most = most
    assert evaluate(module, "validate", table_batches(), MicroBatching())[1] == pytest.approx(expected, rel=1e-5)


def test_a_value_that_micro_batches_cannot_give_is_named():
    module = evaluated(mlp(), Tight(lambda task, batch: task.log("spread", batch[0].std(0).mean().nan_to_num()), 5))
    with pytest.raises(MemoryLimitError, match="do not give the whole batch's value of logged 'spread'"):
        evaluate(module, "validate", table_batches(), MicroBatching())
    with pytest.warns(UserWarning, match="validation batch in micro-batches.* logged 'spread'"):
        evaluate(module, "validate", table_batches(), strategy=EfficientStrategy(allow="inexact_split"))


def test_batches_that_fit_run_once_and_whole():
    tight = Tight(logged_loss, 10)
    fit(evaluated(mlp(), tight), table_batches(), MicroBatching(size=2), validation=table_batches(20), max_epochs=2)
    assert tight.seen == [10] * 40


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_failure_in_validation_leaves_training_and_the_number_of_batches(sanity_steps):
    outputs, module = Outputs(), evaluated(mlp(), Tight(logged_loss, 4))
    options = {"validation": table_batches(20), "max_epochs": 2, "num_sanity_val_steps": sanity_steps}
    record = fit(module, table_batches(), MicroBatching(), outputs, **options)
    assert [len(micro_batches) for micro_batches in record.micro_batches] == [1] * 4
    assert len(outputs.all) == 40 + sanity_steps


@pytest.mark.parametrize("callbacks", [[], [ChunkedLoss()]], ids=["plain loss", "chunked loss"])
def test_the_limit_holds_in_validation_with_longer_rows(callbacks):
    module = Evaluated(GPT(500, 32, layers=2, positions=256), token_loss, adamw, evaluate=logged_loss)
    batches, validation, limited = (
        [ragged(32, 0)] * 2,
        [ragged(32, 1), ragged(128, 2)],
        MicroBatching(memory_limit="4MiB"),
    )
    options = {"validation": validation, "num_sanity_val_steps": 1}
    assert peak_of_fit(module, batches, *callbacks, **options) > 4 * MIB
    assert peak_of_fit(module, batches, limited, *callbacks, **options) <= 4 * MIB
    assert peak_bytes(lambda: evaluate(module, "test", validation, limited, *callbacks)) <= 4 * MIB
    found, expected = (evaluate(module, "test", validation, *each)[1] for each in ([limited, *callbacks], []))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stage", ["training", "validation"])
@pytest.mark.parametrize("reduce", [torch.sum, torch.max, torch.mean])
def test_a_rare_event_that_the_checks_rows_do_not_show(stage, reduce):
    def step(task, batch):
        task.log("rare", reduce((batch[0][:, 0] > 50).float()), on_step=True, on_epoch=False)
        return class_loss(task, batch)

    batches = table_batches(3, rows=32)
    batches[1][0][[9, 20], 0] = batches[2][0][[1, 2, 30], 0] = 99
    tight = Tight(step, 32)
    module, options = (mlp(step), {}) if stage == "training" else (evaluated(mlp(), tight), {"validation": batches})
    plain = fit(module, batches, **options)
    tight.most = 8
    found = fit(module, batches, MicroBatching(size=8), **options)
    assert found.logged == [pytest.approx(row) for row in plain.logged]
    assert not found.messages


def appends(task, batch):
    task.outputs.append((loss := class_loss(task, batch)).detach())
    return loss


def test_a_step_that_appends_to_a_list_stays_whole(caplog):
    module, batches = wide(appends, evaluate=appends, outputs=[]), tables(2)
    same_split_run(module, batches, limit="2MiB", stored=["outputs"], validation=tables(1, rows=1024))
    assert caplog.text.count("each call of the step updates outputs") >= 2
    assert "updates outputs" in fit(module, batches, MicroBatching(size=64)).messages[0]


def test_batch_scaling_keeps_validation_within_its_limit():
    module = evaluated(wide_mlp(), logged_loss)
    loader, callback = DataLoader(TensorDataset(*table_batch(600)), 2), BatchScaling(memory_limit="6MiB")
    assert peak_of_fit(module, loader, callback, validation=table_batches(1, rows=2048)) <= 6 * MIB


def test_a_later_row_over_the_limit_is_refused():
    module = evaluated(Task(GPT(500, 32, positions=256), token_loss), logged_loss)
    validation = [ragged(16, 0, 4), ragged(256, 0, 2)]
    with pytest.raises(MemoryLimitError, match=r"`validation_step` needs about"):
        fit(module, [ragged(16, 0, 4)], MicroBatching(memory_limit="1MiB"), validation=validation)


def test_a_validation_row_that_never_fits_is_found_by_the_sanity_check():
    module, validation = evaluated(gpt(), Tight(logged_loss, 64, by_tokens=True)), text_batches(width=96)
    with pytest.raises(MemoryLimitError, match=r"validation step|two rows do not fit"):
        fit(module, text_batches(), MicroBatching(), Untrained(), validation=validation, num_sanity_val_steps=1)


@pytest.mark.parametrize("name", OUTPUTS)
def test_predictions_keep_the_limit_and_their_order(name):
    module, batches, found = Predicting(wide().net, OUTPUTS[name]), tables(2, 2048), []
    assert peak_bytes(lambda: found.extend(predict(module, batches, callback=MicroBatching(memory_limit="3MiB")))) <= (
        3 * MIB
    )
    torch.testing.assert_close(found, predict(module, batches))
