"""The table at the end of a run, and its page."""

from functools import partial

from lit_efficient.core import log, pages
from lit_efficient.core.sizes import figure
from lit_efficient.monitor.advice import Advice
from lit_efficient.monitor.summary import Summary

_NO_ADVICE = "Nothing is worth changing."


def as_text(summary: Summary, advice: list[Advice]) -> str:
    """The YAML stands under the table, where it can be copied without borders or wrapped lines."""
    changes = [(f"{number}. {each.change}", each.evidence) for number, each in enumerate(advice, 1)]
    sections = {
        "run": [(summary.name, summary.setting)],
        **summary.sections(),
        "advice": changes or [("none", _NO_ADVICE)],
    }
    rows = [("" if index else title, *row) for title, lines in sections.items() for index, row in enumerate(lines)]
    snippets = [f"# {number}. {each.change}\n{each.yaml}" for number, each in enumerate(advice, 1) if each.yaml]
    lead = ["Save one as a file, and add it to the command with another --config:"] if snippets else []
    return "\n\n".join([log.table(rows, ("EfficiencyMonitor", "what", "measured")), *lead, *snippets])


def as_page(summary: Summary, advice: list[Advice]) -> str:
    plots = pages.Plots(partial(_draw, summary), "Plotting the report")
    notes = [summary.setting, *plots.notes, *[_NO_ADVICE] * (not advice)]
    title = f"Efficiency of {summary.name}"
    return pages.page(title, notes=notes, sections=summary.sections(), plots=plots.images, advice=advice)


def _draw(summary: Summary, plots: pages.Plots) -> None:
    timed = [point for point in summary.points if point.seconds]
    with plots.axes("Throughput", "seconds", "samples a second, on one device") as axes:
        axes.plot([point.end for point in timed], [point.samples / point.seconds for point in timed], ".-", ms=2)
        axes.set(xlim=(0, None), ylim=(0, None))
    with plots.axes("Training loss against wall time", "seconds", "loss") as axes:
        axes.plot([point.end for point in summary.points], [point.loss for point in summary.points], ".-", ms=2)
        axes.set(xlim=(0, None))
    mebibytes = {name: size / 2**20 for name, size in summary.memory_parts.items()}
    for title, unit, parts in (("Time", "seconds", summary.time_parts), ("Memory at the peak", "MiB", mebibytes)):
        with plots.axes(title, unit) as axes:
            axes.bar_label(axes.barh(list(parts), list(parts.values())), fmt=figure, padding=2)
            axes.invert_yaxis()
            axes.margins(x=0.12)
