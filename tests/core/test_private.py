"""Fails when a private API that the library uses has moved."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.nn.attention import SDPBackend
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchmetrics import SumMetric

import lit_efficient
from lit_efficient.batching.denominators import read_loss
from lit_efficient.core import private
from lit_efficient.measure.randomness import NoRandomness
from tests.support.models import mlp, table_batches, transformer
from tests.support.training import fit


def test_the_position_in_the_window():
    seen = []

    class Watches(Callback):
        def on_before_backward(self, trainer, module, loss):
            seen.append((private.batch_index(trainer), private.optimizer_steps_now(trainer)))

    fit(mlp(), table_batches(3), Watches(), accumulate_grad_batches=2)
    assert seen == [(0, False), (1, True), (2, True)]


@pytest.mark.parametrize(
    ("loss", "denominators"),
    [
        (lambda x: F.cross_entropy(x, torch.tensor([0, 1, -100])), [2]),
        (lambda x: F.cross_entropy(x[..., None], torch.tensor([[0], [1], [-100]]), torch.full((4,), 1.5)), [3]),
        (lambda x: F.mse_loss(x, torch.zeros(3, 4)), [12]),
        (lambda x: x.sum(1).mean() + x.sum() / 7, [3, 7]),
        (lambda x: F.mse_loss(x, torch.zeros(3, 4), reduction="sum"), []),
    ],
)
def test_what_autograd_nodes_save(loss, denominators):
    assert read_loss(loss(torch.randn(3, 4, requires_grad=True))).denominators == denominators


def test_the_loaders_and_the_transfer_of_a_batch():
    class Looks(Callback):
        def on_train_start(self, trainer, module):
            assert private.request_loader(private.training_source(trainer)) is trainer.train_dataloader
            assert not private.validation_source(trainer).is_defined()
            assert private.transferred(trainer, [torch.zeros(1)])[0].dtype == torch.float64
            assert trainer._accelerator_connector.use_distributed_sampler  # what `keep_samplers` sets

    trainer = fit(mlp(), table_batches(), Looks(), precision="64-true").trainer
    private.forget_training_loader(trainer)
    assert trainer.train_dataloader is None


def test_persistent_workers_are_kept_in_one_attribute():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    first = iter(loader)
    private.forget_workers(loader)
    assert iter(loader) is not first


def test_knowing_that_backward_runs():
    weight, seen = torch.zeros((), requires_grad=True), [private.in_backward()]
    weight.register_hook(lambda _: seen.append(private.in_backward()))
    weight.exp().backward()
    assert seen == [False, True]


def test_persistent_buffers():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.zeros(1), persistent=False)
    assert private.is_persistent(layer, "running_mean")
    assert not private.is_persistent(layer, "cache")


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks(register):
    weight = nn.Parameter(torch.zeros(1))
    assert not private.has_gradient_hooks(weight)
    getattr(weight, register)(print)
    assert private.has_gradient_hooks(weight)


def test_saved_tensor_hooks():
    assert not private.saved_tensors_are_hooked()
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensors_are_hooked()


def test_custom_functions_differ_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return torch.tensor(private.inside_custom_function())

    assert Asks.apply()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.inside_custom_function()


def test_a_metrics_step_value_and_sync_switch():
    metric = SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda value, group: [value, value])
    value = metric(torch.tensor(2.0))
    assert value is metric._forward_cache
    assert private.compute(metric.clone(), across_ranks=False) == 2
    assert private.compute(metric.clone(), across_ranks=True) == 4


def test_scaling_many_tensors():
    tensors = [torch.ones(2), torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.bfloat16)]
    private.scale_all(tensors, torch.tensor(3.0))
    assert [tensor.to_dense().tolist() for tensor in tensors] == [[3, 3]] * 3


def test_no_other_file_reaches_into_torch():
    package = Path(lit_efficient.__file__).parent
    reaching = [
        path.name
        for path in package.rglob("*.py")
        if re.search(r"\b(torch|trainer|Tensor)\._[a-zA-Z]", path.read_text())
    ]
    assert set(reaching) <= {"private.py", "internals.py"}


def test_work_that_modes_do_not_see():
    with NoRandomness(), FlopCounterMode(display=False) as counter, private.unseen_by_modes():
        dropped = F.dropout(torch.ones(8, 8) @ torch.ones(8, 8))
    assert counter.get_total_flops() == 0
    assert (dropped == 0).any()


def test_the_kernel_that_sdpa_chooses():
    tensors = torch.ones(3, 1, 2, 4, 8)
    assert private.sdpa_backend(*tensors, None, 0.0, True, enable_gqa=False) == SDPBackend.FLASH_ATTENTION
    assert private.sdpa_backend(*tensors, None, 0.5, True, enable_gqa=False) == SDPBackend.MATH


def test_writes_are_counted_across_views():
    tensor = torch.zeros(2)
    before = private.write_count(tensor)
    tensor[:1].add_(1)
    assert private.write_count(tensor) > before


def test_function_transforms():
    assert not private.inside_function_transform()
    assert torch.vmap(lambda x: x * private.inside_function_transform())(torch.ones(1))


def test_forward_hooks():
    layer = nn.Identity()
    assert not private.has_forward_hooks(layer)
    layer.register_forward_hook(print)
    assert private.has_forward_hooks(layer)


def test_the_attention_settings_of_transformers():
    model = transformer("llama").net
    assert private.attention_implementation(model) == "sdpa"
    assert private.works_without_attention_weights(model.model)
    assert not private.works_without_attention_weights(nn.Identity())
