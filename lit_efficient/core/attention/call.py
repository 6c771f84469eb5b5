"""One attention, in the form that all ways in and all kernels share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    tensor: Tensor
    """Broadcasts to (rows, heads, queries, keys). A floating-point one is added to the scores."""
    true_hides: bool = False
    """``nn.MultiheadAttention`` reads a boolean mask the other way round from SDPA."""


class Window(NamedTuple):
    """How many keys before and after its own place a query sees. ``None`` is all of them."""

    before: int | None = None
    after: int | None = None

    def mask(self, places: Tensor, keys: Tensor) -> Tensor:
        """Which of the key positions ``keys`` the queries at ``places`` see."""
        ahead = keys - places[:, None]
        seen = torch.ones_like(ahead, dtype=torch.bool) if self.before is None else ahead >= -self.before
        return seen if self.after is None else seen & (ahead <= self.after)


EVERYTHING = Window()
CAUSAL = Window(after=0)


class Call(NamedTuple):
    """Tensors are (rows, heads, length, head size). Keys and values may have fewer heads than queries."""

    query: Tensor
    key: Tensor
    value: Tensor
    masks: tuple[Mask, ...] = ()
    dropout: float = 0.0
    causal: bool = False
    """Never together with masks."""
    scale: float | None = None
    was_quadratic: bool = False
    """The model's own code would keep all the scores."""

    @property
    def is_grouped(self) -> bool:
        return self.query.shape[1] != self.key.shape[1]

    @property
    def has_learned_mask(self) -> bool:
        return any(mask.tensor.requires_grad for mask in self.masks)

    @property
    def has_additive_mask(self) -> bool:
        return any(mask.tensor.is_floating_point() for mask in self.masks)


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Repeats keys and values for each head of their group, for a kernel that has no grouped heads."""
    if (group := query.shape[1] // key.shape[1]) == 1:
        return query, key, value
    return query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def merged(masks: tuple[Mask, ...]) -> Tensor | None:
    """One mask, as SDPA takes it."""
    seen, bias = None, None
    for tensor, true_hides in masks:
        if tensor.is_floating_point():
            bias = tensor if bias is None else bias + tensor
        else:
            part = ~tensor if true_hides else tensor
            seen = part if seen is None else seen & part
    if seen is None or bias is None:
        return bias if seen is None else seen
    return torch.where(seen, bias, -torch.inf)


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """Return the tensors as autocast would hand them to SDPA."""
    if not torch.is_autocast_enabled(device := tensors[0].device.type):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [each.to(dtype) if each.is_floating_point() and each.dtype != torch.float64 else each for each in tensors]


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether all are dense tensors that have elements and no behaviour of their own."""
    return all(
        each is None
        or (
            type(each) in (Tensor, torch.nn.Parameter)
            and not each.is_nested
            and each.layout == torch.strided
            and each.device.type in ("cpu", "cuda")
            and each.numel() > 0
        )
        for each in tensors
    )


def from_sdpa_arguments(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, may_group: bool
) -> tuple[Call, tuple[int, ...]] | None:
    """Tensors of any rank as a call, and the shape of the result. ``None`` if SDPA had better judge them itself."""
    rank = query.ndim
    if rank < 2 or key.ndim != rank or value.ndim != rank or key.shape[:-1] != value.shape[:-1]:
        return None
    if not (query.dtype == key.dtype == value.dtype and query.device == key.device == value.device):
        return None
    result = (*query.shape[:-1], value.shape[-1])
    if query.shape[-1] != key.shape[-1] or not query.is_floating_point():
        return None
    if mask is not None and not _mask_fits(mask, query, key):
        return None
    # The axis before the length counts as the heads where it can be grouped, and as the rows otherwise.
    new_axis = 0 if may_group else 1
    if mask is not None:
        mask = _with_four_axes(mask[(None,) * (rank - mask.ndim)], new_axis)
    query, key, value = (_with_four_axes(each, new_axis) for each in (query, key, value))
    rows, heads, key_heads = query.shape[:-3], query.shape[-3], key.shape[-3]
    if not _broadcasts(key.shape[:-3], rows) or heads % key_heads or not (may_group or key_heads in (1, heads)):
        return None
    masks = () if mask is None else (Mask(mask if mask.ndim == 4 else _with_rows(mask, rows)),)
    return Call(_with_rows(query, rows), _with_rows(key, rows), _with_rows(value, rows), masks), result


def _mask_fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    is_cast = torch.is_autocast_enabled(query.device.type) and mask.dtype in (torch.float16, torch.bfloat16)
    has_usual_type = is_cast or mask.dtype in (torch.bool, torch.float32, query.dtype)
    scores = (*query.shape[:-1], key.shape[-2])
    fits = 2 <= mask.ndim <= query.ndim and _broadcasts(mask.shape, scores[-mask.ndim :])
    return has_usual_type and fits and mask.device == query.device


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return all(size == wanted or size == 1 for size, wanted in zip(shape, to, strict=True))


def _with_four_axes(tensor: Tensor, new_axis: int) -> Tensor:
    if tensor.ndim == 2:
        return tensor[None, None]
    return tensor.unsqueeze(new_axis) if tensor.ndim == 3 else tensor


def _with_rows(tensor: Tensor, rows: tuple[int, ...]) -> Tensor:
    if tensor.ndim == 4 and tensor.shape[0] == rows[0]:
        return tensor
    return tensor.expand(*rows, -1, -1, -1).flatten(0, -4)
