"""Attention between packed rows, under the mask that the model made for the padded batch."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core import private
from lit_efficient.core.attention import sdpa, varlen
from lit_efficient.core.attention.aside import aside
from lit_efficient.core.attention.call import Call, Mask, Window, merged
from lit_efficient.core.attention.choice import Chooser
from lit_efficient.core.attention.kernels import Kernel
from lit_efficient.core.attention.masks import HIDING_BIAS, MaskMemo, Reading, keys_seen
from lit_efficient.core.attention.plan import make_plan
from lit_efficient.core.devices import is_synchronous
from lit_efficient.core.guard import Guard
from lit_efficient.techniques.packing.for_graphs import Form
from lit_efficient.techniques.packing.mask_rules import KeysSeen, MaskRule, MaskRules
from lit_efficient.techniques.packing.tokens import Tokens, UnpackableError
from lit_efficient.core.randomness import dropout_rate

SEES_PADDING = "real tokens attend to padding"

# On a CPU, a call of SDPA for each row pays from this many multiplications in a padded row. The lengths have no say,
# so that memory can be predicted.
_WORK_WORTH_A_CALL = 4e5


class PackedAttention:
    """For one step. The guard trips if the mask lets a real token see one that was left out."""

    def __init__(self, chooser: Chooser, rules: MaskRules, guard: Guard) -> None:
        self._chooser, self._rules, self._guard = chooser, rules, guard
        self._readings: MaskMemo[tuple[Reading, MaskRule | None]] = MaskMemo()
        self._roles = 0
        self._kernels: dict[Hashable, Kernel | None] = {}
        self.forms: list[Form] | None = None
        """Set by a check, which wants to know of each call."""

    def kernel_for_graph(self, call: Call, tokens: Tokens) -> tuple[Kernel, Window] | None:
        """If each row is one sequence. Of ``call`` only the masks are real."""
        reading, rule = self._reading(call, tokens, tokens)
        if rule is None or rule.hides_first or rule.hides_last or reading.plan is None:
            return None
        kind = rule.window, call.query.dtype, *(each.shape for each in call[:3])
        if kind not in self._kernels:
            reading = Reading(reading.plan._replace(window=rule.window, aligns_starts=False))
            self._kernels[kind] = self._chooser.kernel_for_packed(call, reading, compiled=True)
        kernel = self._kernels[kind]
        return None if kernel is None else (kernel, rule.window)

    def attend(self, call: Call, queries: Tokens, keys: Tokens) -> Tensor:
        """Queries, keys and the result are (1, heads, tokens, size)."""
        if self.forms is not None:
            self.forms.append(Form.of(call))
        call = call._replace(dropout=call.dropout and dropout_rate(call.query, call.dropout))
        reading = self._reading(call, queries, keys)[0]
        with private.unseen_by_modes():
            kernel = self._chooser.kernel_for_packed(call, reading)
        if kernel is not None:
            return varlen.without_second_derivative(varlen.run(kernel, call._replace(masks=()), reading.plan))
        work = queries.width * keys.width * call.query.shape[1] * call.query.shape[3]
        if not is_synchronous(call.query.device) or work < _WORK_WORTH_A_CALL:
            return _on_padded_rows(call, queries, keys)
        if reading.plan is not None:
            return sdpa.run_plan(call._replace(masks=(), causal=False), reading.plan)
        return _row_by_row(call, queries, keys)

    def _reading(self, call: Call, queries: Tokens, keys: Tokens) -> tuple[Reading, MaskRule | None]:
        padded = queries.rows, call.query.shape[1], queries.width, keys.width
        for mask in call.masks:
            if call.causal or any(size not in (1, full) for size, full in zip(mask.tensor.shape, padded, strict=True)):
                raise UnpackableError("it makes its own mask")
        return self._readings.get(call.masks, (queries, keys, call.causal), partial(self._read, call, queries, keys))

    def _read(self, call: Call, queries: Tokens, keys: Tokens) -> tuple[Reading, MaskRule | None]:
        role, self._roles = (self._roles, queries is keys, len(call.masks)), self._roles + 1
        if call.masks:
            with aside(queries.device):
                mask = self._of_real_queries(call.masks, queries, keys)
                if call.has_learned_mask:
                    return Reading(None, "the mask is a learned bias"), None
                rule = self._guard.counts and self._rules.trusted(role)
                # A query that a finite bias hides from every key is a case of its own.
                if rule and ((seen := rule.keys_seen(queries, keys)).number.all() or mask.dtype == torch.bool):
                    self._guard.note_guess(seen.differs_from(mask), partial(self._rules.retract, role))
                    return self._planned(seen, queries, keys), rule
            spans, _, obstacle = keys_seen((Mask(mask.transpose(0, 1)[None]),), keys.width)
            if obstacle is not None:
                return obstacle, None
            seen = KeysSeen(*spans[:, 0])
        else:
            first = np.zeros(queries.count, dtype=int)
            last = np.minimum(queries.column_of if call.causal else keys.width, first + keys.width - 1)
            seen = KeysSeen(first, last, last + 1)
        return self._planned(seen, queries, keys), self._rules.learn(role, seen, queries, keys)

    def _planned(self, seen: KeysSeen, queries: Tokens, keys: Tokens) -> Reading:
        (first, last, count), rows, start = seen, queries.row_of, keys.spans.start[queries.row_of]
        if ((count > 0) & ((first < start) | (last >= keys.spans.stop[rows]))).any():
            self._guard.trip(SEES_PADDING)
            return Reading(None, SEES_PADDING)
        first, last = (np.where(count > 0, each - start + keys.offsets[rows], 0) for each in (first, last))
        opened, closed = (np.bincount(each[count > 0], minlength=keys.count + 1) for each in (first, last + 1))
        is_seen = (opened - closed).cumsum()[:-1] > 0
        plan = make_plan(first[None], last[None], count[None], is_seen[None])
        return Reading(plan, None if plan else "the mask is more than padding, packing, causality and a window")

    def _of_real_queries(self, masks: tuple[Mask, ...], queries: Tokens, keys: Tokens) -> Tensor:
        """(tokens, heads, padded keys)"""
        rows, columns = queries.places
        full = queries.rows, -1, queries.width, keys.width
        mask = merged(tuple(Mask(each.detach().expand(full)[rows, :, columns], hides) for each, hides in masks))
        assert mask is not None
        sees = mask
        if mask.is_floating_point():
            highest = mask.amax(-1, keepdim=True)
            # A query that a finite bias hides from every key sees them all.
            sees = (mask > HIDING_BIAS) | ((highest <= HIDING_BIAS) & mask.isfinite())
        self._guard.watch((sees & keys.padding[rows, None]).any(), SEES_PADDING)
        return mask


def _on_padded_rows(call: Call, queries: Tokens, keys: Tokens) -> Tensor:
    """One call, as the model would have made it."""

    def padded(tensor: Tensor, tokens: Tokens) -> Tensor:
        packed = tensor.squeeze(0).transpose(0, 1)
        flat = packed.new_zeros(tokens.rows * tokens.width, *packed.shape[1:]).index_copy_(0, tokens.positions, packed)
        return flat.unflatten(0, (tokens.rows, tokens.width)).transpose(1, 2)

    call = call._replace(query=padded(call.query, queries), key=padded(call.key, keys), value=padded(call.value, keys))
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
