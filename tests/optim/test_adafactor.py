import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from lit_efficient.core.optimizer_memory import state_tensors
from lit_efficient.techniques.optim.adafactor import Adafactor


def after_steps(make, shape, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.nn.Parameter(0.1 * torch.randn(shape, generator=generator))
    optimizer = make([weight])
    for _ in range(5):
        weight.grad = scale * torch.randn(shape, generator=generator) ** 3
        optimizer.step()
    return weight.detach(), optimizer


@hypothesis_settings(max_examples=25)
@given(st.lists(st.integers(2, 9), min_size=1, max_size=2), st.integers(0, 99), st.sampled_from([0.0, 0.3]))
def test_it_is_torchs_adafactor_without_the_scaling_by_the_weight(shape, seed, decay):
    settings = {"lr": 0.01, "weight_decay": decay}
    found, _ = after_steps(lambda weights: Adafactor(weights, **settings), shape, seed)
    expected, _ = after_steps(lambda weights: torch.optim.Adafactor(weights, eps=(1e-15, 1.0), **settings), shape, seed)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(64, 64, 1, 1), (64, 32, 3, 3), (64, 64, 3), (8, 64, 64), (1, 50, 64)])
def test_convolutions_and_stacks_are_factored_too(shape):
    weight, optimizer = after_steps(Adafactor, shape, 0)
    assert sum(each.nbytes for each in state_tensors(optimizer)) / weight.numel() < 0.2


@pytest.mark.parametrize("shape", [(), (5,), (5, 7)])
def test_gradients_of_zero_move_nothing(shape):
    found, _ = after_steps(Adafactor, shape, 0, scale=0.0)
    assert torch.equal(found, 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(0)))
