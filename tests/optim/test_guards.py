"""Fused optimizers, gradient scalers and 16-bit weights."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lit_efficient import AutoPrecision, EfficiencyMonitor, MixtureOfExperts
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.precision import plugin
from lit_efficient.techniques.precision.hardware import Hardware
from tests.support.models import class_loss
from tests.support.optimizers import Rates, fit_with, two_groups, wide
from tests.support.training import Task, error, flat


@pytest.fixture(params=["stock", "ours"])
def fit_mixed(request, monkeypatch, accelerator):
    """Fits with LeanOptimizer under Lightning's plugin, or with AutoPrecision alone."""

    def run(mode, module, *callbacks, name="fused", **settings):
        if request.param == "ours":
            monkeypatch.setattr(plugin, "inspect_hardware", lambda device: Hardware("it", mode, "says so"))
            return fit_with(None, module, *callbacks, plugins=AutoPrecision(), accelerator=accelerator, **settings)
        plugins = None if mode == "32-true" else MixedPrecision(mode, accelerator)
        return fit_with(name, module, *callbacks, plugins=plugins, accelerator=accelerator, **settings)

    return run


@pytest.mark.parametrize("mode", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("limit", [0.01, 100.0])
def test_an_optimizer_that_was_built_fused_is_clipped_on_unscaled_gradients(mode, limit, fit_mixed):
    module = wide(partial(torch.optim.SGD, lr=1.0, fused=True))
    record = fit_mixed(mode, module, gradient_clip_val=limit, max_steps=1)
    gradient = fit_with(None, module, max_steps=1).gradients[0]
    assert 0.01 < gradient.norm() < 100
    assert error(flat(module.parameters()) - record.weights, gradient * min(1, limit / gradient.norm())) < 0.02


def test_fused_and_unfused_adam_agree_under_fp16(fit_mixed):
    module, records = wide(), []
    for fused in (True, False):
        module.make_optimizer = partial(two_groups, fused=fused)
        records.append(fit_mixed("16-mixed", module, gradient_clip_val=1.0, max_steps=5, max_epochs=2))
    moments = [flat(state["exp_avg"] for state in each.trainer.optimizers[0].state.values()) for each in records]
    assert error(records[0].weights, records[1].weights) < 1e-4
    assert error(*moments) < 1e-2


def overflowing(step, task, batch):
    loss = class_loss(task, batch)
    if task.global_step == step:
        loss.register_hook(lambda gradient: gradient * torch.inf)
    return loss


@pytest.mark.parametrize(("name", "strategy"), [("fused", "auto"), (None, "efficient")])
def test_by_default_the_schedule_goes_on_after_a_skipped_step_as_in_plain_lightning(name, strategy):
    module, found, expected = wide(), Rates(), Rates()
    module.step = partial(overflowing, 1)
    record = fit_with(name, module, found, strategy=strategy, plugins=MixedPrecision("16-mixed", "cpu"))
    plain = fit_with(None, module, expected, plugins=MixedPrecision("16-mixed", "cpu"))
    assert not record.gradients[1].isfinite().all()
    assert found.seen == expected.seen
    assert error(record.weights, plain.weights) < 1e-4


@pytest.mark.parametrize("strategy", ["auto", "efficient"])
@pytest.mark.parametrize("skipped", [0, 1])
def test_weights_and_schedule_stand_still_when_the_scaler_skips(skipped, strategy, fit_mixed):
    weights = []

    class Weights(Rates):
        def on_train_batch_start(self, trainer, module, *_):
            weights.append(flat(module.parameters()))

    module, rates, plain = wide(), Weights(), Rates()
    fit_with(None, module, plain)
    module.step = partial(overflowing, skipped)
    record = fit_mixed("16-mixed", module, rates, name="adamw_torch_fused", strategy=strategy)
    assert [torch.equal(*pair) for pair in pairwise(weights)] == [skipped == 0, skipped == 1]
    assert rates.seen == plain.seen[: 2 * skipped + 2] + plain.seen[2 * skipped : 4]
    assert "lr_scheduler.step()" not in record.warned


def test_gradients_that_always_overflow_are_reported(fit_mixed):
    def step(task, batch):
        loss = class_loss(task, batch)
        loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    module = wide()
    module.step = step
    assert "the model does not learn" in fit_mixed("16-mixed", module, max_epochs=6).warned


def test_fp16_weights_under_a_scaler_are_refused_before_training(fit_mixed):
    with pytest.raises(SettingsError, match=r"net.0.weight is trained as an fp16 weight.*dtype=torch.float32"):
        fit_mixed("16-mixed", wide().half())


def test_fp16_weights_without_a_scaler_get_a_warning():
    assert "trained as an fp16 weight" in fit_with("fused", wide(), precision="16-true").warned


def test_bf16_weights_are_warned_of_only_if_their_updates_round_away(fit_mixed):
    slow, fast = (wide(partial(torch.optim.AdamW, lr=rate)).bfloat16() for rate in (1e-5, 1e-2))
    assert fit_mixed("bf16-mixed", slow).warned.count("`name: adamw_bf16`") == 1
    assert "round away" not in fit_mixed("bf16-mixed", fast).warned


def test_small_updates_of_a_bf16_weight_add_up_only_with_stochastic_rounding(accelerator):
    layer = nn.Linear(1, 64, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = partial(torch.optim.AdamW, lr=1e-4, weight_decay=0)
    module = Task(layer, lambda task, batch: task.net(batch).sum(), optimizer)
    settings = {"batches": [torch.ones(1, 1)] * 1000, "precision": "bf16-true", "accelerator": accelerator}
    rounded, plain = fit_with("adamw_bf16", module, **settings), fit_with("fused", module, **settings, max_steps=50)
    assert float(rounded.weights.mean()) == pytest.approx(0.9, abs=0.015)
    assert "round away" not in rounded.warned
    assert float(plain.weights.mean()) == 1
    assert "100.0% of the bf16 weights will round away" in plain.warned


def test_bf16_moments_decay_as_those_in_32_bits(accelerator):
    layer = nn.Linear(1, 1024, bias=False)
    nn.init.ones_(layer.weight)
    module = Task(layer, lambda task, batch: task.net(batch).sum(), torch.optim.AdamW)
    settings = {"batches": [torch.full((1, 1), 64.0)] + [torch.ones(1, 1) / 4] * 400, "accelerator": accelerator}
    found, expected = (fit_with(name, module, **settings) for name in ("adamw_bf16", None))
    (state,), (precise,) = (each.trainer.optimizers[0].state.values() for each in (found, expected))
    for key in ("exp_avg", "exp_avg_sq"):
        assert state[key].dtype == torch.bfloat16
        assert float(state[key].float().mean()) == pytest.approx(float(precise[key].mean()), rel=0.01)
    assert 1 - float(found.weights.mean()) == pytest.approx(1 - float(expected.weights.mean()), rel=0.03)


def test_weights_in_32_bits_beside_bf16_ones_get_plain_adamw():
    module = wide()
    module.unused = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    start = flat(module.parameters())
    found, expected = (fit_with(name, module, precision="32-true", max_epochs=2) for name in ("adamw_bf16", None))
    assert error(found.weights - start, expected.weights - start) < 1e-4


def test_stochastic_rounding_leaves_the_models_random_numbers_alone():
    fit_with("adamw_bf16", module := wide())
    found = torch.rand(3)
    fit_with(None, module)
    assert torch.equal(found, torch.rand(3))


class SignDescent(torch.optim.Optimizer):
    def __init__(self, weights, **settings):
        super().__init__(weights, settings)

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.01 * weight.grad.sign()


@pytest.mark.parametrize("settings", [{}, {"lr": None}], ids=str)
def test_an_optimizer_without_a_rate_trains_as_it_is(settings):
    module = wide(partial(SignDescent, **settings))
    plain = fit_with(None, module, precision="bf16-true")
    found = fit_with(None, module, EfficiencyMonitor(report=False), strategy="efficient", precision="bf16-true")
    assert error(found.weights, plain.weights) < 1e-2
    assert "round away" not in found.warned
    assert fit_with(None, module, plugins=AutoPrecision()).trainer.global_step == 3
    with pytest.raises(SettingsError, match="your SignDescent has none"):
        fit_with("adafactor", module)


def test_experts_resume_from_a_dense_run_without_a_rate(tmp_path):
    module = Task(nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 6)), class_loss, SignDescent)
    fit_with(None, module).trainer.save_checkpoint(path := tmp_path / "dense.ckpt")
    assert fit_with(None, module, MixtureOfExperts(experts=2), ckpt_path=path, max_epochs=2).trainer.global_step == 6
