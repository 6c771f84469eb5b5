"""What ``estimate`` prints."""

from lit_efficient.core import log
from lit_efficient.core.limits import Limit
from lit_efficient.core.sites import Site
from lit_efficient.core.sizes import show
from lit_efficient.planner.estimate import Row

RATE_OF_ADAPTERS = "Adapters need about ten times the learning rate of full training: raise yours."
_HEADER = ("", "weights", "gradients", "optimizer", "activations", "peak", "")


def describe(
    rows: list[Row], fitting: list[Row], limit: Limit | None, batch: str, guessed: list[Site], *, for_gpu: bool
) -> str:
    """The rows that keep the result the same come first, so the first of ``fitting`` is the choice."""
    chosen = next(iter(fitting), None)
    lines = [f"The peak memory of training on {batch}, on a {'GPU' if for_gpu else 'CPU'}."]
    lines += ["For a GPU, add --trainer.accelerator gpu."] * (not for_gpu)
    lines.append(log.table([_cells(row, chosen, limit, row is rows[0]) for row in rows if row.need], _HEADER))
    lines += ["", "A row with + adds to those above it that have saved anything. * changes the numbers."]
    lines += [f"With {row.name}, the host holds up to {show(row.host)}." for row in rows if row.host and for_gpu]
    lines += [f"Left out: {row.name} ({row.why_not})." for row in rows if row.need is None]
    lines += [f"{site} branches on a computed value; the other way may take more." for site in guessed[:3]]
    if limit is not None and chosen is not None:
        numbers = "changes the numbers" if chosen.means.changes_numbers else "gives the same gradients"
        lines.append(f"\nThe first that fits in {show(limit.most)}: {chosen.name}. It {numbers}.")
        lines += [RATE_OF_ADAPTERS] * (chosen.means.adapters is not None)
        other = next((row for row in fitting if not row.host), chosen)
        lines += [f"Without offloading, and so faster: {other.name}. It changes the numbers."] * (other is not chosen)
    elif limit is not None:
        least = min(row.need.total for row in rows if row.need and not row.why_not) * limit.most / limit.usable
        lines.append(f"\nNothing fits in {show(limit.most)}. The least takes a limit of {show(least)}.")
    return log.printable("\n".join(lines))


def _cells(row: Row, chosen: Row | None, limit: Limit | None, is_first: bool) -> tuple[str, ...]:
    need = row.need
    assert need is not None
    name = "+ " * (not is_first and not row.host) + row.name + " *" * row.means.changes_numbers
    sizes = need.weights, need.gradients, need.optimizer, need.activations + need.other, need.total
    fits = "fits" * (limit is not None and need.total <= limit.usable) + " first" * (row is chosen)
    return name, *map(show, sizes), row.why_not or fits
