"""Learns how a model's masks follow from the rows' lengths, so that later steps need not wait to read them."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core.attention.call import Window
from lit_efficient.core.attention.masks import HIDING_BIAS
from lit_efficient.core.attention.plan import sent, window_of
from lit_efficient.techniques.packing.tokens import Tokens

_MOST_MISSES = 3


class KeysSeen(NamedTuple):
    """By each real query, in columns of the padded keys."""

    first: np.ndarray
    last: np.ndarray
    number: np.ndarray

    def differs_from(self, mask: Tensor) -> Tensor:
        """A flag on the device. ``mask`` is (queries, heads, keys)."""
        first, last = sent(np.stack([self.first, self.last]), np.int64, mask.device)[:, :, None, None]
        columns = torch.arange(mask.shape[-1], device=mask.device)
        sees = (columns >= first) & (columns <= last)
        is_right = torch.where(sees, mask == 0, mask <= HIDING_BIAS) if mask.is_floating_point() else sees == mask
        return ~is_right.all()


class MaskRule(NamedTuple):
    """A query sees the keys of its row through a window. Beside padding, a row may have a column that none sees."""

    window: Window
    hides_first: bool = False
    hides_last: bool = False

    def keys_seen(self, queries: Tokens, keys: Tokens) -> KeysSeen:
        (before, after), (first, stop) = self.window, self.ends(queries, keys)
        first = first if before is None else np.maximum(first, queries.column_of - before)
        stop = stop if after is None else np.minimum(stop, queries.column_of + after + 1)
        return KeysSeen(first, stop - 1, np.maximum(stop - first, 0))

    def ends(self, queries: Tokens, keys: Tokens) -> tuple[np.ndarray, np.ndarray]:
        start, stop = keys.spans.start[queries.row_of], keys.spans.stop[queries.row_of]
        leads = keys.spans.leads[queries.row_of] if self.hides_first and keys.spans.leads is not None else 0
        return start + leads, stop - (self.hides_last & (stop < keys.width))

    def gives(self, seen: KeysSeen, queries: Tokens, keys: Tokens) -> bool:
        own = self.keys_seen(queries, keys)
        is_same = (own.number == seen.number) & (
            (own.number == 0) | ((own.first == seen.first) & (own.last == seen.last))
        )
        return bool(is_same.all())


class MaskRules:
    """By a mask's role in the step."""

    def __init__(self) -> None:
        self._rules: dict[Hashable, MaskRule] = {}
        self._misses: Counter[Hashable] = Counter()

    def trusted(self, role: Hashable) -> MaskRule | None:
        return self._rules.get(role) if self._misses[role] < _MOST_MISSES else None

    def retract(self, role: Hashable) -> None:
        self._rules.pop(role, None)
        self._misses[role] += 1

    def learn(self, role: Hashable, seen: KeysSeen, queries: Tokens, keys: Tokens) -> MaskRule | None:
        """The earlier rule goes first: rows shorter than a window do not show it."""
        rules = (self._rules.pop(role, None), *_candidates(seen, queries, keys))
        rule = next((each for each in rules if each and each.gives(seen, queries, keys)), None)
        self._rules |= {role: rule} if rule else {}
        return rule


def _candidates(seen: KeysSeen, queries: Tokens, keys: Tokens) -> Iterator[MaskRule]:
    for hides in product((False, True), repeat=2) if seen.number.any() else ():
        sides = queries.column_of, seen.first, seen.last + 1, *MaskRule(Window(), *hides).ends(queries, keys)
        if (window := window_of(*(each[seen.number > 0] for each in sides))) is not None:
            yield MaskRule(window, *hides)
