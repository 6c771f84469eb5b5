"""The mixture's gradients are those of the textbook form, balancing loss included."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lit_efficient import MicroBatching, MixtureOfExperts
from tests.support.models import gpt, text_batch, text_batches
from tests.support.training import Task, error, fit, flat


def masked_loss(task, batch):
    inputs, mask = batch
    return (task.net(inputs).sin().mean(-1) * mask).sum() / mask.sum()


def trained_apart(experts=4, top_k=2, width=8, hidden=16):
    """A mixture whose experts differ."""
    module = Task(nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)), masked_loss)
    module = fit(module, [batch_of(width)], MixtureOfExperts(experts=experts, top_k=top_k), max_steps=0).module
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.5)
    return module


def batch_of(width=8, lengths=(7, 2, 5, 3)):
    return torch.randn(len(lengths), 7, width), (torch.arange(7) < torch.tensor(lengths)[:, None]).float()


def textbook(module, batch, top_k, aux_weight):
    """Every expert on every real token. Returns the gradient, the balancing loss and the load."""
    module = copy.deepcopy(module)
    up, _, down = module.net
    tokens = batch[0][batch[1].bool()]
    probabilities = (tokens @ up.router.weight.T).softmax(-1)
    hidden = F.gelu(torch.einsum("nd,ehd->neh", tokens, up.weight) + up.bias)
    outputs = torch.einsum("neh,edh->ned", hidden, down.weight) + down.bias
    is_chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1.0)
    total = (probabilities * is_chosen).sum(1, keepdim=True)
    gates = probabilities * is_chosen / (total if top_k > 1 else total.detach())
    load = is_chosen.mean(0) / top_k * len(up.weight)
    balance = (load * probabilities.mean(0)).sum()
    module.zero_grad()
    ((gates[..., None] * outputs).sum(1).sin().mean() + aux_weight * balance).backward()
    return flat(weight.grad for weight in module.parameters()), float(balance.detach()), load


@settings(max_examples=15)
@given(st.integers(2, 9), st.integers(1, 3), st.sampled_from([(8, 16), (6, 11)]), st.sampled_from([0.0, 0.5]))
def test_any_mixture_matches_the_textbook_on_the_real_tokens(experts, top_k, sizes, aux_weight):
    torch.manual_seed(experts)
    top_k = min(top_k, experts)
    module, batch = trained_apart(experts, top_k, *sizes), batch_of(sizes[0])
    record = fit(module, [batch], MixtureOfExperts(experts=experts, top_k=top_k, aux_weight=aux_weight))
    gradient, balance, load = textbook(module, batch, top_k, aux_weight)
    assert error(record.gradients[0], gradient) < 1e-5
    logged = [record.logged[0][f"experts/{name}"] for name in ("balance_loss", "min_load", "max_load")]
    assert logged == pytest.approx([balance, float(load.min()), float(load.max())], rel=1e-5)


@pytest.mark.parametrize(("mode", "tolerance"), [("32-true", 1e-5), ("16-mixed", 1e-2), ("bf16-mixed", 3e-2)])
def test_the_balancing_loss_is_scaled_with_the_steps(mode, tolerance, accelerator):
    module, batch = trained_apart(experts=32), batch_of()  # so many that some get no token
    scaler = torch.amp.GradScaler(accelerator, 256.0) if mode == "16-mixed" else None
    plugins = None if mode == "32-true" else MixedPrecision(mode, accelerator, scaler)
    options = {"plugins": plugins, "accumulate_grad_batches": 2, "accelerator": accelerator}
    record = fit(module, [batch] * 2, MixtureOfExperts(experts=32, aux_weight=1.0), **options)
    assert error(record.gradients[0], textbook(module, batch, 2, 1.0)[0]) < tolerance


def assert_idle_experts_get_zeros(module, precision, accelerator):
    inputs, mask = batch_of()
    batch = inputs[:1, :2], mask[:1, :2]  # four choices among eight experts
    options = {"precision": precision, "accelerator": accelerator}
    record = fit(module, [batch], MixtureOfExperts(experts=8), **options)
    expected, _, load = textbook(module, batch, 2, 0.01)
    assert error(record.gradients[0], expected) < (1e-5 if precision == "32-true" else 5e-2)
    for layer in record.module.net[::2]:
        assert layer.weight.grad.flatten(1).ne(0).any(1).tolist() == (load > 0).tolist()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_idle_expert_gets_zeros_from_a_kernel_that_leaves_garbage(precision, monkeypatch):
    grouped_mm, spoiled = F.grouped_mm, []

    def careless(left, right, *, offs):
        product = grouped_mm(left, right, offs=offs)
        if product.ndim == 3:  # a weight's gradient
            spoiled.extend(index for index, (start, end) in enumerate(pairwise([0, *offs])) if start == end)
            product[spoiled] = torch.nan
        return product

    module = trained_apart(experts=8)
    monkeypatch.setattr(F, "grouped_mm", careless)
    assert_idle_experts_get_zeros(module, precision, "cpu")
    assert spoiled


@pytest.mark.gpu
def test_an_idle_expert_gets_zeros_on_a_gpu():
    dirty = [torch.full((512,), torch.nan, device="cuda") for _ in range(1024)]
    del dirty  # the allocator hands this memory out again
    assert_idle_experts_get_zeros(trained_apart(experts=8), "bf16-mixed", "cuda")


def test_each_micro_batch_has_its_own_balancing_loss_with_the_micro_batches_weight():
    module, batch = trained_apart(), batch_of()
    record = fit(module, [batch], MixtureOfExperts(experts=4, aux_weight=1.0), MicroBatching(size=1))
    rows = [(batch[0][[row]], batch[1][[row]]) for row in range(4)]
    expected = sum(textbook(module, row, 2, 1.0)[0] * row[1].sum() for row in rows) / batch[1].sum()
    assert len(record.micro_batches[0]) == 4
    assert error(record.gradients[0], expected) < 1e-5
    assert "balancing loss of net.0.router is one of all rows" in record.messages[0]


def test_manual_optimization():
    class ByHand(Task):
        def training_step(self, batch, batch_idx):
            self.manual_backward(masked_loss(self, batch))
            self.optimizers().step()

    module, batch = trained_apart(), batch_of()
    by_hand = ByHand(module.net, None, automatic_optimization=False)
    by_hand.zero_grad()
    record = fit(by_hand, [batch], MixtureOfExperts(experts=4, aux_weight=1.0))
    assert error(record.gradients[0], textbook(module, batch, 2, 1.0)[0]) < 1e-5


def test_more_padding_changes_neither_gradient_nor_load():
    module = gpt()
    wide = fit(module, [text_batch(width=60)], MixtureOfExperts(aux_weight=1.0))
    trimmed = fit(module, [tuple(part[:, :24] for part in text_batch(width=60))], MixtureOfExperts(aux_weight=1.0))
    assert error(wide.gradients[0], trimmed.gradients[0]) < 1e-5
    assert wide.logged[0] == pytest.approx(trimmed.logged[0])


def test_the_experts_run_as_grouped_products(accelerator):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        fit(gpt(), text_batches(1), MixtureOfExperts(), accelerator=accelerator, precision="bf16-mixed")
    assert sum(event.name == "aten::_grouped_mm" for event in profiler.events()) == 6


def test_balancing_revives_starved_experts():
    module = trained_apart()
    module.make_optimizer = lambda weights: torch.optim.Adam(weights, lr=0.02)
    batches = [(torch.randn(32, 7, 8) + 3, torch.ones(32, 7)) for _ in range(100)]

    def lowest_loads(aux_weight):
        logged = fit(module, batches, MixtureOfExperts(experts=4, aux_weight=aux_weight)).logged
        return [logged[step]["experts/min_load"] for step in (0, -1)]

    assert lowest_loads(1.0)[0] < 0.1 < 0.6 < lowest_loads(1.0)[1]
    assert lowest_loads(0.0)[1] < 0.1
