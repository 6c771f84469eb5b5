"""A frozen linear layer whose weight bitsandbytes stores in 4 or 8 bits. Importing this imports bitsandbytes.

bitsandbytes' own layers do not load their ``state_dict``, and its 8-bit one rounds activations too, so that no plain
weight would give its outputs.
"""

from typing import Any

import bitsandbytes  # noqa: F401  (registers the operators)
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.core.layers import is_transposed
from lit_efficient.techniques.lora.stand_in import StandIn

_BLOCK = 64
_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class QuantizedLinear(StandIn):
    """Holds the plain weight only while it multiplies by it, in forward and again in backward.

    Args:
        layer: An ``nn.Linear``, or a transformers ``Conv1D``.
        form: ``"nf4"``, with a scale for every 64 weights, or ``"int8"``, with one for every output.
        device: Where to do the work of quantizing.
    """

    def __init__(self, layer: Any, form: str, device: torch.device) -> None:
        super().__init__()
        self.form, self.is_transposed = form, is_transposed(layer)
        self.out_features, self.in_features = self._upright(layer.weight).shape
        codes, scales = _quantize(self._upright(layer.weight.detach().to(device)), form)
        # Parameters, since DDP would send buffers around before every step.
        self.codes = nn.Parameter(codes.to(layer.weight.device), requires_grad=False)
        self.scales = nn.Parameter(scales.to(layer.weight), requires_grad=False)
        self.bias = layer.bias
        self.train(layer.training)

    def _upright(self, weight: Tensor) -> Tensor:
        return weight.T if self.is_transposed else weight

    @property
    @override
    def weight(self) -> Tensor:
        shape = (self.out_features, self.in_features)
        return self._upright(_dequantize(self.codes, self.scales, self.form, shape, self.scales.dtype))

    @property
    @override
    def plain_shape(self) -> torch.Size:
        shape = (self.out_features, self.in_features)
        return torch.Size(shape[::-1] if self.is_transposed else shape)

    @override
    def parts(self) -> dict[str, Tensor]:
        return {"codes": self.codes, "scales": self.scales}

    @override
    def take_weight(self, weight: Tensor) -> None:
        codes, scales = _quantize(self._upright(weight.to(self.scales)), self.form)
        self.codes.copy_(codes)
        self.scales.copy_(scales)

    def forward(self, input: Tensor) -> Tensor:  # named as in nn.Linear, for callers that use the keyword
        if torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64:
            input = input.to(torch.get_autocast_dtype(input.device.type))
        output = _Product.apply(input, self.codes, self.scales, self.form, (self.out_features, self.in_features))
        return output if self.bias is None else output + self.bias.to(output.dtype)

    @override
    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, form={self.form}"


class _Product(torch.autograd.Function):
    """``F.linear`` that saves the codes for backward, where autograd would save the plain weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, codes: Tensor, scales: Tensor, form: str, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.form, ctx.shape = form, shape
        # `F.linear` may return a view, which autograd would not let the caller change in place.
        return F.linear(input, _dequantize(codes, scales, form, shape, input.dtype)).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (codes, scales) = gradients, ctx.saved_tensors
        return gradient @ _dequantize(codes, scales, ctx.form, ctx.shape, gradient.dtype), None, None, None, None


def _quantize(weight: Tensor, form: str) -> tuple[Tensor, Tensor]:
    if form == "int8":
        codes, scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(weight.half().contiguous())  # as CUDA's wants
        return codes, scales
    flat = weight.flatten() if weight.dtype in _KERNEL_DTYPES else weight.flatten().float()
    blocks = F.pad(flat, (0, -len(flat) % _BLOCK)).view(-1, _BLOCK)
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(blocks, _BLOCK, form, torch.uint8)
    return codes.view(-1, _BLOCK // 2), scales


def _dequantize(codes: Tensor, scales: Tensor, form: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if form == "int8":
        return torch.ops.bitsandbytes.int8_vectorwise_dequant(codes, scales.float()).to(dtype)
    kernel_dtype = dtype if dtype in _KERNEL_DTYPES else torch.float32
    blocks = torch.ops.bitsandbytes.dequantize_4bit(
        codes.view(-1, 1), scales.float(), _BLOCK, form, (len(scales), _BLOCK), kernel_dtype
    )
    return blocks.flatten()[: shape[0] * shape[1]].view(shape).to(dtype)
