"""``tune``: repeats the first batch of a ``fit`` until all candidates are timed, and writes the plan as an overlay."""

import sys
from pathlib import Path

from jsonargparse import Namespace
from rich.bar import Bar

from lit_efficient.cli import one_batch
from lit_efficient.core import log
from lit_efficient.core.report import cells_of
from lit_efficient.core.saving import free_name
from lit_efficient.core.sizes import figure, show
from lit_efficient.planner.overlay import as_yaml
from lit_efficient.planner.plan import PlannedError
from lit_efficient.strategies.efficient import EfficientStrategy

_DESCRIPTION = "Find the fastest way to train that fits, without training, and write it as a config."
_HEADER = ("", "candidate (* chosen)", "peak", "samples a second", "")
_BAR_WIDTH = 16


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    output = "default: tuned.yaml, or the next free name"
    options, settings = one_batch.parse(f"{program} {subcommand}", arguments, _DESCRIPTION, output)
    command = _PlanningCommand.build(program, settings, options.memory_limit)
    plan = command.run_until(PlannedError)
    _print_tables(plan)
    if command.keeps_strategy:
        del plan.overlay["strategy"]
    file = options.output or Path(free_name(".", "tuned", ".yaml"))
    one_batch.write_overlay(as_yaml(plan.overlay), file, program, settings, force=options.force)


class _PlanningCommand(one_batch.OneBatchCommand):
    def __init__(self, program: str, arguments: list[str], memory_limit: str | None) -> None:
        self._memory_limit, self.keeps_strategy = memory_limit, False
        super().__init__(program, arguments)

    def adjust(self, settings: Namespace) -> None:
        own = settings["strategy"]
        self.keeps_strategy, is_ours = one_batch.is_users_own(own), isinstance(own, EfficientStrategy)
        given = {name: getattr(own, name) for name in ("memory_limit", "allow", "exclude")} if is_ours else {}
        strategy = EfficientStrategy(**given | ({"memory_limit": self._memory_limit} if self._memory_limit else {}))
        strategy._only_plans, strategy._plans_for_ddp = True, one_batch.is_ddp(settings)
        settings["strategy"] = strategy


def _print_tables(plan: PlannedError) -> None:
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
    if rows:
        print(log.table(rows, _HEADER, wraps=sys.stdout.isatty()))
    print(log.table(map(cells_of, plan.rows), ("what", "outcome")))
