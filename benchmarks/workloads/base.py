"""What every workload of the comparison with peers has."""

import random
import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import Dataset

from lit_efficient.monitor.flops import FlopCounter

Row = Any
Batch = list[Row]

LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Scale:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    longest_row: int
    batch_size: int
    rounds: int
    steps: int
    contenders: tuple[str, ...]
    """The first is the baseline. The number after a colon is the contender's size; see `benchmarks.contenders`."""


@dataclass(frozen=True)
class Workload(ABC):
    scale: Scale
    rows: list[Row]

    unit: ClassVar[str] = "tokens"
    best_workers: ClassVar[int] = 0
    """For the loaders of peers at their best."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the model on the CPU, with the same weights at every call and in every process."""

    @abstractmethod
    def blocks(self, model: nn.Module) -> nn.ModuleList:
        """Return the layers that a hand-written loop compiles."""

    @staticmethod
    @abstractmethod
    def collate(rows: list[Row]) -> dict[str, Tensor]:
        """Return the arguments of the model, which gives a `loss`."""

    @abstractmethod
    def describe(self) -> str: ...

    def import_model(self) -> None:
        """Do the slow imports now, which processes can do side by side."""
        from transformers import BertModel, LlamaModel, ViTModel  # noqa: F401

    def length(self, row: Row) -> int:
        """In `unit`s, without padding."""
        return len(row)

    def dataset(self, batches: list[Batch]) -> Dataset | list[Row]:
        return [row for batch in batches for row in batch]

    def batches(self, count: int) -> list[Batch]:
        """Return the first `count` batches of one fixed random order."""
        size, shuffler, rows = self.scale.batch_size, random.Random(0), []
        while len(rows) < count * size:
            rows += shuffler.sample(self.rows, len(self.rows))
        return [rows[start : start + size] for start in range(0, count * size, size)]

    def true_gradient(self, batch: Batch, device: str) -> tuple[dict[str, Tensor], float]:
        """Return the batch's fp32 gradient, row by row and so without padding, and the FLOPs that a `unit` took."""
        model = self.build_model().to(device)
        with FlopCounter() as counter:
            for row in batch:
                self.share_of_loss(model, row, batch, device).backward()
        gradient = {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}
        return gradient, counter.flops / sum(map(self.length, batch))

    def share_of_loss(self, model: nn.Module, row: Row, batch: Batch, device: str) -> Tensor:
        return model(**{name: part.to(device) for name, part in self.collate([row]).items()}).loss / len(batch)

    def describe_text(self) -> str:
        lengths = list(map(self.length, self.rows))
        return (
            f"batch {self.scale.batch_size}, AdamW; {len(lengths):,} docstrings of {min(lengths)} to {max(lengths)} "
            f"tokens, mean {statistics.mean(lengths):.1f}"
        )
