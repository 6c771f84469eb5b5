"""The memory that CPU kernels take and free inside one call, where a dispatch mode cannot see it.

oneDNN copies operands into its blocked layout, and bitsandbytes works in 32 bits.
These amounts were read off the profiler's allocator events.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SHARE_OF_RNN_WORKSPACE = 0.36


def hidden_copies(name: str, args: Sequence[Any], results: Sequence[Any]) -> list[tuple[Tensor, float]]:
    """(tensor, how many times its size) for the operator called ``name``."""
    match name:
        case "aten::convolution" if not _is_channels_last(results[0]):
            return [(max(args[0], results[0], key=Tensor.numel), 1), (args[1], 1)]
        case "aten::convolution_backward":
            return [(tensor, 1) for tensor in args[:3] if not _is_channels_last(tensor)]
        case "aten::native_batch_norm_backward":
            return [(args[1], 1)]
        case "aten::max_pool2d_with_indices_backward" if _is_channels_last(args[0]) != _is_channels_last(args[1]):
            return [(args[1], 1), (args[-1], 1)]
        case "aten::upsample_bilinear2d":
            return [(args[0], 1), (results[0], 1)]
        case "aten::_scaled_dot_product_flash_attention_for_cpu_backward":
            return [(args[0], 1)]
        case "aten::mkldnn_rnn_layer" | "aten::mkldnn_rnn_layer_backward":
            workspace = args[-1] if name.endswith("backward") else results[-1]
            return [] if workspace is None else [(workspace, _SHARE_OF_RNN_WORKSPACE)]
        case "bitsandbytes::optimizer_update_8bit_blockwise" | "bitsandbytes::optimizer_update_32bit":
            weight, copies = args[2], 5 if "8bit" in name else 3
            return [(weight, (copies + (weight.itemsize < 4)) * 4 / weight.itemsize)]
        case "bitsandbytes::int8_vectorwise_dequant":
            return [(results[0], 1)]
    return []


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
