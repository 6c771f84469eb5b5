"""Files that earlier releases wrote keep working. Never make them again with newer code.

``format_1`` is from commit b579dc3, and ``format_2`` from 95d6e50. In each, ``NAME.ckpt`` is one epoch of ``base.yaml``
with ``NAME.yaml``. ``NAME-resumed.pt`` holds the weights after that release had resumed it for a second epoch.
``sliced.ckpt`` is the first epoch of twenty, since a shorter run did not get channels-last.
``outcome.json`` is what ``lightning compare`` recorded of three validated epochs of a linear model.
"""

import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from lit_efficient.cli import main
from lit_efficient.cli.compare.outcome import Outcome
from lit_efficient.cli.compare.report import Comparison
from tests.support.training import error, flat

pytestmark = pytest.mark.filterwarnings("ignore:.*The dirpath has changed")

MODULES = {1: "ragged", 2: "stored"}


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_folder(version, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop(MODULES[version], None)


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


def untrained(version, kind="Model"):
    torch.manual_seed(0)
    return getattr(import_module(MODULES[version]), kind)()


def resuming(name):
    return "--config", f"{name}.yaml", "--ckpt_path", f"{name}.ckpt", "--trainer.max_epochs", "2"


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *((1, name) for name in ("planned", "lora", "experts", "bf16")),
        *((2, name) for name in ("tiled", "sliced", "lora", "experts")),
    ],
)
def test_a_checkpoint_resumes_to_the_same_weights(name, fit):
    start, resumed = torch.load(f"{name}.ckpt"), fit(*resuming(name))
    assert resumed["global_step"] == 2 * start["global_step"]
    tolerance = 0.15 if name == "bf16" else 1e-4  # `adamw_bf16` rounds at random, and draws other numbers than it did
    assert distance(resumed["state_dict"], torch.load(f"{name}-resumed.pt"), start["state_dict"]) < tolerance


@pytest.mark.parametrize("version", [2])
def test_the_command_knows_the_rate_that_a_checkpoint_was_made_with(fit):
    resumed = fit(*resuming("lora"), "--model.lr", "0.03")
    assert resumed["optimizer_states"][0]["param_groups"][0]["lr"] == 0.03


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs deepspeed")
@pytest.mark.parametrize("version", [2])
def test_deepspeeds_32_bit_copies_of_the_weights_resume():
    """In a process of its own, since DeepSpeed chooses its device for good."""
    command = [sys.executable, "-m", "lit_efficient", "fit", "--config", "base.yaml", *resuming("zero")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    resumed, start = (torch.load(file)["state_dict"] for file in ("saved/last.ckpt", "zero.ckpt"))
    assert distance(resumed, torch.load("zero-resumed.pt"), start) < 0.02


@pytest.mark.parametrize(
    ("version", "name", "configs", "techniques"),
    [
        (1, "planned", ["plan"], "ChunkedLoss ActivationCheckpointing LeanOptimizer MicroBatching DataPreloading"),
        (2, "tiled", ["tiled", "tiled-plan"], "FlashAttention ChunkedLoss ActivationCheckpointing MicroBatching"),
        (2, "sliced", ["sliced", "sliced-plan"], "ChannelsLast slices"),
    ],
)
def test_a_plan_replays(version, name, configs, techniques, fit, caplog):
    start = untrained(version, "Contrastive" if name == "sliced" else "Model").state_dict()
    replayed = fit(*(f"--config={each}.yaml" for each in configs))["state_dict"]
    assert distance(replayed, torch.load(f"{name}.ckpt")["state_dict"], start) < 1e-4
    assert [each for each in techniques.split() if each not in caplog.text] == []


@pytest.mark.parametrize("version", MODULES)
def test_the_outcome_of_a_comparison_gives_its_table():
    outcome = Outcome.load(Path())
    assert (outcome.seed, outcome.price_per_hour, len(outcome.curve("val_loss"))) == (0, 2.5, 3)
    table = Comparison({"base": outcome}, None, None, None).as_text()
    assert all(part in table for part in ("180 B", "0.0002826", "cost to base's best", "val_loss, where lower"))


@pytest.mark.parametrize("version", MODULES)
def test_an_adapter_folder_loads_onto_its_base(version):
    from peft import PeftModel

    merged = PeftModel.from_pretrained(untrained(version), "adapter").merge_and_unload().state_dict()
    assert distance(merged, torch.load("lora.ckpt")["state_dict"], untrained(version).state_dict()) < 1e-4
