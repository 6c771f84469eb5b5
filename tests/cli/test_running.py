import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

SCRIPTS = Path(sys.executable).parent
SAVED_CONFIG = Path("lightning_logs/version_0/config.yaml")


def test_every_subcommand_runs_a_module_from_the_current_folder(command):
    command.succeeds("fit")
    for subcommand in ("validate", "test", "predict"):
        command.succeeds(subcommand, "--ckpt_path=saved/last.ckpt")
        assert Path(f"{subcommand}-0.txt").exists()


def test_a_module_with_its_own_loaders_needs_no_data(command):
    assert command("fit", "--model=project.OwnLoaders", "--trainer.max_steps=1", "--trainer.accelerator=cpu").code == 0


def test_later_files_and_flags_win(command):
    Path("configs").mkdir()
    Path("configs/more.yaml").write_text("model: {init_args: {lr: 0.5, width: 7}}\ndata: data.yaml")
    Path("configs/data.yaml").write_text("class_path: project.Data\ninit_args: {batch_size: 2}")
    config = command.printed_config("--config", "configs/more.yaml", "--model.width=9")
    assert config["model"]["init_args"] == {"lr": 0.5, "width": 9, "weight_decay": 0, "schedule": "", "label": ""}
    assert config["data"]["init_args"] == {"batch_size": 2}


def test_appended_callbacks_are_saved_once_and_the_saved_config_reruns_the_same(command):
    Path("more.yaml").write_text(
        "trainer:\n  callbacks+:\n"
        "  - {class_path: MicroBatching, init_args: {size: 1}}\n"
        "  - {class_path: project.Note, init_args: {text: a}}\n"
        "  - {class_path: project.Note, init_args: {text: b}}\n"
    )
    appended = ["--trainer.callbacks+=MicroBatching", "--trainer.callbacks.size=2"]
    command.succeeds("fit", "--config=more.yaml", "--config=more.yaml", *appended)
    checkpointing, *others = yaml.safe_load(SAVED_CONFIG.read_text())["trainer"]["callbacks"]
    assert checkpointing["class_path"].endswith(".ModelCheckpoint")
    assert [entry["class_path"] for entry in others] == ["project.Note", "project.Note", "lit_efficient.MicroBatching"]
    assert others[-1]["init_args"]["size"] == 2

    weights = command.last_checkpoint()["state_dict"]
    Path("saved/last.ckpt").unlink()
    assert command("fit", "--config", str(SAVED_CONFIG)).code == 0
    torch.testing.assert_close(command.last_checkpoint()["state_dict"], weights, rtol=0, atol=0)
    assert Path("lightning_logs/version_1/config.yaml").read_text() == SAVED_CONFIG.read_text()


def test_our_classes_are_saved_by_their_public_path(command):
    from lit_efficient import MicroBatching

    config = command.printed_config(f"--trainer.callbacks+={MicroBatching.__module__}.MicroBatching")
    assert config["trainer"]["callbacks"][-1]["class_path"] == "lit_efficient.MicroBatching"


@pytest.mark.parametrize(
    ("written", "saved"),
    [("efficient", "strategy: efficient"), ("{class_path: EfficientStrategy}", "lit_efficient.EfficientStrategy")],
)
def test_the_efficient_strategy_has_short_names(command, written, saved):
    Path("more.yaml").write_text(f"trainer:\n  strategy: {written}")
    command.succeeds("fit", "--config=more.yaml")
    assert saved in SAVED_CONFIG.read_text()
    assert command("fit", "--config", str(SAVED_CONFIG), "--ckpt_path=last", "--trainer.max_epochs=2").code == 0


def test_the_short_name_adamw_is_torchs(command):
    Path("other.py").write_text(
        "import torch, project\nclass AdamW(torch.optim.Optimizer): ...\nclass Net(project.Net): ..."
    )
    config = command.printed_config("--model=other.Net", "--optimizer=AdamW")
    assert config["optimizer"]["class_path"] == "torch.optim.AdamW"


def test_the_short_name_of_the_plateau_scheduler_takes_a_monitor(command):
    command.succeeds("fit", "--optimizer=SGD", "--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=flat")


def test_the_saved_config_never_overwrites_a_file(command):
    Path("config.yaml").write_text("trainer: {logger: false}  # mine")
    command.succeeds("fit", "--config=config.yaml")
    assert Path("config.yaml").read_text().endswith("# mine")
    assert "project.Net" in Path("config-1.yaml").read_text()


@pytest.mark.parametrize(
    ("program", "strategy"),
    [([SCRIPTS / "lit-efficient"], "ddp"), ([sys.executable, "-m", "lit_efficient"], "zero")],
    ids=["script", "module"],
)
def test_several_ranks_relaunch_the_command(command, program, strategy):
    arguments = ["fit", "--config=base.yaml", f"--trainer.strategy={strategy}", "--trainer.devices=2"]
    environment = {name: value for name, value in os.environ.items() if name != "MASTER_PORT"}
    done = subprocess.run([*program, *arguments], capture_output=True, text=True, timeout=180, env=environment)
    assert done.returncode == 0, done.stderr
    assert Path("fit-1.txt").exists()
    assert ("shared out over 2 rank(s)" in done.stderr) == (strategy == "zero")
    assert command.last_checkpoint()["state_dict"]["layers.0.weight"].shape == (4, 3)
    assert command.last_checkpoint()["global_step"] == 1


def test_importing_the_library_leaves_the_command_alone():
    code = "import sys, lit_efficient; sys.exit(bool({'jsonargparse', 'lit_efficient.cli'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
