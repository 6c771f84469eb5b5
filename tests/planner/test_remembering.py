"""A second start times nothing."""

import json

import pytest
import torch

from lit_efficient.techniques.attention import router
from tests.planner.planning import Slow, planned, setup_of, turns
from tests.support.models import GPT, text_batch
from tests.support.training import Notes, Task, assert_same_gradients, fit


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_EFFICIENT_CACHE", str(tmp_path / "timings"))
    return tmp_path / "timings"


class Start:
    """Routed attention is the faster on this clock."""

    def __init__(self, settings=None, **options):
        seen = Notes()
        torch.manual_seed(0)
        step = Slow(lambda *_: seen.append(bool(router.active)) or 2.0 - seen[-1])
        self.module, self.batches = Task(GPT(**settings or {}), step), turns(text_batch([16] * 4), 9)
        self.record = planned(self.module, self.batches, **{"steps": 1000, "exclude": "Compile"} | options)
        self.has_timed, self.setup = len(set(seen[12:])) > 1, setup_of(self.record)


def test_a_second_start_times_nothing(folder, caplog):
    first, second = Start(), Start()
    assert (first.has_timed, second.has_timed) == (True, False)
    assert first.setup == second.setup
    assert second.setup.attention
    assert "as an earlier run has timed it" in caplog.text
    assert_same_gradients(second.record, fit(second.module, second.batches), 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"allow": "workers"},
        {"settings": {"width": 32}},
        {"steps": 5000},
    ],
    ids=str,
)
def test_another_setting_is_timed_again(change, folder):
    Start()
    assert Start(**change).has_timed


def test_a_damaged_or_foreign_file_is_ignored(folder):
    expected, (file,) = Start().setup, folder.iterdir()
    stored = json.loads(file.read_text())
    stored["timed"]["setup"]["optimizer"] = "adafactor"
    for contents in (b"\xff\x00{", b"[]", b"[" * 4000, json.dumps(stored).encode()):
        file.write_bytes(contents)
        again = Start()
        assert (again.has_timed, again.setup) == (True, expected)
    assert list(folder.iterdir()) == [file]


@pytest.mark.parametrize("place", ["", "a file/timings"])
def test_no_folder_or_one_that_cannot_be_written(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a file").touch()
    monkeypatch.setenv("LIT_EFFICIENT_CACHE", place)
    Start()
    assert Start().has_timed
    assert [each.name for each in tmp_path.iterdir()] == ["a file"]
