"""When ``configure_optimizers`` returns ``None``, Lightning still runs backward, and nothing clears the gradients."""

import pytest
import torch

from lit_efficient import EfficientStrategy, LeanOptimizer, LoRA, MicroBatching, MixtureOfExperts, ZeroStrategy
from lit_efficient.core.errors import SettingsError
from tests.support.models import class_loss, gpt, mlp, table_batches, text_batches
from tests.support.training import assert_same_gradients, error, fit, flat, sgd


def nothing(weights):
    return None


def test_the_strategy_runs_as_plain_lightning():
    module, batches = gpt(optimizer=nothing), text_batches(3)
    found = fit(module, batches, strategy="efficient")
    assert_same_gradients(found, fit(module, batches))
    assert torch.equal(found.weights, flat(module.parameters()))
    assert not found.no_effect


@pytest.mark.parametrize("optimizer", [nothing, lambda weights: sgd(list(weights)[1:])], ids=["none", "partial"])
def test_gradients_that_no_optimizer_clears_add_up_over_split_batches(optimizer):
    module, batches = gpt(optimizer=optimizer), text_batches(3)
    found = fit(module, batches, MicroBatching(size=3))
    assert [len(each) for each in found.micro_batches] == [3, 3, 3]
    assert_same_gradients(found, fit(module, batches))


def test_they_add_up_under_a_memory_limit():
    module, batches = gpt(optimizer=nothing), text_batches(3, lengths=[100, 70, 20, 90] * 8)
    found = fit(module, batches, MicroBatching(), strategy=EfficientStrategy(memory_limit="1500KiB"))
    assert all(len(each) > 1 for each in found.micro_batches)
    assert_same_gradients(found, fit(module, batches))


def test_they_add_up_through_recomputation(caplog):
    module, batches = gpt(optimizer=nothing), text_batches(3, lengths=[100, 70, 20, 90] * 8)
    found = fit(module, batches, strategy=EfficientStrategy(memory_limit="4MiB"))
    assert "blocks recomputed" in caplog.text
    assert found.calls == 3
    assert_same_gradients(found, fit(module, batches))


def test_a_step_that_updates_the_weights_itself():
    def step(task, batch):
        gradients = torch.autograd.grad(class_loss(task, batch), list(task.parameters()))
        for weight, gradient in zip(task.parameters(), gradients, strict=True):
            weight.data -= 0.1 * gradient

    for is_automatic in (True, False):
        module = mlp(step, optimizer=nothing, automatic_optimization=is_automatic)
        found, expected = (fit(module, table_batches(3), strategy=each) for each in ("efficient", "auto"))
        assert error(found.weights, expected.weights) < 1e-6 < error(found.weights, flat(module.parameters()))


def test_lean_optimizer_has_nothing_to_replace(name):
    module, batches = gpt(optimizer=nothing), text_batches()
    found = fit(module, batches, LeanOptimizer(name=name))
    assert_same_gradients(found, fit(module, batches))
    assert found.no_effect == ["LeanOptimizer has no effect: `configure_optimizers` returned no optimizer."]


@pytest.mark.parametrize("kind", [LoRA, MixtureOfExperts])
def test_new_parameters_get_gradients(kind):
    module, batches = gpt(), text_batches(1)
    expected = fit(module, batches, kind())
    module.make_optimizer = nothing
    assert_same_gradients(fit(module, batches, kind()), expected)


def test_sharding_says_that_there_is_nothing_to_shard():
    with pytest.raises(SettingsError, match=r"returned no optimizer.*strategy: ddp"):
        fit(gpt(optimizer=nothing), text_batches(), strategy=ZeroStrategy(stage=1))
