"""This module lets a torchmetrics object see one batch whole while that batch runs in micro-batches."""

from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lit_efficient.compat import private
from lit_efficient.core import tree

AnyMetric = Metric | MetricCollection

# An update with up to this much for the whole batch is held back, and made once. That is exact for any metric.
_MOST_HELD_BYTES = 2**20


class Metrics:
    """Keeps empty copies, in which one batch can be seen alone."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._blanks: dict[str, tuple[AnyMetric, AnyMetric, dict[int, AnyMetric]]] = {}

    def find(self, *, only_talking: bool) -> dict[str, AnyMetric]:
        """``only_talking``: those that would talk to other ranks in a step."""
        found = {name: each for name, each in self._module.named_modules() if isinstance(each, AnyMetric)}
        found = {name: each for name, each in found.items() if not only_talking or is_talking(each)}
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
            spares[call] = blank.clone().to(self._module.device)
        for own, twin in _pairs(metric, spares[call]):
            # The step may have set something on it.
            settings = {key: value for key, value in vars(own).items() if key[0] != "_" and not callable(value)}
            vars(twin).update({key: settings[key] for key in settings.keys() - own.metric_state.keys()})
            twin.dist_sync_on_step = False
        spares[call].reset()
        return spares[call]

    def step_value(self, name: str, fed: AnyMetric) -> Any:
        """What one call on the whole batch would have returned, and left for Lightning to log."""
        for own, twin in _pairs(self[name], fed):
            if twin.update_called:
                private.set_step_value(own, private.compute(twin, across_ranks=own.dist_sync_on_step))
        return fed.compute()


def is_talking(metric: AnyMetric) -> bool:
    return any(getattr(each, "dist_sync_on_step", False) for each in metric.modules())


def is_held(given: dict[tree.Path, Any], share_of_rows: float) -> bool:
    return sum(each.nbytes for each in given.values() if isinstance(each, Tensor)) <= _MOST_HELD_BYTES * share_of_rows


def adds_up(metric: AnyMetric) -> bool:
    """Whether updates with parts of a batch are known to give the state of one update with all of it."""
    return all(
        type(each).__module__.startswith("torchmetrics.") for each in metric.modules() if isinstance(each, Metric)
    )


def _pairs(metric: AnyMetric, twin: AnyMetric) -> list[tuple[Metric, Metric]]:
    pairs = zip(metric.modules(), twin.modules(), strict=False)
    return [(own, other) for own, other in pairs if isinstance(own, Metric) and isinstance(other, Metric)]
