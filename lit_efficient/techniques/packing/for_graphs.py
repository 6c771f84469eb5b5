"""Makes a packed block fit for compiling: its attention can be traced, and its number of tokens repeats.

The block gets stand-ins for its masks, whose sizes would differ in every batch. Its attention goes straight to a
variable-length kernel, with the rows' bounds in a tensor of fixed length.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import aligned_sizes, ambient
from lit_efficient.core.ambient import Shapes
from lit_efficient.core.aside import sent
from lit_efficient.core.attention import varlen
from lit_efficient.core.attention.call import Call, Mask, Window, autocast
from lit_efficient.core.attention.kernels import Kernel
from lit_efficient.core.attention.plan import Side
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.randomness import dropout_rate
from lit_efficient.techniques.packing.arguments import BlockCall
from lit_efficient.techniques.packing.tokens import Tokens

_MULTIPLE = 8
# A CUDA graph is recorded in a moment, so those get a size for every sixth of a doubling. That wastes 6% on average.
_SIZES_IN_A_DOUBLING = 6
# A graph that is compiled for one size costs up to a minute, so each further size leaves more room than the last.
_HEADROOMS = (1.15, 1.3, 1.4, 1.6)
_SLACK_WORTH_A_SMALLER_SIZE, _MOST_SLACK, _MOST_SLACK_UNDER_A_LIMIT = 1.4, 4.0, 1.25


@dataclass(frozen=True)
class AttentionForm:
    """How a block attends, if it does so once, between its own tokens, and under masks that it was given."""

    masks: tuple[tuple[int, bool], ...]
    """For each mask, its place among the block's tensor arguments, and whether true hides a key."""
    causal: bool
    dropout: float
    heads: tuple[tuple[int, int], ...]
    """The number of heads and their size, for the queries, the keys and the values."""

    @classmethod
    def of(cls, call: BlockCall, attentions: list[Call]) -> "AttentionForm | None":
        """Read the form from the attention calls of one call of the block. ``None`` if they do not have this form."""
        if len(attentions) != 1 or len(call.axes) > 1:
            return None
        (only,) = attentions
        masks = [at for at, role in enumerate(call.roles) if role.is_mask and call.tensors[at].ndim in (2, 4)]
        given = {_place(_with_four_axes(call, at)): at for at in masks}
        if any(_place(mask.tensor) not in given or mask.tensor.requires_grad for mask in only.masks):
            return None
        places = tuple((given[_place(mask.tensor)], mask.true_hides) for mask in only.masks)
        return cls(places, only.causal, only.dropout, tuple((each.shape[1], each.shape[3]) for each in only[:3]))

    def attention_in(self, call: BlockCall, like: Tensor) -> Call:
        """An attention call with the real masks and one dummy token, which is enough to choose a kernel."""
        query, key, value = autocast(*[like.new_empty(1, count, 1, size) for count, size in self.heads])
        masks = tuple([Mask(_with_four_axes(call, at), hides) for at, hides in self.masks])
        return Call(query, key, value, masks, self.dropout, self.causal)


class Sequences(NamedTuple):
    """The attention of a packed row whose sequences start at ``bounds``."""

    kernel: Kernel
    window: Window
    bounds: Tensor
    ruler: Tensor
    """Its length bounds that of every sequence. It is a tensor, as the compiler would take a number for a constant."""

    def attend(self, call: Call) -> Tensor:
        if call.query.dtype not in self.kernel.dtypes and ambient.checks and torch.bfloat16 in self.kernel.dtypes:
            # The check of a compiled block runs the eager one in 32 bits, which the flash kernels do not take.
            query, key, value = (each.bfloat16() for each in (call.query, call.key, call.value))
            return self.attend(call._replace(query=query, key=key, value=value)).to(call.query.dtype)
        has_own_mask = any(mask.tensor.numel() != 1 for mask in call.masks)
        if has_own_mask or (call.dropout and not self.kernel.has_dropout) or call.query.dtype not in self.kernel.dtypes:
            raise UnsuitableError("it attends in another way than when it was checked")
        is_traced = torch.compiler.is_compiling()
        dropout = call.dropout if is_traced or not call.dropout else dropout_rate(call.query, call.dropout)
        size, side = varlen.head_size(call), Side(None, self.bounds, self.ruler.shape[0])
        scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        tensors = [varlen.widened(each.squeeze(0).transpose(0, 1), size) for each in (call.query, call.key, call.value)]
        output = self.kernel.packed(tensors, side, side, self.window, scale, dropout)
        output = output if is_traced else varlen.without_second_derivative(output)
        return varlen.narrowed(output, call.value.shape[-1]).transpose(0, 1)[None]


