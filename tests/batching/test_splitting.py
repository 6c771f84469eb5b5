"""What cannot be split is found out, and finding out leaves no trace."""

import copy
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torchmetrics import SumMetric

from lit_efficient import MemoryLimitError, MicroBatching
from lit_efficient.core.errors import SettingsError
from tests.support import models
from tests.support.memory import Tight, out_of_memory
from tests.support.models import LENGTHS, class_loss, gpt, mlp, table_batches, text_batch, text_batches, token_loss
from tests.support.positions import Positions
from tests.support.training import Notes, Task, assert_same_gradients, error, fit, flat


def in_batch_negatives(task, batch):
    scores = task.net(batch[0]) @ task.net(batch[0].flip(1)).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def two_denominators(task, batch, factor=1.0):
    first_states = task.net.hidden(batch[0])[:, 0]
    return token_loss(task, batch) + factor * first_states[:, 0].square().mean()


def mixup(task, batch):
    return class_loss(task, (batch[0] + batch[0][torch.randperm(len(batch[0]))], batch[1]))


def moving_average(task, batch):
    task.center.lerp_(batch[0].mean(0), 0.1)
    return class_loss(task, batch)


def with_center():
    module = mlp(moving_average)
    module.register_buffer("center", torch.zeros(6))
    return module


INEXACT = {
    "BatchNorm": lambda: (mlp(middle=nn.BatchNorm1d(12)), table_batches()),
    "in-batch negatives": lambda: (mlp(in_batch_negatives), table_batches()),
    "different denominators": lambda: (gpt(two_denominators), text_batches()),
    "at random": lambda: (mlp(mixup), table_batches()),
}


def short_of_memory(module, most):
    """A step that runs out of memory on more than ``most`` rows."""
    short = copy.deepcopy(module)
    short.step = Tight(module.step, most)
    return short


@pytest.mark.parametrize("cause", [*INEXACT, "updates center"])
def test_auto_keeps_a_batch_whole_that_cannot_be_split(cause, caplog):
    module, batches = INEXACT[cause]() if cause in INEXACT else (with_center(), table_batches())
    record, plain = fit(module, batches, MicroBatching(trim_padding=False)), fit(module, batches)
    assert all(map(torch.equal, record.module.state_dict().values(), plain.module.state_dict().values()))
    assert not record.messages
    with pytest.raises(MemoryLimitError, match=f"cannot be split exactly.*{cause}"):
        fit(short_of_memory(module, 6), batches, MicroBatching())


@pytest.mark.parametrize("cause", INEXACT)
def test_an_explicit_size_splits_and_warns_once_with_error_and_cause(cause):
    record = fit(*INEXACT[cause](), MicroBatching(size=3))
    [message] = record.messages
    assert re.search(r"gradient error [\d.]+%", message)
    assert cause in message
    assert len(record.micro_batches[1]) > 1


def test_no_micro_batch_of_one_row_reaches_a_model_that_fails_on_it():
    def squeezing(task, batch):
        return F.cross_entropy(task.net(batch[0]).squeeze().softmax(dim=1), batch[1])

    module = mlp(squeezing)
    record = fit(module, table_batches(), MicroBatching(size=3))
    assert_same_gradients(record, fit(module, table_batches()))
    assert [len(labels) for _, labels in record.micro_batches[0]] == [3, 3, 2, 2]


def test_a_small_inexact_term_is_found():
    record = fit(gpt(lambda task, batch: two_denominators(task, batch, 1e-3)), text_batches(), MicroBatching(size=3))
    assert "different denominators" in record.messages[0]


def test_frozen_batch_norm_splits():
    module = mlp(middle=nn.BatchNorm1d(12).eval())
    record = fit(module, table_batches(), MicroBatching(size=3))
    assert_same_gradients(record, fit(module, table_batches()))
    assert not record.messages


def test_a_wrong_weight_by_is_named():
    record = fit(gpt(), text_batches(), MicroBatching(size=3, weight_by="samples"))
    assert "with `weight_by: auto` the split is exact" in record.messages[0]


def test_rows_of_equal_length_do_not_settle_anything():
    """Only a later, uneven batch can show that two terms have different denominators."""
    batches = [text_batch([9] * 8), text_batch(seed=1)]
    assert not fit(gpt(two_denominators), batches[:1], MicroBatching(size=4)).messages
    assert "different denominators" in fit(gpt(two_denominators), batches, MicroBatching(size=4)).messages[0]


