"""What LoRA trains, what it leaves alone, and what it refuses."""

import copy
import logging
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_efficient import LoRA, MicroBatching
from lit_efficient.core.blocks import find_blocks
from lit_efficient.core.errors import SettingsError
from tests.support import models
from tests.support.adapters import adam, adapted_layers, assert_same_bits, build, outputs
from tests.support.memory import peak_of_fit
from tests.support.training import Task, error, fit, loader_of, make_trainer, sgd


def changed_keys(after, before):
    after, before = after.state_dict(), before.state_dict()
    assert after.keys() == before.keys()
    return {key for key in before if not torch.equal(after[key], before[key])}


def test_it_trains_as_peft_alone_does():
    import peft

    module, batches = build("llama", sgd)
    ours = fit(module, batches, LoRA(rank=4, alpha=12))
    torch.manual_seed(0)
    net = peft.get_peft_model(module.net, peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    theirs = fit(Task(net, module.step), batches)
    assert error(ours.gradients[-1], theirs.gradients[-1]) < 1e-6
    assert error(ours.weights, theirs.weights) < 1e-7


@pytest.mark.parametrize(
    ("name", "layers"), [("llama", 14), ("gpt2", 8), ("t5", 16), ("bert", 12), ("vit", 12), ("gpt", 8), ("mlp", 2)]
)
def test_by_default_every_linear_layer_of_the_blocks_moves_and_nothing_else(name, layers):
    module, batches = build(name)
    adapted = fit(module, batches, LoRA()).module
    changed = changed_keys(adapted, module)
    assert len(adapted_layers(adapted)) == len(changed) == layers
    assert all(module.get_parameter(key).ndim == 2 for key in changed)
    assert list(find_blocks("", None, adapted)) == list(find_blocks("", None, module))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("gpt", {"targets": "layers.1.linear*"}, {"1.linear1.weight", "1.linear2.weight"}),
        ("gpt", {"targets": "0.self_attn.out_proj"}, {"0.self_attn.in_proj_weight", "0.self_attn.out_proj.weight"}),
        ("gpt", {"targets": "0.linear1", "also_train": "1.linear2.bias"}, {"0.linear1.weight", "1.linear2.bias"}),
        ("mlp", {"also_train": "net.3"}, {"net.0.weight", "net.3.weight", "net.3.bias"}),
        ("mlp", {"also_train": "bias", "quantize": "int8"}, {f"net.{n}.{x}" for n in "03" for x in ("weight", "bias")}),
    ],
)
def test_targets_and_also_train_choose_what_moves(name, settings, expected):
    module, batches = build(name)
    changed = changed_keys(fit(module, batches, LoRA(**settings)).module, module)
    assert {key.removeprefix("net.blocks.layers.") for key in changed} == expected


def test_a_frozen_teacher_stays_as_it_is():
    def distil(task, batch):
        return F.mse_loss(task.net(batch[0]), task.teacher(batch[0]))

    module = Task(models.GPT(), distil, teacher=models.GPT().requires_grad_(False))
    assert {name.split(".")[0] for name in adapted_layers(fit(module, models.text_batches(), LoRA()).module)} == {"net"}


def test_a_model_that_is_frozen_whole_gets_adapters():
    module, batches = build("llama")
    assert len(changed_keys(fit(module.requires_grad_(False), batches, LoRA()).module, module)) == 14


@pytest.mark.parametrize("made", ["early", "from a list", "by name"])
def test_adapters_are_in_the_optimizer_however_it_was_made(made):
    module, batches = build("llama")
    expected = fit(module, batches, LoRA(also_train="model.norm")).module
    early, listed = adam(module.parameters()), list(module.parameters())
    module.make_optimizer = {
        "early": lambda _: early,
        "from a list": lambda _: adam(listed),
        "by name": lambda _: adam(each for name, each in module.named_parameters() if "layernorm" in name),
    }[made]
    torch.manual_seed(0)
    make_trainer(LoRA(also_train="model.norm")).fit(module, loader_of(batches))
    assert_same_bits(module, expected)


def test_it_needs_less_memory_and_quantizing_less_again():
    net = nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(12)), nn.Linear(256, 4))
    module, batches = Task(net, models.class_loss, adam), models.table_batches()
    assert peak_of_fit(module, batches, LoRA()) < 0.4 * peak_of_fit(module, batches)
    for form, share in (("int8", 0.26), ("nf4", 0.15)):
        weights = fit(module, batches, LoRA(quantize=form)).module.parameters()
        assert sum(each.nbytes for each in weights if not each.requires_grad) < share * sum(
            each.nbytes for each in module.parameters()
        )


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_half_precision_base_trains_under_a_gradient_scaler(quantize, accelerator):
    module, batches = build("bert classifier")
    plugin = MixedPrecision("16-mixed", accelerator, torch.amp.GradScaler(accelerator, init_scale=64.0))
    lora = LoRA(also_train="classifier", quantize=quantize)
    adapted = fit(module.half(), batches, lora, plugins=plugin, accelerator=accelerator).module
    assert {each.dtype for each in adapted.parameters() if each.requires_grad} == {torch.float32}
    assert adapted.net.bert.embeddings.word_embeddings.weight.dtype == torch.float16
    assert all(each.any() and each.isfinite().all() for name, each in adapted.named_parameters() if "lora_B" in name)


