"""Switches techniques on and off between two steps. Each is bound when it is first wanted."""

from collections.abc import Hashable

import torch

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner.switches import Switches
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.loss.head import Head
from lit_efficient.techniques.precision.auto import AutoPrecision


class Switching:
    """Puts ``Switches`` into effect in a run. ``plugin`` is the precision plugin, if the planner may switch that."""

    def __init__(self, run: Run, plugin: AutoPrecision | None) -> None:
        self._run, self._plugin = run, plugin
        self._applied: dict[Hashable, tuple[Technique, Attachments]] = {}
        self._precision = run.attachments.enter_context(Attachments())
        self.setup = Switches(chunked=True, mixed=plugin is not None)
        run.attachments.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)

    def use(self, setup: Switches) -> None:
        """Switch to ``setup`` for the next step. Its ``optimizer`` is ignored, as ``LeanChoice`` swaps that."""
        before, self.setup = self.setup, setup
        if setup.mixed != before.mixed:
            self._precision.close()
            if self._plugin is not None and not setup.mixed:
                self._plugin._stand_down(self._precision)
        if setup.cudnn_benchmark != before.cudnn_benchmark:
            torch.backends.cudnn.benchmark = setup.cudnn_benchmark
        if (loss := self._run.find(ChunkedLoss)) is not None and loss._origin == "strategy":
            for head in self._run.services[Head]:
                head.is_on = setup.chunked
        wanted = self._keys(setup)
        for key in self._applied.keys() & self._keys(before).keys() - wanted.keys():
            self._run.services[self._applied[key][0]].switch(False)
        for key, (kind, arguments) in wanted.items():
            if key not in self._applied:
                self._applied[key] = (technique := kind(**arguments)), self._run.applied(technique)
            elif key not in self._keys(before):
                self._run.services[self._applied[key][0]].switch(True)

    def close_unused(self) -> None:
        for key in self._applied.keys() - self._keys(self.setup).keys():
            self._applied.pop(key)[1].close()

    def _keys(self, setup: Switches) -> dict[Hashable, tuple[type[Technique], dict[str, object]]]:
        own = ((kind, arguments) for kind, arguments in setup.arguments().items() if kind is not ChunkedLoss)
        return {(kind, *arguments.items()): (kind, arguments) for kind, arguments in own}
