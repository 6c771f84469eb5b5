"""Accumulated batches give the gradient of one large batch."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import MixedPrecision

from lit_efficient import AveragedAccumulation, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.batching.test_gradients import masked_mean, skips_without_labels
from tests.support.models import (
    class_loss,
    gpt,
    in_batches,
    mlp,
    table_batch,
    table_batches,
    text_batch,
    text_batches,
    token_loss,
)
from tests.support.training import Task, assert_same_gradients, error, fit

WAYS = {
    "AveragedAccumulation": lambda: [AveragedAccumulation()],
    "MicroBatching": lambda: [MicroBatching(size=1)],
    "MicroBatching, auto": lambda: [MicroBatching()],
    "both": lambda: [AveragedAccumulation(), MicroBatching(size=1)],
}


@pytest.fixture(params=WAYS)
def callbacks(request):
    return WAYS[request.param]()


@pytest.mark.parametrize("step", [token_loss, masked_mean, skips_without_labels])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_batches_with_1_30_and_0_labels(callbacks, step, order):
    module, batch = gpt(step), text_batch([5, 30, 8], prompts=[4, 0, 8])
    rows = in_batches(batch, 1)
    record = fit(module, [rows[at] for at in order], *callbacks, accumulate_grad_batches=3)
    assert_same_gradients(record, fit(module, [batch]))


def test_the_short_last_window(callbacks, accelerator):
    module, batch = mlp(), table_batch(10)
    record = fit(
        module, in_batches(batch, 2), *callbacks, accumulate_grad_batches=4, max_epochs=2, accelerator=accelerator
    )
    plain = fit(module, in_batches(batch, 8), max_epochs=2, accelerator=accelerator)
    assert_same_gradients(record, plain)
    assert error(record.weights, plain.weights) < 1e-6
    assert not record.messages


def test_uneven_text_trains_as_one_large_batch_where_stock_does_not(callbacks):
    module, batches = gpt(), text_batches(3)
    small = [each for batch in batches for each in in_batches(batch, 2)]
    record, plain = fit(module, small, *callbacks, accumulate_grad_batches=4), fit(module, batches)
    assert_same_gradients(record, plain)
    assert error(record.weights, plain.weights) < 1e-6
    assert error(fit(module, small, accumulate_grad_batches=4).gradients[0], plain.gradients[0]) > 0.05


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("kind", [AveragedAccumulation, partial(MicroBatching, size=2)])
def test_a_summed_loss_is_added_up_only_when_asked(kind, rows):
    module, batch, options = (
        gpt(partial(token_loss, reduction="sum")),
        text_batch(),
        {"accumulate_grad_batches": 8 // rows},
    )
    assert_same_gradients(fit(module, in_batches(batch, rows), kind(weight_by="sum"), **options), fit(module, [batch]))
    assert_same_gradients(*(fit(module, in_batches(batch, rows), *each, **options) for each in ([kind()], [])))


def test_short_epochs_get_a_warning_with_the_real_batch(callbacks):
    record = fit(mlp(), table_batches(3, rows=4), *callbacks, accumulate_grad_batches=8, max_epochs=2)
    [message] = record.messages
    assert "effective batch is 12 samples" in message


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_constant_loss_is_logged_as_it_is(callbacks, accumulate):
    def constant(task, batch):
        loss = class_loss(task, batch)
        loss = loss - loss.detach() + 2.0
        task.log("loss", loss, on_epoch=True)
        return loss

    record = fit(mlp(constant), table_batches(4), *callbacks, accumulate_grad_batches=accumulate)
    values = [value for row in record.logged for name, value in row.items() if name.startswith("loss")]
    assert values == pytest.approx([2.0] * (4 // accumulate + 1))
    # What callbacks get stays Lightning's convention, whatever the micro-batches.
    assert [float(output["loss"]) * accumulate for output in record.outputs] == pytest.approx([2.0] * 4)


class Validates(Task):
    def validation_step(self, batch, batch_idx):
        self.validated_at.append((self.global_step, self.lr_schedulers().get_last_lr()[0]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("size", [8, 2])
def test_validation_and_schedule_do_not_depend_on_the_micro_batch_size(size):
    module = Validates(mlp().net, class_loss, validated_at=[])
    record = fit(
        module, table_batches(8, 16), MicroBatching(size=size), validation=table_batches(1), val_check_interval=4
    )
    assert record.module.validated_at == [(4, pytest.approx(0.05)), (8, pytest.approx(0.0))]


def test_a_scaler_does_not_drop_a_window_whose_last_batch_is_skipped(callbacks):
    module, batch = gpt(skips_without_labels), text_batch([5, 30, 8], prompts=[4, 0, 8])
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    record = fit(module, in_batches(batch, 1), *callbacks, accumulate_grad_batches=3, plugins=plugin)
    start = fit(module, [], limit_train_batches=0).weights
    assert error(record.weights - start, fit(module, [batch]).weights - start) < 0.01


def test_an_accumulation_schedule():
    module, batch = gpt(), text_batch()
    schedule = GradientAccumulationScheduler({0: 1, 1: 4})
    record = fit(module, in_batches(batch, 2), AveragedAccumulation(), schedule, max_epochs=2)
    assert_same_gradients(record, fit(module, [*in_batches(batch, 2), batch]))


def test_hooks_see_the_finished_gradient_once_a_batch():
    class Watches(Callback):
        def __init__(self):
            self.norms = []

        def on_after_backward(self, trainer, module):
            self.norms.append(float(module.net.head.weight.grad.norm()))

    module, split, plain = gpt(), Watches(), Watches()
    fit(module, text_batches(), MicroBatching(size=3), split)
    fit(module, text_batches(), plain)
    assert split.norms == pytest.approx(plain.norms, rel=1e-5)


def test_batch_norm_is_accumulated_with_a_warning():
    module = mlp(middle=torch.nn.BatchNorm1d(12))
    record = fit(module, table_batches(4), AveragedAccumulation(), accumulate_grad_batches=2)
    assert_same_gradients(record, fit(module, table_batches(4), accumulate_grad_batches=2))
    assert "BatchNorm" in record.messages[0]


def test_nothing_to_accumulate():
    assert "`accumulate_grad_batches` is 1" in fit(mlp(), table_batches(), AveragedAccumulation()).no_effect[0]


def test_lbfgs_cannot_accumulate():
    with pytest.raises(SettingsError, match="LBFGS"):
        fit(mlp(optimizer=torch.optim.LBFGS), table_batches(), AveragedAccumulation(), accumulate_grad_batches=2)


def test_two_weightings_are_refused():
    with pytest.raises(SettingsError, match="different `weight_by`"):
        fit(mlp(), table_batches(), AveragedAccumulation(weight_by="sum"), MicroBatching(weight_by="samples"))
