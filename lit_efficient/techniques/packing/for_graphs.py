"""Packed attention that the compiler can trace, and shapes that repeat.

The block gets stand-ins for its masks, whose sizes would differ in every batch. Its attention goes straight to a
variable-length kernel, with the rows' bounds in a tensor of fixed length.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core import aligned_sizes, ambient
from lit_efficient.core.aside import sent
from lit_efficient.core.attention import varlen
from lit_efficient.core.attention.call import Call, Mask, Window, autocast
from lit_efficient.core.attention.kernels import Kernel
from lit_efficient.core.attention.plan import Side
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.techniques.packing.arguments import BlockCall
from lit_efficient.techniques.packing.tokens import Tokens

_MULTIPLE = 8
# Each further size costs a compilation, so each leaves more room than the last.
_HEADROOMS = (1.15, 1.3, 1.4, 1.6)
_SLACK_WORTH_A_SMALLER_SIZE, _MOST_SLACK, _MOST_SLACK_UNDER_A_LIMIT = 1.4, 4.0, 1.25


@dataclass(frozen=True)
class AttentionForm:
    """How a block attends, if it does so once, between its own tokens, and under masks that it was given."""

    masks: tuple[tuple[int, bool], ...]
    """The place of each among the block's tensor arguments, and whether true hides a key."""
    causal: bool
    heads: tuple[tuple[int, int], ...]
    """The number and the size of those of the queries, the keys and the values."""

    @classmethod
    def of(cls, call: BlockCall, attentions: list[Call]) -> "AttentionForm | None":
        """From the calls of attention that one call of the block has made."""
        if len(attentions) != 1 or len(call.axes) > 1 or (only := attentions[0]).dropout:
            return None
        masks = [at for at, role in enumerate(call.roles) if role.is_mask and call.tensors[at].ndim in (2, 4)]
        given = {_place(_with_four_axes(call, at)): at for at in masks}
        if any(_place(mask.tensor) not in given or mask.tensor.requires_grad for mask in only.masks):
            return None
        places = tuple((given[_place(mask.tensor)], mask.true_hides) for mask in only.masks)
        return cls(places, only.causal, tuple((each.shape[1], each.shape[3]) for each in only[:3]))

    def attention_in(self, call: BlockCall, like: Tensor) -> Call:
        """With the real masks, and one token in place of the others."""
        query, key, value = [autocast(like.new_empty(1, count, 1, size)) for count, size in self.heads]
        masks = tuple([Mask(_with_four_axes(call, at), hides) for at, hides in self.masks])
        return Call(query, key, value, masks, causal=self.causal)


class Sequences(NamedTuple):
    kernel: Kernel
    side: Side
    window: Window

    def attend(self, call: Call) -> Tensor:
        if call.query.dtype not in self.kernel.dtypes and ambient.checks and torch.bfloat16 in self.kernel.dtypes:
            # The check of a compiled block runs the eager one in 32 bits, which the flash kernels do not take.
            query, key, value = (each.bfloat16() for each in (call.query, call.key, call.value))
            return self.attend(call._replace(query=query, key=key, value=value)).to(call.query.dtype)
        has_own_mask = any(mask.tensor.numel() != 1 for mask in call.masks)
        if has_own_mask or call.dropout or call.query.dtype not in self.kernel.dtypes:
            raise UnsuitableError("it attends in another way than when it was checked")
        size = varlen.head_size(call)
        scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        tensors = [varlen.widened(each.squeeze(0).transpose(0, 1), size) for each in (call.query, call.key, call.value)]
        output = self.kernel.packed(tensors, self.side, self.side, self.window, scale, 0.0)
        return varlen.narrowed(output, call.value.shape[-1]).transpose(0, 1)[None]


class FewSizes:
    """The sizes that graphs have been made for."""

    def __init__(self, *, has_limit: bool) -> None:
        self._most_slack = _MOST_SLACK_UNDER_A_LIMIT if has_limit else _MOST_SLACK
        self._sizes: list[int] = []
        self._bounds: dict[int, tuple[int, int]] = {}
        """For each size, the most sequences and the longest one. Free sizes share those of 0."""

    def for_check(self, count: int) -> int:
        """As wasteful as any under a limit."""
        return math.ceil(_MOST_SLACK_UNDER_A_LIMIT * count)

    def for_step(self, count: int) -> int:
        slack = min(self._most_slack, _SLACK_WORTH_A_SMALLER_SIZE if len(self._sizes) < 2 else math.inf)
        size = min((each for each in self._sizes if count <= each <= slack * count + _MULTIPLE), default=None)
        if size is None:
            headroom = min(_HEADROOMS[min(len(self._sizes), len(_HEADROOMS) - 1)], self._most_slack)
            self._sizes.append(size := _MULTIPLE * math.ceil(headroom * count / _MULTIPLE))
        return size

    def side(self, tokens: Tokens) -> Side:
        """Fillers attend only to each other, in sequences of their own. Kernels take empty sequences too."""
        fillers, longest = tokens.count - tokens.real, int(tokens.lengths.max())
        size = tokens.count if tokens.count in self._sizes else 0
        sequences, most = self._bounds.get(size, (0, 0))
        if longest > most or tokens.rows + fillers / most > sequences:
            most = max(most, 4 * aligned_sizes.power_of_two(longest))
            sequences = max(sequences, 2 * tokens.rows + math.ceil(tokens.count / most))
            self._bounds[size] = sequences, most
        spare = sequences - tokens.rows
        lengths = np.concatenate([[0], tokens.lengths, (fillers + np.arange(spare)) // max(spare, 1)])
        return Side(None, sent(lengths.cumsum(), np.int32, tokens.device), most)


def _with_four_axes(call: BlockCall, at: int) -> Tensor:
    if (mask := call.tensors[at]).ndim == 4:
        return mask
    return mask[None, None] if call.roles[at].row_dim is None else mask[:, None, None]


def _place(tensor: Tensor) -> tuple[object, ...]:
    strides = tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.dtype, tensor.shape, strides
