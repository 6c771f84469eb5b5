import json

from benchmarks import caching


def test_the_search_and_the_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_PRECISION_OF_THE_SEARCH", 2)
    file = tmp_path / "caching.json"
    caching.main(["--scale", "tiny", "--device", "cpu", "--parts", "tokens", "time", "--json", str(file)])
    report = json.loads(file.read_text())
    assert 0 < report["tokens"]["plain"] < report["tokens"]["efficient"]
    assert report["tokens"]["error"] < 1e-5
    assert min(*report["time"]["plain"], *report["time"]["GradientCaching"]) > 0
