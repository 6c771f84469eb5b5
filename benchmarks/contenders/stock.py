"""Stock Lightning: `size` rows at a time, padded to the longest of them, with `accumulate_grad_batches`."""

from torch import nn

from benchmarks.contenders.lightning_fit import fit
from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.ragged_lm import Batch


def train(model: nn.Module, batches: list[Batch], size: int, settings: Settings, observer: Observer) -> None:
    fit(model, batches, settings, observer, loader_rows=size, strategy="auto")
