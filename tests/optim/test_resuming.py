"""A checkpoint resumes exactly with its own optimizer, and is converted or refused with another."""

from functools import partial

import pytest
import torch

from lit_efficient.core.errors import SettingsError
from tests.support.optimizers import Rates, fit_with, state_bytes, two_groups, wide
from tests.support.training import error


def saved(name, module, folder, **settings):
    record = fit_with(name, module, **settings)
    record.trainer.save_checkpoint(folder / "three.ckpt")
    torch.load(folder / "three.ckpt", weights_only=True)
    return record, folder / "three.ckpt"


def test_three_steps_and_three_more_equal_six(name, tmp_path, accelerator):
    module, settings = wide(), {"accelerator": accelerator}
    _, path = saved(name, module, tmp_path, **settings)
    resumed = fit_with(name, module, ckpt_path=path, max_epochs=2, seed=1, **settings)
    assert len(resumed.gradients) == 3
    assert torch.equal(resumed.weights, fit_with(name, module, max_epochs=2, **settings).weights)


@pytest.mark.parametrize("name", ["adamw_8bit", "lion_8bit", "adafactor", "adamw_bf16"])
def test_the_state_of_bf16_weights_keeps_its_types(name, tmp_path):
    module, settings = wide(), {"precision": "bf16-true"}
    first, path = saved(name, module, tmp_path, **settings)
    resumed = fit_with(name, module, ckpt_path=path, max_epochs=2, **settings)

    def types(record):
        states = record.trainer.optimizers[0].state.values()
        return [{key: getattr(value, "dtype", None) for key, value in state.items()} for state in states]

    assert types(resumed) == types(first)
    assert torch.equal(resumed.weights, fit_with(name, module, max_epochs=2, **settings).weights)


@pytest.mark.parametrize(
    ("old", "new"),
    [(None, "adamw_8bit"), ("adamw_8bit", "fused"), ("adamw_8bit", "adamw_apex_fused"), ("fused", "adamw_8bit_paged")],
)
def test_the_state_of_one_adamw_becomes_anothers(old, new, tmp_path, caplog, accelerator):
    module, rates, plain_rates = wide(), Rates(), Rates()
    settings = {"max_epochs": 2, "accelerator": accelerator}
    first, path = saved(old, module, tmp_path, accelerator=accelerator)
    resumed, plain = (
        fit_with(new, module, rates, ckpt_path=path, **settings),
        fit_with(None, module, plain_rates, **settings),
    )
    assert error(resumed.weights - first.weights, plain.weights - first.weights) < 0.06
    assert rates.seen == plain_rates.seen[6:]
    assert state_bytes(resumed) == pytest.approx(state_bytes(fit_with(new, module)), rel=0.05)
    assert "has converted" in caplog.text


def test_a_plain_bf16_run_goes_on_with_stochastic_rounding(tmp_path):
    module = wide()
    _, path = saved(None, module, tmp_path, precision="bf16-true")
    state = fit_with("adamw_bf16", module, ckpt_path=path, max_epochs=2).trainer.optimizers[0].state
    assert {float(each["step"]) for each in state.values()} == {6}


@pytest.mark.parametrize(
    ("old", "new", "optimizer"),
    [
        (None, "adafactor", two_groups),
        ("adamw_8bit", "lion_8bit", two_groups),
        ("lion_8bit", "fused", two_groups),
        ("adafactor", "adamw_8bit", two_groups),
        (None, "adamw_8bit", partial(two_groups, kind=torch.optim.SGD, momentum=0.9)),
    ],
)
def test_state_that_cannot_be_converted_is_refused(old, new, optimizer, tmp_path):
    _, path = saved(old, wide(optimizer), tmp_path)
    with pytest.raises(SettingsError, match=f"Resume with LeanOptimizer's `name: {old or 'fused'}`"):
        fit_with(new, wide(optimizer), ckpt_path=path, max_epochs=2)


def test_a_changed_option_wins_unless_a_schedule_owns_it(tmp_path):
    options = {"lr": 1e-4, "weight_decay": 0.5}
    _, path = saved("adafactor", wide(two_groups), tmp_path)
    resumed = fit_with("adafactor", wide(two_groups), options=options, ckpt_path=path, max_epochs=2)
    groups = resumed.trainer.optimizers[0].param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(1e-4, 0.5), (pytest.approx(5e-5), 0.5)]
    _, path = saved("adafactor", wide(), tmp_path)
    with pytest.raises(SettingsError, match="the checkpoint holds the schedule"):
        fit_with("adafactor", wide(), options=options, ckpt_path=path, max_epochs=2)
