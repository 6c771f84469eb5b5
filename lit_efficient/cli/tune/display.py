"""What ``tune`` prints: the candidates, and the plan."""

import sys

from rich.bar import Bar

from lit_efficient.core import log
from lit_efficient.core.report import cells_of
from lit_efficient.core.sizes import figure, show
from lit_efficient.planner.plan import PlannedError

_HEADER = ("", "candidate (* chosen)", "peak", "samples a second", "")
_BAR_WIDTH = 16


def describe(plan: PlannedError) -> str:
    least = min((each.seconds for each in plan.candidates), default=0)
    rows: list[tuple[str | Bar, ...]] = [
        (
            "*" * (each.setup == plan.chosen),
            str(each.setup),
            "" if each.peak is None else show(each.peak),
            figure(plan.batch_rows / each.seconds),
            Bar(1, 0, least / each.seconds, width=_BAR_WIDTH),
        )
        for each in plan.candidates
    ]
    outcomes = map(cells_of, plan.rows)
    return "\n".join(
        [*[log.table(rows, _HEADER, wraps=sys.stdout.isatty())] * bool(rows), log.table(outcomes, ("what", "outcome"))]
    )
