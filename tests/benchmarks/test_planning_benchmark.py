import json

from benchmarks import fitting, growth, planning


def test_the_start_of_a_run_is_compared_with_plain_lightnings(tmp_path, capsys):
    file = tmp_path / "starts.json"
    planning.main(["--scale=tiny", "--device=cpu", "--workloads=ragged-lm", "--rounds=1", f"--json={file}"])
    (plain,), (efficient,) = json.loads(file.read_text())["ragged-lm"].values()
    assert efficient["steps"] > plain["steps"] == 1
    assert min(each[key] for each in (plain, efficient) for key in ("first_step", "steady_step")) > 0
    assert "| ragged-lm |" in capsys.readouterr().out


def test_each_limit_gives_a_peak_or_the_error(tmp_path):
    file = tmp_path / "limits.json"
    fitting.main(["--scale", "tiny", "--limits", "3MiB", "100KiB", "--json", str(file)])
    plain, fitted, refused = json.loads(file.read_text())["rows"]
    assert float(fitted[1].split()[0]) <= 3 < float(plain[1].split()[0])
    assert float(fitted[2]) < 1e-5
    assert "chunked loss" in fitted[3]
    assert "over the limit of 100 KiB" in refused[3]


def test_growth_is_measured_by_batch_and_by_steps(tmp_path):
    growth.main(["--scale", "tiny", "--device", "cpu", "--json", str(file := tmp_path / "growth.json")])
    report = json.loads(file.read_text())
    base, longer, larger = report["base"], report["10 × the steps"], report["10 × the batch"]
    assert larger["tokens"] == longer["tokens"] > base["tokens"]
    assert larger["peak_bytes"] > longer["peak_bytes"] == base["peak_bytes"]
