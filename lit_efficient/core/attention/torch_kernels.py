"""Attention between the sequences of a packed row by torch's own CUDA kernels. The compiler can trace all three."""

from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core.attention import sdpa
from lit_efficient.core.attention.call import CAUSAL, EVERYTHING, Call, Mask, Window, ungrouped
from lit_efficient.core.attention.kernels import DTYPES, Kernel, longest_of
from lit_efficient.core.attention.plan import Side


class _BuiltIn(Kernel):
    package, has_dense_form = "torch", False

    def _bind(self, package: Any) -> None:
        self.is_traceable = True


class TorchFlash(_BuiltIn):
    """SDPA's flash kernel. ``varlen_attn`` wraps the same, but has no dropout and may hand a call to cuDNN."""

    name = sdpa.FLASH
    generations, cards = range(8, 100), "Ampere or later"
    has_dropout = True

    def packed(
        self, tensors: list[Tensor], queries: Side, keys: Side, window: Window, scale: float, dropout: float
    ) -> Tensor:
        bounds = queries.bounds, keys.bounds, *longest_of(queries, keys, window)
        before, after = (-1 if size is None else size for size in window)
        return private.flash_attention(*tensors, *bounds, dropout, window == CAUSAL, scale, (before, after))

    def _largest_head(self, has_dropout: bool) -> int:
        return 256 if self.capability in ((8, 0), (9, 0)) else 192


class TorchEfficient(_BuiltIn):
    """SDPA's memory-efficient kernel, for 32 bits and for older cards.

    It is given no dropout: with sequences, its forward draws one mask for all heads, and its backward another.
    """

    name = sdpa.MEMORY_EFFICIENT
    generations, cards = range(5, 100), "Maxwell or later"
    dtypes, has_windows = (*DTYPES, torch.float32), False

    def packed(
        self, tensors: list[Tensor], queries: Side, keys: Side, window: Window, scale: float, dropout: float
    ) -> Tensor:
        query, key, value = ungrouped(*tensors)
        # A view, since the compiler refuses to pass one tensor to an autograd function twice.
        bounds = queries.bounds, keys.bounds.view(-1), queries.longest, keys.longest
        return _Efficient.apply(query[None], key[None], value[None], *bounds, window == CAUSAL, scale)[0]


class _Efficient(torch.autograd.Function):
    """torch's own derivative of this kernel cannot be compiled, as its shape function has an outdated signature."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        output, logsumexp = private.efficient_attention(*args)
        ctx.save_for_backward(*args[:3], output, *args[3:5], logsumexp)
        ctx.settings = list(args[5:7]), *args[7:]
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *_efficient_backward([gradients[0].contiguous(), *ctx.saved_tensors], *ctx.settings), *[None] * 6


@torch.library.custom_op("lit_efficient::efficient_attention_backward", mutates_args=())
def _efficient_backward(tensors: list[Tensor], longest: list[int], is_causal: bool, scale: float) -> list[Tensor]:
    return [each.contiguous() for each in private.efficient_attention_backward(tensors, longest, is_causal, scale)]


_efficient_backward.register_fake(lambda tensors, *_: [each.new_empty(each.shape) for each in tensors[1:4]])


class PaddedSdpa(_BuiltIn):
    """For what neither kernel takes: pads each sequence to the longest, and calls SDPA with a mask."""

    name = sdpa.MEMORY_EFFICIENT
    generations, cards = range(100), "a GPU"
    dtypes, has_dropout, pads = (*DTYPES, torch.float32), True, True

    def packed(
        self, tensors: list[Tensor], queries: Side, keys: Side, window: Window, scale: float, dropout: float
    ) -> Tensor:
        (query, key, value), device = ungrouped(*tensors), tensors[0].device
        own, seen = torch.arange(queries.longest, device=device), torch.arange(keys.longest, device=device)
        lengths = keys.bounds.diff()[:, None]
        sees = (seen < lengths)[:, None]
        if window != EVERYTHING:
            places = own + lengths - queries.bounds.diff()[:, None]
            sees = sees & window.mask(places.flatten(), seen).view(len(lengths), queries.longest, keys.longest)
        # A padded query is dropped below, and may see anything as long as it sees something.
        sees = sees | ~sees.any(-1, keepdim=True)
        padded = _padded(query, queries.bounds, own), _padded(key, keys.bounds, seen), _padded(value, keys.bounds, seen)
        output = sdpa.run(Call(*padded, (Mask(sees[:, None]),), dropout, False, scale)).transpose(1, 2)
        tokens = torch.arange(len(query), device=device)
        rows = (tokens[:, None] >= queries.bounds[1:]).sum(1)
        return output.flatten(0, 1).index_select(0, rows * queries.longest + tokens - queries.bounds[rows])


def _padded(tokens: Tensor, bounds: Tensor, columns: Tensor) -> Tensor:
    """(sequences, heads, columns, size). The padding holds other tokens, which the mask hides."""
    places = (bounds[:-1, None] + columns) % len(tokens)
    return tokens.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
