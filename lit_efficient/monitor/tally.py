"""Sums of time and work, over batches and over ranks, and the rates that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_efficient.monitor.timeline import TRAINING_PHASES


@dataclass
class Tally:
    """The first five are seconds. Across ranks they are means, and the work is summed."""

    data: float = 0
    forward: float = 0
    backward: float = 0
    optimizer: float = 0
    other: float = 0
    batches: float = 0
    samples: float = 0
    tokens: float = 0
    cells: float = 0
    work: float = 0
    """What FLOPs grow with."""
    flops: float = 0

    def add(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)

    @property
    def seconds(self) -> float:
        return sum(getattr(self, phase) for phase in TRAINING_PHASES)

    def share(self, *phases: str) -> float:
        return sum(getattr(self, phase) for phase in phases) / self.seconds if self.seconds else 0.0

    def rates(self, peak_flops: float) -> dict[str, float]:
        """Under their logged names. ``peak_flops`` is of all devices. What does not apply is left out."""
        if not self.batches or not self.seconds:
            return {}
        rates = {"samples_per_second": self.samples / self.seconds} if self.samples else {}
        if self.cells:
            rates |= {"tokens_per_second": self.tokens / self.seconds, "padding_fraction": 1 - self.tokens / self.cells}
        rates["data_wait_fraction"] = self.share("data")
        return rates | ({"mfu": self.flops / self.seconds / peak_flops} if self.flops else {})


@dataclass
class Tallies:
    """The first batch, with its compiling and checks, and those slowed by counting count only if there is no other."""

    steady: Tally
    rough: Tally

    @classmethod
    def empty(cls) -> "Tallies":
        return cls(Tally(), Tally())

    @property
    def best(self) -> Tally:
        return self.steady if self.steady.batches else self.rough


class AcrossRanks(Metric):
    """Every rank has to call ``combine`` at the same point."""

    full_state_update = False
    sums: Tensor
    highest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(len(fields(Tally)), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("highest", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="max")

    def update(self, sums: Sequence[float], highest: Sequence[float]) -> None:
        self.sums += self.sums.new_tensor(sums)
        self.highest = self.highest.maximum(self.highest.new_tensor(highest))

    def compute(self) -> tuple[Tensor, Tensor]:
        return self.sums, self.highest

    def combine(self, tally: Tally, peak: float, seconds: float, ranks: int) -> tuple[Tally, float, float]:
        """The tally of all ranks, and the highest of their peaks and running times."""
        self.reset()
        self.update(astuple(tally), (peak, seconds))
        sums, highest = self.compute()
        total = Tally(*sums.tolist())
        for name in (*TRAINING_PHASES, "batches"):
            setattr(total, name, getattr(total, name) / ranks)
        peak, seconds = highest.tolist()
        return total, peak, seconds
