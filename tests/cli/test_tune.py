import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lit_efficient.planner.speed import Search

CONFIGS = Path(__file__).parents[2] / "configs"
DEEP = """\
model: {class_path: project.Deep}
data: {class_path: project.Text}
"""


@pytest.fixture
def deep(command):
    base = Path("base.yaml").read_text()
    Path("base.yaml").write_text(DEEP + "seed_everything: 1\n" + base[base.index("trainer:") :])
    return command


def weights(command):
    return command.last_checkpoint()["state_dict"]


def test_tune_saves_no_run_and_its_overlay_replays_the_plan(deep, monkeypatch, caplog):
    before = set(Path().iterdir())
    out = deep.succeeds("tune", "--memory-limit", "8 MiB").out
    assert {path.name for path in set(Path().iterdir()) - before} - {"__pycache__"} == {"tuned.yaml"}
    assert re.search(r"\* +plain steps .* MiB .*█", out)
    assert re.search(r"activations .*recomput", out)
    assert "lightning fit --config base.yaml --config tuned.yaml" in out

    deep.succeeds("fit")
    plain = weights(deep)
    monkeypatch.setattr(Search, "turns", None)
    overlays = ("--trainer.strategy", "efficient", "--config", "tuned.yaml", "--config", "tuned.yaml")
    trainer = deep.printed_config(*overlays)["trainer"]
    names = [each["class_path"].rpartition(".")[2] for each in trainer["callbacks"]]
    assert (trainer["strategy"], trainer["precision"]) == ("auto", "32-true")
    assert len(names) == len(set(names))
    assert {"ModelCheckpoint", "ActivationCheckpointing"} <= set(names)
    assert "MicroBatching" not in names
    checkpointing = trainer["callbacks"][names.index("ActivationCheckpointing")]["init_args"]
    assert (checkpointing["fraction"], checkpointing["memory_limit"]) == ("auto", "8 MiB")
    caplog.clear()
    deep.succeeds("fit", *overlays)
    assert "blocks recomputed" in caplog.text
    assert "Plann" not in caplog.text
    torch.testing.assert_close(weights(deep), plain)


def test_the_overlay_replays_under_ddp(deep):
    ddp = ("--trainer.devices", "2", "--trainer.strategy", "ddp", "--trainer.max_steps", "1")
    deep.succeeds("tune", *ddp, "--memory-limit", "8MiB", "--output", "plan.yaml")
    assert "strategy" not in yaml.safe_load(Path("plan.yaml").read_text())["trainer"]
    arguments = ["-m", "lit_efficient", "fit", "--config", "base.yaml", *ddp, "--config", "plan.yaml"]
    environment = {name: value for name, value in os.environ.items() if name != "MASTER_PORT"}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stderr
    printed, replayed = done.stdout + done.stderr, weights(deep)
    assert "Starting with 2 processes" in printed
    assert "blocks recomputed" in printed
    assert not re.search("Plann|has no effect", printed)
    deep.succeeds("fit", "--data.batch_size", "8")  # the two ranks' batches as one
    torch.testing.assert_close(replayed, weights(deep))


def change_project(old, new):
    Path("project.py").write_text(Path("project.py").read_text().replace(old, new))


def test_a_split_that_is_not_exact_is_replayed_by_its_size(deep, caplog):
    change_project("nn.GELU(), nn.Linear(256, 16)", "nn.GELU(), nn.BatchNorm1d(256), nn.Linear(256, 16)")
    change_project("nn.Embedding(50, 16), nn.Seq", "nn.Embedding(50, 16), nn.Flatten(0, 1), nn.Seq")
    change_project("self.net(tokens[:, :-1]).flatten(0, 1)", "self.net(tokens[:, :-1])")
    allowing = "--trainer.strategy=EfficientStrategy", "--trainer.strategy.allow=[inexact_split]"
    with pytest.warns(UserWarning, match="do not give the whole batch's gradient"):
        deep.succeeds("tune", *allowing, "--memory-limit", "8MiB")
    callbacks = yaml.safe_load(Path("tuned.yaml").read_text())["trainer"]["callbacks+"]
    (size,) = (each["init_args"]["size"] for each in callbacks if each["class_path"].endswith("MicroBatching"))
    assert size < 4
    with pytest.warns(UserWarning, match="do not give the whole batch's gradient"):
        deep.succeeds("fit", "--config", "tuned.yaml")


