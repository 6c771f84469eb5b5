"""Runs a block that cannot take one packed row on groups of rows of like length, each trimmed to its longest.

The block's own mask, or its causality, has to hide the padding that is left. Its check has shown that it does, and with
which values in the masks. Each batch has to have the same values there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.aside import aside, sent
from lit_efficient.core.attention.masks import HIDING_BIAS
from lit_efficient.core.devices import traits, without_cudnn_attention
from lit_efficient.core.interception import Forward
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.padding import Spans
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.packing.arguments import BlockCall
from lit_efficient.techniques.packing.packed_row import NOT_BY_TOKEN, Result
from lit_efficient.techniques.packing.tokens import SeesPaddingError, Tokens

Bounds = tuple[float, float]

# transformers takes a single column for a step of generation.
_NARROWEST = 2


def group_rows(lengths: np.ndarray, slack: float) -> list[np.ndarray]:
    """``lengths`` is (rows, axes). On each axis, a group has at most ``slack`` positions for each real token."""
    groups: list[list[int]] = []
    for row in np.lexsort(-lengths.T[::-1]).tolist():
        joined = lengths[[*groups[-1], row]] if groups else None
        if joined is not None and (len(joined) * joined.max(0) <= slack * joined.sum(0)).all():
            groups[-1].append(row)
        else:
            groups.append([row])
    return [np.array(group) for group in groups]


class _Group:
    """Some rows of like length, and the columns that they need."""

    def __init__(self, rows: np.ndarray, tokens: Tokens) -> None:
        self.rows, self.index = rows, sent(rows, np.int64, tokens.device)
        self.own = self.columns(tokens)
        start, stop = (each[rows] - self.own.start for each in (tokens.spans.start, tokens.spans.stop))
        self.tokens = Tokens(Spans(len(self.own), start, stop), tokens.device)

    def columns(self, axis: Tokens) -> range:
        stop = min(axis.width, max(int(axis.spans.stop[self.rows].max()), _NARROWEST))
        return range(max(0, min(int(axis.spans.start[self.rows].min()), stop - _NARROWEST)), stop)

    def trimmed(self, call: BlockCall, at: int, tensor: Tensor) -> Tensor:
        for dim, axis in call.roles[at].axes:
            tensor = tensor.narrow(dim, (columns := self.columns(call.batch[axis])).start, len(columns))
        return call.of_rows(at, tensor, self.index)


class _Groups:
    """The division of a batch into groups, which all calls with the same sequence axes share."""

    def __init__(self, axes: list[Tokens]) -> None:
        self.axes, tokens = axes, axes[0]
        lengths = np.stack([axis.lengths for axis in axes], axis=1)
        self.all = [_Group(rows, tokens) for rows in group_rows(lengths, traits(tokens.device).group_slack)]
        order = [tokens.offsets[row] + np.arange(tokens.lengths[row]) for each in self.all for row in each.rows]
        self.order, self.way_back = sent(
            np.stack([each := np.concatenate(order), each.argsort()]), np.int64, tokens.device
        )


@dataclass(frozen=True)
class PairParts:
    """Each group's part of a tensor with a value for each query and key, such as T5's position bias."""

    groups: _Groups
    parts: list[Tensor]
    keys: Tokens
    has_rows: bool

    @property
    def shape(self) -> tuple[int, ...]:
        queries = self.groups.axes[0]
        return queries.rows if self.has_rows else 1, self.parts[0].shape[1], queries.width, self.keys.width

    def joined(self) -> Tensor:
        """Build the padded tensor. It is right for real queries and keys, and hides keys outside a group's columns."""
        padded, width, pad = [], self.groups.axes[0].width, torch.nn.functional.pad
        for group, part in zip(self.groups.all, self.parts, strict=True):
            own, seen = group.own, group.columns(self.keys)
            margins = seen.start, self.keys.width - seen.stop, own.start, width - own.stop
            padded.append(pad(part, margins, value=torch.finfo(part.dtype).min / 2).expand(len(group.rows), -1, -1, -1))
        whole = torch.cat(padded).index_select(0, torch.cat([group.index for group in self.groups.all]).argsort())
        return whole if self.has_rows else whole.amax(0, keepdim=True)


