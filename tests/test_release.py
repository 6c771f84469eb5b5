"""The built wheel, installed beside only what it requires, trains a module in a user's folder."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
CONFIG = """\
model: {class_path: project.Deep}
data: {class_path: project.Text}
trainer:
  accelerator: cpu
  max_epochs: 1
  strategy: {class_path: EfficientStrategy, init_args: {memory_limit: 8MiB}}
  callbacks: [{class_path: EfficiencyMonitor}]
"""


def link_requirements(distribution, extras, site, seen):
    for requirement in map(Requirement, distribution.requires or ()):
        marker, key = requirement.marker, (requirement.name.lower(), *sorted(requirement.extras))
        if key not in seen and (marker is None or any(marker.evaluate({"extra": each}) for each in ("", *extras))):
            seen.add(key)
            required = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in required.files} - {"..", *os.listdir(site)}:
                (site / top).symlink_to(required.locate_file(top))
            link_requirements(required, requirement.extras, site, seen)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("jsonargparse")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "lit_efficient", source / "lit_efficient", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    link_requirements(next(iter(metadata.distributions(path=[str(site)], name="lit-efficient"))), (), site, set())
    return site


def lightning(site, folder, *arguments):
    shutil.copy(ROOT / "tests" / "cli" / "project.py", folder)
    (folder / "run.yaml").write_text(CONFIG)
    command = [sys.executable, "-S", site / "bin" / "lightning", "fit", "--config", "run.yaml", *arguments]
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_the_core_trains_with_no_extra(site, tmp_path):
    assert (site / "lit_efficient" / "py.typed").exists()
    assert not any((site / name).exists() for name in ("transformers", "peft", "matplotlib", "torchao", "deepspeed"))
    result = lightning(site, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "blocks recomputed" in result.stdout + result.stderr
    assert torch.load(next(tmp_path.rglob("*.ckpt")), weights_only=True)["global_step"] == 2


def test_a_missing_extra_gives_its_install_command(site, tmp_path):
    result = lightning(site, tmp_path, "--trainer.callbacks+=LoRA")
    assert result.returncode == 2
    assert "pip install peft" in result.stderr
    assert "Traceback" not in result.stderr
