"""Routes ``nn.MultiheadAttention``, which by itself builds a mask for every head and keeps all attention weights."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.attention import sdpa
from lit_efficient.core.attention.call import Call, is_ordinary
from lit_efficient.core.attention.discarding import caller_discards_second_result
from lit_efficient.core.attention.multihead import joined, masks_of, projected
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.techniques.attention import router

_KEEPS_WEIGHTS = "its attention weights are asked for; pass `need_weights=False` if the model does not use them"


def attach(module: nn.Module, attachments: Attachments) -> None:
    for layer in module.modules():
        if type(layer).forward is nn.MultiheadAttention.forward and "forward" not in vars(layer):
            attachments.set(layer, "forward", MultiheadForward(layer).__call__)  # type: ignore[arg-type]


class MultiheadForward:
    """Stands in for one layer's ``forward``. It hands attention to a packed row, the router, or else torch."""

    def __init__(self, layer: nn.MultiheadAttention) -> None:
        self.layer = layer

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets torch's own forward, on its own weights."""
        return partial, (nn.MultiheadAttention.forward, self.layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MultiheadForward":
        return MultiheadForward(copy.deepcopy(self.layer, memo))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        layer, compiled = self.layer, torch.compiler.is_dynamo_compiling()
        inputs = query, key, value
        if (row := router.packed_row()) is not None:
            if need_weights and (compiled or not caller_discards_second_result()):
                raise UnsuitableError("it uses its attention weights")
            if layer.bias_k is not None or layer.add_zero_attn:
                raise UnsuitableError("its attention has keys of its own")
            call = _call(layer, inputs, key_padding_mask, attn_mask, is_causal, need_weights)
            return joined(layer, row.attend(call)), None
        if router.is_on() and is_ordinary(*inputs, key_padding_mask, attn_mask):
            if need_weights and (compiled or not caller_discards_second_result()):
                router.note_quadratic(_KEEPS_WEIGHTS, compiled)
            elif _is_usual(layer, *inputs, key_padding_mask, attn_mask) and not (is_causal and attn_mask is None):
                call = _call(layer, inputs, key_padding_mask, attn_mask, is_causal, need_weights)
                return joined(layer, _attended(call)), None
            elif need_weights:
                router.note_quadratic(_KEEPS_WEIGHTS, compiled)
        return nn.MultiheadAttention.forward(
            layer, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )


def _call(
    layer: nn.MultiheadAttention,
    inputs: tuple[Tensor, Tensor, Tensor],
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    need_weights: bool,
) -> Call:
    # As torch does, trust the hint only where it replaces all masks.
    causal = is_causal and padding is None and not need_weights
    masks = () if causal else masks_of(layer, padding, mask)
    return Call(*projected(layer, *inputs), masks, layer.dropout if layer.training else 0.0, causal, None, need_weights)


def _is_usual(
    layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None
) -> bool:
    """Whether the call is of the usual form. Others go to torch's forward, which raises or calls the routed SDPA."""
    if layer.bias_k is not None or layer.bias_v is not None or layer.add_zero_attn:
        return False
    if query.ndim != 3 or key.ndim != 3 or key.shape[:-1] != value.shape[:-1]:
        return False
    if (query.shape[2], key.shape[2], value.shape[2]) != (layer.embed_dim, layer.kdim, layer.vdim):
        return False
    row_axis = 0 if layer.batch_first else 1
    rows, queries, keys = query.shape[row_axis], query.shape[1 - row_axis], key.shape[1 - row_axis]
    if key.shape[row_axis] != rows or (padding is not None and padding.shape != (rows, keys)):
        return False
    if mask is not None and mask.shape != (
        (queries, keys) if mask.ndim == 2 else (rows * layer.num_heads, queries, keys)
    ):
        return False
    return all(each is None or each.dtype == torch.bool or each.is_floating_point() for each in (padding, mask))


def _attended(call: Call) -> Tensor:
    output = router.attend(call)
    if output is not None:
        return output
    if not call.was_quadratic:
        return sdpa.run(call)
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa.run(call)
