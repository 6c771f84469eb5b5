"""The screen at the start of a run."""

import logging
import re
import time

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger

from lit_efficient import (
    ActivationCheckpointing,
    AutoPrecision,
    ChannelsLast,
    EfficiencyMonitor,
    FlashAttention,
    LoRA,
    MemoryLimitError,
)
from tests.planner.planning import Clock, deep, planned, rows_of, tables, with_batch_norm
from tests.support.models import text_batch, token_loss
from tests.support.stacks import decoder
from tests.support.training import Notes, assert_same_gradients, fit


def screen(caplog):
    (text,) = (each.message for each in caplog.records if each.message.startswith("\nlit_efficient: "))
    lines = text.strip("\n").splitlines()
    assert len(lines) <= 12
    assert max(len(line) for line in lines if not line.startswith("  details")) <= 100
    return " ".join(text.split())


def test_it_opens_with_the_memory_and_leaves_details_to_a_file(caplog, tmp_path):
    batches = [text_batch([128, 32, 32, 64] * 2, seed) for seed in range(2)]
    planned(deep(), batches, logger=CSVLogger(tmp_path), memory_limit="64MiB")
    shown = screen(caplog)
    assert re.match(r"lit_efficient: trains in about [\d.]+ MiB of 64.0 MiB allowed", shown)
    assert "as fast" not in shown  # nothing was timed
    assert "SequencePacking: 50% of the positions" in shown
    assert "checked packed blocks: gradient error" in shown
    (file,) = tmp_path.rglob("report.txt")
    assert str(file) in shown
    assert "pinned memory" in file.read_text()
    assert "pinned memory" not in shown


def padded_or_packed(padded, packed, dropout=0.0):
    """A step's time goes by the positions that its blocks compute. Gives the module, and which steps ran padded."""
    seen = Notes()

    def step(task, batch):
        seen.append(type(hidden := task.net[:2](batch[0])) is torch.Tensor)
        Clock.sleep(padded * batch[0].numel() if seen[-1] else packed * int(batch[0].count_nonzero()))
        return F.cross_entropy(task.net[2:](hidden).flatten(0, 1), batch[1].flatten())

    return decoder(2, 16, dropout=dropout, step=step), seen


def ragged(count=14):
    """Half of each is padding."""
    return [text_batch([length * (4 + seed % 3) for length in (6, 2, 2, 2)], seed) for seed in range(count)]


@pytest.mark.parametrize(
    ("packed", "said"),
    [(1, "2.0× as fast as plain Lightning basis real steps"), (2, "nothing is gained in speed on this model (1.00×")],
)
def test_the_speed_up_is_that_of_real_steps_timed_both_ways(packed, said, caplog, tmp_path):
    module, seen = padded_or_packed(1, packed)
    record = planned(module, ragged(), EfficiencyMonitor(), steps=1000, default_root_dir=tmp_path)
    assert screen(caplog).startswith(f"lit_efficient: {said}")
    assert [at for at, is_padded in enumerate(seen) if is_padded] == [5, 7, 9, 11]
    assert_same_gradients(record, fit(module, ragged()), 1e-4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"steps": 30}, "spends no steps on timing"), ({"steps": 1000, "memory_limit": "0.6MiB"}, "might not fit")],
)
def test_a_short_run_or_a_tight_limit_gets_no_ratio_and_no_plain_step(options, reason, caplog):
    module, seen = padded_or_packed(1, 1)
    planned(module, ragged(), **options)
    assert "×" not in screen(caplog)
    assert "50% of the positions" in screen(caplog)
    assert reason in caplog.text
    assert not any(seen)


def test_the_share_of_positions_is_that_of_all_steps_so_far(caplog):
    batches = [text_batch([64, 64, 16, 16]), *[text_batch([64, 8, 4, 4])] * 2]
    planned(padded_or_packed(1, 1)[0], batches, steps=1000)
    assert f"{(160 + 80 + 80) / (3 * 256):.0%} of the positions computed" in caplog.text


def test_a_run_that_stops_before_the_timing_ends_is_still_reported(caplog):
    planned(padded_or_packed(1, 1)[0], ragged(6), steps=1000)
    assert "×" not in screen(caplog)


def test_plain_steps_draw_alike_whatever_an_earlier_run_has_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_EFFICIENT_CACHE", str(tmp_path))
    module, _ = padded_or_packed(1, 1, dropout=0.2)
    first, second = (planned(module, ragged(20), steps=1000).weights for _ in range(2))
    assert torch.equal(first, second)


def test_a_long_wait_shows_that_it_goes_on(caplog, monkeypatch):
    monkeypatch.setattr("lit_efficient.core.log._SECONDS_BETWEEN_SIGNS", 0.02)
    planned(deep(lambda task, batch: time.sleep(0.2) or token_loss(task, batch)), rows_of(32, 1))
    assert re.search(r"\d+ s into the first batch", caplog.text)


def test_it_says_what_fitting_costs_and_what_to_do(caplog):
    planned(with_batch_norm(), tables(400), memory_limit="2.5MiB")
    assert re.search(r"of 6 blocks recomputed.* next a higher `memory_limit`.*MicroBatching", screen(caplog))


def test_many_techniques_still_fit_the_screen(caplog):
    pytest.importorskip("peft")
    listed = LoRA(quantize="nf4"), FlashAttention(), ActivationCheckpointing(), ChannelsLast()
    planned(deep(), [text_batch([64, 16, 32])] * 2, *listed, plugins=AutoPrecision(), accumulate_grad_batches=2)
    assert all(name in screen(caplog) for name in ("LoRA", "FlashAttention", "ActivationCheckpointing"))


def test_nothing_else_is_said(caplog):
    caplog.set_level(logging.INFO, "lit_efficient")
    planned(deep(), rows_of(32, count=12))
    assert len([each.message for each in caplog.records if each.name == "lit_efficient"]) == 1


def test_each_remedy_of_an_error_has_a_figure():
    with pytest.raises(MemoryLimitError) as caught:
        planned(deep(), rows_of(256), memory_limit="0.2MiB")
    remedies = re.findall(r"^  - (.*)", str(caught.value), re.MULTILINE)
    assert any("QLoRA" in remedy for remedy in remedies)
    assert all(re.search(r": about [\d.]+ [KM]?i?B less$", remedy) for remedy in remedies)
