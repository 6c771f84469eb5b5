"""The strategy runs the user's optimizer fused, with the same result and the same checkpoint."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lit_efficient import EfficientStrategy, LeanOptimizer
from tests.support.models import class_loss, mlp, table_batches, text_batches, token_loss
from tests.support.training import Task, error, fit

OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "adam": partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1),
}


def fused_calls(module, batches, tolerance=1e-6, plugins=lambda: None, **options):
    """Fit fused, check that against a plain fit, and count the fused kernels."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        strategy = EfficientStrategy(exclude=["MicroBatching", "ChunkedLoss"])
        fused = fit(module, batches, strategy=strategy, plugins=plugins(), **options)
    plain = fit(module, batches, plugins=plugins(), **options)
    assert error(fused.weights, plain.weights) < tolerance
    states = [record.trainer.optimizers[0].state_dict() for record in (fused, plain)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    # Fused kernels count their steps on the device.
    found, expected = (state["state"] for state in states)
    torch.testing.assert_close(found, expected, rtol=1e3 * tolerance, atol=10 * tolerance, check_device=False)
    calls = sum(event.name.startswith("aten::_fused_") for event in profiler.events())
    return max(calls - 2, 0)  # two calls only try the kernel


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_step_is_fused(name):
    assert fused_calls(mlp(optimizer=OPTIMIZERS[name]), table_batches(4)) == 4


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_clipping_works_under_any_precision(precision, accelerator):
    def plugins():
        scaler = torch.amp.GradScaler(accelerator, init_scale=1024.0) if precision == "16-mixed" else None
        return None if precision == "32-true" else MixedPrecision(precision, accelerator, scaler)

    module = mlp(optimizer=OPTIMIZERS["adamw"])
    assert fused_calls(module, table_batches(3), 1e-4, plugins, gradient_clip_val=0.05, accelerator=accelerator) == 3


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [(torch.optim.RMSprop, "no fused form"), (partial(torch.optim.AdamW, foreach=False), "set by hand")],
)
def test_other_optimizers_stay_and_the_table_says_why(optimizer, reason, caplog):
    assert fused_calls(mlp(optimizer=optimizer), table_batches()) == 0
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("name", "dtype"), [("sgd", torch.bfloat16), ("sgd", torch.float16), ("adagrad", torch.bfloat16)], ids=str
)
def test_16_bit_weights_move_as_they_do_unfused(name, dtype, accelerator):
    """On a CPU, torch's fused SGD leaves them where they are. A layer may also be unfrozen in mid-run."""

    def step(task, batch):
        task.net.requires_grad_(task.global_step > 0)
        return task.shift.square() + task.net(batch[0].to(dtype)).float().square().mean()

    for is_frozen in (False, True):
        net = nn.Linear(6, 64).to(dtype).requires_grad_(not is_frozen)
        module = Task(net, step, OPTIMIZERS[name], shift=nn.Parameter(torch.ones(())))
        found, expected = (
            fit(module, table_batches(3), *callbacks, accelerator=accelerator).module.net.weight - net.weight
            for callbacks in ([LeanOptimizer()], [])
        )
        assert error(found.float(), expected.float()) < 0.1


def test_sgd_under_bf16_true_learns_with_the_strategy():
    module = mlp()
    found, expected = (fit(module, table_batches(), precision="bf16-true", strategy=s) for s in ("efficient", "auto"))
    assert error(found.weights, expected.weights) < 1e-3


def test_sparse_gradients_are_not_fused():
    module = Task(nn.Sequential(nn.Embedding(97, 8, sparse=True), nn.Linear(8, 97)), token_loss)
    assert fused_calls(module, text_batches()) == 0


def test_momentum_for_a_parameter_that_joins_later():
    def step(task, batch):
        return class_loss(task, (task.late(batch[0]) if task.global_step else batch[0], batch[1]))

    assert fused_calls(mlp(step, late=nn.Linear(6, 6), optimizer=OPTIMIZERS["sgd"]), table_batches(4)) == 3


def test_channels_last():
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten()).to(memory_format=torch.channels_last)
    batches = [(torch.randn(5, 3, 2, 2), torch.arange(5) % 4)] * 3
    assert fused_calls(Task(net, class_loss, OPTIMIZERS["adamw"]), batches) == 3
