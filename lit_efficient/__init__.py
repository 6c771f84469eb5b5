"""Say the batch you want. It finds the fastest way that fits, and proves that the gradients are the same."""

from lit_efficient.compat import packages  # noqa: F401  (before any import of Lightning)
from lit_efficient.core.errors import DeferredError, MemoryLimitError, NoEffectWarning, SettingsError
from lit_efficient.mixin import EfficientMixin
from lit_efficient.monitor.callback import EfficiencyMonitor
from lit_efficient.strategies.efficient import EfficientStrategy
from lit_efficient.strategies.zero.strategy import ZeroStrategy
from lit_efficient.techniques.attention.callback import FlashAttention
from lit_efficient.techniques.batching.callbacks import AveragedAccumulation, MicroBatching
from lit_efficient.techniques.batching.scaling import BatchScaling
from lit_efficient.techniques.channels_last import ChannelsLast
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.techniques.data.callback import DataPreloading
from lit_efficient.techniques.experts.callback import MixtureOfExperts
from lit_efficient.techniques.lora.callback import LoRA
from lit_efficient.techniques.loss.callback import ChunkedLoss
from lit_efficient.techniques.offloading.callback import Offloading
from lit_efficient.techniques.optim.callback import LeanOptimizer
from lit_efficient.techniques.packing.callback import SequencePacking
from lit_efficient.techniques.precision.auto import AutoPrecision
from lit_efficient.techniques.precision.float8 import Float8Precision
from lit_efficient.techniques.recomputation.caching import GradientCaching
from lit_efficient.techniques.recomputation.callback import ActivationCheckpointing

__all__ = [
    "ActivationCheckpointing",
    "AutoPrecision",
    "AveragedAccumulation",
    "BatchScaling",
    "ChannelsLast",
    "ChunkedLoss",
    "Compile",
    "DataPreloading",
    "DeferredError",
    "EfficiencyMonitor",
    "EfficientMixin",
    "EfficientStrategy",
    "FlashAttention",
    "Float8Precision",
    "GradientCaching",
    "LeanOptimizer",
    "LoRA",
    "MemoryLimitError",
    "MicroBatching",
    "MixtureOfExperts",
    "NoEffectWarning",
    "Offloading",
    "SequencePacking",
    "SettingsError",
    "ZeroStrategy",
]
