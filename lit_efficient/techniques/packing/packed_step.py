"""One step with packing: stands in front of the blocks and the head, and keeps what their calls share."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_efficient.core import ambient, log, private, sites, tree, workspace
from lit_efficient.core.attach import Attachments
from lit_efficient.core.attention.choice import Chooser, preferred
from lit_efficient.core.attention.plan import Side
from lit_efficient.core.blocks import Layers
from lit_efficient.core.devices import is_out_of_memory, traits, without_cudnn_attention
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.guard import Guard
from lit_efficient.core.interception import Forward, intercept, is_cache
from lit_efficient.core.order import Stage
from lit_efficient.core.padding import Spans, spans_at
from lit_efficient.techniques.packing import caches
from lit_efficient.techniques.packing.arguments import BlockCall, read_call
from lit_efficient.techniques.packing.attention import PackedAttention
from lit_efficient.techniques.packing.for_graphs import FewSizes, Habit, Sequences
from lit_efficient.techniques.packing.mask_rules import MaskRules
from lit_efficient.techniques.packing.packed_row import PackedRow, packed
from lit_efficient.techniques.packing.row_groups import RowGroups
from lit_efficient.techniques.packing.tokens import Tokens, UnpackableError
from lit_efficient.trials.trial import CommunicatesError

Key = tuple[str, Hashable]
"""A block's name, and the form of its arguments."""


class Way(Enum):
    PACKED = "one packed row"
    GROUPS = "trimmed groups of rows"
    PADDED = "padded"


class Stack:
    """The blocks of a module, and the linear layers outside them."""

    def __init__(self, module: nn.Module, blocks: Layers, device: torch.device, *, has_limit: bool) -> None:
        self.rules, self.sizes = MaskRules(), FewSizes(has_limit=has_limit)
        self.blocks, self.device, self.chooser = blocks, device, Chooser("auto", device)
        self._rows: dict[str, PackedRow] = {}
        inside = {layer for block in blocks.values() for layer in block.modules()}
        self.heads = [layer for layer in module.modules() if isinstance(layer, nn.Linear) and layer not in inside]

    def packed_row(self, name: str) -> PackedRow:
        if name not in self._rows:
            self._rows[name] = PackedRow(self.blocks[name])
        return self._rows[name]

    def watched(self) -> list[str]:
        """The blocks up to the last with a hook of the user's, which would else see other values at the padding."""
        names = list(self.blocks)
        for index in reversed(range(len(names))):
            if sites.are_users(private.call_hooks(private.layers_of(self.blocks[names[index]]))):
                return names[: index + 1]
        return []