def test_dropout_acts_in_a_model_that_came_in_eval_mode():
    module, batches = build("llama", sgd)
    without, dropped = (fit(module.eval(), batches, LoRA(dropout=share)) for share in (0.0, 0.5))
    assert error(dropped.gradients[0], without.gradients[0]) > 0.1


def test_hooks_on_a_layer_see_its_adapter():
    module, batches = build("mlp")
    seen = []
    module.net[3].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    adapted = fit(module, batches, LoRA(quantize="nf4")).module
    assert outputs(adapted, batches[0]) is seen[-1]


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
def test_after_fit_it_can_be_copied_pickled_and_fitted_again(quantize):
    module, batches = build("gpt")
    lora = LoRA(quantize=quantize)
    first = fit(module, batches, lora).module
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    second, third = (fit(each, batches, lora).module for each in copies)
    assert_same_bits(second, third)
    assert adapted_layers(second) == adapted_layers(first)
    assert len(changed_keys(second, first)) == 8
    with pytest.raises(SettingsError, match="earlier run, with `rank` 8, not 2"):
        fit(first, batches, LoRA(rank=2, quantize=quantize))


def test_the_table_says_what_trains(caplog):
    module, batches = build("bert classifier")
    with caplog.at_level(logging.DEBUG, "lit_efficient"):
        fit(module, batches, LoRA(targets=["query", "value"], also_train="classifier", quantize="nf4"))
    for part in ("4 layers: query, value", "rank 8: 1,024 parameters", "in full: 51", "12 frozen linear", "nf4: 2"):
        assert part in caplog.text


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Casting(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight.to(input.dtype), self.bias)


def test_a_linear_layer_that_computes_something_else_is_passed_over(caplog):
    module = Task(nn.Sequential(Doubling(6, 8), Casting(8, 4)), models.class_loss)
    with caplog.at_level(logging.DEBUG, "lit_efficient"):
        assert adapted_layers(fit(module, models.table_batches(), LoRA()).module) == ["net.1"]
    assert "no adapter: Doubling has a forward of its own" in caplog.text


def unused(task, batch):
    return F.cross_entropy(task.net[0](batch[0]), batch[1])


def partly_without_gradients(task, batch):
    with torch.no_grad():
        hidden = task.net[0](batch[0])
    return F.cross_entropy(task.net[3](hidden), batch[1])


def reentrant(task, batch):
    return F.cross_entropy(checkpoint(task.net, batch[0], use_reentrant=True), batch[1])


@pytest.mark.parametrize("others", [[], [MicroBatching(size=4)]], ids=["alone", "in micro-batches"])
@pytest.mark.parametrize(
    ("step", "batches", "message"),
    [
        (unused, 2, "on net.3 got no gradient in 2 optimizer"),
        (partly_without_gradients, 40, "on net.0 got no gradient in 32 optimizer"),
        (reentrant, 2, "depends on none of LoRA's adapters.*use_reentrant"),
    ],
)
def test_an_adapter_without_a_gradient_stops_the_run(step, batches, message, others):
    with pytest.raises(SettingsError, match=message):
        fit(models.mlp(step), models.table_batches(batches), LoRA(), *others)


def test_a_layer_may_sit_some_steps_out():
    def alternating(task, batch):
        return (models.class_loss if task.global_step % 4 == 3 else unused)(task, batch)

    module = models.mlp(alternating)
    assert len(changed_keys(fit(module, models.table_batches(4), LoRA()).module, module)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": "lm_head"}, "cannot adapt net.lm_head: its weight is tied"),
        ({"targets": "q_prj"}, "matches no layer. Did you mean 'q_proj'"),
        ({"targets": "input_layernorm"}, "no linear layer.*`also_train`"),
        ({"also_train": "lm_haed"}, "matches no layer. Did you mean 'lm_head'"),
        ({"also_train": "layers"}, "`also_train` covers every target"),
    ],
)
def test_layers_that_cannot_be_adapted_are_refused_and_the_module_is_untouched(settings, message):
    module, batches = build("llama")
    with pytest.raises(SettingsError, match=message):
        make_trainer(LoRA(**settings)).fit(module, loader_of(batches))
    assert not adapted_layers(module)
    assert all(each.requires_grad for each in module.parameters())


@pytest.mark.parametrize(
    "settings",
    [{"rank": 0}, {"rank": 2.5}, {"alpha": 0}, {"alpha": "16"}, {"dropout": 1}, {"targets": []}, {"quantize": "fp8"}],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(SettingsError, match=f"LoRA's `{next(iter(settings))}` must"):
        LoRA(**settings)


def test_stochastic_weight_averaging_is_refused():
    with pytest.raises(SettingsError, match="Use WeightAveraging"):
        fit(*build("mlp"), LoRA(), StochasticWeightAveraging(0.1))


def test_without_peft_it_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SettingsError, match="pip install peft"):
        fit(*build("mlp"), LoRA())
