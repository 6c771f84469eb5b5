"""The one order in which techniques apply, whatever their order in the configuration.

Each stage needs the one before it:

    MoE → attention, loss and packing → quantization or float8 → LoRA → layout → recomputation → offloading →
    compile → device, DDP or sharding → optimizer → restored state → batching → plan

Patches match the original classes; adapters sit on quantized layers; a recomputation runs the compiled graph on packed
tokens; the optimizer needs the final parameters; and its state counts toward memory.

In front of a layer's ``forward``, and around a step in ``Steps``, the earlier stage comes first. A technique that wraps
the strategy's steps itself goes around all of those, so micro-batches run with everything else in place.
"""

from enum import IntEnum, auto


class Stage(IntEnum):
    """A place in the order above: for a technique, a handler in front of a layer, or a wrapper around a step."""

    OUTERMOST = auto()
    SLICING = auto()
    TILING = auto()
    """These three only order handlers in front of a layer. ``GradientCaching`` itself is applied at ``CACHING``."""
    EXPERTS = auto()
    ATTENTION = auto()
    OFFLOADED_HEAD = auto()
    """An offloaded head gets its weight before ``LOSS``, so that the chunked loss finds it on the device."""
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
    """These two only order handlers in front of a layer: those of ``ChannelsLast`` and of the precision plugin."""
    CACHING = auto()
    FITTING = auto()
    DEFERRED = auto()
    """This wrapper computes what is still deferred at a step's end. It is inside ``FITTING``, so the limit holds."""
    SCALING = auto()
    """Schedulers are sized by the batch, so this search comes first, and tries sizes with a throwaway optimizer."""
    OPTIMIZER = auto()
    BATCHING = auto()
    RETRY = auto()
    PLANNING = auto()
    """The planner switches techniques of earlier stages on and off, and each keeps its own place in the order."""
    DATA = auto()
    MONITOR = auto()
    """The monitor comes last, so that it times everything else."""
