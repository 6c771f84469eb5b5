"""A user's folder with a module and a config, and the command run in it."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from lit_efficient.cli import main

BASE_CONFIG = """\
seed_everything: 1
model:
  class_path: project.Net
  init_args:
    lr: 1e-2
data:
  class_path: project.Data
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: saved, save_last: true, enable_version_counter: false}
"""


@dataclass
class Result:
    code: int
    out: str
    err: str


class Command:
    def __init__(self, capsys, monkeypatch):
        self._capsys = capsys
        self._monkeypatch = monkeypatch

    def __call__(self, *arguments, program="lightning"):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", [program, *arguments])
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        return Result(code, *self._capsys.readouterr())

    def succeeds(self, subcommand, *arguments):
        result = self(subcommand, "--config", "base.yaml", *arguments)
        assert result.code == 0, result.err
        return result

    def fails(self, subcommand, *arguments):
        """Return the message, having checked that it is short."""
        result = self(subcommand, "--config", "base.yaml", *arguments)
        assert result.code == 2, result.err
        message = result.err[result.err.index("error: ") :]
        assert message.count("\n") == 1, message
        assert "usage:" not in result.err
        return message

    def printed_config(self, *arguments):
        return yaml.safe_load(self.succeeds("fit", *arguments, "--print_config").out)

    @staticmethod
    def last_checkpoint():
        return torch.load("saved/last.ckpt", weights_only=True)


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    pytest.importorskip("jsonargparse")
    shutil.copy(Path(__file__).with_name("project.py"), tmp_path)
    (tmp_path / "base.yaml").write_text(BASE_CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield Command(capsys, monkeypatch)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]
