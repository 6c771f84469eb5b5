"""ZeroStrategy on one device, and what it refuses before any process is joined."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from lightning.pytorch.callbacks import StochasticWeightAveraging

from lit_efficient import BatchScaling, LeanOptimizer, ZeroStrategy
from lit_efficient.core.errors import SettingsError
from tests.strategies.zero_scenarios import ENGINES, build


@pytest.mark.parametrize(
    ("engine", "device"),
    [("deepspeed 3", "cpu"), *(pytest.param(engine, "cuda", marks=pytest.mark.gpu) for engine in ENGINES)],
)
def test_on_one_device_it_trains_offloads_and_resumes(engine, device, tmp_path, pytestconfig):
    for package in ("peft", "bitsandbytes", engine.split()[0]):
        if find_spec(package) is None:  # not imported here: DeepSpeed would choose its device for good
            pytest.skip(f"needs {package}")
    command = [sys.executable, "-m", "tests.strategies.zero_on_one_device", engine, device, str(tmp_path)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert (tmp_path / "outcomes.json").exists(), done.stderr[-8000:]
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    print(*(f"{name}: {text}" for name, (_, text) in outcomes.items()), sep="\n")
    assert not [name for name, (has_passed, _) in outcomes.items() if not has_passed]
    assert done.returncode == 0, done.stderr[-8000:]


@pytest.mark.parametrize("settings", [{"stage": 0}, {"stage": "2"}, {"offload": "cpu"}, {"engine": "fsdp"}], ids=str)
def test_bad_settings_are_named(settings):
    with pytest.raises(SettingsError, match=f"ZeroStrategy's `{next(iter(settings))}` must"):
        ZeroStrategy(**settings)


@pytest.mark.parametrize("engine", ["torch 2", "torch 3", "deepspeed 1", "auto 2"])
@pytest.mark.parametrize(
    ("callback", "reason"),
    [
        (BatchScaling(), "BatchScaling tries sizes on each rank alone"),
        (StochasticWeightAveraging(0.1), "averages whole weights"),
        (LeanOptimizer(name="adamw_8bit"), "'adamw_8bit' needs whole tensors"),
        (LeanOptimizer(name="adafactor"), "'adafactor' needs whole tensors"),
    ],
)
def test_what_needs_whole_tensors_is_refused_with_the_way_out(engine, callback, reason):
    with pytest.raises(SettingsError, match=f"{reason}.*`stage: 1` with `engine: torch`"):
        build("alone").under(engine, callback)


def test_manual_optimization_needs_whole_gradients():
    with pytest.raises(SettingsError, match="uses manual optimization"):
        build("manual").under("torch 2")


def test_without_deepspeed_an_offloaded_first_stage_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    with pytest.raises(SettingsError, match=r"pip install deepspeed.*offloads only at stages 2 and 3"):
        build("offloaded").under("auto 1")
