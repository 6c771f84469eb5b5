"""Grouped matrix products as one operator, so that a compiled block needs no break for its experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 16


@torch.library.custom_op("lit_efficient::grouped_product", mutates_args=())
def grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Each run of the rows of ``left`` times its own of the (experts, inputs, outputs) ``right``.

    If ``right`` is a matrix too, the runs lie along the summed axis, and each gives a matrix: a weight's gradient.
    """
    if not _has_kernel(left, right):
        cuts = ends[:-1].tolist()
        if right.ndim == 2:
            return torch.stack(
                [a @ b for a, b in zip(left.tensor_split(cuts, 1), right.tensor_split(cuts), strict=True)]
            )
        return torch.cat([run @ matrix for run, matrix in zip(left.tensor_split(cuts), right, strict=True)])
    if right.ndim == 3:
        right = right if right.mT.is_contiguous() else right.contiguous()
        return F.grouped_mm(left.contiguous(), right, offs=ends).contiguous()
    product = F.grouped_mm(left.mT.contiguous().mT, right.contiguous(), offs=ends).contiguous()
    # On Blackwell the kernel leaves garbage for a run without rows (pytorch#172439).
    return product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


def _has_kernel(left: Tensor, right: Tensor) -> bool:
    widths = right.shape[1:] if right.ndim == 3 else (len(left), right.shape[1])
    if right.dtype not in (torch.float32, torch.bfloat16, torch.float16) or not left.numel():
        return False
    if any(size * right.itemsize % _ALIGNMENT for size in widths):
        return False
    return right.is_cpu or (right.is_cuda and torch.cuda.get_device_capability(right.device) >= (8, 0))


def _blank(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(*ends.shape[: right.ndim == 2], left.shape[0], right.shape[-1])


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    (left, right, ends), needs = ctx.saved_tensors, ctx.needs_input_grad
    if right.ndim == 2:
        return grouped_product(right, gradient.mT, ends).mT, grouped_product(left.mT, gradient, ends), None
    of_left = grouped_product(gradient, right.mT, ends) if needs[0] else None
    if not needs[1]:
        return of_left, None, None
    # In the weight's own layout, or autograd would copy it.
    is_transposed = right.stride(1) == 1
    return (
        of_left,
        grouped_product(gradient.mT, left, ends).mT if is_transposed else grouped_product(left.mT, gradient, ends),
        None,
    )


grouped_product.register_fake(_blank)
grouped_product.register_autograd(_gradients, setup_context=_save)
