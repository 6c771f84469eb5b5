import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import plot, profiling
from benchmarks.command import main


@pytest.fixture(autouse=True)
def restore_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def test_contenders_take_turns_and_are_reported(tmp_path, capsys):
    pytest.importorskip("transformers")
    output = tmp_path / "new" / "results.json"
    main(["--scale=tiny", "--device=cpu", f"--json={output}", "--contenders", "stock", "hand-written"])

    printed = capsys.readouterr()
    turns = [line.split()[4].rstrip(",") for line in printed.err.splitlines() if line.startswith("Round")]
    assert turns == ["stock:8", "hand-written:512", "hand-written:512", "stock:8"]
    assert "| hand-written:512 |" in printed.out
    report = json.loads(output.read_text())
    stock, hand_written = report["results"]
    assert hand_written["gradient_error"] < 1e-5 < stock["gradient_error"]
    assert hand_written["peak_bytes"] < stock["peak_bytes"]
    assert len(stock["round_seconds"]) == len(report["round_tokens"]) == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--contenders=fastest", "choose from stock"),
        ("--contenders=stock:5", "must divide the batch of 32"),
        ("--contenders=efficient:8", "chooses its own sizes"),
        ("--rounds=0", "at least 1"),
    ],
)
def test_bad_options_name_the_fix(capsys, option, message):
    with pytest.raises(SystemExit):
        main(["--device=cpu", option])
    assert message in capsys.readouterr().err


def test_the_gpu_script_says_when_there_is_no_device(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.sh"
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    result = subprocess.run([script], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "finds no CUDA device" in result.stderr


def test_the_profile_lists_a_steps_operators(capsys):
    profiling.main(["--scale", "tiny", "--steps", "1"])
    assert "aten::mm" in capsys.readouterr().out


def test_the_plot_shows_each_speed(tmp_path):
    results = [
        {"contender": name, "speedup": {"median": speed}} for name, speed in (("stock:8", 1), ("efficient", 3.94))
    ]
    (tmp_path / "lm.json").write_text(json.dumps({"workload": "ragged-lm", "results": results}))
    plot.main([str(tmp_path / "lm.json"), "--output", str(tmp_path / "speed.svg")])
    assert "3.9×" in (tmp_path / "speed.svg").read_text(encoding="utf-8")
