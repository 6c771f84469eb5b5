import copy

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, WeightAveraging

from lit_efficient import LoRA
from tests.support.adapters import adam, build
from tests.support.training import error, fit, flat


def trained(module):
    return flat(weight for weight in module.parameters() if weight.requires_grad)


def frozen(module):
    return flat(weight for weight in module.parameters() if not weight.requires_grad)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_what_is_trained_is_averaged_and_the_rest_stays(quantize):
    module, batches = build("gpt", adam)
    steps = [fit(module, batches, LoRA(quantize=quantize), max_steps=count + 1).module for count in range(len(batches))]
    averaged = fit(module, batches, WeightAveraging(), LoRA(quantize=quantize)).module
    assert error(trained(averaged), sum(map(trained, steps)) / len(steps)) < 1e-6
    assert torch.equal(frozen(averaged), frozen(steps[0]))


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_holds_the_average_and_resumes_exactly(order, tmp_path):
    module, batches = build("gpt", adam)

    def train(**options):
        callbacks = [LoRA(quantize="nf4"), EMAWeightAveraging(decay=0.5)][::order]
        return fit(module, batches, *callbacks, ModelCheckpoint(tmp_path), enable_checkpointing=True, **options)

    first = train()
    path = first.trainer.checkpoint_callback.best_model_path
    plain = copy.deepcopy(module)
    plain.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    torch.testing.assert_close(plain.state_dict(), first.module.state_dict(), rtol=0, atol=0)
    assert fit(module, batches, LoRA(quantize="nf4"), ckpt_path=path, max_epochs=2).gradients
    assert torch.equal(train(ckpt_path=path, max_epochs=2).weights, train(max_epochs=2).weights)
