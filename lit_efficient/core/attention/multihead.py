"""The parts of ``nn.MultiheadAttention`` around its attention."""

import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.core.attention.call import Mask


def masks_of(layer: nn.MultiheadAttention, padding: Tensor | None, mask: Tensor | None) -> tuple[Mask, ...]:
    tensors = []
    if mask is not None:
        tensors.append(mask[None, None] if mask.ndim == 2 else mask.unflatten(0, (-1, layer.num_heads)))
    if padding is not None:
        tensors.append(padding[:, None, None])
    return tuple(Mask(tensor, true_hides=True) for tensor in tensors)


def projected(layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias = layer.in_proj_weight, layer.in_proj_bias
    if weight is not None and query is key and key is value:
        projections = F.linear(query, weight, bias).chunk(3, dim=-1)
    else:
        separate = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
        weights = separate if weight is None else weight.chunk(3)
        biases = (None, None, None) if bias is None else bias.chunk(3)
        projections = tuple(F.linear(*each) for each in zip((query, key, value), weights, biases, strict=True))
    order = (0, 2, 1, 3) if layer.batch_first else (1, 2, 0, 3)
    query, key, value = (each.unflatten(-1, (layer.num_heads, layer.head_dim)).permute(order) for each in projections)
    return query, key, value


def joined(layer: nn.MultiheadAttention, heads: Tensor) -> Tensor:
    # Length first in memory whatever `batch_first` says, as torch has it: a dropout that follows draws in that order.
    output = F.linear(heads.permute(2, 0, 1, 3).flatten(2).contiguous(), layer.out_proj.weight, layer.out_proj.bias)
    return output.transpose(0, 1) if layer.batch_first else output
