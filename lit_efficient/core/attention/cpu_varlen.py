"""Variable-length attention on a CPU, as one operator, so that a compiled block needs no break for it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lit_efficient.compat import private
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
    pieces = _sequences([query], [key, value], query_bounds, key_bounds, Window(before, after))
    output, logsumexp = _joined(
        private.cpu_attention(*own, *seen, scale=scale, **options) for own, seen, options in pieces
    )
    return output, logsumexp


@torch.library.custom_op("lit_efficient::varlen_attention_backward", mutates_args=(), device_types="cpu")
def _backward(
    tensors: list[Tensor], query_bounds: Tensor, key_bounds: Tensor, before: int | None, after: int | None, scale: float
) -> list[Tensor]:
    gradient, query, key, value, output, logsumexp = tensors
    pieces = _sequences(
        [gradient, query, output, logsumexp], [key, value], query_bounds, key_bounds, Window(before, after)
    )
    return _joined(
        private.cpu_attention_backward(*own[:2], *seen, *own[2:], scale=scale, **options)
        for own, seen, options in pieces
    )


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


def _sequences(
    of_queries: list[Tensor], of_keys: list[Tensor], query_bounds: Tensor, key_bounds: Tensor, window: Window
) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """For each that is not empty: its part of each tensor, with the heads first, and the kernel's options."""
    sides = (
        zip(*(each.transpose(0, 1)[None].split(bounds.diff().tolist(), 2) for each in tensors), strict=True)
        for tensors, bounds in ((of_queries, query_bounds), (of_keys, key_bounds))
    )
    for own, seen in zip(*sides, strict=True):
        queries, keys = own[0].shape[2], seen[0].shape[2]
        options: dict[str, Any] = {"dropout_p": 0.0, "is_causal": window == CAUSAL and queries == keys}
        if window != EVERYTHING and not options["is_causal"]:
            sees = window.mask(torch.arange(keys - queries, keys), torch.arange(keys))
            options["attn_mask"] = seen[0].new_zeros(sees.shape).masked_fill_(~sees, -torch.inf)
        if queries:
            yield own, seen, options


def _joined(results: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    return [
        torch.cat([each.transpose(1, 2) for each in parts], 1)[0].contiguous() for parts in zip(*results, strict=True)
    ]
