"""Stands in for ``F.scaled_dot_product_attention`` during a run.

A torch function mode would be off again when backward recomputes a block, and would slow every other operation. So
the references to the function are replaced instead: in ``torch.nn.functional``, in modules that imported it by name,
and in layers that keep it as an attribute.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.compat.attach import Attachments
from lit_efficient.core.attention import sdpa
from lit_efficient.core.attention.call import Call, Mask, autocast, from_sdpa_arguments, is_ordinary
from lit_efficient.core.attention.sdpa import torch_sdpa
from lit_efficient.techniques.attention import router

_NAME = "scaled_dot_product_attention"


def attach(module: nn.Module, attachments: Attachments) -> None:
    attachments.replace_references(torch_sdpa, scaled_dot_product_attention, (F, *module.modules()))
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if type(value) is partial and value.func is torch_sdpa:
                attachments.set(layer, name, partial(scaled_dot_product_attention, *value.args, **value.keywords))
    if hasattr(owner := sys.modules.get("transformers.integrations.sdpa_attention"), "use_gqa_in_sdpa"):
        attachments.wrap(owner, "use_gqa_in_sdpa", _takes_grouped_heads)


def _takes_grouped_heads(own: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Keep transformers from repeating keys and values for a packed row, whose kernel never gets the mask."""
    return router.packed_row() is not None or own(*args, **kwargs)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not torch.jit.is_scripting():  # TorchScript leaves this branch out
        output = _routed(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if output is not None:
            return output
    return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _routed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    may_group: bool,
) -> Tensor | None:
    if router.packed and (row := router.packed[-1]) is not None:
        if not (has_heads := query.ndim > 3):
            query, key, value = query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)
            mask = mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask
        masks = () if mask is None else (Mask(mask[(None,) * (4 - mask.ndim)]),)
        query, key, value = autocast(query, key, value)
        attended = row.attend(Call(query, key, value, masks, dropout, causal, scale))
        return attended if has_heads else attended.squeeze(1)
    if not is_ordinary(query, key, value, mask):
        router.note_untouched()
        return _for_subclasses(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=may_group)
    if not router.is_on():
        return None
    query, key, value = autocast(query, key, value)
    understood = from_sdpa_arguments(query, key, value, mask, may_group)
    if understood is None or (causal and mask is not None) or not 0 <= dropout <= 1:
        router.note_untouched()
        return None
    call, shape = understood
    if torch.compiler.is_dynamo_compiling():
        is_usual = query.ndim == 4 and query.shape[0] == key.shape[0] and (mask is None or mask.ndim != 3)
        before = sdpa.FLASH if is_usual and (may_group or not call.is_grouped) else None
    else:
        before = sdpa.fused_kernel(query, key, value, mask, dropout, causal, may_group) if query.ndim == 4 else None
    output = router.attend(call._replace(dropout=dropout, causal=causal, scale=scale, was_quadratic=before is None))
    return None if output is None else _laid_out(output, query, before).view(shape)


def _laid_out(output: Tensor, query: Tensor, kernel: str | None) -> Tensor:
    """Lay ``output`` out in memory as ``kernel`` would have left it, since the model may go on with ``view``."""
    if kernel is None:  # a copy, because only fused kernels mind their output being changed in place
        return output.clone(memory_format=torch.contiguous_format)
    if kernel == sdpa.MEMORY_EFFICIENT:
        return output.transpose(1, 2).contiguous().transpose(1, 2)
    if output.shape == query.shape and output.stride() == query.stride():
        return output
    order = [0, 1, 2]
    for end in (2, 1):  # by falling stride; the compiler cannot trace `sorted` over sizes
        for axis in range(end):
            if 0 < query.stride(order[axis]) < query.stride(order[axis + 1]):
                order[axis], order[axis + 1] = order[axis + 1], order[axis]
    return output.permute(*order, 3).contiguous().permute(order.index(0), order.index(1), order.index(2), 3)


@torch.compiler.disable
def _for_subclasses(*args: object, **kwargs: object) -> Tensor:
    """Call SDPA with torch's own function back in ``F``, since subclasses such as ``CausalBias`` look for it there."""
    with Attachments() as attachments:
        if getattr(F, _NAME) is scaled_dot_product_attention:
            attachments.set(F, _NAME, torch_sdpa)
        return torch_sdpa(*args, **kwargs)  # type: ignore[arg-type]