@dataclass(frozen=True)
class RowGroups:
    """The fallback way to run a block on real tokens: it calls the block once for each group, and joins the results."""

    hiding: Mapping[int, Bounds]
    """For each mask-like argument, by its place: the range of values with which it hid the padding in the check."""
    pairs: Mapping[tree.Path, tuple[int, bool]] = field(default_factory=dict)
    """For each output with a value for each pair of tokens: the axis of its keys, and whether it differs by row."""

    def __str__(self) -> str:
        return "trimmed groups of rows"

    def run(self, forward: Forward, call: BlockCall) -> Result:
        batch, tokens = call.batch, call.tokens
        if (key := (_Groups, call.axes)) not in batch.shared:
            batch.shared[key] = _Groups([batch[axis] for axis in call.axes])
        groups: _Groups = batch.shared[key]
        self._verify(call)
        packed = call.rows_first(call.packed(call.hidden, tokens)).squeeze(0).index_select(0, groups.order)
        states = packed.split([group.tokens.count for group in groups.all])
        by_group = [
            [call.rows_first(group.tokens.unpack(state)) for group, state in zip(groups.all, states, strict=True)]
            if at == call.hidden
            else _parts_of(call, at, groups)
            for at in range(len(call.tensors))
        ]
        outputs: list[dict[tree.Path, Any]] = []
        for given in zip(*by_group, strict=True):
            args, kwargs = call.given(given)
            with without_cudnn_attention():
                output = forward(*args, **kwargs)
            originals = {id(each): at for at, each in enumerate(given) if at != call.hidden}
            leaves = tree.leaves(output).items()
            outputs.append({path: originals.get(id(leaf), leaf) for path, leaf in leaves if isinstance(leaf, Tensor)})
        restored = {path: call.tensors[at] for path, at in outputs[0].items() if isinstance(at, int)}
        made = {path: [each[path] for each in outputs] for path in outputs[0] if path not in restored}
        parts = {path: self._joined(call, groups, path, own) for path, own in made.items()}
        return Result(tree.replace(output, restored), parts, sum(group.tokens.is_real.size for group in groups.all))

    def _joined(self, call: BlockCall, groups: _Groups, path: tree.Path, parts: list[Tensor]) -> Tensor | PairParts:
        pairs = list(zip(groups.all, parts, strict=True))
        if all(part.ndim == 3 and call.rows_first(part).shape[:2] == own.tokens.is_real.shape for own, part in pairs):
            joined = torch.cat([own.tokens.pack(call.rows_first(part)) for own, part in pairs])
            return joined.index_select(0, groups.way_back)
        if path in self.pairs:
            keys, has_rows = groups.axes[self.pairs[path][0]], self.pairs[path][1]
            if all(part.shape[2:] == (len(own.own), len(own.columns(keys))) for own, part in pairs):
                return PairParts(groups, parts, keys, has_rows)
        raise UnsuitableError(NOT_BY_TOKEN)

    def _verify(self, call: BlockCall) -> None:
        for at, (lowest, highest) in self.hiding.items():
            if type(tensor := call.tensors[at]) is Deferred:
                continue
            if (key := (RowGroups, id(tensor), private.version(tensor))) not in call.batch.shared:
                call.batch.shared[key] = bounds_at_padding(call, at), tensor
            found = call.batch.shared[key][0]
            if found is not None and not (lowest <= found[0] and found[1] <= highest):
                raise SeesPaddingError


def hiding_values(call: BlockCall) -> dict[int, Bounds]:
    """For each argument that could tell the block where the padding is, the range of values that marks padding."""
    hiding = {}
    for at, tensor in enumerate(call.tensors):
        lowest, highest = bounds_at_padding(call, at) or (0.0, np.inf)
        if not call.roles[at].axes and highest <= 0:
            hiding[at] = -np.inf, 0.0
        elif tensor.is_floating_point() and highest <= HIDING_BIAS:
            hiding[at] = -np.inf, HIDING_BIAS
        elif lowest == highest:
            hiding[at] = lowest, highest
    return hiding


def bounds_at_padding(call: BlockCall, at: int) -> Bounds | None:
    """The least and greatest value of a mask or of ids at the padding, or of stated lengths less the real ones."""
    tensor, role, batch = call.tensors[at].detach(), call.roles[at], call.batch
    if not role.is_mask and (tensor.is_floating_point() or tensor.is_complex()):
        return None
    with aside(batch.device):
        if not role.axes:
            if role.row_dim is None or tensor.shape != (batch.rows,):
                return None
            values = tensor.to(batch.device) - sent(call.tokens.lengths, np.int64, batch.device)
        else:
            dims, axes = zip(*role.axes, strict=True)
            own = tensor.movedim(dims, tuple(range(-len(dims), 0)))
            own = own.reshape(1 if role.row_dim is None else batch.rows, -1, *own.shape[-len(dims) :])
            where = batch[axes[-1]].padding[:, None]
            where = where[:, :, None] & ~batch[axes[0]].padding[:, None, :, None] if len(dims) > 1 else where
            if not batch[axes[-1]].real < batch[axes[-1]].is_real.size:
                return None
            own = own.float()
            values = torch.stack([own.where(where, torch.inf).amin(), own.where(where, -torch.inf).amax()])
        lowest, highest = torch.stack(values.aminmax()).tolist()
    return lowest, highest


def _parts_of(call: BlockCall, at: int, groups: _Groups) -> list[Tensor]:
    """For each group. What an earlier block has left in the same groups is handed on as it is."""
    tensor = call.tensors[at]
    if type(tensor) is Deferred and (own := tensor.contents.parts) is not None and not tensor.contents.is_computed:
        if own.groups is groups:
            return own.parts
        tensor.whole("a block that takes other tokens")
    padded = call.padded(at)
    return [group.trimmed(call, at, padded) for group in groups.all]
