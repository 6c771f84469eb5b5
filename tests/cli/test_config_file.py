from pathlib import Path

import pytest

OVERLAY = "model:\n  init_args:\n    lr: 1e-4\n    label: 'café 1e-4'\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(OVERLAY.encode(), id="clean"),
        pytest.param(OVERLAY.encode("utf-8-sig"), id="bom"),
        pytest.param(OVERLAY.replace("\n", "\r\n").encode("utf-16"), id="utf-16-crlf"),
        pytest.param(OVERLAY.replace("\n", "\r").encode("utf-32"), id="utf-32-cr"),
        pytest.param(f"---\n{OVERLAY}---\n".encode(), id="markers"),
        pytest.param(f"{OVERLAY}trainer:\n  callbacks+:\n  # - Timer\n".encode(), id="emptied-section"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(command, content):
    Path("more.yaml").write_bytes(content)
    config = command.printed_config("--config=more.yaml")
    assert config["model"]["init_args"]["lr"] == 1e-4
    assert config["model"]["init_args"]["label"] == "café 1e-4"
    assert len(config["trainer"]["callbacks"]) == 1


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "{}", "trainer:\n  # max_epochs: 3\n"])
def test_an_empty_overlay_changes_nothing(command, text):
    Path("more.yaml").write_text(text)
    assert command.printed_config("--config=more.yaml") == command.printed_config()


def test_a_legacy_encoding_is_not_guessed(command):
    Path("more.yaml").write_bytes(OVERLAY.encode("cp1252"))
    assert "more.yaml: line 4: not UTF-8" in command.fails("fit", "--config=more.yaml")


def test_anchors_merge_and_quoted_numbers_stay_text(command):
    Path("more.yaml").write_text(
        "trainer:\n  callbacks:\n  - &note {class_path: project.Note, init_args: {text: '1e-4'}}\n"
        "  - {<<: *note, init_args: {text: b}}\n"
    )
    assert command.succeeds("fit", "--config=more.yaml", "--print_config").out.count("project.Note") == 2
