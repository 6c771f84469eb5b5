"""Finds the best way to run a block on real tokens that the block check clears: one packed row, or groups of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import ambient, tree
from lit_efficient.core.ambient import Shapes
from lit_efficient.core.aside import sent
from lit_efficient.core.attention.call import Call
from lit_efficient.core.check import Verdict, check_block
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.interception import Arguments, checkpoints_itself, own_forward
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.core.structure import OperatorWatch, require_independent, with_nan
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.packing.arguments import BlockCall
from lit_efficient.techniques.packing.for_graphs import AttentionForm, Sizes
from lit_efficient.techniques.packing.packed_row import PackedRow
from lit_efficient.techniques.packing.row_groups import RowGroups, hiding_values

WithCaches = Callable[[Arguments], Arguments]

_FEW_TOKENS, _FEWEST_EQUAL_TOKENS, _MOST_EQUAL_TOKENS, _OTHER_TOKENS = 7, 67, 1024, 3


@dataclass(frozen=True)
class Cleared:
    """The result of a check that has passed: the ``way`` in which the block may run on real tokens."""

    way: PackedRow | RowGroups
    draws: bool
    """Whether the block draws random numbers."""
    error: float
    why_not_one_row: str | None = None
    could_be_captured: bool = False
    """Whether the block can be traced as one graph, so that filler tokens can make its shapes repeat."""


def find_way(block: nn.Module, call: BlockCall, with_caches: WithCaches, sizes: Sizes) -> Cleared | str:
    """Return the best way, or why there is none. ``with_caches`` puts the key-value caches back in a call."""
    order = np.argsort(sum(call.batch[axis].lengths for axis in call.axes), kind="stable").tolist()
    takes_parts = any(type(each) is Deferred and each.contents.parts is not None for each in call.tensors)
    # The sample has the longest row, which reveals a sliding window, after other rows, which reveals positions that are
    # counted across rows. If memory runs out, it is tried with fewer.
    for places in ((0, len(order) // 2, -1), (0, len(order) // 2), (0,)):
        try:
            with private.without_saved_tensor_hooks():  # the recomputation of a slice takes no sample
                sample = call.sample(list(dict.fromkeys(order[at] for at in places)))
            return _Search(block, sample, with_caches, sizes).best(takes_parts=takes_parts)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    return "there is no room to check it"


class _Search:
    """Checks one block on a few rows: first as one packed row, and if that fails in groups of rows."""

    def __init__(self, block: nn.Module, sample: BlockCall, with_caches: WithCaches, sizes: Sizes) -> None:
        self._block, self._sample, self._with_caches, self._forward = block, sample, with_caches, own_forward(block)
        self._row = PackedRow(tuple(filter(checkpoints_itself, private.layers_of(block))), sizes)
        self._groups = RowGroups(hiding_values(sample))
        self._draws = self._has_form = False

    def best(self, *, takes_parts: bool) -> Cleared | str:
        """With ``takes_parts`` the block gets a bias in ``PairParts``. One packed row would need it whole."""
        as_row = Verdict("it would need a bias in full")
        as_row = as_row if takes_parts else self._check(lambda: self._row, self._tokens_stay_apart)
        if as_row.obstacle is not None and self._row.form is not None:
            self._row, self._has_form = replace(self._row, form=None), False
            as_row = self._check(lambda: self._row, None)
        if as_row.obstacle is None:
            return Cleared(self._row, self._draws, as_row.error, None, self._has_form)
        in_groups = self._check(lambda: self._groups, self._rows_stay_apart)
        return in_groups.obstacle or Cleared(self._groups, self._draws, in_groups.error, as_row.obstacle)

    def _check(self, way: Callable[[], PackedRow | RowGroups], structure: Any) -> Verdict:
        def changed(arguments: Arguments) -> list[Tensor]:
            parts = way().run(self._forward, call := self._on(arguments)).parts.values()
            return [each if isinstance(each, Tensor) else self._real(call, each.joined()) for each in parts]

        return check_block(self._block, self._sample.arguments, self._plain, changed, structure=structure or _nothing)

    def _on(self, arguments: Arguments) -> BlockCall:
        """With a batch of its own, since what one run has worked out belongs to that run's tensors."""
        return replace(self._sample.on(arguments), batch=self._sample.batch.of_rows(range(self._sample.batch.rows)))

    def _made(self, call: BlockCall, arguments: Arguments) -> dict[tree.Path, Tensor]:
        """The tensors that the block returns, apart from the other arguments that it hands on."""
        given = {id(each) for at, each in enumerate(tree.found_in(arguments)) if at != call.hidden}
        args, kwargs = self._with_caches(arguments)
        leaves = tree.leaves(self._forward(*args, **kwargs)).items()
        return {path: each for path, each in leaves if isinstance(each, Tensor) and id(each) not in given}

    def _plain(self, arguments: Arguments) -> list[Tensor]:
        made = self._made(call := self._on(arguments), arguments)
        widths = [width for width, _ in call.axes]
        pairs = {path: (widths.index(each.shape[-1]), len(each) > 1) for path, each in made.items() if each.ndim == 4}
        self._groups = replace(self._groups, pairs=pairs)
        return [self._real(call, each) for each in made.values()]

    def _real(self, call: BlockCall, output: Tensor) -> Tensor:
        tokens = call.tokens
        if output.ndim == 3:
            return tokens.pack(call.rows_first(output))
        keys = next(call.batch[axis] for axis in call.axes if axis[0] == output.shape[-1])
        return output.expand(tokens.rows, -1, -1, -1).where(
            ~(tokens.padding[:, None, :, None] | keys.padding[:, None, None]), 0
        )

    def _tokens_stay_apart(self, arguments: Arguments, watch: OperatorWatch) -> None:
        call, tokens = self._on(arguments), self._sample.tokens

        def run(chosen: Sequence[int], has_nan: bool) -> list[Tensor]:
            axes = {axis: call.batch[axis].chosen([0] * _OTHER_TOKENS) for axis in call.axes}
            axes[call.axes[0]] = tokens.chosen(np.array(chosen) % tokens.count)
            stub = _TokenAlone(len(chosen))
            forward = partial(_with_nan_in_first_token, self._forward, call) if has_nan else self._forward
            outputs = list(self._row.run_on(forward, call, axes, stub).parts.values())
            self._draws |= watch.sizes["drawn"] > 0 or any(each.dropout for each in stub.calls)
            if has_nan:
                self._row = self._for_graphs(call, stub.calls)
            return outputs

        try:
            many = min(max(_FEWEST_EQUAL_TOKENS, tokens.width), _MOST_EQUAL_TOKENS)
            require_independent(run, watch, "token", _FEW_TOKENS, many)
        except BaseException:
            self._row = replace(self._row, form=None)
            raise

    def _for_graphs(self, call: BlockCall, attentions: list[Call]) -> PackedRow:
        """The row with an attention that can be traced, if a compiler is on.

        A block that draws on a GPU gets it in eager steps too, so that switching the compiler on changes no draw.
        """
        form, is_cuda = AttentionForm.of(call, attentions), call.batch.device.type == "cuda"
        self._has_form = form is not None
        shapes = ambient.graphs[-1].shapes if ambient.graphs else Shapes.FREE
        if self._draws and self._row.sizes.are_rounded_for_draws:
            return replace(self._row, form=form, shapes=Shapes.RECORDED)
        is_wanted = ambient.graphs or (is_cuda and any(each.dropout for each in attentions))
        return replace(self._row, form=form, shapes=shapes) if is_wanted else self._row

    def _rows_stay_apart(self, arguments: Arguments, watch: OperatorWatch) -> None:
        call, tokens = self._on(arguments), self._sample.tokens

        def run(chosen: Sequence[int], has_nan: bool) -> list[Tensor]:
            rows = sent(np.array(chosen) % tokens.rows, np.int64, tokens.device)
            given = [call.of_rows(at, each, rows) for at, each in enumerate(call.tensors)]
            if has_nan:
                given[call.hidden] = with_nan(given[call.hidden], call.roles[call.hidden].row_dim or 0)
            made = self._made(call, call.given(given)).values()
            self._draws |= watch.sizes["drawn"] > 0
            return [call.rows_first(each) for each in made if each.ndim == 3]

        require_independent(run, watch, "row", 3, 3)
        given = list(call.tensors)
        given[call.hidden] = given[call.hidden].masked_fill(call.rows_first(tokens.padding[:, :, None]), torch.nan)
        with _ProductsDropNan():
            made = self._made(call, call.given(given)).values()
        if any(self._real(call, each).isnan().any() for each in made if each.ndim == 3):
            raise UnsuitableError("padding reaches the real tokens")


