import json

import pytest

from benchmarks import checkpointing, compiling, monitoring, preloading, techniques
from benchmarks.comparison import Measurement
from benchmarks.measuring.matmul import matmul_flops
from benchmarks.measuring.passes import inspected_pass, timed_pass


@pytest.fixture
def _in_this_process(monkeypatch):
    """The workers have their own tests, and starting them takes far longer than a tiny run."""

    def compare(contenders, workload, settings):
        true_gradient, flops_per_token = workload.true_gradient(workload.batches(1)[0], settings.device)
        measurements, best_rate = [], matmul_flops(settings) / flops_per_token
        for contender in contenders:
            seconds = []
            timed_pass(contender, workload, settings, seconds.append)
            inspected = inspected_pass(contender, workload, settings, true_gradient)
            measurements.append(Measurement(str(contender), seconds[0], seconds[1:], *inspected, best_rate, None))
        return measurements

    monkeypatch.setattr(techniques, "compare", compare)


@pytest.mark.usefixtures("_in_this_process")
def test_the_checkpointing_curve(tmp_path):
    files = ["--json", str(tmp_path / "curve.json"), "--plot", str(tmp_path / "curve.svg")]
    checkpointing.main(["--scale", "tiny", "--device", "cpu", "--fractions", "1", *files])
    plain, selective, full = json.loads((tmp_path / "curve.json").read_text())["results"]
    assert max(full["peak_bytes"], selective["peak_bytes"]) < plain["peak_bytes"]
    assert max(selective["gradient_error"], full["gradient_error"]) < 1e-5
    assert "selective" in (tmp_path / "curve.svg").read_text()


@pytest.mark.usefixtures("_in_this_process")
def test_the_compile_benchmark(tmp_path):
    compiling.main(["--scale", "tiny", "--device", "cpu", "--backend", "eager", "--json", str(tmp_path / "gain.json")])
    _, compiled = json.loads((tmp_path / "gain.json").read_text())["results"]
    assert compiled["gradient_error"] < 1e-5
    assert compiled["payback"].keys() == {"cost_seconds", "saving_seconds", "step"}


@pytest.mark.usefixtures("_in_this_process")
def test_the_monitors_benchmarks(tmp_path):
    common = ["--device", "cpu", "--json", str(file := tmp_path / "cost.json")]
    monitoring.main(["--scale", "tiny", *common])
    assert json.loads(file.read_text())["results"][1]["gradient_error"] < 1e-5
    monitoring.main(["--steps", "50", *common])
    assert len(json.loads(file.read_text())["resident_bytes"]) == 10
    monitoring.main(["--scale", "tiny", "--accuracy", *common])
    assert json.loads(file.read_text())["auto"]["memory"] == pytest.approx(1, abs=0.05)


def test_the_preloading_benchmark(tmp_path):
    small = ["--batches", "20", "--step_seconds", "0.005", "--rounds", "1", "--device", "cpu"]
    preloading.main([*small, "--json", str(tmp_path / "wait.json")])
    (only,) = json.loads((tmp_path / "wait.json").read_text())["rounds"]
    assert only["plain"].keys() == only["preloaded"].keys() == {"seconds", "reported_wait", "timed_wait"}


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
