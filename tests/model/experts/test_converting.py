"""MLPs of every usual build become mixtures that start as the dense model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.quickstart import SmallGPT
from lit_efficient import MixtureOfExperts
from lit_efficient.core.blocks import find_blocks
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.experts.converting import mixture_in
from lit_efficient.techniques.experts.finding import find_mlps, holder_of
from tests.support.models import class_loss, gpt, mlp, table_batches, text_batches, transformer, transformer_batch
from tests.support.training import Task, fit


def first_loss(record):
    return float(record.outputs[0]["loss"])


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama", 2), ("gemma2", 2), ("gpt2", 2), ("bert", 2), ("bert classifier", 2), ("t5", 2), ("vit", 2)],
)
def test_transformers_models_start_with_the_dense_loss_and_then_differ(name, count, caplog):
    module, batches = transformer(name), [transformer_batch(name)] * 3
    record, dense = fit(module, batches, MixtureOfExperts(experts=4)), fit(module, batches)
    mlps = mixture_in(record.module).mlps
    assert len(mlps) == count
    assert first_loss(record) == pytest.approx(first_loss(dense), rel=1e-6)
    assert "equal experts give the dense outputs" in caplog.text
    weight = record.module.get_submodule(next(iter(mlps[0]))).weight
    assert not torch.equal(weight[0], weight[1])
    assert find_blocks("", None, record.module).keys() == find_blocks("", None, module).keys()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_any_precision_and_top_k(precision, top_k, accelerator):
    module, settings = gpt(), {"precision": precision, "accelerator": accelerator}
    record, dense = (
        fit(module, text_batches(), MixtureOfExperts(top_k=top_k), **settings),
        fit(module, text_batches(), **settings),
    )
    assert first_loss(record) == pytest.approx(first_loss(dense), rel=1e-2 if "16" in precision else 1e-6)
    assert record.weights.isfinite().all()


def test_torchs_encoder_in_evaluation_uses_the_experts():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2)
    inputs, padding = torch.randn(3, 5, 16), torch.arange(5) >= torch.tensor([[5], [2], [4]])
    trained = fit(
        Task(net, lambda task, batch: task.net(batch).sin().mean()), [inputs] * 2, MixtureOfExperts()
    ).module.net
    expected = trained(inputs, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(trained.eval()(inputs, src_key_padding_mask=padding)[~padding], expected[~padding])


class Parts(nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        for name, size in sizes.items():
            setattr(self, name, nn.Linear(*size) if isinstance(size, tuple) else size)


@pytest.mark.parametrize(
    ("net", "expected"),
    [
        (Parts(w1=(8, 24), w2=(24, 8), w3=(8, 24)), [["w1", "w2", "w3"]]),
        (Parts(gate_up=(8, 48), down=(24, 8)), [["gate_up", "down"]]),
        (Parts(qkv=(8, 24), out=(8, 8), fc1=(8, 32), fc2=(32, 8)), [["fc1", "fc2"]]),
        (Parts(a=(8, 32), b=(32, 8), c=(8, 32), d=(32, 8)), [["a", "b"], ["c", "d"]]),
        (Parts(a=(8, 32), b=(8, 32), c=(8, 32), d=(32, 8)), []),
        (Parts(q=(8, 32), k=(8, 32), v=(8, 32), o=(32, 8), a=(8, 32), b=(32, 8)), [["a", "b"]]),
        (Parts(a=(8, 32), mixes=nn.Conv1d(32, 32, 3), b=(32, 8)), []),
        (Parts(squeeze=(8, 2), excite=(2, 8)), []),
        (Parts(experts=nn.ModuleList([Parts(a=(8, 32), b=(32, 8))])), []),
        (Parts(a=(8, 32), b=(32, 8)).requires_grad_(False), []),
    ],
)
def test_what_counts_as_an_mlp(net, expected):
    assert [list(each) for each in find_mlps(net, None)] == expected


@pytest.mark.parametrize(
    ("targets", "expected"),
    [(None, [0, 1, 2]), (["blocks.1"], [1]), (["blocks.[02].mlp"], [0, 2]), (["Block", "mlp.1"], [0, 1, 2])],
)
def test_targets(targets, expected):
    assert list(map(holder_of, find_mlps(SmallGPT(), targets))) == [f"blocks.{index}.mlp" for index in expected]


def test_a_named_stack_of_any_sizes_and_inputs_of_any_rank():
    net = nn.Sequential(nn.Linear(6, 7), nn.ReLU(inplace=True), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 4))
    module, inputs = Task(net, class_loss), torch.randn(2, 3, 6)
    trained = fit(module, table_batches(), MixtureOfExperts(targets="net"), max_steps=0).module.net
    assert [len(trained[index].weight) for index in (0, 2, 4)] == [8] * 3
    for each in (inputs, inputs[0], inputs[0, 0], inputs[:0]):
        torch.testing.assert_close(trained(each), net(each))


def test_an_mlp_that_is_shared_stays_shared():
    block = nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 6))
    trained = fit(Task(nn.Sequential(block, block), class_loss), table_batches(), MixtureOfExperts()).module
    assert trained.net[0][0] is trained.net[1][0]
    assert torch.equal(copy.deepcopy(trained).net(torch.ones(6)), trained.net(torch.ones(6)))


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda hidden, inputs: hidden.cumsum(1), "enter net.a: they interact"),
        (lambda hidden, inputs: hidden * inputs[..., :1], "the step fails when tokens are routed"),
    ],
)
@pytest.mark.parametrize("has_forward", [False, True])
def test_layers_that_only_look_like_an_mlp_stop_the_run(between, message, has_forward):
    def forward(net, inputs):
        return net.b(between(net.a(inputs), inputs))

    def step(task, batch):
        return F.mse_loss(task.net(batch) if has_forward else forward(task.net, batch), batch)

    kind = type("Mixer", (Parts,), {"forward": forward} if has_forward else {})
    with pytest.raises(SettingsError, match=message):
        fit(Task(kind(a=(8, 32), b=(32, 8)), step), [torch.randn(4, 5, 8)], MixtureOfExperts())


def test_an_mlp_that_the_step_calls_layer_by_layer_is_checked_and_trains(caplog):
    def step(task, batch):
        return F.mse_loss(task.net.b(task.net.a(batch).relu_()), batch)

    module, batches = Task(Parts(a=(8, 32), b=(32, 8)), step), [torch.randn(4, 5, 8)]
    torch.testing.assert_close(fit(module, batches, MixtureOfExperts()).outputs, fit(module, batches).outputs)
    assert "no token reaches another" in caplog.text


def test_a_model_without_mlps_warns():
    assert "name one with `targets`" in fit(mlp(), table_batches(), MixtureOfExperts()).no_effect[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experts": 1}, "at least 2"),
        ({"experts": 4, "top_k": 5}, r"from 1 to `experts` \(4\)"),
        ({"aux_weight": -1}, "at least 0"),
        ({"targets": "blcks"}, "matches no layer"),
        ({"targets": "head"}, "holds no MLP"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(SettingsError, match=message):
        fit(gpt(), text_batches(), MixtureOfExperts(**arguments))
