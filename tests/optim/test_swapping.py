"""Each lean optimizer takes the place of the user's, with less state and the same groups and schedule."""

import copy
import pickle
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from lit_efficient import BatchScaling, LeanOptimizer
from lit_efficient.core.errors import SettingsError
from tests.support.models import class_loss, text_batches, token_loss
from tests.support.optimizers import (
    BATCHES,
    Rates,
    fit_with,
    scheduled,
    state_bytes,
    two_groups,
    warm_up_then_cosine,
    wide,
)
from tests.support.training import Task, error, fit, flat, loader_of, make_trainer

MOST_BYTES = {"adamw_8bit": 2.3, "adamw_8bit_paged": 2.3, "lion_8bit": 1.2, "adafactor": 0.5, "adamw_bf16": 4.01}
SCHEDULES = {
    "sequential": warm_up_then_cosine,
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=[2e-3, 1e-3], total_steps=7),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 6),
    "chained": lambda each: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(each, 0.5, 2), lr_scheduler.ExponentialLR(each, 0.9)]
    ),
}


def test_state_bytes_a_parameter(name, accelerator):
    net = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 1024), nn.Linear(1024, 4))
    record = fit_with(name, Task(net, class_loss, two_groups), accelerator=accelerator)
    most = MOST_BYTES.get(name, 8.01)
    assert most / 50 < state_bytes(record) / len(record.weights) <= most


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rate_follows_the_schedule(name, schedule):
    module, found, expected = wide(scheduled(SCHEDULES[schedule])), Rates(), Rates()
    record = fit_with(name, module, found, max_epochs=2)
    fit_with(None, module, expected, max_epochs=2)
    assert found.seen == expected.seen
    assert len(set(found.seen)) > 6
    assert "lr_scheduler.step()" not in record.warned


def test_a_rate_of_zero_moves_nothing_and_the_next_one_does(name):
    module = wide(scheduled(SCHEDULES["lambda"])).bfloat16().float()
    start = flat(module.parameters())
    assert torch.equal(fit_with(name, module, max_steps=1).weights, start)
    assert not torch.equal(fit_with(name, module, max_steps=2).weights, start)


def test_groups_keep_their_settings(name):
    groups = fit_with(name, wide(partial(two_groups, betas=(0.8, 0.9), eps=1e-6))).trainer.optimizers[0].param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(1e-3, 0.1), (5e-4, 0.0)]
    assert groups[0]["name"] == "matrices"
    if name.startswith("adamw"):
        assert (groups[0]["betas"], groups[0]["eps"]) == ((0.8, 0.9), 1e-6)
    elif name == "lion_8bit":
        assert groups[0]["betas"] == (0.9, 0.99)


@pytest.mark.parametrize(("name", "tolerance"), [("adamw_8bit", 0.05), ("adamw_apex_fused", 1e-4)])
def test_every_adamw_moves_the_weights_as_torchs_does(name, tolerance, accelerator):
    module = wide()
    start = flat(module.parameters())
    found, expected = (fit_with(each, module, max_epochs=3, accelerator=accelerator) for each in (name, None))
    assert error(found.weights - start, expected.weights - start) < tolerance


def test_under_the_strategy_and_clipping_the_run_is_the_same(name):
    module, settings = wide(), {"gradient_clip_val": 0.1, "max_epochs": 2}
    found, expected = fit_with(name, module, strategy="efficient", **settings), fit_with(name, module, **settings)
    assert error(found.weights, expected.weights) < (2e-2 if name == "adamw_bf16" else 1e-3)
    assert state_bytes(found) == state_bytes(expected)


def test_embeddings_and_small_tensors_keep_32_bits(caplog):
    net = nn.Sequential(nn.Embedding(97, 64), nn.Linear(64, 97))
    record = fit_with("adamw_8bit", Task(net, token_loss, two_groups), batches=text_batches())
    state = record.trainer.optimizers[0].state
    kinds = [state[weight]["state1"].dtype for weight in record.module.parameters()]
    assert kinds == [torch.float32, torch.uint8, torch.float32]
    assert "(50%) keep 32 bits" in caplog.text