@dataclass
class Outcomes:
    """What the blocks did in one or more steps."""

    ways: dict[Key, Way] = field(default_factory=dict)
    failures: dict[Key, str] = field(default_factory=dict)
    attending: set[Key] = field(default_factory=set)
    habits: dict[Key, Habit | None] = field(default_factory=dict)
    traceable: set[Key] = field(default_factory=set)
    """Those whose attention has gone by their habit."""
    meets_compiler: bool = False
    unknown: set[Key] = field(default_factory=set)
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why, by block."""
    positions: int = 0
    padded_positions: int = 0


class PackedStep:
    """A call that ``ways`` does not know stays padded, unless there is a ``default``, as during a check."""

    def __init__(
        self,
        stack: Stack,
        spans: list[Spans],
        ways: Mapping[Key, Way],
        habits: Mapping[Key, Habit | None],
        default: Way | None,
        outcomes: Outcomes,
        guard: Guard,
    ) -> None:
        self._stack, self._spans, self._ways, self._default, self._outcomes = stack, spans, ways, default, outcomes
        self.guard, self._rows = guard, len(spans[0].start)
        self._attention = PackedAttention(preferred[-1] if preferred else stack.chooser, stack.rules, self.guard)
        self._habits, self._graphs = habits, list[ambient.Graphs]()
        self._filled: dict[Tokens, tuple[Tokens, Side]] = {}
        self._shared: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._tokens: dict[tuple[int, bool], Tokens | None] = {}
        self._groups: dict[tuple[Tokens, ...], RowGroups] = {}
        self._withheld: list[Any] = []
        self._width: int | None = None
        """Of the last block that was packed."""
        self._slice: tuple[range, PackedStep] | None = None
        self._handed_on: tuple[weakref.ref[Tensor], Tensor, Tokens, tuple[int, int]] | None = None

    def attach(self, attachments: Attachments) -> None:
        self._attachments, watched = attachments, self._stack.watched()
        attachments.callback(vars(self).update, _handed_on=None, _slice=None, _shared={})
        attachments.enter_context(without_cudnn_attention())
        attachments.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # it would pass the blocks' attention by
        for name, block in self._stack.blocks.items():
            intercept(
                attachments, block, Stage.PACKING, partial(self._route, PackedStep._call_block, name, name in watched)
            )
        for head in self._stack.heads:
            intercept(attachments, head, Stage.PACKING, partial(self._route, PackedStep._call_head))

    def _route(self, handler: Callable[..., Any], *call: Any) -> Any:
        """A slice of the batch is packed as a step of its own."""
        forward, args, kwargs = call[-3:]
        if torch.compiler.is_compiling() or private.inside_function_transform() or not ambient.can_be_undone[-1]:
            return forward(*args, **kwargs)
        if not ambient.slices:
            return handler(self, *call)
        rows, total = ambient.slices[-1] or (range(0), 0)
        if total != self._rows:
            return forward(*args, **kwargs)
        if self._slice is None or self._slice[0] is not rows:
            spans = [axis.of_rows(rows) for axis in self._spans]
            self._slice = (
                rows,
                PackedStep(self._stack, spans, self._ways, self._habits, self._default, self._outcomes, self.guard),
            )
            self._slice[1]._attachments = self._attachments
        output = handler(self._slice[1], *call)
        self._width = self._slice[1]._width or self._width
        return output

    def _tokens_at(self, width: int, *, whole: bool = False) -> Tokens | None:
        if (width, whole) not in self._tokens:
            full = Spans(width, np.zeros(self._rows, dtype=int), np.full(self._rows, width))
            spans = full if whole else spans_at(width, self._spans)
            self._tokens[width, whole] = None if spans is None else Tokens(spans, self._stack.device, self.guard)
        return self._tokens[width, whole]

    def _call_block(self, name: str, is_watched: bool, forward: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
        block, whole = self._stack.blocks[name], partial(self._tokens_at, whole=True)
        call = read_call(block, args, kwargs, self._rows, self._tokens_at, whole)
        if call is not None and (call := self._without_caches(call)) is not None:
            args, kwargs, key = call.args, call.kwargs, (name, call.form)
            way = self._way(key, call, is_watched)
            if way is not Way.PADDED:
                try:
                    return self._run(key, way, forward, call)
                except (SettingsError, CommunicatesError):
                    raise
                except Exception as error:
                    if is_out_of_memory(error) or private.in_backward():
                        raise
                    reason = str(error) if isinstance(error, UnpackableError) else f"it fails ({log.summary(error)})"
                self._outcomes.failures[key] = reason
                self.guard.trip(f"{name} cannot run as {way.value}: {reason}")
            self._count(call, call.tokens.is_real.size)
        return forward(*args, **kwargs)

    def _way(self, key: Key, call: BlockCall, is_watched: bool) -> Way:
        way, collected = self._ways.get(key, self._default), private.outputs_being_collected() - {"hidden_states"}
        if is_watched or collected:
            reason = "a hook watches it or a later block" if is_watched else f"its {min(collected)} are collected"
            self._outcomes.passed_over[key[0]] = reason
            return Way.PADDED
        if way is None:
            self._outcomes.unknown.add(key)
        # Attention tells its axes apart by their numbers of tokens.
        is_ambiguous = way is Way.PACKED and len({axis.count for axis in call.axes}) < len(call.axes)
        return Way.PADDED if way is None or is_ambiguous else way

    def _without_caches(self, call: BlockCall) -> BlockCall | None:
        """``None`` if a cache holds earlier tokens."""
        given: dict[tree.Path, Any] = {(0, at): each for at, each in enumerate(call.args)}
        given |= {(1, name): each for name, each in call.kwargs.items()}
        found = {path: each for path, each in given.items() if is_cache(each)}
        for cache in found.values():
            if not any(cache is each for each in self._withheld):
                if not caches.is_empty(cache):
                    return None
                self._withheld.append(cache)
                caches.withhold(cache, self.guard, self._attachments)
        args, kwargs = (
            tree.replace((call.args, call.kwargs), dict.fromkeys(found)) if found else (call.args, call.kwargs)
        )
        return BlockCall(args, kwargs, call.arguments)

    def _run(self, key: Key, way: Way, forward: Forward, call: BlockCall) -> Any:
        axes, listener, outcomes = call.axes, workspace.current().listener, self._outcomes
        if way is Way.GROUPS and tuple(axes) not in self._groups:
            self._groups[tuple(axes)] = RowGroups(axes, traits(call.tokens.device).group_slack, self.guard)
        groups = [group.tokens for group in self._groups[tuple(axes)].groups] if way is Way.GROUPS else []
        tokens, sequences = (call.tokens, None) if groups else self._for_graph(key, call)
        if listener is not None:
            totals = [axis.count for axis in (tokens, *axes, *groups)] + [each.is_real.size for each in groups]
            listener.expect_packed(totals, np.concatenate([axis.lengths for axis in axes]).tolist())
        hidden, is_checked = self._packed(call, tokens), self._default is None
        forms = self._attention.forms = None if is_checked else []
        if groups:
            output, to_unpack = self._groups[tuple(axes)].run(forward, call, hidden)
        else:
            given = self._arguments(call, hidden, tokens, hides_masks=sequences is not None)
            attention = sequences or (self._attention, axes)
            output, to_unpack = self._stack.packed_row(key[0]).run(
                forward, call, given, attention, is_checked=is_checked
            )
        self._width, outcomes.ways[key] = tokens.width, way
        if forms:
            outcomes.attending.add(key)
            outcomes.habits[key] = Habit.of(call, forms)
        self._count(call, sum(each.is_real.size for each in groups) or tokens.count)
        padded = {path: call.rows_first(tokens.unpack(each.squeeze(0))) for path, each in to_unpack.items()}
        for path in list(padded)[:1]:
            versions = private.version(padded[path]), private.version(to_unpack[path])
            self._handed_on = weakref.ref(padded[path]), to_unpack[path], tokens, versions
        return tree.replace(output, padded)

    def _for_graph(self, key: Key, call: BlockCall) -> tuple[Tokens, Sequences | None]:
        """The tokens with any fillers, and the attention that a compiled block can trace."""
        tokens, habit, sizes = call.tokens, self._habits.get(key), self._stack.sizes
        # Kept, since the model's own checkpointing comes here again in backward, and expects the same work.
        self._graphs = self._graphs or list(ambient.graphs)
        self._outcomes.meets_compiler |= bool(self._graphs)
        if habit is None or not self._graphs:
            return tokens, None
        with private.unseen_by_modes():
            found = self._attention.kernel_for_graph(habit.attention_in(call), tokens)
        if found is None:
            return tokens, None
        if tokens not in self._filled:
            size_for = sizes.for_trial if private.compiler_is_off() else sizes.for_step
            filled = tokens.filled(size_for(tokens.count)) if self._graphs[-1].have_fixed_shapes else tokens
            self._filled[tokens] = filled, sizes.side(filled)
        self._outcomes.traceable.add(key)
        filled, side = self._filled[tokens]
        return filled, Sequences(found[0], side, found[1])

    def _arguments(
        self, call: BlockCall, hidden: Tensor, tokens: Tokens, *, hides_masks: bool
    ) -> dict[tree.Path, Tensor]:
        """Those that the block gets in another form. Tables that all blocks share are packed once."""
        (first, _), *others = call.arguments.items()
        given = {first: call.rows_first(hidden)}
        for path, each in others:
            tensor = each.tensor
            if hides_masks if each.is_mask else each.axes:
                axis = None if each.is_mask else next(iter(each.axes.values()))
                axis = tokens if axis is call.tokens else axis
                name = id(tensor), private.version(tensor), axis
                if name in self._shared and private.version(self._shared[name][1]) == 0:
                    given[path] = self._shared[name][1]
                    continue
                given[path] = tensor.new_zeros((1,) * tensor.ndim) if axis is None else packed(each, axis)
                if not (tensor.requires_grad or tensor.is_inference() or _is_exposed()):
                    self._shared[name] = tensor, given[path]
        return given

    def _packed(self, call: BlockCall, tokens: Tokens) -> Tensor:
        """The last block's own result, if nothing has touched its padded copy. Backward then passes that copy by."""
        hidden, handed_on, self._handed_on = call.hidden.tensor, self._handed_on, None
        if handed_on is not None and not (_is_exposed() or private.gradient_is_watched(hidden)):
            padded, row, earlier, versions = handed_on
            is_untouched = padded() is hidden and versions == (private.version(hidden), private.version(row))
            if is_untouched and earlier is tokens and not hidden.is_inference():
                return row
        return tokens.pack(call.rows_first(hidden))[None]

    def _count(self, call: BlockCall, positions: int) -> None:
        self._outcomes.positions += positions
        self._outcomes.padded_positions += call.tokens.is_real.size

    def _call_head(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """After the blocks, a linear layer skips the padding too."""
        if self._width is None or len(args) != 1 or type(args[0]) is not Tensor:
            return forward(*args, **kwargs)
        (given,), rows, width = args, self._rows, self._width
        is_flat = given.ndim == 2 and len(given) in (rows * width, rows * (width - 1))
        padded = given.unflatten(0, (rows, -1)) if is_flat else given
        is_batch = padded.ndim == 3 and len(padded) == rows and padded.shape[1] in (width, width - 1)
        tokens = self._tokens_at(padded.shape[1]) if is_batch else None
        if tokens is None or not tokens.has_padding:
            return forward(*args, **kwargs)
        output = tokens.unpack(forward(tokens.pack(padded)))
        return output.flatten(0, 1) if is_flat else output


def _is_exposed() -> bool:
    """Whoever checkpoints a block expects the same operations again, and hidden states may get hooks later."""
    return private.saved_tensors_are_hooked() or private.in_backward() or bool(private.outputs_being_collected())
