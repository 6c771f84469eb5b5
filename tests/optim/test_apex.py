"""``adamw_apex_fused`` trains as torch's AdamW does. Apex is a double here, and the CPU passes for a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from tests.support.models import class_loss
from tests.support.optimizers import BATCHES, fit_with, two_groups, wide
from tests.support.training import Task, error, flat

APEX = "adamw_apex_fused"


class FusedAdam(torch.optim.Optimizer):
    """Has Apex's habits: it lists the weights once, counts steps by group, and reads raw memory."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0})
        self.param_groups_master = [{"params": [None] * len(group["params"])} for group in self.param_groups]

    def zero_grad(self):
        super().zero_grad()

    def step(self, closure=None):
        loss = closure and closure()
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
            group["step"] = group.get("step", 0) + 1
            for weight, _ in zip(group["params"], masters["params"], strict=False):
                if weight.grad is not None:
                    state = self.state[weight]
                    if not state:
                        state.update({key: torch.zeros_like(weight.data).float() for key in ("exp_avg", "exp_avg_sq")})
                    kernel(weight.data, weight.grad.float(), state["exp_avg"], state["exp_avg_sq"], group)
        return loss


def kernel(weight, gradient, mean, square, group):
    assert {(each.dtype, each.stride()) for each in (mean, square)} == {(torch.float32, weight.stride())}
    (beta1, beta2), step = group["betas"], group["step"]
    mean.lerp_(gradient, 1 - beta1)
    square.lerp_(gradient.square(), 1 - beta2)
    change = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
    weight.copy_(weight.float() - group["lr"] * (change + group["weight_decay"] * weight.float()))


@pytest.fixture(autouse=True)
def _apex(monkeypatch):
    optimizers = SimpleNamespace(FusedAdam=FusedAdam)
    monkeypatch.setitem(sys.modules, "apex", SimpleNamespace(optimizers=optimizers))
    monkeypatch.setitem(sys.modules, "apex.optimizers", optimizers)
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    yield
    sys.modules.pop("lit_efficient.techniques.optim.apex_adam", None)


def assert_trains_as_adamw(module, *callbacks, **settings):
    start = flat(module.parameters())
    found, expected = (fit_with(name, module, *callbacks, max_epochs=2, **settings) for name in (APEX, None))
    assert isinstance(found.trainer.optimizers[0], FusedAdam)
    assert error(found.weights - start, expected.weights - start) < 1e-4


def test_every_group_trains():
    assert_trains_as_adamw(wide())


def test_a_group_that_is_added_later_trains():
    class Unfreezes(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.optimizers[0].add_param_group({"params": module.net[0].parameters()})

    assert_trains_as_adamw(wide(lambda weights: two_groups(list(weights)[2:])), Unfreezes())


def test_a_weight_that_misses_steps_keeps_its_own_count():
    class Thaws(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net[0].requires_grad_(trainer.current_epoch == 1)

    assert_trains_as_adamw(wide(), Thaws())


def test_hooks_run_once_a_step_and_zero_grad_takes_its_argument():
    steps = []

    def optimizer(weights):
        made = FusedAdam(weights)
        made.register_step_post_hook(lambda *_: steps.append(None))
        return made

    fit_with(APEX, wide(optimizer)).trainer.optimizers[0].zero_grad(set_to_none=True)
    assert len(steps) == len(BATCHES)


@pytest.mark.parametrize("counts_by_group", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_resumed_run_equals_an_unbroken_one(precision, counts_by_group, tmp_path):
    module, path = wide(), tmp_path / "a.ckpt"
    fit_with(APEX, module, precision=precision).trainer.save_checkpoint(path)
    if counts_by_group:  # as Apex itself saves it
        checkpoint = torch.load(path)
        (saved,) = checkpoint["optimizer_states"]
        for group in saved["param_groups"]:
            (group["step"],) = {saved["state"][index].pop("step") for index in group["params"]}
        torch.save(checkpoint, path)
    resumed = fit_with(APEX, module, precision=precision, max_epochs=2, ckpt_path=path)
    assert torch.equal(resumed.weights, fit_with(APEX, module, precision=precision, max_epochs=2).weights)


def test_torchs_bf16_moments_in_another_layout_are_converted(tmp_path):
    module = Task(nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten()), class_loss, torch.optim.AdamW)
    settings = {"batches": [(torch.randn(4, 3, 2, 2), torch.arange(4))], "precision": "bf16-true"}
    fit_with(None, module, **settings).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    resumed = fit_with(APEX, module.to(memory_format=torch.channels_last), ckpt_path=path, max_epochs=2, **settings)
    assert [state["step"] for state in resumed.trainer.optimizers[0].state.values()] == [2, 2]


def test_fp64_weights_get_torchs_adamw(caplog):
    fit_with(APEX, wide(), precision="64-true")
    assert "since Apex's cannot train torch.float64" in caplog.text
