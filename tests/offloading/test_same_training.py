"""With every layer offloaded, all else behaves as it does without."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lit_efficient import (
    ActivationCheckpointing,
    AveragedAccumulation,
    ChunkedLoss,
    Compile,
    GradientCaching,
    LoRA,
    MicroBatching,
    Offloading,
    SequencePacking,
    SettingsError,
)
from tests.offloading.models import assert_same_run, llama, on_gpu, scheduled_adamw, task_of, texts
from tests.support.models import encoded, transformer, transformer_batch
from tests.support.training import error, flat

pytestmark = pytest.mark.gpu


def compare(module, batches, callbacks=list, tolerance=1e-5, **options):
    expected, _ = on_gpu(module, batches, *callbacks(), **options)
    found, places = on_gpu(module, batches, *callbacks(), Offloading(fraction=1), **options)
    assert_same_run(found, expected, tolerance)
    assert places.on_host
    return found, expected, places


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "gemma2"])
def test_model_families_with_their_dropout(name):
    module = task_of(transformer(name, dropout=0.1).net)
    compare(module, [transformer_batch(name, seed) for seed in range(2)], strategy="efficient")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, 1e-5),
        ({"accumulate_grad_batches": 2, "strategy": "efficient"}, 1e-5),
        ({"gradient_clip_val": 1e-3, "gradient_clip_algorithm": "value"}, 1e-5),
        ({"precision": "bf16-mixed", "strategy": "efficient"}, 1e-2),
        ({"precision": "16-mixed", "gradient_clip_val": 0.1}, 1e-3),
    ],
    ids=str,
)
def test_settings_of_the_trainer(options, tolerance):
    compare(task_of(llama()), texts(4), tolerance=tolerance, validation=texts(1), **options)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        (partial(scheduled_adamw, fused=True), "16-mixed"),
        (partial(torch.optim.Adagrad, initial_accumulator_value=0.1), "32-true"),
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9), "32-true"),
    ],
)
def test_optimizers(optimizer, precision):
    module = task_of(llama(), optimizer=optimizer)
    compare(module, texts(), tolerance=1e-3 if precision == "16-mixed" else 1e-5, precision=precision)


@pytest.mark.parametrize(
    ("callbacks", "sign"),
    [
        (lambda: [SequencePacking(), ChunkedLoss(chunk_tokens=16)], "16 tokens at a time"),
        (lambda: [SequencePacking(), Compile(backend="aot_eager")], "aot_eager: 1 graph, 0 breaks"),
        (lambda: [Compile(mode="reduce-overhead")], "inductor"),
        (lambda: [ActivationCheckpointing(offload=True)], "selective: keeps"),
        (lambda: [GradientCaching(size=3)], "slices"),
        (lambda: [MicroBatching(size=3)], "micro-batches"),
        (lambda: [AveragedAccumulation()], ""),
        (lambda: [LoRA()], "LoRA"),
        (lambda: [LoRA(quantize="nf4"), SequencePacking()], "nf4"),
    ],
)
def test_with_other_techniques(callbacks, sign, caplog):
    module = task_of(llama(use_cache=False), optimizer=lambda weights: torch.optim.SGD(weights, 0.1))
    expected, _ = on_gpu(module, texts(), *callbacks())
    caplog.clear()
    found, places = on_gpu(module, texts(), *callbacks(), Offloading(fraction=1))
    assert_same_run(found, expected)
    assert sign in caplog.text
    assert "padded, as" not in caplog.text
    assert places.on_host
    assert not any("lora_" in name for name in places.on_host)
    torch.testing.assert_close(found.module.state_dict(), expected.module.state_dict())


def test_tiles_hold_no_weights(caplog):
    module, batches = task_of(llama(12, 128, use_cache=False)), [encoded([256])] * 2
    _, _, places = compare(module, batches, lambda: [ActivationCheckpointing(policy="tiled")])
    assert "per-token layers in up to 2 tiles" in caplog.text
    assert places.peak < sum(each.nbytes for each in module.parameters())


def test_the_models_own_checkpointing():
    (net := llama(use_cache=False)).gradient_checkpointing_enable()
    compare(task_of(net), texts(2))


class Hooks(Callback):
    def on_fit_start(self, trainer, module):
        weight, self.kept = module.net.model.layers[1].mlp.up_proj.weight, []
        weight.register_hook(lambda gradient: 3 * gradient)
        weight.register_post_accumulate_grad_hook(lambda each: self.kept.append(each.grad))


def test_gradient_hooks_act_and_what_they_keep_stays_as_it_was():
    found, expected, _ = compare(task_of(llama()), texts(), lambda: [Hooks()])
    kept = [next(each.kept for each in run.trainer.callbacks if type(each) is Hooks) for run in (found, expected)]
    assert len(kept[0]) == 3
    assert error(*map(flat, kept)) < 1e-5


def test_weight_averaging():
    compare(task_of(llama()), texts(), lambda: [WeightAveraging()], validation=texts(1))


def generating(task, batch):
    tokens = batch["input_ids"][:1, :3].cpu().to(task.net.device)
    task.log("generated", task.net.generate(tokens, max_new_tokens=4, do_sample=False).float().sum(), batch_size=1)


def test_generate():
    compare(task_of(llama(), evaluate=generating), texts(1), validation=texts(1))


def tied_by_hand(task, batch):
    hidden = task.net.model(batch["input_ids"].to(next(task.parameters()).device)).last_hidden_state
    return (hidden @ task.net.model.embed_tokens.weight.T).logsumexp(-1).mean()


def with_penalties(task, batch):
    loss, weight = task.net(**batch).loss, task.net.model.layers[0].mlp.up_proj.weight
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    return loss + gradient.square().sum() + 1e-3 * sum(each.square().sum() for each in task.parameters())


def with_an_average(task, batch):
    with torch.no_grad():
        for own, followed in zip(task.teacher.parameters(), task.net.parameters(), strict=True):
            own.data.mul_(0.5).add_(followed.to(task.device), alpha=0.5)
        targets = task.teacher(**batch).logits
    return F.mse_loss(task.net(**batch).logits, targets)


def called_twice(task, batch):
    return task.net(**batch).loss - 0.5 * task.net(**{name: each[:3] for name, each in batch.items()}).loss


@pytest.mark.parametrize("step", [tied_by_hand, with_penalties, with_an_average, called_twice])
def test_steps_that_use_the_weights_themselves(step):
    net = llama(attn_implementation="eager")
    compare(task_of(net, step, teacher=llama().requires_grad_(False)), texts())


def by_hand(task, batch):
    for _ in range(2):
        task.optimizers().zero_grad()
        task.manual_backward(task.net(**batch).loss)
        task.clip_gradients(task.optimizers(), 0.1)
        task.optimizers().step()


def test_manual_optimization():
    compare(task_of(llama(), by_hand, automatic_optimization=False), texts(2), strategy="efficient")


class Clamped(nn.Linear):
    def forward(self, inputs):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(inputs)


def test_a_layer_that_writes_its_weights_is_refused_before_any_update():
    module = task_of(nn.Sequential(nn.Linear(4, 4), Clamped(4, 4)), lambda task, batch: task.net(batch).sum())
    with pytest.raises(SettingsError, match=r"net\.1 cannot be offloaded: its forward writes to its weights"):
        on_gpu(module, [torch.ones(2, 4)], Offloading(fraction=1))
    _, places = on_gpu(module, [torch.ones(2, 4)], Offloading(fraction=1, targets="net.0"))
    assert places.on_host == {"net.0.weight", "net.0.bias"}


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, partial(torch.optim.AdamW, capturable=True)])
def test_an_optimizer_that_needs_one_device_is_refused(optimizer):
    with pytest.raises(SettingsError, match="cannot update weights that lie on the host"):
        on_gpu(task_of(llama(), optimizer=optimizer), texts(), Offloading(fraction=1))
