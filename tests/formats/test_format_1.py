"""Files that an earlier release wrote keep working. Never make them again with newer code.

``NAME.ckpt`` is one epoch of ``base.yaml`` with ``NAME.yaml``. ``NAME-resumed.pt`` holds the weights after that release
had resumed it for a second epoch.
"""

import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from lit_efficient.cli import main
from tests.support.training import error, flat

pytestmark = pytest.mark.filterwarnings("ignore:.*The dirpath has changed")


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_folder(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("ragged", None)


@pytest.fixture
def fit(monkeypatch):
    """Runs the command, and gives the last checkpoint."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lightning", "fit", "--config", "base.yaml", *arguments])
        assert main() == 0
        return torch.load("saved/last.ckpt")

    return run


def distance(found, expected, start):
    """Relative to how far training has moved the weights."""
    assert found.keys() == expected.keys()
    found, expected, start = (flat(each[key] for key in sorted(start)) for each in (found, expected, start))
    return error(found - start, expected - start)


# `adamw_bf16` rounds at random, and draws other numbers than it did.
@pytest.mark.parametrize(("name", "tolerance"), [("planned", 1e-4), ("lora", 1e-4), ("experts", 1e-4), ("bf16", 0.15)])
def test_a_checkpoint_resumes_to_the_same_weights(name, tolerance, fit):
    start = torch.load(f"{name}.ckpt")
    resumed = fit("--config", f"{name}.yaml", "--ckpt_path", f"{name}.ckpt", "--trainer.max_epochs", "2")
    assert resumed["global_step"] == 2 * start["global_step"]
    assert distance(resumed["state_dict"], torch.load(f"{name}-resumed.pt"), start["state_dict"]) < tolerance


def test_a_plan_replays(fit, caplog):
    torch.manual_seed(0)
    start = import_module("ragged").Model().state_dict()
    replayed = fit("--config", "plan.yaml")["state_dict"]
    assert distance(replayed, torch.load("planned.ckpt")["state_dict"], start) < 1e-4
    for name in ("ChunkedLoss", "ActivationCheckpointing", "LeanOptimizer", "MicroBatching", "DataPreloading"):
        assert name in caplog.text


def test_an_adapter_folder_loads_onto_its_base():
    from peft import PeftModel

    torch.manual_seed(0)
    base = import_module("ragged").Model()
    start = {key: value.clone() for key, value in base.state_dict().items()}
    merged = PeftModel.from_pretrained(base, "adapter").merge_and_unload().state_dict()
    assert distance(merged, torch.load("lora.ckpt")["state_dict"], start) < 1e-4
