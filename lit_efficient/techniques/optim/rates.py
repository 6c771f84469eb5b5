"""Reads and scales the learning rates of an optimizer and its schedulers."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from lit_efficient.compat import private
from lit_efficient.core.errors import SettingsError

_IN_GROUPS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_IN_SCHEDULERS = ("base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min")


def peak_rate(group: dict[str, Any]) -> float:
    """The rate that a group was given, which a warm-up may not have reached yet. It is 0 for a group without one."""
    return float(next((group[key] for key in ("max_lr", "initial_lr", "lr") if key in group), None) or 0.0)


def schedulers_of(optimizer: Optimizer, schedulers: Iterable[Any]) -> Iterator[Any]:
    """Yield the schedulers that set this optimizer's rates, and the ones inside them."""
    for scheduler in schedulers:
        if scheduler.optimizer.param_groups is optimizer.param_groups:
            yield scheduler
            yield from schedulers_of(optimizer, private.inner_schedulers(scheduler))


def set_peak_rate(optimizer: Optimizer, schedulers: Sequence[Any], rate: float) -> None:
    """Make ``rate`` the highest group's. The other groups keep their ratios to it, and the schedule its shape."""
    peak = max(map(peak_rate, optimizer.param_groups))
    if not peak:
        raise _refusal("the optimizer has no rate of its own to replace")
    factor = rate / peak
    before = [_next_rates(scheduler) for scheduler in schedulers]
    for group in optimizer.param_groups:
        group.update({key: group[key] * factor for key in _IN_GROUPS if key in group})
    for scheduler in schedulers:
        private.scale_last_rates(scheduler, factor)
        for name in _IN_SCHEDULERS:
            if (value := getattr(scheduler, name, None)) is not None:
                scaled = [each * factor for each in value] if isinstance(value, list) else value * factor
                setattr(scheduler, name, scaled)
    for scheduler, old_rates in zip(schedulers, before, strict=True):
        pairs = zip(old_rates, _next_rates(scheduler), strict=True)
        if not all(math.isclose(old * factor, new, rel_tol=1e-5) for old, new in pairs):
            raise _refusal(f"{type(scheduler).__name__} computes the rate from numbers of its own")


def _next_rates(scheduler: Any) -> list[float]:
    with warnings.catch_warnings(action="ignore"):
        try:
            return [float(rate) for rate in scheduler.get_lr()]
        except (AttributeError, NotImplementedError):  # it only holds other schedulers, or follows a metric
            return []


def _refusal(reason: str) -> SettingsError:
    return SettingsError(f"LeanOptimizer cannot apply the option `lr`: {reason}. Remove it, and set the rate there.")
