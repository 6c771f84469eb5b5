"""Every YAML snippet of the manual trains a module, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need several processes or packages, and are run by the tests of their features.
RUN_ELSEWHERE = ("data-preloading.md", "monitor.md", "zero.md", "lora.md")
SNIPPETS = [
    pytest.param(text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if page.name not in RUN_ELSEWHERE
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_a_snippet_trains(snippet, command):
    Path("snippet.yaml").write_text(snippet.replace("my_model.", "project."))
    command.succeeds("fit", "--config", "snippet.yaml")
    assert torch.load(next(Path().rglob("*.ckpt")), weights_only=True)["global_step"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], name
