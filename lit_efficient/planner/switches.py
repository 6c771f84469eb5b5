"""Defines ``Switches``, a combination of techniques that timing chooses, a checkpoint stores, or the estimate tries."""

from dataclasses import dataclass
from typing import Any

from lit_efficient.core.technique import Technique
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing

SWITCHED: tuple[type[Technique], ...] = (FlashAttention, ChunkedLoss, ChannelsLast, ActivationCheckpointing, Compile)
"""The techniques that the strategy switches on and off by itself."""
_TIMED = ("attention", "chunked", "compiled", "graphs", "channels_last", "cudnn_benchmark", "mixed", "optimizer")


@dataclass(frozen=True)
class Switches:
    """Says which techniques are on, apart from those that the user has listed. Checkpoints store the fields by name."""

    attention: bool = False
    chunked: bool = False
    chunk_tokens: int | None = None
    policy: str = "full"
    fraction: float = 0.0
    offload: bool = False
    sliced: bool = False
    """Whether layers run in slices of rows. Only the estimate sets this and the four above."""
    compiled: bool = False
    graphs: bool = False
    """Whether CUDA graphs are on, with or without compiling."""
    channels_last: bool = False
    cudnn_benchmark: bool = False
    mixed: bool = False
    optimizer: str | None = None
    """The name of the lean optimizer that replaces the user's, if any."""

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Switches":
        """Read stored switches, without what formats 1 and 2 say about memory, which each step now works out."""
        return cls(**{name: stored[name] for name in _TIMED if name in stored})

    @property
    def plain(self) -> "Switches":
        """The switches of a plain step, which keeps only what changes the numbers."""
        return Switches(mixed=self.mixed, optimizer=self.optimizer)

    def arguments(self) -> dict[type[Technique], dict[str, Any]]:
        """Return the constructor's arguments for each switched technique that is on."""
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
