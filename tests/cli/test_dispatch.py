import io
import sys
from pathlib import Path

import pytest


@pytest.fixture
def sdk(command, monkeypatch):
    """A distribution with lightning-sdk's name and scripts."""
    info = Path("site/lightning_sdk-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning_sdk\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[console_scripts]\nsandbox = fake_sdk:other\nlightning = fake_sdk:main\n")
    Path("site/fake_sdk.py").write_text("import sys\ndef main():\n    print('sdk', *sys.argv[1:])\n    sys.exit(7)\n")
    monkeypatch.syspath_prepend(Path("site").absolute())


@pytest.mark.parametrize("arguments", [(), ("--help",)])
def test_help_lists_the_subcommands(command, arguments):
    result = command(*arguments)
    assert result.code == 0
    assert "predict" in result.out
    assert "lightning-sdk" not in result.out


def test_a_subcommands_help_lists_its_settings(command):
    result = command("fit", "--help", program="lit-efficient")
    assert result.code == 0
    assert "usage: lit-efficient fit" in result.out
    assert "--ckpt_path" in result.out


def test_a_mistyped_subcommand_gets_the_nearest_name(command):
    result = command("valdate")
    assert result.code == 2
    assert "Did you mean 'validate'?" in result.err


@pytest.mark.usefixtures("sdk")
def test_other_subcommands_reach_the_sdk(command, monkeypatch):
    result = command("studio", "list")
    assert (result.code, result.out) == (7, "sdk studio list\n")
    assert "lightning-sdk" in command("--help").out
    assert command("studio", program="lit-efficient").code == 2
    command.succeeds("fit", "--print_config")
    monkeypatch.setenv("_LIGHTNING_COMPLETE", "bash_complete")
    assert command().code == 7


def test_a_terminal_without_a_letter_gets_its_escape(command, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        result = command("fit", "--config=base.yaml", "--trainer.default_root_dir=Zoë", "--print_config")
    assert result.code == 0
    assert rb"Zo\xeb" in terminal.buffer.getvalue()
