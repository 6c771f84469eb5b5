"""Every snippet of the manual trains a module, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest
import torch

import lit_efficient
from tests.support.models import mlp, table_batch
from tests.support.training import Task, assert_same_gradients, fit

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = ("data-preloading.md", "monitor.md")  # by tests/monitor/test_docs.py
SNIPPETS = [
    pytest.param(text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if page.name not in RUN_ELSEWHERE
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_a_snippet_trains(snippet, command):
    if "LoRA" in snippet:
        pytest.importorskip("peft")
    Path("snippet.yaml").write_text(snippet.replace("my_model.", "project."))
    command.succeeds("fit", "--config", "snippet.yaml")
    assert torch.load(next(Path().rglob("*.ckpt")), weights_only=True)["global_step"] > 0


def python_snippet(page):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    names = {name: getattr(lit_efficient, name) for name in lit_efficient.__all__} | {"LightningModule": Task}
    exec(snippet, names)
    return names


def test_the_mixins_snippet_splits_the_batch():
    module, batches = mlp(), [table_batch(16)]
    found = fit(python_snippet("strategy.md")["Model"](module.net, module.step), batches)
    assert [len(micro_batch[0]) for micro_batch in found.micro_batches[0]] == [8, 8]


def test_the_hooks_snippet_gives_the_whole_batchs_gradient():
    module, batches = mlp(), [table_batch(16)]
    hooks = {name: hook for name, hook in python_snippet("micro-batching.md").items() if name.startswith("efficient_")}
    found = fit(type("Hooked", (Task,), hooks)(module.net, module.step), batches, lit_efficient.MicroBatching(size=6))
    assert [len(micro_batch[0]) for micro_batch in found.micro_batches[0]] == [6, 6, 4]
    assert_same_gradients(found, fit(module, batches))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], name