def test_no_file_is_written_for_a_step_that_fetches_its_batches(command):
    change_project("def training_step(self, batch):", "def training_step(self, dataloader_iter):")
    change_project("on_epoch=True", "on_epoch=True, batch_size=4")
    change_project("return self.loss(batch)", "return self.loss(next(dataloader_iter)[0])")
    assert "cannot be planned" in command.fails("tune")
    assert not Path("tuned.yaml").exists()


def test_a_fault_of_the_step_comes_out_as_it_is_and_leaves_no_file(command):
    change_project("self.save_hyperparameters()", "self.save_hyperparameters(); self.loss = None")
    with pytest.raises(TypeError, match="not callable"):
        command.succeeds("tune")
    assert not Path("tuned.yaml").exists()


def test_manual_optimization_is_planned_too(command):
    change_project("self.save_hyperparameters()", "self.save_hyperparameters(); self.automatic_optimization = False")
    update = "self.zero_grad(); self.manual_backward(self.loss(batch)); self.optimizers().step()"
    change_project("return self.loss(batch)", update)
    command.succeeds("tune")
    command.succeeds("fit")
    plain = weights(command)
    command.succeeds("fit", "--config", "tuned.yaml")
    torch.testing.assert_close(weights(command), plain)


@pytest.mark.parametrize(
    ("settings", "copies"),
    [((), 1), (("--trainer.devices", "2"), 2), (("--trainer.strategy", "ddp"), 2), (("--trainer.num_nodes", "2"), 2)],
)
def test_a_plan_for_ddp_leaves_room_for_its_copy_of_the_gradients(command, settings, copies):
    weights, gradients = re.search(
        r"weights (\d+) B, gradients (\d+) B", command.succeeds("tune", "--memory-limit=1MiB", *settings).out
    ).groups()
    assert int(gradients) == copies * int(weights)


def test_no_file_is_overwritten_unasked(command):
    Path("tuned.yaml").write_text("mine")
    assert "--force" in command.fails("tune", "--output", "tuned.yaml")
    assert "tuned-1.yaml" in command.succeeds("tune").out
    assert Path("tuned.yaml").read_text() == "mine"
    command.succeeds("tune", "--output", "tuned.yaml", "--force", "--trainer.barebones", "true")
    assert "callbacks+" in Path("tuned.yaml").read_text()


def test_a_precision_plugin_and_a_monitor_of_the_users_stay(command):
    own = ("--trainer.plugins", "AutoPrecision", "--trainer.callbacks+=LearningRateMonitor")
    command.succeeds("tune", *own)
    assert "precision" not in yaml.safe_load(Path("tuned.yaml").read_text())["trainer"]
    command.succeeds("fit", *own, "--config", "tuned.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--memory-limit", "lots"), "--memory-limit must be"),
        (("--output", "nowhere/plan.yaml"), "a folder that exists"),
        (("--trainer.max_epochs", "0"), "no batch came"),
        (("--trainer.max_epoch", "1"), "max_epochs"),
    ],
)
def test_mistakes(command, arguments, message):
    assert message in command.fails("tune", *arguments)


def test_a_run_whose_plan_swapped_the_optimizer_resumes(command, caplog):
    strategy = "{class_path: EfficientStrategy, init_args: {memory_limit: 5MiB, allow: [lean_optimizer]}}"
    run = ("--model.width", "65536", "--trainer.strategy", strategy)
    change_project("batch_size: int = 4", "batch_size: int = 1")
    command.succeeds("fit", *run)
    assert re.search(r"AdamW\w* +now ", caplog.text)
    command.succeeds("fit", *run, "--ckpt_path", "saved/last.ckpt", "--trainer.max_epochs", "2")
    assert command.last_checkpoint()["global_step"] == 16


@pytest.mark.parametrize(("name", "acted"), [("fastest", "Planner"), ("least-memory", "full: keeps")])
def test_the_overlays_work_on_any_module(deep, name, acted, caplog):
    deep.succeeds("fit", "--config", str(CONFIGS / f"{name}.yaml"))
    assert acted in caplog.text
    assert deep.last_checkpoint()["global_step"] == 2
