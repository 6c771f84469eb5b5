"""Runs transformers' RMS norms as torch's one fused kernel, on CUDA.

Written out, each takes over twenty kernels in forward and backward, a third of all that an eager Llama launches.
Compiled code fuses them by itself, and is left alone.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from lit_efficient.core.aside import aside
from lit_efficient.core.blocks import describe
from lit_efficient.core.interception import Forward, has_own_forward, intercept
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique


class FusedNorms(Technique):
    """Runs RMS norms through ``F.rms_norm``, which changes nothing but rounding. The strategy adds it by default."""

    _stage = Stage.NORMS
    _in_evaluation = True

    @override
    def _apply(self, run: Run) -> Report:
        layers: Any = run.module.named_modules() if run.trainer.strategy.root_device.type == "cuda" else ()
        norms = {name: each for name, each in layers if _is_rms_norm(type(each)) and not has_own_forward(each)}
        for layer in norms.values():
            intercept(run.attachments, layer, Stage.NORMS, partial(_call, run, layer))
        return lambda: [(describe(norms), "fused")] if norms else []


def _call(run: Run, layer: Any, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weight = layer.weight
    # Autocast would widen a result that the layer's own code leaves in 16 bits.
    keeps_type = weight.dtype == torch.float32 or (weight.itemsize == 2 and not torch.is_autocast_enabled("cuda"))
    is_usual = len(args) == 1 and not kwargs and args[0].dtype == weight.dtype and weight.ndim == 1
    if run.is_plain_step or not (is_usual and keeps_type):
        return forward(*args, **kwargs)
    return F.rms_norm(args[0], weight.shape, weight, layer.variance_epsilon)


def _is_rms_norm(kind: Any) -> bool:
    """Whether the class's ``forward`` needs nothing but a weight and an epsilon, and then gives torch's values."""
    if not (kind.__name__.endswith("RMSNorm") and kind.forward.__module__.startswith("transformers.models.")):
        return False
    with aside(torch.device("cpu")):
        wave: Tensor = torch.arange(192, dtype=torch.float32, device="cpu").cos().view(3, 64)
        weight, hidden = wave[0] + 2, wave * wave.new_tensor([[1e-3], [1], [1e4]])
        try:
            found = kind.forward(SimpleNamespace(weight=weight, variance_epsilon=1e-5), hidden[None])
        except (AttributeError, TypeError, RuntimeError):
            return False
        return torch.allclose(found[0], F.rms_norm(hidden, (64,), weight, 1e-5), rtol=1e-5, atol=1e-6)
