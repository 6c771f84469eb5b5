"""This module keeps empty copies of a module's torchmetrics, for ``recording``.

A metric's ``forward`` returns the value of that one call. While the real metric waits for the whole batch, a copy gives
that value.
"""

from typing import Any

from lightning.pytorch import LightningModule
from torchmetrics import Metric, MetricCollection

from lit_efficient.compat import private

AnyMetric = Metric | MetricCollection


class Metrics:
    """This finds the metrics of ``module`` by name, and lends empty copies of them."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self._blanks: dict[str, tuple[AnyMetric, AnyMetric, dict[int, AnyMetric]]] = {}

    def find(self, *, only_synced: bool) -> dict[str, AnyMetric]:
        """Find the module's metrics by name: with ``only_synced``, just those that sync across ranks in a step."""
        found = {name: each for name, each in self.module.named_modules() if isinstance(each, AnyMetric)}
        found = {name: each for name, each in found.items() if not only_synced or _is_synced(each)}
        for name, metric in found.items():
            if name not in self._blanks or self._blanks[name][0] is not metric:
                blank = metric.clone()
                blank.reset()
                self._blanks[name] = (metric, blank, {})
        return found

    def __getitem__(self, name: str) -> AnyMetric:
        return self._blanks[name][0]

    def spare(self, name: str, call: int) -> AnyMetric:
        metric, blank, spares = self._blanks[name]
        if call not in spares:
            spares[call] = blank.clone().to(self.module.device)
        for own, twin in _pairs(metric, spares[call]):
            # The step may have set something on it.
            settings = {key: value for key, value in vars(own).items() if key[0] != "_" and not callable(value)}
            vars(twin).update({key: settings[key] for key in settings.keys() - own.metric_state.keys()})
            twin.dist_sync_on_step = False
        spares[call].reset()
        return spares[call]

    def step_value(self, name: str, fed: AnyMetric) -> Any:
        """Return what the metric's ``forward`` would have for the whole batch, and leave it for Lightning to log."""
        for own, twin in _pairs(self[name], fed):
            if twin.update_called:
                private.set_step_value(own, private.compute(twin, across_ranks=own.dist_sync_on_step))
        return fed.compute()


def _is_synced(metric: AnyMetric) -> bool:
    return any(getattr(each, "dist_sync_on_step", False) for each in metric.modules())


def adds_up(metric: AnyMetric) -> bool:
    """Whether updates with parts of a batch are known to give the state of one update with all of it."""
    return all(
        type(each).__module__.startswith("torchmetrics.") for each in metric.modules() if isinstance(each, Metric)
    )


def _pairs(metric: AnyMetric, twin: AnyMetric) -> list[tuple[Metric, Metric]]:
    pairs = zip(metric.modules(), twin.modules(), strict=False)
    return [(own, other) for own, other in pairs if isinstance(own, Metric) and isinstance(other, Metric)]
