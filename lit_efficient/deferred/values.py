"""What a deferred tensor and all its views share, as plain tensors share a storage.

It starts as rows for the real tokens, and a recipe for the padding. A view that shows no padding makes it lay those
rows out in memory. Any use that no rule knows makes it fill in the rest. What is still alive at the end of a step, or
when an optimizer steps, is filled in then, since the weights are about to change.
"""

import weakref
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.compat import private
from lit_efficient.core import ambient
from lit_efficient.core.aside import sent
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.deferred.index import Index
from lit_efficient.deferred.recipe import Call, Held, Recipe, View, memory_order, refusal
from lit_efficient.deferred.terms import Rows, Term, require_current

_alive: list[weakref.ref["Values"]] = []


class Values:
    """The contents of a deferred tensor: ``rows``, the ``index`` of their tokens, and a ``recipe`` for the whole.

    Each token has ``width`` features, innermost in memory. ``rows`` is ``None`` for a bias for each pair of tokens.
    """

    def __init__(self, rows: Rows | None, index: Index | None, recipe: Recipe, device: torch.device) -> None:
        self.device, self._pack_hook = device, private.top_pack_hook()
        self.buffer: Tensor | None = None
        """The whole tensor's memory as (tokens, width), once it exists. Its padding is 0 until ``is_computed``."""
        self.is_computed = False
        self.parts: Any = None
        """For a tensor without rows, the pieces that packing has kept of it for the next block (``PairParts``)."""
        self.writes = -1
        self.was_passed_by = False
        """Whether a gradient may reach the recipe without passing the whole tensor."""
        self._is_watched = [False]
        self.assign(rows, index, recipe)
        _alive.append(weakref.ref(self))

    def assign(self, rows: Rows | None, index: Index | None, recipe: Recipe) -> None:
        """Take other contents, as an operation in place does."""
        self.rows, self.index, self.recipe, self.like = rows, index, recipe, recipe.like
        self.width = 1 if rows is None else rows.shape[1] if isinstance(rows, Tensor) else rows.width
        self.writes += 1
        self.was_used = False
        """Whether a gradient may reach the rows without passing the whole tensor."""
        self._in_memory: Index | None = None

    def overwrite(self, buffer: Tensor) -> None:
        """Take a whole tensor's memory as the contents."""
        self.buffer, self.is_computed, self.was_used = buffer, True, False
        self.writes += 1

    @property
    def version(self) -> tuple[int, int]:
        return self.writes, 0 if self.buffer is None else private.version(self.buffer)

    @property
    def may_stay_deferred(self) -> bool:
        """Whether rules may act on it. Not in a checkpoint that is newer than it, whose rerun finds it computed."""
        hook = private.top_pack_hook()
        return self.rows is not None and (hook is None or hook is self._pack_hook)

    @property
    def in_memory(self) -> Index:
        """The row of each token, in the order of memory."""
        if self._in_memory is None:
            assert self.index is not None
            self._in_memory = Index(self.index.rows.transpose(memory_order(self.like)).ravel(), self.device)
        return self._in_memory

    def current_rows(self) -> Rows:
        assert self.rows is not None
        self.was_used |= torch.is_grad_enabled()
        return self.rows if self.buffer is None else self.rows_of(self.buffer)  # a view may have written there

    def current_recipe(self) -> Recipe:
        if self.buffer is None:
            return self.recipe
        rows, tokens = self.rows_of(self.buffer), self.in_memory
        operands = View(self.recipe, self.like), Held(rows), self.like, tokens
        recipe = Recipe(Call(_with_rows, (operands, {}), self.device), self.like)
        return recipe.connect() if rows.requires_grad else recipe

    def rows_of(self, whole: Tensor) -> Tensor:
        """Pick the real tokens' rows out of a (tokens, width) tensor that includes the padding."""
        tokens = self.in_memory
        return whole.index_select(0, sent(tokens.known[tokens.rows[tokens.known].argsort()], np.int64, self.device))

    def laid_out(self, rows: Tensor) -> Tensor:
        """Spread ``rows`` out to (tokens, width) in the order of memory, with zeros for the padding."""
        return _placed(rows, rows.new_zeros(()).expand(self.in_memory.rows.size, self.width), self.in_memory)

    def as_tensor(self, buffer: Tensor, like: Tensor) -> Tensor:
        return buffer.as_strided(like.shape, like.stride(), buffer.storage_offset() + like.storage_offset())

    def as_buffer(self, tensor: Tensor) -> Tensor:
        return tensor.permute(memory_order(self.like)).contiguous().view(-1, self.width)

    def expose(self) -> Tensor:
        """Return the tensor's memory with the real tokens in place, without computing the padding."""
        if self.buffer is None:
            assert isinstance(self.rows, Tensor)
            with self.recipe.modes.entered():
                self.buffer = self.laid_out(self.rows)
        return self.buffer

    def compute(self, use: str) -> Tensor:
        """Compute what is missing, and return the whole tensor's memory. ``use`` names the operation that needs it."""
        if not self.is_computed:
            if ambient.checks:
                raise UnsuitableError("it reads a tensor that is not one of its arguments")
            has_padding = self.index is None or self.index.has_padding
            self.tell_sources(use)
            is_foreign = private.top_pack_hook() is not self._pack_hook
            with private.without_saved_tensor_hooks() if is_foreign else nullcontext(), self.recipe.modes.entered():
                if isinstance(self.rows, Tensor):
                    self._fill_in(self.expose())
                elif self.rows is not None and not has_padding:
                    require_current(self.rows)
                    self.buffer = self.laid_out(self.rows.value())
                else:  # a copy, since other recipes may start from that value
                    self.buffer = self.as_buffer(self.recipe.value()).clone()
            self.is_computed = True
        assert self.buffer is not None
        return self.buffer

    def tell_sources(self, use: str) -> None:
        """Tell the packed blocks that their padding was needed. Without padding, tell the heads instead."""
        has_padding = self.index is None or self.index.has_padding
        heads = self.rows.heads if isinstance(self.rows, Term) else []
        for source in self.recipe.sources if has_padding else [head.note_read for head in heads]:
            source(use)

    def refuse_gradients_of_padding(self) -> None:
        """From now on a hook watches the gradient of the rows alone."""
        self._is_watched[0] = True

    def _fill_in(self, buffer: Tensor) -> None:
        """Write only the padding into ``buffer``, so that what autograd has saved of the real tokens stays valid."""
        positions = sent(np.flatnonzero(self.in_memory.rows < 0), np.int64, self.device)
        padding = self.as_buffer(self.recipe.value()).index_select(0, positions)
        if padding.requires_grad:
            padding.register_hook(partial(_refuse_if_watched, self._is_watched))
        with private.keeping_version(buffer):
            buffer.index_copy_(0, positions, padding.to(buffer.dtype))


def _placed(rows: Tensor, whole: Tensor, tokens: Index) -> Tensor:
    if tokens.is_in_order and not tokens.has_padding:
        return rows.contiguous()
    rows = rows if tokens.is_in_order else rows.index_select(0, tokens.rows_on_device)
    return whole.index_copy(0, tokens.known_on_device, rows).contiguous()


def _with_rows(padded: Tensor, rows: Tensor, like: Tensor, tokens: Index) -> Tensor:
    buffer = _placed(rows, padded.permute(memory_order(like)).reshape(-1, rows.shape[1]), tokens)
    return buffer.as_strided(like.shape, like.stride())


def _refuse_if_watched(is_watched: list[bool], gradient: Tensor | None) -> None:
    if is_watched[0] and gradient is not None and gradient.any():
        raise refusal("it watches the gradient of a tensor that it has used already, and then reads its padding")


def are_any_alive() -> bool:
    return any([each() is not None for each in _alive])  # noqa: C419


def compute_all(use: str) -> None:
    """Compute the deferred tensors that are still alive."""
    while _alive:
        if (values := _alive.pop()()) is not None:
            values.compute(use)


def forget_all() -> None:
    _alive.clear()
