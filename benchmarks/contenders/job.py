"""What a contender is given."""

from dataclasses import dataclass

from torch import nn

from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.base import Batch, Workload


@dataclass(frozen=True)
class Job:
    """One optimizer step for each of `batches`, of which `observer` is told."""

    workload: Workload
    model: nn.Module
    batches: list[Batch]
    size: int | None
    settings: Settings
    observer: Observer
    is_timed: bool = False
