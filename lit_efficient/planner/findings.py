"""What planning has learnt beside the setup, and its rows of the report."""

from dataclasses import dataclass, field

from lit_efficient.core.order import Stage
from lit_efficient.core.report import Gain, NextStep
from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner.gain import Comparison
from lit_efficient.planner.permissions import LEAN_OPTIMIZER, MIXED_PRECISION, Permissions
from lit_efficient.planner.search import CLEAR_GAIN, Candidate
from lit_efficient.planner.switches import Switches
from lit_efficient.step.report import RunReport

_NOTABLY_MORE = 1.2


@dataclass
class Findings:
    dropped: dict[type[Technique], str] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    how: str = "the cheapest that fits"
    is_timed: bool = False
    speeds: dict[str, float] = field(default_factory=dict)
    """How many times as fast each entry that is missing from ``allow`` was timed to be."""
    comparison: Comparison = field(default_factory=Comparison)

    def gain(self, run: Run, step: RunReport) -> Gain:
        speed, plain_bytes, memory = self.comparison.speed, self.comparison.plain_bytes, step.gain()
        is_plain = all(each._origin == "strategy" or each._stage >= Stage.DATA for each in run.techniques)
        plain = "plain Lightning" if is_plain else "your callbacks alone"
        if not self.comparison.plain_row_fits:
            return Gain(memory.subject, f"{memory.outcome}; with {plain}, one row would not fit")
        if speed is None:
            return memory
        pace = "as fast as" if 1 / CLEAR_GAIN < speed < CLEAR_GAIN else f"{speed:.1f}× as fast as"
        rows = self.comparison.timed_rows
        basis = f"speed timed on {rows} row(s) and scaled up" if rows else "speed estimated from the padding, not timed"
        if step.peak is None:
            return Gain(basis, f"about {pace} {plain}")
        size = f"in {show(step.peak)}" + (
            f" instead of {show(plain_bytes)}" if plain_bytes and plain_bytes > _NOTABLY_MORE * step.peak else ""
        )
        return Gain(f"{basis}; {memory.subject}", f"about {pace} {plain}, {size}")

    def next_step(self, setup: Switches, permissions: Permissions, run: Run) -> NextStep:
        """The one that would gain most."""
        entry, speed = max(self.speeds.items(), key=lambda each: each[1], default=("", 0.0))
        is_held_back = bool(setup.fraction or setup.sliced)
        is_gpu = run.trainer.strategy.root_device.type == "cuda"
        if speed > CLEAR_GAIN:
            advice = f"`allow: [{entry}]` ran {speed:.1f}× as fast in a trial; it changes the numbers"
        elif is_gpu and permissions.could_mix and not setup.mixed and MIXED_PRECISION not in self.speeds:
            advice = f"`allow: [{MIXED_PRECISION}]` is mostly much faster on this card; it changes the numbers"
        elif is_held_back and run.memory_limits:
            advice = "a higher `memory_limit` would spare the recomputation"
        elif is_held_back and permissions.lean_optimizers and not permissions.allows(LEAN_OPTIMIZER):
            advice = f"`allow: [{LEAN_OPTIMIZER}]` would leave more room; it changes the numbers"
        elif not self.is_timed:
            advice = "`lightning tune` times the other candidates"
        else:
            advice = "none; nothing else that was tried is faster"
        return NextStep("", advice)
