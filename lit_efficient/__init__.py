"""Say the batch you want. It finds the fastest way that fits, and proves that the gradients are the same."""

from lit_efficient.batching.callbacks import AveragedAccumulation, MicroBatching
from lit_efficient.batching.scaling import BatchScaling
from lit_efficient.core.errors import MemoryLimitError, NoEffectWarning
from lit_efficient.data.callback import DataPreloading
from lit_efficient.mixin import EfficientMixin
from lit_efficient.model.attention.callback import FlashAttention
from lit_efficient.model.checkpointing.callback import ActivationCheckpointing
from lit_efficient.model.chunked_loss import ChunkedLoss
from lit_efficient.model.compiling.callback import Compile
from lit_efficient.model.experts.callback import MixtureOfExperts
from lit_efficient.model.lora.callback import LoRA
from lit_efficient.monitor.callback import EfficiencyMonitor
from lit_efficient.optim.callback import LeanOptimizer
from lit_efficient.precision.auto import AutoPrecision
from lit_efficient.precision.float8 import Float8Precision
from lit_efficient.strategies.efficient import EfficientStrategy
from lit_efficient.strategies.zero.strategy import ZeroStrategy

__all__ = [
    "ActivationCheckpointing",
    "AutoPrecision",
    "AveragedAccumulation",
    "BatchScaling",
    "ChunkedLoss",
    "Compile",
    "DataPreloading",
    "EfficiencyMonitor",
    "EfficientMixin",
    "EfficientStrategy",
    "FlashAttention",
    "Float8Precision",
    "LeanOptimizer",
    "LoRA",
    "MemoryLimitError",
    "MicroBatching",
    "MixtureOfExperts",
    "NoEffectWarning",
    "ZeroStrategy",
]
