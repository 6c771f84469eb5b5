import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from lit_efficient.cli.compare.outcome import Outcome
from lit_efficient.cli.compare.report import Comparison

HOSTILE = "<b>[red]$x^{.yaml"
CALLBACKS = """
import os, signal, time
from pathlib import Path
from lightning.pytorch import Callback

class Killed(Callback):
    def on_train_end(self, *_):
        os.kill(os.getpid(), signal.SIGKILL)

class Endless(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            Path("started").touch()
        time.sleep(0.1)
"""


@pytest.fixture
def folder(command, tmp_path, pytestconfig):
    (tmp_path / "extra.py").write_text(CALLBACKS)
    os.environ["PYTHONPATH"] += f"{os.pathsep}{pytestconfig.rootpath}"
    return tmp_path


def row_of(table, name):
    return next(line for line in table.splitlines() if line.strip().startswith(name))


def test_variants_share_the_seed_keep_to_their_folders_and_fail_as_rows(command, folder):
    (folder / "saved").mkdir()
    (folder / "saved/last.ckpt").write_text("a real run's")
    (folder / HOSTILE).write_text("seed_everything: 99\ntrainer: {strategy: efficient}")
    (folder / "killed.yaml").write_text("trainer: {callbacks+: [{class_path: extra.Killed}]}")
    arguments = ["killed.yaml", "--trainer.max_epochs", "3", HOSTILE, "--price_per_hour=3600"]
    table = command.succeeds("compare", *arguments).out

    runs = sorted((folder / "runs/compare-1").glob("*/"))
    base, _, efficient = (Outcome.load(run) for run in runs)
    assert [value for _, value in efficient.curve("loss")] == pytest.approx([v for _, v in base.curve("loss")], 1e-4)
    assert len(base.curve("loss")) == 3
    assert yaml.safe_load((runs[2] / "config.yaml").read_text())["seed_everything"] == 1
    assert json.loads((runs[0] / "outcome.json").read_text())["version"] == 1
    assert (folder / "saved/last.ckpt").read_text() == "a real run's"
    assert (runs[0] / "checkpoints/last.ckpt").exists()

    for column in ("samples/s", "peak memory", "best loss", "time to base's best", "cost to base's best"):
        assert column in row_of(table, "variant")
    assert "not reached" not in row_of(table, HOSTILE)
    assert "failed" in row_of(table, "killed.yaml")
    assert "killed.yaml failed: it was ended by SIGKILL" in table
    page = (folder / "runs/compare-1/comparison.html").read_text()
    assert (page.count("<img"), page.count("<b>")) == (3, 0)


def test_stopping_it_ends_the_variant_and_still_gives_the_table(folder):
    (folder / "other.yaml").touch()
    endless = ["--trainer.callbacks+=extra.Endless", "--trainer.max_epochs=600"]
    arguments = [sys.executable, "-m", "lit_efficient", "compare", "--config", "base.yaml", "other.yaml", *endless]
    with psutil.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 120
        while not Path("started").exists() and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.1)
        (variant,) = process.children()
        process.send_signal(signal.SIGTERM)
        table = process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert not variant.is_running()
    assert "base.yaml failed: interrupted" in table
    assert (folder / "runs/compare-1/0-base/efficiency.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: OVERLAY"),
        (["bas.yaml"], "does not exist. Did you mean 'base.yaml'?"),
        (["."], "not a plain file"),
        (["base.yaml", "--metrc", "loss"], "Did you mean '--metric'?"),
        (["base.yaml", "--trainer.max_epochs"], "needs a value"),
        (["base.yaml", "--price_per_hour", "$2"], "without a currency"),
        (["base.yaml", "--mode", "up"], "min"),
        (["base.yaml", "--out", "base.yaml"], "Choose another --out"),
    ],
)
def test_mistakes_stop_it_before_any_run(command, arguments, message):
    assert message in command.fails("compare", *arguments)
    assert not Path("runs").exists()


def outcome(name, *values, **others):
    return Outcome(
        validations=[(10.0 * (n + 1), {name: value}) for n, value in enumerate(values)], seconds=30, **others
    )


@pytest.mark.parametrize(
    ("name", "base", "better", "worse"),
    [
        ("val_loss", (3, 1, 2), (1.0001, 1, 1), (3, 2, 1.1)),
        ("val/acc", (0.1, 0.9, 0.5), (0.95, 0.9, 0.9), (0.1, 0.2, 0.3)),
        ("elbo", (-9, -2, -3), (-2, -1, -1), (-9, -8, -7)),
    ],
)
def test_time_and_cost_to_reach_the_bases_best(name, base, better, worse):
    outcomes = {"base": outcome(name, *base), "better": outcome(name, *better), "worse": outcome(name, *worse)}
    table = Comparison(outcomes, None, None, price=360).as_text()
    assert row_of(table, "base").split()[-3:] == ["20.0", "s", "2"]
    assert row_of(table, "better").split()[-3:] == ["10.0", "s", "1"]
    assert "not reached" in row_of(table, "worse")


def test_the_metric_is_the_one_asked_for_or_watched():
    base = Outcome(validations=[(1.0, {"val_loss": 1.0, "quality": 2.0})], watched={"quality": "max"})
    assert "quality, where higher" in Comparison({"base": base}, None, None, None).as_text()
    assert "val_loss, where higher" in Comparison({"base": base}, "val_loss", "max", None).as_text()
    assert "Did you mean 'val_loss'?" in Comparison({"base": base}, "val_los", None, None).as_text()


def test_a_failed_base_or_no_validation_still_gives_a_table_and_a_page():
    failed = Comparison({"base": Outcome(failure="out of memory"), "lean": outcome("loss", 2, 1)}, None, None, None)
    assert row_of(failed.as_text(), "lean").split() == ["lean", "30.0", "s", "1"]
    assert "out of memory" in failed.as_page()
    assert "No run logged a metric" in Comparison({"base": Outcome(seconds=1)}, None, None, None).as_page()
