"""Repeats the first batch of a ``fit`` until all candidates are timed, and writes the plan as an overlay."""

from pathlib import Path

from jsonargparse import Namespace

from lit_efficient.cli import one_batch
from lit_efficient.cli.tune import display
from lit_efficient.core.saving import free_name
from lit_efficient.planner.overlay import as_yaml
from lit_efficient.planner.plan import PlannedError
from lit_efficient.strategies.efficient import EfficientStrategy

_DESCRIPTION = "Find the fastest way to train that fits, without training, and write it as a config."


def run(program: str, subcommand: str, arguments: list[str]) -> None:
    output = "default: tuned.yaml, or the next free name"
    options, settings = one_batch.parse(f"{program} {subcommand}", arguments, _DESCRIPTION, output)
    command = _PlanningCommand.build(program, settings, options.memory_limit)
    plan = command.run_until(PlannedError)
    print(display.describe(plan))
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
