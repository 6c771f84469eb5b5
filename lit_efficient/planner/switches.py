"""One combination of the switches that the planner sets."""

from dataclasses import dataclass, replace
from typing import Any

from lit_efficient.core.technique import Technique
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.checkpointing.callback import ActivationCheckpointing
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.loss.callback import ChunkedLoss

SWITCHED: tuple[type[Technique], ...] = (FlashAttention, ChunkedLoss, ActivationCheckpointing, Compile)
"""The techniques that can be switched on and off between two steps."""


@dataclass(frozen=True)
class Switches:
    """What the user has set by hand is not in it. Checkpoints store these fields by name."""

    attention: bool = False
    chunked: bool = False
    chunk_tokens: int | None = None
    policy: str = "full"
    fraction: float = 0.0
    offload: bool = False
    sliced: bool = False
    """Whether a whole batch counts on gradient caching, which the step's own planner applies."""
    compiled: bool = False
    mixed: bool = False
    optimizer: str | None = None
    """The name of a lean one."""

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Switches":
        """Format 1 may also have ``uncut``, which stands for no switch."""
        return cls(**{name: value for name, value in stored.items() if name != "uncut"})

    def arguments(self) -> dict[type[Technique], dict[str, Any]]:
        """Of each switched technique that is on."""
        offload = {"offload": True} if self.offload else {}
        found: dict[type[Technique], tuple[object, dict[str, Any]]] = {
            FlashAttention: (self.attention, {}),
            ChunkedLoss: (self.chunked, {"chunk_tokens": self.chunk_tokens} if self.chunk_tokens else {}),
            ActivationCheckpointing: (self.fraction, {"policy": self.policy, "fraction": self.fraction} | offload),
            Compile: (self.compiled, {}),
        }
        return {kind: arguments for kind, (is_on, arguments) in found.items() if is_on}

    def without(self, kind: type[Technique]) -> "Switches":
        off: dict[type[Technique], dict[str, Any]] = {
            FlashAttention: {"attention": False},
            ChunkedLoss: {"chunked": False, "chunk_tokens": None},
            ActivationCheckpointing: {"policy": "full", "fraction": 0.0, "offload": False},
            Compile: {"compiled": False},
        }
        return replace(self, **off[kind])

    def __str__(self) -> str:
        share = "all blocks" if self.fraction == 1 else f"{self.fraction:.0%} of the blocks"
        parts = {
            "mixed precision": self.mixed,
            "FlashAttention": self.attention,
            "chunked loss" + f" ({self.chunk_tokens} tokens)" * bool(self.chunk_tokens): self.chunked,
            f"{self.policy} checkpointing of {share}" + ", offloaded" * self.offload: self.fraction,
            "gradient caching": self.sliced,
            "compiled": self.compiled,
            str(self.optimizer): self.optimizer,
        }
        return ", ".join(text for text, is_on in parts.items() if is_on) or "plain steps"
