"""Runs a block that cannot take one packed row on groups of rows of like length, each trimmed to its longest."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core import tree
from lit_efficient.core.attention.aside import aside
from lit_efficient.core.attention.plan import sent
from lit_efficient.core.guard import Guard
from lit_efficient.core.interception import Forward
from lit_efficient.core.padding import Spans
from lit_efficient.techniques.packing.arguments import Argument, BlockCall
from lit_efficient.techniques.packing.attention import SEES_PADDING
from lit_efficient.techniques.packing.tokens import Tokens, UnpackableError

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
    def __init__(self, rows: np.ndarray, tokens: Tokens, guard: Guard) -> None:
        self.rows, self.index = rows, sent(rows, np.int64, tokens.device)
        self.own = self.columns(tokens)
        start, stop = (each[rows] - self.own.start for each in (tokens.spans.start, tokens.spans.stop))
        self.tokens = Tokens(Spans(len(self.own), start, stop), tokens.device, guard)

    def columns(self, axis: Tokens) -> range:
        stop = min(axis.width, max(int(axis.spans.stop[self.rows].max()), _NARROWEST))
        return range(max(0, min(int(axis.spans.start[self.rows].min()), stop - _NARROWEST)), stop)

    def trimmed(self, argument: Argument, rows: int) -> Tensor:
        tensor, row_dim = argument.tensor, argument.row_dim
        for dim, axis in argument.axes.items():
            tensor = tensor.narrow(dim, (columns := self.columns(axis)).start, len(columns))
        if row_dim is None:
            return tensor
        return tensor.unflatten(row_dim, (rows, -1)).index_select(row_dim, self.index).flatten(row_dim, row_dim + 1)


class RowGroups:
    """For the calls of one step that have the same ``axes``."""

    def __init__(self, axes: list[Tokens], slack: float, guard: Guard) -> None:
        self._axes, self._guard, self._tokens = axes, guard, axes[0]
        lengths = np.stack([axis.lengths for axis in axes], axis=1)
        self.groups = [_Group(rows, self._tokens, guard) for rows in group_rows(lengths, slack)]

    @cached_property
    def _orders(self) -> Tensor:
        """The packed tokens by group, and the way back."""
        offsets, lengths = self._tokens.offsets, self._tokens.lengths
        order = np.concatenate([offsets[row] + np.arange(lengths[row]) for each in self.groups for row in each.rows])
        return sent(np.stack([order, order.argsort()]), np.int64, self._tokens.device)

    def run(self, forward: Forward, call: BlockCall, packed: Tensor) -> tuple[Any, dict[tree.Path, Tensor]]:
        """As ``PackedRow.run``."""
        (first, *others), rows = call.arguments, self._tokens.rows
        for argument in call.arguments.values():
            if "mask" in argument.name and argument.row_dim is not None and argument.tensor.ndim - 1 in argument.axes:
                self._watch(argument)
        states = packed.squeeze(0).index_select(0, self._orders[0]).split([group.tokens.count for group in self.groups])
        outputs: list[dict[tree.Path, Any]] = []
        for group, state in zip(self.groups, states, strict=True):
            given = {path: group.trimmed(call.arguments[path], rows) for path in others}
            output = call.run(forward, given | {first: call.rows_first(group.tokens.unpack(state))})
            originals = {id(tensor): call.arguments[path] for path, tensor in given.items()}
            outputs.append({path: originals.get(id(leaf), leaf) for path, leaf in tree.leaves(output).items()})
        restored, to_unpack = {}, {}
        for path, leaf in outputs[0].items():
            parts = [(group, each[path]) for group, each in zip(self.groups, outputs, strict=True)]
            if isinstance(leaf, Argument):
                restored[path] = leaf.tensor
            elif not isinstance(leaf, Tensor):
                continue
            elif all(
                part.ndim == 3 and call.rows_first(part).shape[:2] == group.tokens.is_real.shape
                for group, part in parts
            ):
                joined = torch.cat([group.tokens.pack(call.rows_first(part)) for group, part in parts])
                to_unpack[path] = joined.index_select(0, self._orders[1])[None]
            else:
                restored[path] = self._joined_scores(parts)
        return tree.replace(output, restored), to_unpack

    def _joined_scores(self, parts: list[tuple[_Group, Tensor]]) -> Tensor:
        """A value for each query and key, such as T5's position bias. Zeros stand outside the groups' columns."""
        for keys in self._axes:
            if all(part.shape[2:] == (len(group.own), len(group.columns(keys))) for group, part in parts):
                break
        else:
            raise UnpackableError("it returns a tensor that has no value for each token")
        padded = []
        for group, part in parts:
            own, seen = group.own, group.columns(keys)
            margins = seen.start, keys.width - seen.stop, own.start, self._tokens.width - own.stop
            padded.append(torch.nn.functional.pad(part, margins).expand(len(group.rows), -1, -1, -1))
        return torch.cat(padded).index_select(0, torch.cat([group.index for group in self.groups]).argsort())

    def _watch(self, mask: Argument) -> None:
        """Whichever value hides a key, padding must not have the value of the token farthest from it."""
        keys, tensor = mask.axes[mask.tensor.ndim - 1], mask.tensor.detach()
        if keys is not self._tokens and tensor.ndim > 2 and tensor.shape[-2] not in (1, self._tokens.width):
            return
        with aside(keys.device):
            by_query = tensor.reshape(keys.rows, -1, tensor.shape[-2] if tensor.ndim > 2 else 1, keys.width)[:, 0]
            query, key = (-int(axis.spans.start.any()) for axis in (self._tokens, keys))
            values = by_query[:, query]
            self._guard.watch(((values == values[:, key, None]) & keys.padding).any(), SEES_PADDING)
