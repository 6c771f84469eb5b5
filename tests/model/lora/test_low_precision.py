"""Adapters on a 16-bit model, and beside a frozen one."""

import copy

import pytest
import torch

from lit_efficient import LoRA
from lit_efficient.core.errors import SettingsError
from tests.support.adapters import adapted_layers, build, outputs
from tests.support.training import Task, error, fit


def in_bf16(optimizer=None):
    module, batches = build("llama", count=10, **{"optimizer": optimizer} if optimizer else {})
    return module.bfloat16(), batches


def test_a_frozen_reference_gets_no_adapters_unless_it_is_named():
    module, batches = build("llama", count=1)
    module = Task(module.net, module.step, reference=copy.deepcopy(module.net).requires_grad_(False))
    found = fit(module, batches, LoRA(targets=["q_proj", "v_proj"])).module
    assert {name.partition(".")[0] for name in adapted_layers(found)} == {"net"}
    with pytest.raises(SettingsError, match=r"adapters on reference.* got no gradient"):
        fit(module, batches, LoRA(targets=["net.*q_proj", "reference.*q_proj"]))


def test_a_head_that_trains_in_full_generates_and_is_saved_as_it_came():
    module, batches = in_bf16()
    found = fit(module, batches[:2], LoRA(also_train="lm_head"), precision="bf16-mixed").module
    assert found.net.generate(batches[0]["input_ids"][:1, :2], max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    saved = found.state_dict()["net.lm_head.weight"]
    assert saved.dtype == torch.bfloat16
    assert not torch.equal(saved, module.net.lm_head.weight)


def test_small_updates_survive_in_the_merged_weights():
    module, batches = in_bf16(lambda weights: torch.optim.AdamW(weights, 1e-5))
    found = fit(module, batches, LoRA(), precision="bf16-mixed").module
    (merged := copy.deepcopy(module).float()).load_state_dict(found.state_dict())
    before, trained, loaded = (outputs(each.float(), batches[0]) for each in (module, found, merged))
    assert error(loaded - before, trained - before) < 0.02
