"""Attention between packed rows, under the mask that the model made for the padded batch."""

from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_efficient.compat import private
from lit_efficient.core.aside import aside
from lit_efficient.core.attention import sdpa, varlen
from lit_efficient.core.attention.call import Call, Mask, Window, merged, ungrouped
from lit_efficient.core.attention.choice import Chooser
from lit_efficient.core.attention.kernels import Kernel
from lit_efficient.core.attention.masks import HIDING_BIAS, MaskMemo, Reading, keys_seen
from lit_efficient.core.attention.plan import make_plan
from lit_efficient.core.devices import without_cudnn_attention
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.randomness import dropout_rate
from lit_efficient.techniques.attention.second_derivative import with_second_derivative
from lit_efficient.techniques.packing.tokens import SeesPaddingError, Tokens

# On a CPU, a call of SDPA for each row pays from this many multiplications in a padded row.
_WORK_WORTH_A_CALL = 4e5


class MaskReadings:
    """For one batch. Each mask is read once, which on an accelerator makes the host wait.

    Reading raises ``SeesPaddingError`` if the mask lets a real token see one that was left out.
    """

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._readings: MaskMemo[Reading] = MaskMemo()
        self._kernels: dict[Hashable, tuple[Kernel | None, Reading]] = {}

    def read(self, call: Call, queries: Tokens, keys: Tokens) -> Reading:
        padded = queries.rows, call.query.shape[1], queries.width, keys.width
        for mask in call.masks:
            misfits = [size for size, full in zip(mask.tensor.shape, padded, strict=True) if size not in (1, full)]
            if call.causal or misfits:
                raise UnsuitableError("it makes its own mask")
        return self._readings.get(call.masks, (queries, keys, call.causal), partial(_read, call, queries, keys))

    def kernel(self, call: Call, reading: Reading, *, compiled: bool = False) -> Kernel | None:
        kind = id(reading), compiled, call.query.dtype, call.dropout, call.query.shape, call.key.shape, call.value.shape
        if kind not in self._kernels:
            with private.unseen_by_modes():
                self._kernels[kind] = self._chooser.kernel_for_packed(call, reading, compiled=compiled), reading
        return self._kernels[kind][0]

    def kernel_for_graph(self, call: Call, tokens: Tokens) -> tuple[Kernel, Window] | None:
        """If each row is one sequence. Of ``call`` only the masks are real."""
        plan = (reading := self.read(call, tokens, tokens)).plan
        if plan is None or plan.aligns_starts:
            return None
        if not (plan.is_square and np.array_equal(plan.queries.lengths, tokens.lengths)):
            return None
        kernel = self.kernel(call, reading, compiled=True)
        return None if kernel is None else (kernel, plan.window)


class PackedAttention:
    """For one call of a block. ``axes`` are its tokens by their number, which is how attention tells them apart."""

    def __init__(self, readings: MaskReadings, axes: dict[int, Tokens]) -> None:
        self._readings, self._axes = readings, axes
        self._for_recomputation: dict[Hashable, Reading | None] = {}

    @private.never_compiled
    def attend(self, call: Call) -> Tensor:
        """Queries, keys and the result are (1, heads, tokens, size)."""
        queries, keys = self._axes.get(call.query.shape[2]), self._axes.get(call.key.shape[2])
        if queries is None or keys is None or len(call.query) != 1 or len(call.key) != 1:
            raise UnsuitableError("its attention is not between tokens")
        if call.key.shape[2] != keys.count:
            call = call._replace(key=call.key[:, :, : keys.count], value=call.value[:, :, : keys.count])
        if call.dropout:
            call = call._replace(dropout=dropout_rate(call.query, call.dropout))
        reading = self._reading(call, queries, keys)
        kernel, plan = self._readings.kernel(call, reading), reading.plan
        if kernel is not None:
            output = varlen.run(kernel, call._replace(masks=()), plan)
            if not call.was_quadratic or call.dropout:
                return varlen.without_second_derivative(output)
            return with_second_derivative(output, call._replace(causal=False), plan)
        work = queries.width * keys.width * call.query.shape[1] * call.query.shape[3]
        # Only the quadratic kernel has a second derivative, which the model's own attention had.
        with sdpa_kernel(SDPBackend.MATH) if call.was_quadratic and call.query.requires_grad else nullcontext():
            if not call.query.is_cpu or work < _WORK_WORTH_A_CALL:
                with nullcontext() if call.query.is_cpu else without_cudnn_attention():
                    return _on_padded_rows(call, queries, keys)
            if plan is not None:
                return sdpa.run_plan(call._replace(masks=(), causal=False), plan)
            return _row_by_row(call, queries, keys)

    def _reading(self, call: Call, queries: Tokens, keys: Tokens) -> Reading:
        """A recomputation has copies of the masks, which need not be read again."""
        form = queries, keys, call.causal, len(call.masks)
        if private.in_backward():
            return self._for_recomputation.get(form) or self._readings.read(call, queries, keys)
        reading = self._readings.read(call, queries, keys)
        self._for_recomputation[form] = reading if self._for_recomputation.get(form, reading) is reading else None
        return reading


