"""The same module as `stock`, given the whole batch and `strategy="efficient"`."""

from torch import nn

import lit_efficient  # noqa: F401 (registers the strategy's name)
from benchmarks.contenders.lightning_fit import fit
from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.ragged_lm import Batch


def train(model: nn.Module, batches: list[Batch], size: None, settings: Settings, observer: Observer) -> None:
    fit(model, batches, settings, observer, loader_rows=len(batches[0]), strategy="efficient")