def _nothing(arguments: Arguments, watch: OperatorWatch) -> None:
    """The structure has been read already."""


def _with_nan_in_first_token(forward: Any, call: BlockCall, /, *args: Any, **kwargs: Any) -> Any:
    given = tree.found_in((args, kwargs))
    given[call.hidden] = with_nan(given[call.hidden], 1 - (call.roles[call.hidden].row_dim or 0))
    args, kwargs = call.given(given)
    return forward(*args, **kwargs)


class _TokenAlone:
    """Stands in for attention, and gives each token a result of its own query, key and value."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.calls: list[Call] = []

    def attend(self, call: Call) -> Tensor:
        self.calls.append(call)
        key, value = (each if each.shape[2] == self._count else each.mean(2, keepdim=True) for each in call[1:3])
        value = value.repeat_interleave(call.query.shape[1] // value.shape[1], 1)
        return value + call.query.mean(-1, keepdim=True) + key.mean((1, 3), keepdim=True)


class _ProductsDropNan(private.PassiveMode):
    """Zeroes NaNs before attention's products, where 0 × NaN would survive a mask. The values then test the mask."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not private.is_higher_order(func) and any(part in func.name() for part in ("bmm", "attention")):
            args = tree.mapped(lambda each: each.where(each == each, 0), args)
        return func(*args, **(kwargs or {}))
