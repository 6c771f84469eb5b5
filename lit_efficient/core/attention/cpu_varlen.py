"""Variable-length attention on a CPU, as one operator, so that a compiled block needs no break for it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import private
from lit_efficient.core.attention.call import CAUSAL, EVERYTHING, Window
from lit_efficient.core.attention.kernels import DTYPES, Kernel
from lit_efficient.core.attention.plan import Side


class CpuVarlen(Kernel):
    name, package = "SDPA flash", "torch"
    has_dense_form = False
    dtypes = (*DTYPES, torch.float32, torch.float64)

    def packed(
        self, tensors: list[Tensor], queries: Side, keys: Side, window: Window, scale: float, dropout: float
    ) -> Tensor:
        return _forward(*tensors, queries.bounds, keys.bounds, *window, scale)[0]

    def _card_obstacle(self) -> str | None:
        return None if self.device.type == "cpu" else "needs a CPU"

    def _bind(self, package: Any) -> None:
        self.is_traceable = True


@torch.library.custom_op("lit_efficient::varlen_attention", mutates_args=(), device_types="cpu")
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    before: int | None,
    after: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    output, logsumexp = results = _blank_results(query)
    query, key, value, output, logsumexp = map(_heads_first, (query, key, value, output, logsumexp))
    for own, seen, options in _sequences(query, query_bounds, key_bounds, Window(before, after)):
        output[own], logsumexp[own] = private.cpu_attention(query[own], key[seen], value[seen], scale=scale, **options)
    return results


@torch.library.custom_op("lit_efficient::varlen_attention_backward", mutates_args=(), device_types="cpu")
def _backward(
    tensors: list[Tensor], query_bounds: Tensor, key_bounds: Tensor, before: int | None, after: int | None, scale: float
) -> list[Tensor]:
    results = _blank_gradients(tensors)
    gradient, query, key, value, output, logsumexp, of_query, of_key, of_value = map(_heads_first, (*tensors, *results))
    for own, seen, options in _sequences(query, query_bounds, key_bounds, Window(before, after)):
        of_query[own], of_key[seen], of_value[seen] = private.cpu_attention_backward(
            gradient[own], query[own], key[seen], value[seen], output[own], logsumexp[own], scale=scale, **options
        )
    return results


def _blank_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(
        query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32)
    )


def _blank_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[1:4]]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    *tensors, query_bounds, key_bounds = ctx.saved_tensors
    return *_backward([gradient, *tensors], query_bounds, key_bounds, *ctx.options), *[None] * 5


_forward.register_fake(_blank_results)
_backward.register_fake(_blank_gradients)
_forward.register_autograd(_gradients, setup_context=_save)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _sequences(
    like: Tensor, query_bounds: Tensor, key_bounds: Tensor, window: Window
) -> Iterator[tuple[Any, Any, Any]]:
    """The index of its queries, that of its keys, and the kernel's options."""
    for own, seen in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        queries, keys = own[1] - own[0], seen[1] - seen[0]
        options: dict[str, Any] = {"dropout_p": 0.0, "is_causal": window == CAUSAL and queries == keys}
        if window != EVERYTHING and not options["is_causal"]:
            sees = window.mask(torch.arange(keys - queries, keys), torch.arange(keys))
            options["attn_mask"] = like.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf)
        if queries:
            yield (slice(None), slice(None), slice(*own)), (slice(None), slice(None), slice(*seen)), options
