import shutil
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:.*will be overridden by")

RESUME = ["--ckpt_path=saved/last.ckpt", "--trainer.max_epochs=3"]
SGD = ["--optimizer=SGD", "--optimizer.lr=0.01"]


def last_group(command):
    return command.last_checkpoint()["optimizer_states"][0]["param_groups"][0]


def edit_checkpoint(command, **entries):
    checkpoint = command.last_checkpoint() | entries
    torch.save({key: value for key, value in checkpoint.items() if value is not None}, "saved/last.ckpt")


@pytest.fixture(params=["ours", "stock"])
def train(command, request):
    """Leave a checkpoint as this command saves it, or as stock Lightning does."""

    def train(*arguments):
        command.succeeds("fit", *arguments)
        if request.param == "stock":
            edit_checkpoint(command, lit_efficient_cli=None)

    return train


@pytest.mark.parametrize("path", ["saved/last.ckpt", "last"])
@pytest.mark.parametrize("subcommand", ["fit", "validate", "test", "predict"])
def test_given_values_win_and_the_checkpoint_fills_in_the_rest(command, subcommand, path):
    command.succeeds("fit", "--model.width=7", "--model.label=old")
    command.succeeds(subcommand, f"--ckpt_path={path}", "--model.label=")
    assert Path(f"{subcommand}-0.txt").read_text() == ""
    assert "width: 7" in Path("lightning_logs/version_1/config.yaml").read_text()


def test_the_checkpoint_fills_in_required_and_nested_arguments(command):
    model = ["--model=project.Composed", "--model.body=project.Body", "--optimizer=SGD"]
    command.succeeds("fit", *model, "--model.depth=3", "--model.body.width=5")
    arguments = command.printed_config(*model, "--model.body.scale=2", *RESUME)["model"]["init_args"]
    assert arguments["depth"] == 3
    assert arguments["body"]["init_args"] == {"width": 5, "scale": 2}


def test_hyperparameters_that_the_class_no_longer_takes_are_left_out(command):
    command.succeeds("fit")
    edit_checkpoint(command, hyper_parameters={"_class_path": "moved.Net", "retired": 1, "label": "kept"})
    assert command.printed_config(*RESUME)["model"]["init_args"]["label"] == "kept"


def test_without_a_last_checkpoint_only_fit_goes_on(command):
    assert "no last checkpoint" in command.fails("test", "--ckpt_path=last")
    with pytest.warns(UserWarning, match="no last checkpoint"):
        command.succeeds("fit", "--ckpt_path=last")


@pytest.mark.parametrize(("start", "section"), [([], "model"), (SGD, "optimizer")])
def test_a_changed_rate_and_weight_decay_win(command, train, start, section):
    train(*start)
    command.succeeds("fit", *start, *RESUME, f"--{section}.lr=0.003", f"--{section}.weight_decay=0.2")
    assert (last_group(command)["lr"], last_group(command)["weight_decay"]) == (0.003, 0.2)


@pytest.mark.parametrize("schedule", ["step", "plateau", "cycle"])
def test_a_scheduler_owns_the_rate_but_not_the_weight_decay(command, train, schedule):
    train(f"--model.schedule={schedule}")
    assert "cannot resume with" in command.fails("fit", *RESUME, "--model.lr=0.5")
    command.succeeds("fit", *RESUME, "--model.weight_decay=0.2")
    assert last_group(command)["weight_decay"] == 0.2


def test_a_changed_optimizer_or_schedule_is_refused(command):
    step = ["--lr_scheduler=StepLR", "--lr_scheduler.step_size=1"]
    command.succeeds("fit", *SGD, *step)
    assert "gamma changed from 0.1 to 0.9" in command.fails("fit", *SGD, *step, *RESUME, "--lr_scheduler.gamma=0.9")
    assert "from SGD to Adam" in command.fails("fit", "--optimizer=Adam", *step, *RESUME)
    assert "schedulers changed" in command.fails("fit", *SGD, *RESUME)


@pytest.mark.parametrize("schedule", ["", "step", "cosine", "cycle", "plateau", "by_hand"])
def test_an_unchanged_resume_is_stock_lightnings(command, train, schedule, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    train(f"--model.schedule={schedule}", "--trainer.max_epochs=2")
    shutil.copy("saved/last.ckpt", "start.ckpt")
    resume = ["--ckpt_path=start.ckpt", "--trainer.max_epochs=4"]
    command.succeeds("fit", *resume)
    ours = command.last_checkpoint()
    monkeypatch.setattr(sys, "argv", ["stock", "fit", "--config=base.yaml", *resume])
    LightningCLI()
    stock = command.last_checkpoint()
    assert "lit_efficient_cli" not in stock
    torch.testing.assert_close(ours["state_dict"], stock["state_dict"], rtol=0, atol=0)
    assert ours["optimizer_states"][0]["param_groups"] == stock["optimizer_states"][0]["param_groups"]
    assert ours["lr_schedulers"] == stock["lr_schedulers"]


def test_extending_a_run_warns_that_the_schedule_keeps_its_length(command):
    command.succeeds("fit", "--model.schedule=cosine")
    with pytest.warns(UserWarning, match="T_max stays 2"):
        command.succeeds("fit", *RESUME)


@pytest.mark.parametrize(
    ("start", "rate"),
    [(["--optimizer=SGD"], "--optimizer.lr=0.02"), (["--model=project.Forgetful"], "--model.lr=0.02")],
)
def test_a_rate_that_is_left_out_does_not_fall_back_to_its_default(command, start, rate):
    Path("base.yaml").write_text(Path("base.yaml").read_text().replace("lr: 1e-2", ""))
    command.succeeds("fit", *start, rate)
    command.succeeds("fit", *start, *RESUME)
    assert last_group(command)["lr"] == 0.02


def test_text_arguments_stay_out_of_the_checkpoint(command):
    command.succeeds("fit", "--model=project.Forgetful", "--model.token=secret")
    assert b"secret" not in Path("saved/last.ckpt").read_bytes()


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"extra": Fraction(1, 2)}, "holds a pickled fractions.Fraction"),
        ({"lit_efficient_cli": {"version": 2}}, "Upgrade"),
        ({"optimizer_states": None, "lr_schedulers": None}, "holds only weights"),
        ({"state_dict": None}, "not saved by a Lightning Trainer"),
        ({"state_dict": {}}, "does not fit this model: Missing key"),
    ],
)
def test_an_unusable_checkpoint_is_explained(command, entries, expected):
    command.succeeds("fit")
    edit_checkpoint(command, **entries)
    assert expected in command.fails("fit", *RESUME, "--weights_only=false")
