"""The one order in which techniques apply, whatever their order in the configuration.

Each step needs the one before it:

    MoE → attention, loss and packing → quantization or float8 → LoRA → layout → recomputation → offloading →
    compile → device, DDP or sharding → optimizer → restored state → batching → plan

Patches match the original classes; adapters sit on quantized layers; a recomputation runs the compiled graph on packed
tokens; the optimizer needs the final parameters; and its state counts toward memory.

In front of a layer's ``forward``, and around a step in ``Steps``, the earlier stage comes first. A technique that wraps
the strategy's steps itself goes around all of those, so micro-batches run with everything else in place.
"""

from enum import IntEnum, auto


class Stage(IntEnum):
    """The steps of the order above that have a technique."""

    OUTERMOST = auto()
    SLICING = auto()
    TILING = auto()
    """These three are places in front of a layer. The callback of slices comes at ``CACHING``."""
    EXPERTS = auto()
    ATTENTION = auto()
    OFFLOADED_HEAD = auto()
    """A place in front of a layer, so that the chunked loss finds the head's weight on the device."""
    LOSS = auto()
    PACKING = auto()
    ADAPTERS = auto()
    LAYOUT = auto()
    CHECKPOINTING = auto()
    OFFLOADING = auto()
    COMPILE = auto()
    NORMS = auto()
    CONVOLUTION = auto()
    CASTING = auto()
    """Two places in front of a layer, for the layout and for the precision plugin."""
    CACHING = auto()
    FITTING = auto()
    DEFERRED = auto()
    """A place around a step: what is still deferred at its end is computed there, within the memory limit."""
    SCALING = auto()
    """Schedulers are sized by the batch, so this search comes first, and tries sizes with a throwaway optimizer."""
    OPTIMIZER = auto()
    BATCHING = auto()
    RETRY = auto()
    PLANNING = auto()
    """Switches the techniques of earlier stages, each in its own place."""
    DATA = auto()
    MONITOR = auto()
    """Last, so that it times everything else."""
