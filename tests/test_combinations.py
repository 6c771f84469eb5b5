"""Seeded random combinations of all techniques, on small models."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LearningRateMonitor, ModelCheckpoint

import lit_efficient as lit
from tests.support.models import encoded, own_loss, table_batches, text_batches
from tests.support.stacks import decoder, llama, stack
from tests.support.training import Task, assert_same_gradients, error, fit, loader_of, make_trainer

MODELS = {
    "decoder": (decoder, text_batches),
    "stack": (stack, table_batches),
    "llama": (partial(llama, step=own_loss), lambda: [encoded(seed=seed) for seed in range(2)]),
}
EXACT = [
    lambda draw: lit.MicroBatching(size=draw.choice([1, 3, "auto"])),
    lambda draw: lit.ActivationCheckpointing(policy=draw.choice(["full", "selective"]), fraction=draw.choice([0.5, 1])),
    lambda draw: lit.ChunkedLoss(chunk_tokens=draw.choice([None, 7])),
    lambda draw: lit.FlashAttention(),
    lambda draw: lit.Compile(backend="eager"),
    lambda draw: lit.DataPreloading(),
    lambda draw: lit.EfficiencyMonitor(report=False, peak_flops=1e12),
]
INEXACT = [
    lambda: lit.LeanOptimizer(name="adamw_8bit", options={"min_8bit_size": 64}),
    lambda: lit.LeanOptimizer(name="adafactor"),
    lambda: lit.LoRA(rank=2),
    lambda: lit.MixtureOfExperts(experts=3, aux_weight=0),
    None,
    None,
]


class Complete(Task):
    def validation_step(self, batch, batch_idx):
        self.log("val", self.step(self, batch), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.step(self, batch)


@pytest.mark.parametrize("seed", range(1, 7))
def test_a_combination_trains_as_without_its_exact_techniques_and_leaves_the_module_fit(seed, tmp_path):
    draw = random.Random(seed)
    make_module, make_batches = MODELS[draw.choice(sorted(MODELS))]
    torch.manual_seed(seed)
    built, batches, inexact = make_module(), make_batches(), INEXACT[seed % len(INEXACT)]
    module = Complete(built.net, built.step, adamw_with_large_eps)
    exact = [make(draw) for make in draw.sample(EXACT, draw.randint(1, 5))]
    options = {"strategy": draw.choice(["auto", "efficient"]), "validation": batches, "enable_checkpointing": True}

    def own():
        others = [ModelCheckpoint(tmp_path), EarlyStopping("val", patience=9), LearningRateMonitor()]
        return [*others, EMAWeightAveraging(), *([inexact()] if inexact else [])]

    first = fit(module, batches, *exact, *own(), **options)
    assert_same_gradients(first, fit(module, batches, *own(), **options | {"strategy": "auto"}), 1e-3)

    path = first.trainer.checkpoint_callback.best_model_path
    resumed = fit(module, batches, *exact, *own(), ckpt_path=path, max_epochs=2, **options)
    assert error(resumed.weights, fit(module, batches, *exact, *own(), max_epochs=2, **options).weights) < 1e-4

    trained, loader = first.module, loader_of(batches)
    expected = make_trainer().validate(trained, loader, verbose=False)[0]
    for each in (trained, copy.deepcopy(trained), pickle.loads(pickle.dumps(trained))):
        assert make_trainer(*exact).test(each, loader, verbose=False)[0] == pytest.approx(expected, rel=1e-4)
    assert len(make_trainer(*exact).predict(trained, loader)) == len(batches)
    assert fit(trained, batches, *exact).trainer.global_step == len(batches)


def adamw_with_large_eps(weights):
    """With the usual one, rounding decides the sign of an update where the gradient is zero."""
    return torch.optim.AdamW(weights, 1e-3, eps=1e-3)


@pytest.mark.parametrize("make", [*EXACT, *(lambda draw, each=each: each() for each in INEXACT if each)])
def test_a_callback_that_is_used_again_acts_as_a_new_one(make):
    def train(name, callback):
        torch.manual_seed(0)
        make_module, make_batches = MODELS[name]
        return fit(make_module(), make_batches(), callback, strategy="efficient")

    train("decoder", used := make(random.Random(0)))
    again, anew = train("stack", used), train("stack", make(random.Random(0)))
    assert torch.equal(again.weights, anew.weights)
    assert again.no_effect == anew.no_effect
    assert [len(micro_batches) for micro_batches in again.micro_batches] == [
        len(micro_batches) for micro_batches in anew.micro_batches
    ]
