"""The one order in which techniques apply, whatever their order in the configuration.

Each step needs the one before it:

    MoE → attention, loss and packing → quantization or float8 → LoRA → layout → activation checkpointing →
    compile → gradient caching → device, DDP or sharding → optimizer → restored state → plan

Patches match the original classes; adapters sit on quantized layers; a recomputation runs the compiled graph on packed
tokens; the optimizer needs the final parameters; and its state counts toward memory. A later wrapper of
``training_step`` goes around an earlier one, so trials run with everything else in place. In front of a layer's
``forward``, the earlier stage comes first.
"""

from enum import IntEnum, auto


class Stage(IntEnum):
    """The steps of the order above that have a technique."""

    TRACING = auto()
    METERING = auto()
    SLICING = auto()
    TILING = auto()
    """These four are places in front of a layer. The callback of slices comes at ``CACHING``."""
    EXPERTS = auto()
    ATTENTION = auto()
    LOSS = auto()
    PACKING = auto()
    """Its place in front of a block. Its callback comes at ``GUARD``."""
    ADAPTERS = auto()
    LAYOUT = auto()
    CHECKPOINTING = auto()
    COMPILE = auto()
    CASTING = auto()
    """A place in front of a layer, for the precision plugin."""
    CACHING = auto()
    SCALING = auto()
    """Schedulers are sized by the batch, so this search comes first, and tries sizes with a throwaway optimizer."""
    OPTIMIZER = auto()
    BATCHING = auto()
    GUARD = auto()
    """Packing needs an executor that can undo a batch, and brings one unless batching has."""
    RETRY = auto()
    PLANNING = auto()
    """Switches the techniques of earlier stages, each in its own place."""
    DATA = auto()
    MONITOR = auto()
    """Last, so that it times everything else."""