class Sizes:
    """Rounds a batch's tokens up to a size that a graph has seen. The added tokens are called fillers."""

    def __init__(self, *, has_limit: bool) -> None:
        self.are_rounded_for_draws = False
        """Whether blocks that draw random numbers get fillers without graphs too, so that those change no draw."""
        self._most_slack = _MOST_SLACK_UNDER_A_LIMIT if has_limit else _MOST_SLACK
        self._compiled: list[int] = []
        self._rows = self._longest = 0

    def rounded(self, count: int, shapes: Shapes) -> int:
        if shapes is Shapes.FREE:
            return count
        if shapes is Shapes.RECORDED:
            size = 2 ** (math.ceil(_SIZES_IN_A_DOUBLING * math.log2(count)) / _SIZES_IN_A_DOUBLING)
            return _MULTIPLE * math.ceil(size / _MULTIPLE)
        if ambient.checks or ambient.trials:  # as wasteful as any under a limit
            return math.ceil(_MOST_SLACK_UNDER_A_LIMIT * count)
        slack = min(self._most_slack, _SLACK_WORTH_A_SMALLER_SIZE if len(self._compiled) < 2 else math.inf)
        fitting = min((each for each in self._compiled if count <= each <= slack * count + _MULTIPLE), default=None)
        if fitting is None:
            headroom = min(_HEADROOMS[min(len(self._compiled), len(_HEADROOMS) - 1)], self._most_slack)
            self._compiled.append(fitting := _MULTIPLE * math.ceil(headroom * count / _MULTIPLE))
        return fitting

    def sequences(self, tokens: Tokens, shapes: Shapes, kernel: Kernel, window: Window) -> Sequences:
        """Fillers attend only to each other, in sequences of their own. Kernels take empty sequences too."""
        longest, spare = _MULTIPLE * math.ceil(tokens.lengths.max() / _MULTIPLE), 0
        if shapes is not Shapes.FREE:
            # These only grow, since each change needs new graphs.
            rows, longest = (
                max(self._rows, tokens.rows),
                self._longest if longest <= self._longest else self._grown(longest, shapes, kernel),
            )
            if not ambient.checks:
                self._rows, self._longest = rows, longest
            most_fillers = tokens.count / 8 + _MULTIPLE if shapes is Shapes.RECORDED else tokens.count
            spare = rows - tokens.rows + math.ceil(most_fillers / longest)
        of_fillers = (tokens.count - tokens.real + np.arange(spare)) // max(spare, 1)
        bounds = sent(np.concatenate([[0], tokens.lengths, of_fillers]).cumsum(), np.int32, tokens.device)
        with private.unseen_by_modes(), torch.inference_mode(False):
            return Sequences(kernel, window, bounds, bounds.new_empty(longest))

    def _grown(self, longest: int, shapes: Shapes, kernel: Kernel) -> int:
        return aligned_sizes.power_of_two(2 * longest - 1) * (1 if kernel.pads or shapes is Shapes.RECORDED else 4)


def _with_four_axes(call: BlockCall, at: int) -> Tensor:
    if (mask := call.tensors[at]).ndim == 4:
        return mask
    return mask[None, None] if call.roles[at].row_dim is None else mask[:, None, None]


def _place(tensor: Tensor) -> tuple[object, ...]:
    strides = tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.dtype, tensor.shape, strides
