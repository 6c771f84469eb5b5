"""A second start times nothing, and still checks."""

import json

import pytest
import torch

from lit_efficient.techniques.attention import router
from lit_efficient.core import timer
from tests.packing.families import batches_for, family
from tests.planner.planning import Slow, planned, setup_of
from tests.support.models import own_loss, text_batches, token_loss
from tests.support.stacks import decoder
from tests.support.training import Notes, assert_same_gradients, fit


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_EFFICIENT_CACHE", str(tmp_path / "timings"))
    return tmp_path / "timings"


class Start:
    """Routed attention is the faster on this clock."""

    def __init__(self, monkeypatch, step=None, *, is_packed=False, settings=None, **options):
        calls, timings, seconds = Notes(), Notes(), timer.seconds

        def takes(task, batch):
            calls.append(task.global_step)
            return 1.0 if router.active else 2.0

        torch.manual_seed(0)
        if is_packed:
            self.module, self.batches = family("llama", Slow(takes, step or own_loss)), batches_for("llama")
        else:
            self.module = decoder(step=Slow(takes, step or token_loss), **settings or {})
            self.batches = text_batches(lengths=[16] * 4)
        with monkeypatch.context() as patch:
            patch.setattr(timer, "seconds", lambda *args: timings.append(None) or seconds(*args))
            self.record = planned(self.module, self.batches, **{"steps": 1000, "exclude": "Compile"} | options)
        self.calls, self.has_timed, self.setup = calls.count(0), bool(timings), setup_of(self.record)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_second_start_times_nothing_and_calls_the_step_at_most_five_times(is_packed, folder, monkeypatch, caplog):
    first, second = (Start(monkeypatch, is_packed=is_packed) for _ in range(2))
    assert (first.has_timed, second.has_timed) == (True, False)
    assert first.setup == second.setup
    assert second.setup.attention or is_packed
    assert second.calls <= 5 < first.calls
    assert "as an earlier run has timed it" in caplog.text
    assert_same_gradients(second.record, fit(second.module, second.batches))


@pytest.mark.parametrize("is_packed", [False, True])
def test_code_that_has_changed_since_is_caught(is_packed, folder, monkeypatch, caplog):
    def step(task, batch):
        logits = task.net(batch["input_ids"], batch["attention_mask"]).logits if is_packed else task.net(batch[0])
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels" if is_packed else 1])
        return loss * (1 if type(logits) is torch.Tensor else 2)

    assert Start(monkeypatch, is_packed=is_packed).setup.chunked
    second = Start(monkeypatch, step, is_packed=is_packed)
    assert not second.setup.chunked
    assert_same_gradients(second.record, fit(second.module, second.batches))


@pytest.mark.parametrize(
    "change",
    [
        {"memory_limit": "1GiB"},
        {"settings": {"width": 32}},
        {"settings": {"dropout": 0.1}},
        {"steps": 5000},
    ],
    ids=str,
)
def test_another_setting_is_timed_again(change, folder, monkeypatch):
    Start(monkeypatch)
    assert Start(monkeypatch, **change).has_timed


def test_a_damaged_or_foreign_file_is_ignored(folder, monkeypatch):
    expected, (file,) = Start(monkeypatch).setup, folder.iterdir()
    stored = json.loads(file.read_text())
    stored["timed"]["setup"]["optimizer"] = "adafactor"
    for contents in (b"\xff\x00{", b"[]", json.dumps(stored).encode()):
        file.write_bytes(contents)
        again = Start(monkeypatch)
        assert (again.has_timed, again.setup) == (True, expected)
    assert list(folder.iterdir()) == [file]


@pytest.mark.parametrize("place", ["", "a file/timings"])
def test_no_folder_or_one_that_cannot_be_written(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a file").touch()
    monkeypatch.setenv("LIT_EFFICIENT_CACHE", place)
    Start(monkeypatch)
    assert Start(monkeypatch).has_timed
    assert [each.name for each in tmp_path.iterdir()] == ["a file"]
