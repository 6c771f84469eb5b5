"""Runs a block on one row that holds all real tokens. Only its attention gets the rows back."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.core import ambient, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.attention.call import Call, Mask, autocast
from lit_efficient.core.attention.discarding import caller_discards_second_result
from lit_efficient.core.attention.multihead import joined, masks_of, projected
from lit_efficient.core.attention.sdpa import torch_sdpa
from lit_efficient.core.interception import OWN_CHECKPOINT, Forward, checkpoint_within, checkpoints_itself
from lit_efficient.techniques.packing.arguments import Argument, BlockCall
from lit_efficient.techniques.packing.attention import PackedAttention
from lit_efficient.techniques.packing.for_graphs import Sequences
from lit_efficient.techniques.packing.positions import PositionWatch
from lit_efficient.techniques.packing.tokens import Tokens, UnpackableError

Attention = tuple[PackedAttention, list[Tokens]] | Sequences

_running: list[Attention] = []
"""For all threads, because backward recomputes blocks on a thread of its own."""


class PackedRow:
    """For one block.

    A torch function mode would be off again in recomputation, and would slow every other operation. So for the length
    of a call, the references to SDPA that the block's code can reach are replaced instead.
    """

    def __init__(self, block: nn.Module) -> None:
        self._layers = list(block.modules())
        files = {sys.modules.get(kind.__module__) for layer in self._layers for kind in type(layer).__mro__}
        owners = [F, *(file for file in files if file is not None and file is not F), *self._layers]
        known = torch_sdpa, F.scaled_dot_product_attention
        self._references = [
            (owner, name)
            for owner in owners
            for name, value in vars(owner).items()
            if any(value is each for each in known)
        ]
        self._multiheads = {
            layer: partial(_multihead_forward, layer)
            for layer in self._layers
            if isinstance(layer, nn.MultiheadAttention) and type(layer).forward is nn.MultiheadAttention.forward
        }

    def run(
        self,
        forward: Forward,
        call: BlockCall,
        given: dict[tree.Path, Tensor],
        attention: Attention,
        *,
        is_checked: bool,
    ) -> tuple[Any, dict[tree.Path, Tensor]]:
        """Gives the block's output, and by their paths in it the packed rows that have to be put back."""
        first = next(iter(call.arguments))
        count = call.rows_first(given[first]).shape[1]
        with (
            nullcontext() if is_checked else PositionWatch(count, list(given.values())),
            ambient.entered(partial(self._attending, attention)),
        ):
            output = call.run(forward, given)
        originals = {id(tensor): call.arguments[path].tensor for path, tensor in given.items() if path != first}
        restored, to_unpack = {}, {}
        for path, leaf in tree.leaves(output).items():
            if id(leaf) in originals:
                restored[path] = originals[id(leaf)]
            elif not isinstance(leaf, Tensor) or any(leaf is each.tensor for each in call.arguments.values()):
                continue
            elif leaf.ndim > 2 and call.rows_first(leaf).shape[:2] == (1, count):
                to_unpack[path] = call.rows_first(leaf)
            else:
                raise UnpackableError("it returns a tensor that has no value for each token")
        return tree.replace(output, restored), to_unpack

    @contextmanager
    def _attending(self, attention: Attention) -> Iterator[None]:
        with Attachments() as attachments:
            _running.append(attention)
            attachments.callback(_running.pop)
            for owner, name in self._references:
                attachments.set(owner, name, _scaled_dot_product_attention)
            for multihead, forward in self._multiheads.items():
                attachments.set(multihead, "forward", forward)
            for layer in filter(checkpoints_itself, self._layers):
                attachments.wrap(layer, OWN_CHECKPOINT, partial(checkpoint_within, partial(self._attending, attention)))
            yield


def packed(argument: Argument, tokens: Tokens) -> Tensor:
    (dim,) = argument.axes
    if argument.row_dim is None:
        return argument.tensor.index_select(dim, tokens.places[1])
    row = tokens.pack(argument.tensor.movedim((argument.row_dim, dim), (0, 1)))
    return row[None].movedim((0, 1), (argument.row_dim, dim))


def _attend(call: Call) -> Tensor:
    running = _running[-1]
    return running.attend(call) if isinstance(running, Sequences) else _attend_eagerly(call)


@torch.compiler.disable
def _attend_eagerly(call: Call) -> Tensor:
    assert not isinstance(_running[-1], Sequences)
    attention, axes = _running[-1]
    by_count = {tokens.count: tokens for tokens in axes}
    queries, keys = (by_count.get(each.shape[2]) if len(each) == 1 else None for each in (call.query, call.key))
    if queries is None or keys is None:
        raise UnpackableError("its attention is not between tokens")
    return attention.attend(call, queries, keys)


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    has_heads = query.ndim > 3
    query, key, value = (autocast(each if has_heads else each.unsqueeze(1)) for each in (query, key, value))
    if attn_mask is not None and not has_heads and attn_mask.ndim == 3:
        attn_mask = attn_mask.unsqueeze(1)
    masks = () if attn_mask is None else (Mask(attn_mask[(None,) * (4 - attn_mask.ndim)]),)
    output = _attend(Call(query, key, value, masks, dropout_p, is_causal, scale))
    return output if has_heads else output.squeeze(1)


def _multihead_forward(
    layer: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, None]:
    if need_weights and (torch.compiler.is_compiling() or not caller_discards_second_result()):
        raise UnpackableError("it uses its attention weights")
    if layer.bias_k is not None or layer.add_zero_attn:
        raise UnpackableError("its attention has keys of its own")
    causal = is_causal and key_padding_mask is None and not need_weights  # as torch reads the hint
    masks = () if causal else masks_of(layer, key_padding_mask, attn_mask)
    call = Call(*projected(layer, query, key, value), masks, layer.dropout if layer.training else 0.0, causal)
    return joined(layer, _attend(call)), None
