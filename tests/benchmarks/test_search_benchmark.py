import json

import pytest

from benchmarks.search import main


def test_the_sweep_covers_every_power_of_two_and_the_choice(tmp_path, capsys):
    pytest.importorskip("transformers")
    main(["--scale=tiny", "--workloads=vit", "--rounds=2", f"--json={tmp_path / 'search.json'}"])
    result = json.loads((tmp_path / "search.json").read_text())["vit"]
    assert list(result["seconds_per_step"]) == ["8", "4", "2", "1", "auto"]
    assert len(result["choices"]) == len(result["search_in_steps"]) == 2
    assert min(result["choice_against_best"]) >= 1
    assert "cost of the search in steps" in capsys.readouterr().out
