import json

from benchmarks import planning


def test_the_plan_is_compared_with_the_grid(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "CHECKPOINTING", (None,))
    monkeypatch.setattr(planning, "RUN_STEPS", 20)
    monkeypatch.setattr(planning, "limits", lambda points, stock: [2**30])
    file = tmp_path / "plans.json"
    planning.main(["--scale", "tiny", "--device", "cpu", "--workloads", "bert", "--rounds", "1", "--json", str(file)])
    (result,) = json.loads(file.read_text())["bert"]
    assert 0 < result["plans"][0]["peak"] <= result["limit"]
    assert min(result["best_seconds"], result["stock_seconds"], result["plans"][0]["seconds"]) > 0
