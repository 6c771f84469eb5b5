"""What ``tune`` prints: the candidates as a table and as a plot in text, and the plan."""

import string

from lit_efficient.core import log
from lit_efficient.core.sizes import show
from lit_efficient.planner.running import PlannedError

_WIDTH, _HEIGHT = 60, 10


def describe(plan: PlannedError) -> str:
    parts = []
    if plan.candidates:
        marked = dict(zip(string.ascii_uppercase, plan.candidates, strict=False))
        rows = [
            (
                mark + " *" * (each.setup == plan.chosen),
                str(each.setup),
                str(each.micro_batches),
                show(each.peak),
                _speed(plan.batch_rows / each.seconds),
            )
            for mark, each in marked.items()
        ]
        parts.append(log.table(rows, ("", "candidate (* chosen)", "micro-batches", "peak", "samples a second")))
        parts.append(plot({mark: (each.peak, plan.batch_rows / each.seconds) for mark, each in marked.items()}))
    return "\n".join([*parts, log.table(plan.rows, ("what", "outcome"))])


def plot(points: dict[str, tuple[float, float]]) -> str:
    """``points`` are (bytes, samples a second) by mark. Both axes start at zero."""
    most_bytes, most_speed = map(max, zip(*points.values(), strict=True))
    grid = [[" "] * (_WIDTH + len(points)) for _ in range(_HEIGHT + 1)]
    for mark, (size, speed) in points.items():
        line = grid[_HEIGHT - round(_HEIGHT * speed / most_speed)]
        line[line.index(" ", round((_WIDTH - 1) * size / most_bytes))] = mark  # beside any that is there
    top = _speed(most_speed)
    lines = [f" {top if not index else '':>{len(top)}} |{''.join(line)}".rstrip() for index, line in enumerate(grid)]
    axis = [f" {'0':>{len(top)}} +{'-' * _WIDTH}", f"{'peak memory':^{_WIDTH - 6 + len(top)}}{show(most_bytes):>9}"]
    return "\n".join(["", " samples a second", *lines, *axis])


def _speed(samples: float) -> str:
    return f"{samples:,.{1 if samples < 100 else 0}f}"