def split_until_it_is_wrong(step, batches):
    """The batches do not fit, so the run ends at the first that cannot be split."""
    module, updates = short_of_memory(gpt(step), 6), Callback()
    updates.on_before_optimizer_step = lambda trainer, module, _: found.append(
        flat(p.grad for p in module.parameters())
    )
    found = []
    with pytest.raises(MemoryLimitError, match="different denominators"):
        fit(module, batches, MicroBatching(), updates)
    module.step = step
    plain = fit(module, batches).gradients
    assert all(error(*pair) < 1e-5 for pair in zip(found, plain, strict=False))
    return len(found)


def test_a_term_that_joins_the_loss_later_is_checked_before_it_is_split():
    def step(task, batch):
        return (token_loss if task.global_step < 2 else two_denominators)(task, batch)

    assert split_until_it_is_wrong(step, text_batches(4)) == 2


def test_a_term_whose_factor_starts_at_zero_is_found():
    def step(task, batch):
        return two_denominators(task, batch, task.global_step / 10)

    assert split_until_it_is_wrong(step, text_batches(3)) == 0


def test_a_first_batch_without_labels_only_delays_the_checks(caplog):
    fit(gpt(), [text_batch(prompts=LENGTHS), text_batch()], MicroBatching(size=4), positions := Positions())
    assert re.search("step 1: loss: weighted by .* gradient error", caplog.text)
    assert positions.most() == sum(LENGTHS)


def test_a_check_that_runs_out_of_memory_takes_fewer_rows(caplog):
    def tight(task, batch):
        if len(batch[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return token_loss(task, batch)

    module = gpt(tight)
    record = fit(module, text_batches(), MicroBatching(size=2))
    module.step = token_loss
    assert_same_gradients(record, fit(module, text_batches()))
    assert "on 2 rows" in caplog.text


def test_a_fault_of_the_step_surfaces():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(mlp(lambda task, batch: task.net(batch[0][:, :5]).sum()), table_batches(), MicroBatching(size=2))


class StochasticDepth(nn.Module):
    def forward(self, inputs):
        return inputs + inputs.sin() * inputs.new_empty(len(inputs), 1).bernoulli_(0.8)


class Noise(nn.Module):
    def forward(self, inputs):
        scale = torch.rand(len(inputs), 1, device=inputs.device)
        return torch.distributions.Normal(inputs, 1.0).rsample() + torch.randn_like(inputs) * scale


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs.view(-1, 3, 4))[0].flatten(1)


RANDOM = {
    "gpt": lambda: (gpt(dropout=0.3), text_batches(1)),
    "llama": lambda: (models.transformer("llama", dropout=0.3), [models.encoded()]),
    "bert": lambda: (models.transformer("bert", dropout=0.3), [models.transformer_batch("bert")]),
    "stochastic depth": lambda: (mlp(middle=StochasticDepth()), table_batches(1)),
    "noise": lambda: (mlp(middle=Noise()), table_batches(1)),
    "lstm": lambda: (mlp(middle=Recurrent()), table_batches(1)),
}


@pytest.mark.parametrize("name", RANDOM)
def test_randomness_is_no_reason_to_refuse(name, caplog, accelerator):
    record = fit(*RANDOM[name](), MicroBatching(size=3), accelerator=accelerator)
    assert not record.messages
    assert float(re.search(r"gradient error (\S+) on", caplog.text)[1]) < 1e-5


def test_dropout_does_not_hide_batch_norm():
    module = mlp(middle=nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(12)))
    assert "BatchNorm" in fit(module, table_batches(), MicroBatching(size=4)).messages[0]


def under_own_autocast(step):
    def autocasting(task, batch):
        with torch.autocast(task.device.type, torch.bfloat16):
            return step(task, batch)

    return autocasting


def only_in_bf16(step):
    def picky(task, batch):
        if not torch.is_autocast_enabled(task.device.type) and task.net.head.weight.dtype != torch.bfloat16:
            raise RuntimeError("FlashAttention only supports fp16 and bf16")
        return step(task, batch)

    return picky


