"""The screen at the start of a run."""

import logging
import re

import pytest
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lit_efficient import ActivationCheckpointing, AutoPrecision, ChannelsLast, FlashAttention, LoRA, MemoryLimitError
from tests.planner.planning import Clock, deep, planned, rows_of, tables, with_batch_norm
from tests.support.models import text_batch


class TakesItsPositions(nn.Module):
    def forward(self, hidden):
        Clock.sleep(1e-4 * hidden[..., 0].numel())
        return hidden


def screen(caplog):
    (text,) = (each.message for each in caplog.records if each.message.startswith("\nlit_efficient: "))
    lines = text.strip("\n").splitlines()
    assert len(lines) <= 12
    assert max(len(line) for line in lines if not line.startswith("  details")) <= 100
    return " ".join(text.split())


def test_it_opens_with_the_timed_gain_and_leaves_details_to_a_file(caplog, tmp_path, monkeypatch):
    monkeypatch.setattr("lit_efficient.core.timer.time", Clock)
    task = deep()
    for block in task.net[1]:
        next(each for each in block.children() if isinstance(each, nn.Sequential)).append(TakesItsPositions())
    batches = [text_batch([128, 32, 32, 64] * 2, seed) for seed in range(2)]
    planned(task, batches, steps=60, logger=CSVLogger(tmp_path))
    shown = screen(caplog)
    assert re.match(r"lit_efficient: about 2.0× as fast as plain Lightning, in [\d.]+ MiB instead of [\d.]+ MiB", shown)
    assert "speed timed on" in shown
    assert "SequencePacking: 50% of the positions" in shown
    assert re.search("given up Compile: not tried.* next ", shown)
    (file,) = tmp_path.rglob("report.txt")
    assert str(file) in shown
    assert "pinned memory" in file.read_text()
    assert "pinned memory" not in shown


def test_a_short_run_says_that_its_gain_is_estimated(caplog):
    planned(deep(), [text_batch([64, 16, 16, 32])])
    assert re.match("lit_efficient: about 2.0× as fast as plain Lightning.* estimated from the padding", screen(caplog))


def test_it_says_what_keeps_a_batch_whole_and_what_to_do(caplog):
    planned(with_batch_norm(), tables(400), memory_limit="2.5MiB")
    assert re.search(r"given up .*BatchNorm.* next a higher `memory_limit`", screen(caplog))


def test_many_techniques_still_fit_the_screen(caplog):
    pytest.importorskip("peft")
    listed = LoRA(quantize="nf4"), FlashAttention(), ActivationCheckpointing(), ChannelsLast()
    planned(deep(), [text_batch([64, 16, 32])] * 2, *listed, plugins=AutoPrecision(), accumulate_grad_batches=2)
    assert all(name in screen(caplog) for name in ("LoRA", "FlashAttention", "ActivationCheckpointing", "next"))


def test_nothing_else_is_said(caplog):
    caplog.set_level(logging.INFO, "lit_efficient")
    planned(deep(), rows_of(32, count=12))
    said = [each.message for each in caplog.records if each.name == "lit_efficient"]
    assert len([message for message in said if not message.startswith("Planning, ")]) == 1


def test_each_remedy_of_an_error_has_a_figure():
    with pytest.raises(MemoryLimitError) as caught:
        planned(deep(), rows_of(256), memory_limit="0.2MiB")
    remedies = re.findall(r"^  - (.*)", str(caught.value), re.MULTILINE)
    assert any("QLoRA" in remedy for remedy in remedies)
    assert all(re.search(r": about [\d.]+ [KM]?i?B less$", remedy) for remedy in remedies)


def test_batch_norm_does_not_rule_out_compiling(caplog):
    planned(with_batch_norm(), tables(16), steps=60)
    assert "Compile: not tried: the run is too short" in screen(caplog)
