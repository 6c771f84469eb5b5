"""The table, the page, and the advice with its YAML."""

import base64
import re
import signal
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import yaml
from torch.utils.data import DataLoader, IterableDataset

import lit_efficient
from lit_efficient import DataPreloading, EfficiencyMonitor
from lit_efficient.core.footprint import Footprint
from lit_efficient.monitor import advice, timeline
from lit_efficient.monitor.tally import Tally
from lit_efficient.planner.speed import Timings
from tests.cli.conftest import command  # noqa: F401
from tests.monitor.watched import watched
from tests.support import models
from tests.support.training import Evaluated, Task, fit, loader_of, make_trainer


def plots_of(page):
    return [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall(r'base64,([^"]+)"', page)]


def test_a_run_ends_with_one_table_and_one_page_and_names_stay_text(tmp_path, caplog):
    name = "<script>alert(1)</script>[red]$x^{\x1b[2J"
    (tmp_path / "efficiency.html").write_text("earlier")
    module = type(name, (Task,), {})(models.GPT(), models.token_loss)
    watched(module, models.text_batches(4), settings={"report": True}, default_root_dir=tmp_path)

    (table,) = (message for message in caplog.messages if "measured" in message)
    assert "<script>alert(1)</script>[red]$x^{" in table
    assert "\x1b" not in table
    assert max(map(len, table.splitlines())) <= 100
    for expected in ("data", "forward", "backward", "optimizer state", "activations", "48% of the tokens", "# 1. "):
        assert expected in table
    assert "# 4. " not in table
    page = (tmp_path / "efficiency-1.html").read_text()
    assert (tmp_path / "efficiency.html").read_text() == "earlier"
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'<script|\x1b|href=|src="(?!data:)', page)
    titles = ["Throughput", "loss against wall time", "Time", "Memory"]
    assert all(title in "".join(plot.itertext()) for title, plot in zip(titles, plots_of(page), strict=True))


@pytest.mark.parametrize("how", ["error", "ctrl-c", "sigterm"])
def test_an_interrupted_run_gets_its_report(how, tmp_path, caplog, request):
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))

    def step(task, batch):
        if task.global_step == 3:
            if how != "sigterm":
                raise ValueError if how == "error" else KeyboardInterrupt
            signal.raise_signal(signal.SIGTERM)
        return models.class_loss(task, batch)

    with pytest.raises(ValueError if how == "error" else SystemExit):
        fit(models.mlp(step), models.table_batches(9), EfficiencyMonitor(), default_root_dir=tmp_path)
    assert "interrupted by" in caplog.text
    assert "samples a second" in (tmp_path / "efficiency.html").read_text()


def test_without_matplotlib_the_page_has_its_tables_and_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    fit(models.mlp(), models.table_batches(1), EfficiencyMonitor(), default_root_dir=tmp_path)
    assert re.search("(?s)pip install.*matplotlib.*samples a second", (tmp_path / "efficiency.html").read_text())


def test_a_page_that_cannot_be_written_does_not_fail_the_run(tmp_path):
    (tmp_path / "file").touch()
    record = fit(models.mlp(), models.table_batches(1), EfficiencyMonitor(), default_root_dir=tmp_path / "file/below")
    assert any("could not finish its report" in str(each.message) for each in record.warnings)


@pytest.fixture(scope="module")
def advise():
    """The advice for a real run whose measurements are then changed."""
    net = models.GPT(vocabulary=4096, layers=2)
    net.name_or_path = "pretrained"
    record = watched(Task(net, models.token_loss, models.adamw), models.text_batches(3), max_epochs=2)
    calm = {"tally": Tally(forward=1, batches=1), "seconds": 1, "memory": Footprint(), "most_cells": 0}

    def for_changes(metrics=None, techniques=(), device="cpu", total=1.2e6, is_planned=False, **changes):
        summary = replace(record.summary, **calm | changes, metrics={"peak_memory_bytes": 1e6} | (metrics or {}))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(record.trainer.strategy, "_root_device", torch.device(device))
            patch.setattr(advice.limits, "total_memory", lambda _: total)
            run = SimpleNamespace(trainer=record.trainer, module=record.module, techniques=techniques)
            run.memory_limits, run.services = [], {Timings: Timings()} if is_planned else {}
            return {each.change: each for each in advice.advise(summary, run)}

    return for_changes


def unasked_preloading():
    preloading = DataPreloading()
    preloading._is_asked = False
    return preloading


