"""Reads masks, each once a step, because on an accelerator that makes the host wait."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core.aside import aside
from lit_efficient.core.attention.call import Call, Mask, merged
from lit_efficient.core.attention.plan import Plan, make_plan
from lit_efficient.core.devices import is_synchronous

# Covers the customary -10000, also once bf16 has rounded it.
HIDING_BIAS = -9000.0
_ELEMENTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**25}
# An encoder-decoder has three masks, and a model that mixes sliding and full layers has two.
_MOST_READS = 4


class Reading(NamedTuple):
    plan: Plan | None
    obstacle: str | None = None
    """Why there is no plan."""
    is_safe_to_fuse: bool = False
    """No query is hidden from every key by a finite bias. Fused kernels give such a query another gradient."""


Result = TypeVar("Result")


class MaskMemo(Generic[Result]):
    """Remembers masks by their memory, which views and the detached inputs of a recomputed block share."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Result, list[weakref.ref[torch.UntypedStorage]]]] = {}

    def get(self, masks: tuple[Mask, ...], sizes: Hashable, read: Callable[[], Result]) -> Result:
        identity = (sizes, *map(_identity, masks))
        if identity not in self._known or any(storage() is None for storage in self._known[identity][1]):
            self._known[identity] = read(), [weakref.ref(mask.tensor.untyped_storage()) for mask in masks]
        return self._known[identity][0]


class MaskReader:
    def __init__(self, *, at_any_cost: bool) -> None:
        self._at_any_cost = at_any_cost
        self._known: MaskMemo[Reading] = MaskMemo()
        self._waits = self._uses = 0
        self._has_given_up = False

    def start_step(self) -> None:
        # Only here, so that a block that is recomputed gets the answer that its forward got.
        self._has_given_up |= not self._at_any_cost and self._waits > max(_MOST_READS, self._uses // 2)
        self._waits = self._uses = 0
        self._known = MaskMemo()

    def read(self, call: Call) -> Reading:
        if call.has_learned_mask:
            return Reading(None, "the mask is a learned bias")
        if self._has_given_up:
            return Reading(None, "every layer makes its own mask, and reading them all would stall the GPU")
        if any(mask.tensor.is_inference() for mask in call.masks):
            # Nothing tells whether such a mask has changed since the last layer.
            return _read(call) if self._at_any_cost else Reading(None, "masks are not read in inference mode")
        self._uses += 1
        sizes = call.query.shape[0], call.query.shape[2], call.key.shape[2]
        return self._known.get(call.masks, sizes, partial(self._read_and_count, call))

    def _read_and_count(self, call: Call) -> Reading:
        self._waits += not is_synchronous(call.query.device)
        return _read(call)


def _identity(mask: Mask) -> Hashable:
    tensor = mask.tensor
    place = id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    return place, tensor.dtype, private.version(tensor), mask.true_hides


def _read(call: Call) -> Reading:
    rows, queries, keys = call.query.shape[0], call.query.shape[2], call.key.shape[2]
    spans, is_seen, obstacle = keys_seen(call.masks, keys)
    if obstacle is not None:
        return obstacle
    first, last, count = np.broadcast_to(spans, (3, rows, queries))
    plan = make_plan(first, last, count, np.broadcast_to(is_seen, (rows, keys)))
    return Reading(plan, None if plan else "the mask is more than padding, packing, causality and a window", True)


def keys_seen(masks: tuple[Mask, ...], keys: int) -> tuple[np.ndarray, np.ndarray, Reading | None]:
    """On the host: the first two parts of ``_summary``, and the reading of masks that those cannot describe."""
    with aside(masks[0].tensor.device):
        parts = _summary(masks, keys)
        on_host = torch.cat([part.flatten().int() for part in parts]).cpu().split([part.numel() for part in parts])
        spans, is_seen, flags = (each.view(part.shape).numpy() for each, part in zip(on_host, parts, strict=True))
    has_bias, hides_softly, varies_by_head = flags
    obstacle = None
    if hides_softly:
        obstacle = Reading(None, "the mask hides every key from some query with a finite number")
    elif has_bias or varies_by_head:
        obstacle = Reading(None, "the mask adds a bias" if has_bias else "the mask differs between heads", True)
    return spans, is_seen, obstacle


def _summary(masks: tuple[Mask, ...], keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first, last and number of keys that each query sees; the keys that any sees; and three flags."""
    masks = tuple(Mask(_without_repeats(mask.tensor), mask.true_hides) for mask in masks)
    rows, heads, queries, _ = (max(sizes) for sizes in zip(*(mask.tensor.shape for mask in masks), strict=True))
    device = masks[0].tensor.device
    is_seen = torch.zeros(rows, keys, dtype=torch.bool, device=device)
    flags = torch.zeros(3, dtype=torch.bool, device=device)
    spans = []
    step = max(1, _ELEMENTS_AT_ONCE[device.type] // (rows * heads * keys))
    for start in range(0, queries, step):
        chunk = merged(
            tuple(Mask(each.expand(-1, -1, queries, keys)[:, :, start : start + step], hides) for each, hides in masks)
        )
        assert chunk is not None
        if chunk.is_floating_point():
            highest = chunk.amax(-1)
            flags[0] |= ~((chunk == 0) | (chunk <= HIDING_BIAS)).all()
            flags[1] |= ((highest <= HIDING_BIAS) & highest.isfinite()).any()
            chunk = chunk == 0
        if heads > 1:
            flags[2] |= (chunk != chunk[:, :1]).any()
        sees = chunk[:, 0]
        is_seen |= sees.any(1)
        ones = sees.to(torch.uint8)
        first, last = ones.argmax(-1), keys - 1 - ones.flip(-1).argmax(-1)
        spans.append(torch.stack([first.int(), last.int(), ones.sum(-1, dtype=torch.int32)]))
    return torch.cat(spans, -1), is_seen, flags


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
