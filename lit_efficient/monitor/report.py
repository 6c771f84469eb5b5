"""The table at the end of a run, and its page."""

from lit_efficient.core import log, pages
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.pages import Html, tag
from lit_efficient.monitor.advice import Advice
from lit_efficient.monitor.summary import Summary

_NO_ADVICE = "Nothing that was measured calls for a change."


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
    tables = [
        tag("div", tag("h2", title.capitalize()), pages.html_table(rows)) for title, rows in summary.sections().items()
    ]
    return pages.page(
        f"Efficiency of {summary.name}",
        tag("p", summary.setting),
        tag("div", *tables, css_class="grid facts"),
        tag("div", *_plots(summary), css_class="grid"),
        *[_change(number, each) for number, each in enumerate(advice, 1)] or [tag("p", _NO_ADVICE)],
    )


def _change(number: int, advice: Advice) -> Html:
    reason = tag("div", tag("h2", f"{number}. {advice.change}"), tag("p", advice.evidence))
    return tag("div", reason, advice.yaml and tag("pre", advice.yaml), css_class="grid")


def _plots(summary: Summary) -> list[Html]:
    try:
        plots = pages.Plots("Plotting the report")
    except SettingsError as missing:
        log.warn(str(missing))
        return [tag("p", str(missing))]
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
            axes.bar_label(axes.barh(list(parts), list(parts.values())), fmt=pages.figure, padding=2)
            axes.invert_yaxis()
            axes.margins(x=0.12)
    return plots.images