@pytest.mark.parametrize("name", ["adamw_8bit", "adafactor"])
def test_channels_last_weights_keep_their_layout_and_learn_alike(name, accelerator):
    def train(layout):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Flatten()).to(memory_format=layout)
        batches = [(torch.randn(8, 32, 3, 3), torch.arange(8)) for _ in range(4)]
        return fit_with(name, Task(net, class_loss, torch.optim.AdamW), batches=batches, accelerator=accelerator)

    found, expected = train(torch.channels_last), train(torch.contiguous_format)
    assert found.module.net[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert error(found.weights, expected.weights) < 2e-3


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_option_lr_scales_every_group_and_the_whole_schedule(schedule):
    module, found, plain = wide(scheduled(SCHEDULES[schedule])), Rates(), Rates()
    record = fit_with("lion_8bit", module, found, options={"lr": "1e-4", "weight_decay": 1}, max_epochs=2)
    fit_with(None, module, plain, max_epochs=2)
    factor = 0.05 if schedule == "one cycle" else 0.1
    assert found.seen == pytest.approx([factor * rate for rate in plain.seen])
    assert record.trainer.optimizers[0].param_groups[0]["weight_decay"] == 1
    assert "learning rate" not in record.warned


def test_the_option_lr_is_refused_where_a_scheduler_would_ignore_it():
    class Fixed(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [0.01, 0.01]

    with pytest.raises(SettingsError, match="Fixed computes the rate from numbers of its own"):
        fit_with("adafactor", wide(scheduled(Fixed)), options={"lr": 1e-4})


@pytest.mark.parametrize(
    ("name", "optimizer", "said"),
    [
        ("lion_8bit", two_groups, "3 to 10 times smaller"),
        ("adafactor", two_groups, "no momentum"),
        ("adamw_8bit", partial(two_groups, kind=torch.optim.SGD), "SGD's rate is not on the scale"),
    ],
)
def test_a_rate_that_means_something_else_is_said(name, optimizer, said, caplog):
    assert said in fit_with(name, wide(optimizer)).warned
    assert said in caplog.text


def test_decay_that_becomes_decoupled_is_said(caplog):
    fit_with("adamw_8bit", wide(two_groups))
    assert "weight decay" not in caplog.text
    fit_with("adamw_8bit", wide(partial(two_groups, kind=torch.optim.Adam)))
    assert "Adam added it to the gradients" in caplog.text


def test_a_module_that_keeps_and_steps_its_optimizers_itself():
    class ByHand(Task):
        def configure_optimizers(self):
            self.kept = [torch.optim.AdamW(layer.parameters()) for layer in self.net[::2]]
            return self.kept

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(class_loss(self, batch))
            self.kept[1].param_groups[0]["lr"] = 0.0
            for optimizer in (self.kept[0], *self.optimizers()[1:]):
                optimizer.step()

    module = ByHand(wide().net, None, automatic_optimization=False)
    trained = fit_with("adafactor", module).module
    assert {type(each).__name__ for each in trained.kept} == {"Adafactor"}
    assert [torch.equal(trained.net[i].weight, module.net[i].weight) for i in (0, 2, 4)] == [False, True, False]


def test_the_optimizer_inside_a_wrapper_is_the_one_replaced():
    class Counting(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner, self.steps = two_groups(parameters), 0
            super().__init__(self.inner.param_groups, self.inner.defaults)

        def step(self, closure):
            self.steps += 1
            return self.inner.step(closure)

    module = wide(Counting)
    wrapped = fit_with("adamw_8bit", module)
    module.make_optimizer = two_groups
    assert wrapped.trainer.optimizers[0].steps == 3
    assert torch.equal(wrapped.weights, fit_with("adamw_8bit", module).weights)


def test_sparse_gradients_keep_their_optimizer():
    net = nn.Sequential(nn.Embedding(97, 97, sparse=True))
    record = fit_with("adamw_8bit", Task(net, token_loss, torch.optim.SparseAdam), batches=text_batches())
    assert type(record.trainer.optimizers[0]) is torch.optim.SparseAdam
    assert "sparse gradients" in record.no_effect[0]


def test_one_optimizer_object_through_a_size_search_and_two_fits():
    module = wide()
    configured = module.configure_optimizers()  # as the command's `optimizer:` does
    module.configure_optimizers = lambda: configured
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*BATCHES[0]), batch_size=4)
    for steps in (2, 4):
        make_trainer(LeanOptimizer(name="adafactor", options={"lr": 0.01}), BatchScaling(max_size=16)).fit(
            module, loader
        )
        assert {state["step"] for state in configured["optimizer"].state.values()} == {steps}
        assert configured["optimizer"].param_groups[0]["initial_lr"] == pytest.approx(0.01)


def test_the_module_and_the_callback_can_be_copied_and_used_again():
    lean, module = LeanOptimizer(name="adamw_8bit"), wide(two_groups)
    make_trainer(lean).fit(module, loader_of(BATCHES))
    again = fit(pickle.loads(pickle.dumps(module)), BATCHES, copy.deepcopy(lean))
    assert torch.equal(again.weights, fit_with("adamw_8bit", module).weights)


def test_without_a_gpu_or_apex_the_table_says_what_runs(caplog, accelerator):
    fit_with("adamw_apex_fused", wide(), accelerator=accelerator)
    assert "now torch's AdamW, since Apex" in caplog.text
    assert "; fused" in caplog.text


@pytest.mark.gpu
def test_paged_state_stays_paged_after_a_resume(tmp_path):
    module = Task(nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512)), class_loss, two_groups)
    fit_with("adamw_8bit_paged", module, accelerator="cuda").trainer.save_checkpoint(tmp_path / "a.ckpt")
    settings = {"accelerator": "cuda", "max_epochs": 2}
    resumed = fit_with("adamw_8bit_paged", module, ckpt_path=tmp_path / "a.ckpt", **settings)
    assert resumed.trainer.optimizers[0].state[resumed.module.net[1].weight]["state1"].is_paged
    assert torch.equal(resumed.weights, fit_with("adamw_8bit", module, **settings).weights)


