import json

from benchmarks import experts, optimizers


def test_the_optimizers_benchmark(tmp_path, capsys):
    file = tmp_path / "results.json"
    optimizers.main(["--tiny", "--device", "cpu", "--seeds", "2", "--only", "adafactor", "--json", str(file)])
    adamw, adafactor = json.loads(file.read_text())["results"]
    assert len(set(adamw["losses"] + adafactor["losses"])) == 4
    assert adafactor["state_bytes_a_parameter"] < 0.5 < 8 <= adamw["state_bytes_a_parameter"] < 8.01
    assert "Against AdamW" in capsys.readouterr().out


def test_the_experts_benchmark(tmp_path):
    experts.main(["--tiny", "--device", "cpu", "--seeds", "1", "--json", str(file := tmp_path / "results.json")])
    report = json.loads(file.read_text())
    assert len(report["speed"][0]["ratios"]) == 2
    assert report["training"][0]["least_load_in_second_half"] < report["training"][0]["most_load_in_second_half"]
