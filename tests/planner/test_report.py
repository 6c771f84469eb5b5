"""The screen at the start of a run."""

import logging
import re

import pytest
from lightning.pytorch.loggers import CSVLogger

from lit_efficient import ActivationCheckpointing, AutoPrecision, ChannelsLast, FlashAttention, LoRA, MemoryLimitError
from tests.planner.planning import deep, planned, rows_of, tables, with_batch_norm
from tests.support.models import text_batch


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
