"""What a finished run is reported with."""

from dataclasses import dataclass

from lit_efficient.core.footprint import Footprint
from lit_efficient.core.sizes import duration, figure, show
from lit_efficient.monitor.history import Point
from lit_efficient.monitor.tally import Tally
from lit_efficient.monitor.timeline import TRAINING_PHASES

Rows = list[tuple[str, str]]


@dataclass(frozen=True)
class Summary:
    name: str
    setting: str
    """The devices, the precision, and how the run ended."""
    seconds: float
    validation_seconds: float
    tally: Tally
    metrics: dict[str, float]
    """For the whole run, under their logged names."""
    peak_flops: str
    memory: Footprint
    memory_note: str
    has_compiled: bool
    score_bytes: int
    most_cells: int
    points: list[Point]

    @property
    def time_parts(self) -> dict[str, float]:
        parts: dict[str, float] = {phase: getattr(self.tally, phase) for phase in TRAINING_PHASES}
        unsteady = max(0.0, self.seconds - self.tally.seconds - self.validation_seconds)
        return parts | {"validation": self.validation_seconds, "start-up, counting": unsteady}

    @property
    def memory_parts(self) -> dict[str, float]:
        memory = self.memory
        parts = {"weights": memory.weights, "gradients": memory.gradients, "optimizer state": memory.optimizer}
        return parts | {"activations": memory.activations}

    def sections(self) -> dict[str, Rows]:
        return {"speed": self._speed(), "time": self._time(), "memory": self._memory()}

    def _speed(self) -> Rows:
        shown = {
            "samples_per_second": ("samples a second", figure),
            "tokens_per_second": ("real tokens a second", figure),
            "padding_fraction": ("padding", "{:.0%} of the loader's batches".format),
            "mfu": ("MFU", lambda share: f"{share:.1%} of {self.peak_flops}"),
            "cost": ("cost", figure),
        }
        return [(label, write(self.metrics[name])) for name, (label, write) in shown.items() if name in self.metrics]

    def _time(self) -> Rows:
        rows = [("whole run", duration(self.seconds))]
        for name, seconds in self.time_parts.items():
            if name in TRAINING_PHASES and self.tally.batches:
                step = duration(seconds / self.tally.batches)
                rows.append((name, f"{duration(seconds)}: {self.tally.share(name):.0%} of a step, {step} a batch"))
            elif seconds > 1e-3:
                rows.append((name, duration(seconds)))
        return rows

    def _memory(self) -> Rows:
        peak = self.metrics.get("peak_memory_bytes", 0)
        rows = [(name, f"{show(size)}: {size / (peak or 1):.0%}") for name, size in self.memory_parts.items()]
        return [("peak", show(peak) + self.memory_note), *rows]