def _read(call: Call, queries: Tokens, keys: Tokens) -> Reading:
    if not call.masks:
        first = np.zeros(queries.count, dtype=int)
        last = np.minimum(queries.column_of if call.causal else keys.width, first + keys.width - 1)
        return _planned(first, last, last + 1, queries, keys)
    with aside(queries.device):
        rows, columns = queries.places
        full = queries.rows, -1, queries.width, keys.width
        mask = merged(tuple([Mask(each.detach().expand(full)[rows, :, columns], hides) for each, hides in call.masks]))
        assert mask is not None  # (tokens, heads, padded keys)
        obstacle: Reading | None = Reading(None, "the mask is a learned bias")
        if not call.has_learned_mask:
            spans, _, obstacle = keys_seen((Mask(mask.transpose(0, 1)[None]),), keys.width)
        if obstacle is None:
            return _planned(spans[0, 0], spans[1, 0], spans[2, 0], queries, keys)
        if mask.is_floating_point():  # a query that a finite bias hides from every key sees them all
            mask = (mask > HIDING_BIAS) | ((mask.amax(-1, keepdim=True) <= HIDING_BIAS) & mask.isfinite())
        if (mask & keys.padding[rows, None]).any():
            raise SeesPaddingError
        return obstacle


def _planned(first: np.ndarray, last: np.ndarray, count: np.ndarray, queries: Tokens, keys: Tokens) -> Reading:
    """From the keys that each real query sees, in columns of the padded keys."""
    rows, start = queries.row_of, keys.spans.start[queries.row_of]
    if ((count > 0) & ((first < start) | (last >= keys.spans.stop[rows]))).any():
        raise SeesPaddingError
    first, last = np.where(count > 0, np.stack([first, last]) - start + keys.offsets[rows], 0)
    opened, closed = [np.bincount(each[count > 0], minlength=keys.count + 1) for each in (first, last + 1)]
    is_seen = (opened - closed).cumsum()[:-1] > 0
    plan = make_plan(first[None], last[None], count[None], is_seen[None])
    return Reading(plan, None if plan else "the mask is more than padding, packing, causality and a window")


def _on_padded_rows(call: Call, queries: Tokens, keys: Tokens) -> Tensor:
    """One call, as the model would have made it."""

    def padded(tensor: Tensor, tokens: Tokens) -> Tensor:
        packed = tensor.squeeze(0).transpose(0, 1)
        flat = packed.new_zeros(tokens.rows * tokens.width, *packed.shape[1:]).index_copy_(0, tokens.positions, packed)
        return flat.unflatten(0, (tokens.rows, tokens.width)).transpose(1, 2)

    # With a mask, SDPA would take grouped heads to its quadratic kernel.
    query, key, value = ungrouped(padded(call.query, queries), padded(call.key, keys), padded(call.value, keys))
    call = call._replace(query=query, key=key, value=value)
    return queries.pack(sdpa.run(call).transpose(1, 2))[None].transpose(1, 2)


def _row_by_row(call: Call, queries: Tokens, keys: Tokens) -> Tensor:
    sides = (call.query, queries), (call.key, keys), (call.value, keys)
    pieces = [tensor.split(tokens.lengths.tolist(), dim=2) for tensor, tokens in sides]
    full = queries.rows, -1, queries.width, keys.width
    # Unbound first, or the backward of each slice would fill a mask for all rows.
    by_row = [(each.expand(full).unbind(), hides) for each, hides in call.masks]
    outputs = []
    for row, (query, key, value) in enumerate(zip(*pieces, strict=True)):
        own, seen = (slice(tokens.spans.start[row], tokens.spans.stop[row]) for tokens in (queries, keys))
        masks = tuple(Mask(each[row][None, :, own, seen], hides) for each, hides in by_row)
        outputs.append(sdpa.run(call._replace(query=query, key=key, value=value, masks=masks)).transpose(1, 2))
    return torch.cat(outputs, dim=1).transpose(1, 2)
