"""`stock` without cuDNN's attention, which on a Hopper card builds a plan for each new shape."""

import torch
from torch import nn

from benchmarks.contenders import stock
from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.ragged_lm import Batch


def train(model: nn.Module, batches: list[Batch], size: int, settings: Settings, observer: Observer) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)
    stock.train(model, batches, size, settings, observer)
