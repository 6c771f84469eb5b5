import json

from benchmarks import fitting, growth, planning


def test_the_plan_is_compared_with_the_grid(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "CHECKPOINTING", (None,))
    monkeypatch.setattr(planning, "RUN_STEPS", 20)
    monkeypatch.setattr(planning, "limits", lambda points, stock: [2**30])
    file = tmp_path / "plans.json"
    planning.main(["--scale", "tiny", "--device", "cpu", "--workloads", "bert", "--rounds", "1", "--json", str(file)])
    (result,) = json.loads(file.read_text())["bert"]
    assert 0 < result["plans"][0]["peak"] <= result["limit"]
    assert min(*result["best_seconds"], *result["stock_seconds"], result["plans"][0]["seconds"]) > 0


def test_each_limit_gives_a_peak_or_the_error(tmp_path):
    file = tmp_path / "limits.json"
    fitting.main(["--scale", "tiny", "--limits", "3MiB", "100KiB", "--json", str(file)])
    plain, fitted, refused = json.loads(file.read_text())["rows"]
    assert float(fitted[1].split()[0]) <= 3 < float(plain[1].split()[0])
    assert float(fitted[2]) < 1e-5
    assert "Nothing fits" in refused[3]


def test_growth_is_measured_by_batch_and_by_steps(tmp_path):
    growth.main(["--scale", "tiny", "--device", "cpu", "--json", str(file := tmp_path / "growth.json")])
    report = json.loads(file.read_text())
    base, longer, larger = report["base"], report["10 × the steps"], report["10 × the batch"]
    assert larger["tokens"] == longer["tokens"] > base["tokens"]
    assert larger["peak_bytes"] > longer["peak_bytes"] == base["peak_bytes"]
