"""One combination of the switches that the planner sets."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lit_efficient.core.technique import Technique
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.loss.callback import ChunkedLoss

SWITCHED: tuple[type[Technique], ...] = (FlashAttention, ChunkedLoss, ChannelsLast, ActivationCheckpointing, Compile)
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
    graphs: bool = False
    """CUDA graphs, with or without compiling."""
    channels_last: bool = False
    cudnn_benchmark: bool = False
    mixed: bool = False
    optimizer: str | None = None
    """The name of a lean one."""

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Switches":
        """Format 1 may also have ``uncut``, which stands for no switch."""
        return cls(**{name: value for name, value in stored.items() if name != "uncut"})

    @property
    def is_eager(self) -> bool:
        return not (self.compiled or self.graphs)

    @property
    def thrift(self) -> tuple[object, ...]:
        """Sorts setups by how far they go to save memory."""
        policy = ("selective", "full", "tiled").index(self.policy)
        optimizer = (None, "adamw_8bit", "adafactor").index(self.optimizer)
        return optimizer, self.sliced, self.fraction, policy, self.offload, -(self.chunk_tokens or math.inf)

    @property
    def plain(self) -> "Switches":
        """With only what changes the numbers."""
        return Switches(mixed=self.mixed, optimizer=self.optimizer)

    def arguments(self) -> dict[type[Technique], dict[str, Any]]:
        """Of each switched technique that is on."""
        offload = {"offload": True} if self.offload else {}
        capturing = {"mode": "reduce-overhead"} if self.compiled else {"backend": "cudagraphs"}
        found: dict[type[Technique], tuple[object, dict[str, Any]]] = {
            FlashAttention: (self.attention, {}),
            ChunkedLoss: (self.chunked, {"chunk_tokens": self.chunk_tokens} if self.chunk_tokens else {}),
            ChannelsLast: (self.channels_last, {}),
            ActivationCheckpointing: (self.fraction, {"policy": self.policy, "fraction": self.fraction} | offload),
            Compile: (self.compiled or self.graphs, capturing if self.graphs else {}),
        }
        return {kind: arguments for kind, (is_on, arguments) in found.items() if is_on}

    def without(self, kind: type[Technique]) -> "Switches":
        off: dict[type[Technique], dict[str, Any]] = {
            FlashAttention: {"attention": False},
            ChunkedLoss: {"chunked": False, "chunk_tokens": None},
            ActivationCheckpointing: {"policy": "full", "fraction": 0.0, "offload": False},
            ChannelsLast: {"channels_last": False},
            Compile: {"compiled": False, "graphs": False},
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
            "channels-last": self.channels_last,
            "cuDNN's benchmark mode": self.cudnn_benchmark,
            "compiled": self.compiled,
            "CUDA graphs": self.graphs,
            str(self.optimizer): self.optimizer,
        }
        return ", ".join(text for text, is_on in parts.items() if is_on) or "plain steps"
