import json

from benchmarks import caching, capacity


def test_the_search_and_the_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_PRECISION_OF_THE_SEARCH", 2)
    file = tmp_path / "caching.json"
    caching.main(["--scale", "tiny", "--device", "cpu", "--parts", "tokens", "time", "--json", str(file)])
    report = json.loads(file.read_text())
    assert 0 < report["tokens"]["plain"] < report["tokens"]["efficient"]
    assert report["tokens"]["error"] < 1e-5
    assert min(*report["time"]["plain"], *report["time"]["GradientCaching"]) > 0


def test_the_largest_model_grows_as_its_state_shrinks(tmp_path):
    capacity.main(["--scale=tiny", "--device=cpu", "--only", "full", "qlora", f"--json={tmp_path / 'found.json'}"])
    found = json.loads((tmp_path / "found.json").read_text())
    assert 0 < found["full"]["parameters"] < found["qlora"]["parameters"]
    assert found["full"]["peak_bytes"] <= found["limit"]
