import json

import pytest

from benchmarks import checkpointing, compiling


def test_the_checkpointing_curve(tmp_path):
    files = ["--json", str(tmp_path / "curve.json"), "--plot", str(tmp_path / "curve.svg")]
    checkpointing.main(["--scale", "tiny", "--device", "cpu", "--fractions", "1", *files])
    plain, selective, full = json.loads((tmp_path / "curve.json").read_text())["results"]
    assert full["peak_bytes"] <= selective["peak_bytes"] < plain["peak_bytes"]
    assert max(selective["gradient_error"], full["gradient_error"]) < 1e-5
    assert "selective" in (tmp_path / "curve.svg").read_text()


def test_payback_counts_late_recompiles_as_cost():
    eager = {"first_step_seconds": 3, "round_seconds": [4, 4, 4]}
    compiled = {"first_step_seconds": 22.5, "round_seconds": [3, 13, 3], "speedup": {"median": 4 / 3}}
    assert compiling.payback(eager, compiled, 2) == pytest.approx(
        {"cost_seconds": 30, "saving_seconds": 0.5, "step": 60}
    )
    assert compiling.payback(eager, compiled | {"speedup": {"median": 0.9}}, 2)["step"] is None


@pytest.mark.parametrize(
    ("command", "arguments"), [(checkpointing, ["--fractions", "0"]), (compiling, ["--scale", "huge"])]
)
def test_bad_arguments_stop_before_any_work(command, arguments, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert arguments[0] in capsys.readouterr().err