STARVED = {"tally": Tally(data=8, forward=2, batches=1)}
FINDINGS = [
    ("DataPreloading", "80%", STARVED),
    ("Workers", "80%", {**STARVED, "techniques": [unasked_preloading()]}),
    ("More workers", "even with", {**STARVED, "techniques": [DataPreloading()]}),
    ("SequencePacking", "60%", {"metrics": {"padding_fraction": 0.6}}),
    ("LeanOptimizer", "fused", {"tally": Tally(optimizer=1, forward=1, batches=1)}),
    ("LeanOptimizer", "8 bits", {"memory": Footprint(optimizer=4e5)}),
    ("LoRA", "adapters", {"memory": Footprint(gradients=6e5)}),
    ("Validate half as often", "50%", {"validation_seconds": 0.5}),
    ("Log less often", "50%", {"tally": Tally(other=1, forward=1, batches=1)}),
    ("Compile", "uncompiled", {"seconds": 3600}),
    ("ChunkedLoss", "4,096 classes", {"memory": Footprint(activations=9e5), "most_cells": 16}),
    ("FlashAttention", "scores", {"score_bytes": 5e5}),
    ("ActivationCheckpointing", "Activations", {"memory": Footprint(activations=9e5)}),
    ("AutoPrecision", "32 bits", {"device": "cuda"}),
    ("BatchScaling", "1.0%", {"device": "cuda", "total": 1e7, "metrics": {"mfu": 0.01}}),
]


@pytest.mark.parametrize(("change", "evidence", "measured"), FINDINGS, ids=[" ".join(each[:2]) for each in FINDINGS])
def test_each_finding_has_evidence_and_yaml_that_runs(change, evidence, measured, advise, command, tmp_path):  # noqa: F811
    given = advise(**measured)[change]
    assert evidence in given.evidence
    assert yaml.safe_load(given.yaml).keys() == {"trainer"}
    named = re.findall(r"lit_efficient\.(\w+)", given.yaml)
    (tmp_path / "advice.yaml").write_text(given.yaml)
    with torch.compiler.set_stance("force_eager"):  # the compiler has its own tests, and takes long
        command.succeeds("fit", "--config", "advice.yaml")
    (saved,) = tmp_path.glob("lightning_logs/*/config.yaml")
    assert all(name in saved.read_text() for name in (*named, "ModelCheckpoint"))


def test_the_largest_gain_comes_first_and_nothing_in_use_is_advised(advise):
    both = {"tally": Tally(data=3, forward=7, batches=1), "metrics": {"padding_fraction": 0.7}}
    assert list(advise(**both))[:2] == ["SequencePacking", "DataPreloading"]
    assert "SequencePacking" not in advise(**both, techniques=[lit_efficient.SequencePacking()])


def test_what_is_not_worth_doing_is_not_advised(advise):
    assert not advise(memory=Footprint(activations=9e5), total=1e9, seconds=100)
    assert not advise(seconds=3600, is_planned=True)  # the planner has weighed compiling


def test_a_slow_stream_is_not_sent_to_preloading(tmp_path, caplog, monkeypatch):
    now = [0.0]

    class Stream(IterableDataset):
        def __iter__(self):
            for batch in models.table_batches(5):
                now[0] += 1
                yield batch

    monkeypatch.setattr(timeline, "time", SimpleNamespace(perf_counter=lambda: now[0]))  # only loading takes time
    fit(models.mlp(), DataLoader(Stream(), None), EfficiencyMonitor(), default_root_dir=tmp_path)
    for shown in (caplog.text, (tmp_path / "efficiency.html").read_text()):
        assert "Workers of your own" in shown
        assert "lit_efficient.DataPreloading" not in shown


@pytest.mark.parametrize(
    ("amsgrad", "precision", "is_advised"), [(False, 32, True), (True, 32, False), (False, 64, False)]
)
def test_8_bits_are_advised_only_where_they_would_be_accepted(amsgrad, precision, is_advised, caplog, monkeypatch):
    optimizer = partial(torch.optim.AdamW, amsgrad=amsgrad)
    module = Task(torch.nn.Linear(256, 256), lambda task, batch: task.net(batch).square().mean(), optimizer)
    monkeypatch.setattr(advice.limits, "total_memory", lambda _: 1.5e6)
    watched(module, list(torch.randn(3, 2, 256)), lit_efficient.LeanOptimizer(), precision=precision)
    assert ("adamw_8bit" in caplog.text) == is_advised


def test_validating_alone_reports_nothing(caplog):
    module = Evaluated(models.mlp().net, models.class_loss, evaluate=models.class_loss)
    make_trainer(EfficiencyMonitor()).validate(module, loader_of(models.table_batches(1)), verbose=False)
    assert caplog.messages == []
