"""Runs a call on a kernel that takes sequences: into its layout, without the padding, and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_efficient.core.attention.call import CAUSAL, EVERYTHING, Call, Window
from lit_efficient.core.attention.kernels import Kernel, padded_size
from lit_efficient.core.attention.plan import Plan, Side

_SECOND_DERIVATIVE = (
    "This step differentiates through the backward of attention (`create_graph=True`), which FlashAttention's kernels "
    "cannot do. Run that forward under `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, or remove the callback."
)


def head_size(call: Call) -> int:
    return padded_size(max(call.query.shape[-1], call.value.shape[-1]))


def is_dense(kernel: Kernel, call: Call, plan: Plan | None) -> bool:
    """Whether the rows can go to ``kernel`` as they are."""
    if plan is None:
        return True
    is_simple = plan.window == EVERYTHING or call.query.shape[2] == call.key.shape[2]
    return plan.is_whole_rows and is_simple and kernel.has_dense_form


def kernel_window(call: Call, plan: Plan | None) -> Window:
    if plan is None:
        return CAUSAL if call.causal else EVERYTHING
    return Window(plan.window.after, plan.window.before) if plan.aligns_starts else plan.window


def run(kernel: Kernel, call: Call, plan: Plan | None) -> Tensor:
    size, window = head_size(call), kernel_window(call, plan)
    scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
    query, key, value = (widened(each.transpose(1, 2), size) for each in (call.query, call.key, call.value))
    if plan is None or is_dense(kernel, call, plan):
        output = kernel.dense(query, key, value, window, scale, call.dropout)
    else:
        # These kernels align the ends of queries and keys. Read backwards, that is aligning their starts.
        queries, keys = (side.on(query.device, backwards=plan.aligns_starts) for side in (plan.queries, plan.keys))
        tensors = [gathered(query, queries), gathered(key, keys), gathered(value, keys)]
        output = scattered(kernel.packed(tensors, queries, keys, window, scale, call.dropout), queries, query)
    return narrowed(output, call.value.shape[-1]).transpose(1, 2)


def without_second_derivative(output: Tensor) -> Tensor:
    """flash-attn would leave the second-order terms out without a word."""

    def refuse(gradients: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(_SECOND_DERIVATIVE)

    if output.grad_fn is not None:
        output.grad_fn.register_prehook(refuse)
    return output


def gathered(tensor: Tensor, side: Side) -> Tensor:
    """(rows, length, heads, size) to (tokens, heads, size)."""
    tokens = tensor.flatten(0, 1)
    return tokens if side.positions is None else tokens.index_select(0, side.positions)


def scattered(tokens: Tensor, side: Side, like: Tensor) -> Tensor:
    """Undoes ``gathered``, with zeros for what it left out."""
    rows, length = like.shape[:2]
    if side.positions is not None:
        tokens = tokens.new_zeros(rows * length, *tokens.shape[1:]).index_copy(0, side.positions, tokens)
    return tokens.unflatten(0, (rows, length))


def widened(tensor: Tensor, size: int) -> Tensor:
    """``tensor`` with a last axis of ``size`` adjacent elements."""
    if tensor.shape[-1] != size:
        tensor = F.pad(tensor, (0, size - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def narrowed(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else tensor[..., :size].contiguous()
