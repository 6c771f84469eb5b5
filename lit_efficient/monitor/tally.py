"""Sums of time and work, over batches and over ranks, and the rates that follow from them."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field

import torch
from lightning.pytorch.strategies import Strategy

from lit_efficient.monitor.timeline import TRAINING_PHASES


@dataclass
class Tally:
    """The first five fields are seconds. Across ranks, those and the batches are averaged, and the rest is summed."""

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
    """The tokens, or else the input values, to which the FLOPs are taken to be proportional."""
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
        """Return the rates that apply, under their logged names. ``peak_flops`` is that of all devices together."""
        if not self.batches or not self.seconds:
            return {}
        rates = {"samples_per_second": self.samples / self.seconds} if self.samples else {}
        if self.cells:
            rates |= {"tokens_per_second": self.tokens / self.seconds, "padding_fraction": 1 - self.tokens / self.cells}
        rates["data_wait_fraction"] = self.share("data")
        return rates | ({"mfu": self.flops / self.seconds / peak_flops} if self.flops else {})


@dataclass
class Tallies:
    """The first batch, which compiles and checks, and those that counting slows are kept apart from the others."""

    steady: Tally = field(default_factory=Tally)
    rough: Tally = field(default_factory=Tally)

    @property
    def best(self) -> Tally:
        return self.steady if self.steady.batches else self.rough


def across_ranks(strategy: Strategy, tally: Tally, peak: float, seconds: float) -> tuple[Tally, float, float]:
    """Return the tally of all ranks, and their highest peak and running time. Every rank has to call this."""
    own = torch.tensor([*astuple(tally), peak, seconds], dtype=torch.float64, device=strategy.root_device)
    by_rank = strategy.all_gather(own)
    total = Tally(*by_rank[:, :-2].sum(0).tolist())
    for name in (*TRAINING_PHASES, "batches"):
        setattr(total, name, getattr(total, name) / len(by_rank))
    peak, seconds = by_rank[:, -2:].amax(0).tolist()
    return total, peak, seconds