@pytest.mark.parametrize(
    ("given", "name"),
    [("AdamW_8Bit", "adamw_8bit"), ("adamw_bnb_8bit", "adamw_8bit"), (" paged_adamw_8bit", "adamw_8bit_paged")],
)
def test_other_spellings(given, name):
    assert LeanOptimizer(name=given).name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "adamw8bit"}, "Did you mean 'adamw_8bit'"),
        ({"options": {"lr": 1}}, "takes no `options`"),
        ({"name": "adafactor", "options": {"betas": [0.9, 0.9]}}, "must be one of 'lr'"),
        ({"name": "adamw_8bit", "options": {"wieght_decay": 0}}, "Did you mean 'weight_decay'"),
        ({"name": "adamw_8bit", "options": {"betas": 0.9}}, "two numbers"),
        ({"name": "adamw_8bit", "options": {"lr": "fast"}}, "a number above 0, not 'fast'"),
        ({"name": "adamw_8bit", "options": ["lr"]}, "must be a mapping"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(SettingsError, match=message):
        LeanOptimizer(**arguments)


@pytest.mark.parametrize(
    ("name", "settings", "precision", "message"),
    [
        ("adamw_8bit", {"maximize": True}, "32-true", "cannot keep `maximize=True`"),
        ("adamw_8bit", {}, "64-true", "cannot train torch.float64"),
        ("adamw_bf16", {}, "bf16-mixed", "precision: bf16-true"),
    ],
)
def test_what_cannot_be_kept_is_refused(name, settings, precision, message):
    with pytest.raises(SettingsError, match=message):
        fit_with(name, wide(partial(two_groups, **settings)), precision=precision)


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(SettingsError, match=r"which is not installed\. Run: pip install bitsandbytes"):
        fit_with("adamw_8bit", wide())