@pytest.mark.parametrize(
    ("precision", "wrap"),
    [
        ("bf16-mixed", lambda step: step),
        ("bf16-true", lambda step: step),
        ("bf16-mixed", only_in_bf16),
        ("bf16-true", only_in_bf16),
        ("32-true", under_own_autocast),
    ],
)
def test_bf16_is_accepted_and_rejected_correctly(precision, wrap, accelerator, caplog):
    options = {"precision": precision, "accelerator": accelerator}
    module = gpt(wrap(token_loss))
    record = fit(module, text_batches(1), MicroBatching(size=3), **options)
    assert not record.messages
    assert "one packed row" in caplog.text
    assert_same_gradients(record, fit(module, text_batches(1), **options), tolerance=0.03)
    assert fit(gpt(wrap(two_denominators)), text_batches(1), MicroBatching(size=3), **options).messages


def test_a_real_gradient_scaler(accelerator):
    def run(*callbacks):
        scaler = torch.amp.GradScaler(accelerator, init_scale=2.0**14)
        plugin = MixedPrecision("16-mixed", accelerator, scaler)
        record = fit(
            module, text_batches(3), *callbacks, plugins=plugin, gradient_clip_val=1.0, accelerator=accelerator
        )
        return record, scaler.get_scale()

    module = gpt()
    (split, split_scale), (plain, plain_scale) = run(MicroBatching(size=1)), run()
    assert_same_gradients(split, plain, tolerance=5e-3)
    assert split_scale == plain_scale == 2.0**14


def test_lazy_layers_are_initialised_by_the_real_step():
    module = Task(nn.LazyLinear(4), class_loss)
    record = fit(copy.deepcopy(module), table_batches(3), MicroBatching(size=4))
    assert error(record.weights, fit(module, table_batches(3)).weights) < 1e-6


class Restless(Task):
    """Changes all that a trial puts back."""

    def __init__(self):
        super().__init__(mlp(middle=nn.Dropout(0.2)).net, None)
        self.register_buffer("rows_seen", torch.zeros(()))
        self.rows, self.calls, self.history = SumMetric(), 0, []

    def training_step(self, batch, batch_idx):
        self.rows_seen += len(batch[0])
        self.rows.update(torch.ones(len(batch[0])))
        self.calls += 1
        self.history.append((random.random(), np.random.rand()))
        self.net[3].training = not self.net[3].training
        self.optimizers().param_groups[0]["lr"] *= 0.7
        if len(batch[0]) == 10:
            self.shortages.append(None)
            if len(self.shortages) == 1:
                raise out_of_memory()
        self.logger.log_metrics({"direct": 1.0})
        self.log("rows", float(len(batch[0])), on_epoch=True, reduce_fx="sum")
        return class_loss(self, batch)


def test_the_check_leaves_no_trace(caplog):
    """One shortage brings the check, which finds that the batches have to stay whole."""
    module, runs = Restless(), []
    for callbacks in ([], [MicroBatching()]):
        random.seed(0), np.random.seed(0)
        module.shortages = Notes([] if callbacks else [None])
        runs.append(fit(module, table_batches(3), *callbacks))
    plain, checked = runs
    assert "cannot be split exactly" in caplog.text
    assert torch.equal(checked.weights, plain.weights)
    assert checked.logged == plain.logged
    for name in ("calls", "history", "rows_seen"):
        assert getattr(checked.module, name) == getattr(plain.module, name)
    assert checked.module.rows.compute() == plain.module.rows.compute() == 30
    assert checked.module.net[3].training == plain.module.net[3].training


def test_trials_print_nothing(capsys):
    fit(
        mlp(lambda task, batch: task.print("a step") or class_loss(task, batch)),
        table_batches(1),
        MicroBatching(size=5),
    )
    assert capsys.readouterr().out.count("a step") == 2


@pytest.mark.parametrize("through_data", [False, True])
def test_a_trial_that_has_written_to_a_weight_stops_the_run(through_data):
    def distilling(task, batch):
        with torch.no_grad():
            (task.teacher.weight.data if through_data else task.teacher.weight).lerp_(task.net[0].weight, 0.5)
        return class_loss(task, batch)

    module = mlp(distilling, teacher=nn.Linear(6, 12).requires_grad_(False))
    with pytest.raises(SettingsError, match=r"writes to a weight.*on_train_batch_end"):
        fit(module, table_batches(), MicroBatching(size=4))
