"""The table of a comparison, and its page."""

import sys

from lit_efficient.cli.compare import goal as goals
from lit_efficient.cli.compare.outcome import Outcome
from lit_efficient.core import log, pages
from lit_efficient.core.sizes import duration, figure, show

_NONE = "-"


class Comparison:
    """``outcomes`` are by name, the base's first."""

    def __init__(self, outcomes: dict[str, Outcome], metric: str | None, mode: str | None, price: float | None) -> None:
        self._outcomes, self._price = outcomes, price
        self._base = next(iter(outcomes.values()))
        self._goal: goals.Goal | None = None
        self._target: float | None = None
        self._notes = [f"{name} failed: {each.failure}" for name, each in outcomes.items() if each.failure]
        try:
            self._goal = goals.choose(list(outcomes.values()), metric, mode)
        except goals.NoGoal as reason:
            self._notes.append(str(reason))
        else:
            self._target = self._goal.best(self._base)
            better = "lower" if self._goal.mode == "min" else "higher"
            self._notes.append(f"Judged by {self._goal.metric}, where {better} is better (--metric, --mode).")

    def as_text(self) -> str:
        header, rows = self._table()
        return "\n".join([log.table(rows, header, wraps=sys.stdout.isatty()), "", *map(log.printable, self._notes)])

    def as_page(self) -> str:
        header, rows = self._table()
        plots, title = pages.Plots(self._draw, "Plotting the comparison"), f"Variants of {next(iter(self._outcomes))}"
        return pages.page(title, header=header, rows=rows, notes=self._notes + plots.notes, plots=plots.images)

    def _table(self) -> tuple[list[str], list[list[str]]]:
        """A column that no variant has is left out."""
        rows = [{"variant": name, **self._cells(outcome)} for name, outcome in self._outcomes.items()]
        header = [name for name in rows[0] if any(row[name] != _NONE for row in rows)]
        return header, [[row[name] for name in header] for row in rows]

    def _cells(self, outcome: Outcome) -> dict[str, str]:
        measured, seconds = outcome.efficiency, outcome.seconds
        cells = {
            "run": "failed" if outcome.failure else seconds and duration(seconds),
            "speed-up": seconds and self._base.seconds and f"{self._base.seconds / seconds:.2f}×",
            "samples/s": (rate := measured.get("samples_per_second")) and figure(rate),
            "tokens/s": (rate := measured.get("tokens_per_second")) and figure(rate),
            "peak memory": (peak := measured.get("peak_memory_bytes")) and show(peak),
        }
        if self._goal is not None:
            best = self._goal.best(outcome)
            cells[f"best {self._goal.metric}"] = None if best is None else f"{best:.4g}"
            cells |= self._to_reach(self._goal, outcome)
        return {name: str(cell or _NONE) for name, cell in cells.items()}

    def _to_reach(self, goal: goals.Goal, outcome: Outcome) -> dict[str, str | None]:
        seconds = None if self._target is None else goal.seconds_to_reach(self._target, outcome)
        price = outcome.price_per_hour if self._price is None else self._price
        missed = None if self._target is None or outcome.failure else "not reached"
        return {
            "time to base's best": missed if seconds is None else duration(seconds),
            "cost to base's best": None if seconds is None or price is None else figure(price * seconds / 3600),
        }

    def _draw(self, plots: pages.Plots) -> None:
        if self._goal is not None:
            self._plot_curves(plots, self._goal)
        names = [_short(name) for name in self._outcomes]
        bars = (
            ("Speed", "samples a second", "samples_per_second", 1),
            ("Peak memory", "MiB", "peak_memory_bytes", 2**20),
        )
        for title, unit, key, scale in bars:
            with plots.axes(title, unit) as axes:
                values = [each.efficiency.get(key, 0) / scale for each in self._outcomes.values()]
                drawn = axes.barh(range(len(names)), values, color=[f"C{index}" for index in range(len(names))])
                axes.bar_label(drawn, [figure(value) if value else "not measured" for value in values], padding=2)
                axes.set_yticks(range(len(names)), names)
                axes.invert_yaxis()
                axes.margins(x=0.12)

    def _plot_curves(self, plots: pages.Plots, goal: goals.Goal) -> None:
        with plots.axes("Validation against wall time", "seconds", goal.metric) as axes:
            curves = [outcome.curve(goal.metric) for outcome in self._outcomes.values()]
            lines = [axes.plot([x for x, _ in curve], [y for _, y in curve], ".-")[0] for curve in curves]
            if self._target is not None:
                axes.axhline(self._target, color="gray", linestyle=":")
            axes.set(xlim=(0, None))
            axes.legend(lines, [_short(name) for name in self._outcomes], frameon=False)


def _short(name: str, most: int = 28) -> str:
    name = log.printable(name)
    return name if len(name) <= most else f"…{name[1 - most :]}"
