"""The command, on a project that imports `pytorch_lightning`."""

from pathlib import Path

import pytest
import torch


@pytest.fixture
def standalone(command):
    project = Path("project.py")
    project.write_text(project.read_text().replace("lightning.pytorch", "pytorch_lightning"))
    return command


def test_it_trains_resumes_and_evaluates(standalone):
    efficient = "--trainer.strategy", "{class_path: EfficientStrategy, init_args: {memory_limit: 1GiB}}"
    standalone.succeeds("fit", "--trainer.max_epochs", "2")
    plain = standalone.last_checkpoint()["state_dict"]
    standalone.succeeds("fit", *efficient, "--trainer.callbacks+=MicroBatching", "--trainer.callbacks.size", "3")
    standalone.succeeds("fit", *efficient, "--ckpt_path", "saved/last.ckpt", "--trainer.max_epochs", "2")
    torch.testing.assert_close(standalone.last_checkpoint()["state_dict"], plain)
    standalone.succeeds("predict", *efficient, "--ckpt_path", "saved/last.ckpt")


@pytest.mark.parametrize("subcommand", ["tune", "estimate"])
def test_its_plan_trains(standalone, subcommand):
    standalone.succeeds(subcommand, "--memory-limit", "1MiB", "--output", "plan.yaml")
    standalone.succeeds("fit", "--config", "plan.yaml")
    assert standalone.last_checkpoint()["global_step"] == 2
