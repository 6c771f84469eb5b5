"""Draws the README's plot from the `--json` files of `python -m benchmarks`."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_TITLES = {"ragged-lm": "Llama, uneven text", "bert": "BERT, uneven text", "resnet": "ResNet"}
_NAMES = {
    "stock": "Lightning",
    "flattened": "transformers' Trainer, flattened",
    "hand-written": "a loop by hand",
    "efficient": "strategy: efficient",
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args(argv)
    reports = [json.loads(file.read_bytes()) for file in options.files]
    measured = {each["contender"].partition(":")[0] for report in reports for each in report["results"]}
    names = [name for name in _NAMES if name in measured]
    with rc_context({"svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(8, 2), layout="constrained")
        panels = figure.subplots(1, len(reports), sharey=True, squeeze=False)[0]
        for axes, report in zip(panels, reports, strict=True):
            # Of a contender's sizes, the first.
            speeds = {
                each["contender"].partition(":")[0]: each["speedup"]["median"] for each in report["results"][::-1]
            }
            shown = [(place, speeds[name]) for place, name in enumerate(names) if name in speeds]
            colors = ["#1f6feb" if names[place] == "efficient" else "#9aa4b2" for place, _ in shown]
            axes.bar_label(axes.barh(*zip(*shown, strict=True), color=colors), fmt="{:.1f}×", padding=2)
            axes.set(title=_TITLES.get(report["workload"], report["workload"]), xticks=[], xmargin=0.2)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].set_yticks(range(len(names)), [_NAMES[name] for name in names])
        panels[0].invert_yaxis()
        figure.savefig(
            options.output, metadata={"Date": None, "Creator": None} if options.output.suffix == ".svg" else None
        )


if __name__ == "__main__":
    main()
