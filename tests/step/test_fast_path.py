"""Short steps on like batches skip the bookkeeping, and still survive a shortage of memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import SumMetric

from lit_efficient import MicroBatching
from lit_efficient.techniques.batching import fast_path
from lit_efficient.techniques.batching.executor import StepExecutor
from lit_efficient.techniques.batching import trial
from tests.support.training import Task, assert_same_gradients, fit

STEPS, FAILS_AT = 50, 40


@pytest.fixture(autouse=True)
def attempts(monkeypatch):
    monkeypatch.setattr(fast_path, "_SHORT_STEP", float("inf"))
    made, run = [], StepExecutor.run
    monkeypatch.setattr(StepExecutor, "run", lambda *args, **kwargs: made.append(1) or run(*args, **kwargs))
    return made


def build(fails_in=None):
    failures = [fails_in]

    def fail(_=None):
        failures.clear()
        raise torch.OutOfMemoryError

    def step(module, batch):
        is_due = module.global_step == FAILS_AT and not trial.is_running()
        hidden = module.net[0](batch.pop("x").mul_(2))
        if is_due and failures == ["forward"]:
            fail()
        if is_due and failures == ["backward"]:
            hidden.register_hook(fail)
        loss = F.mse_loss(module.net[1](hidden), batch["y"])
        module.rows.update(torch.ones(len(hidden)))
        module.log("loss", loss, on_epoch=True, batch_size=len(hidden))
        return loss

    torch.manual_seed(0)
    module = Task(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), step)
    module.rows = SumMetric()
    return module, [{"x": torch.randn(8, 3), "y": torch.randn(8, 1)} for _ in range(STEPS)]


@pytest.mark.parametrize("fails_in", [None, "forward", "backward"])
def test_gradients_metrics_and_logs_are_the_plain_ones(fails_in, attempts):
    found, plain = fit(*build(fails_in), MicroBatching()), fit(*build())
    assert_same_gradients(found, plain)
    assert found.module.rows.compute() == 8 * STEPS
    assert found.logged[-1] == pytest.approx(plain.logged[-1])
    fast = STEPS - len(attempts)
    assert fast > 36 if fails_in is None else 28 < fast < 34


def test_a_batch_of_another_shape_gets_the_full_treatment(attempts):
    module, batches = build()
    fit(module, batches, MicroBatching())
    usual = len(attempts)
    batches[FAILS_AT] = {name: part.repeat(2, 1) for name, part in batches[FAILS_AT].items()}
    assert_same_gradients(fit(module, batches, MicroBatching()), fit(module, batches))
    assert len(attempts) == 2 * usual + 1


def test_no_step_takes_it_when_memory_is_short(attempts, monkeypatch):
    monkeypatch.setattr(fast_path, "_SHARE_OF_FREE_MEMORY", 1e-12)
    fit(*build(), MicroBatching())
    assert len(attempts) == STEPS


def test_no_step_takes_it_under_a_limit(attempts):
    fit(*build(), MicroBatching(memory_limit="1GiB"))
    assert len(attempts) == STEPS
