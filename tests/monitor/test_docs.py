"""The snippets of the pages on preloading and the monitor run as they are printed."""

import re
from pathlib import Path

from tests.cli.conftest import command  # noqa: F401

DOCS = Path(__file__).parents[2] / "docs"


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def fit_with(command, snippet, *arguments):  # noqa: F811
    Path("snippet.yaml").write_text(snippet)
    command.succeeds("fit", "--config", "snippet.yaml", *arguments)


def fetches_in_the_trace():
    (trace,) = Path("trace").glob("*training_step*.pt.trace.json")
    return trace.read_text().count("train_dataloader_next")


def test_preloading(command, caplog):  # noqa: F811
    (snippet,) = snippets("data-preloading.md", "yaml")
    fit_with(command, snippet)
    assert "added if the next batches show that the step waits" in caplog.text


def test_the_monitor(command):  # noqa: F811
    fit_with(command, snippets("monitor.md", "yaml")[0])
    assert "<td>cost</td>" in Path("lightning_logs/version_0/efficiency.html").read_text()


def test_the_trace_shows_the_wait_for_data_beside_the_monitor(command):  # noqa: F811
    _, snippet = snippets("monitor.md", "yaml")
    fit_with(command, snippet, "--data.batch_size=1", "--trainer.callbacks+=EfficiencyMonitor")
    assert fetches_in_the_trace() >= 2
