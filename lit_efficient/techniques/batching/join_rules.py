"""This module learns how to join each logged or returned value, by trying the ways against an unsplit trial."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lit_efficient.techniques.batching.joining import (
    Chain,
    Extreme,
    Join,
    Mean,
    Part,
    Total,
    distance,
    is_count,
    is_scalar,
)
from lit_efficient.techniques.batching.weighting import BySamples, Weighting

_ROUNDING = 3e-7
_MOST_QUESTIONS = 3
_MISFIT = (TypeError, ValueError, RuntimeError, IndexError)
_BY_REDUCTION: dict[str, Join] = {"sum": Total(), "max": Extreme(largest=True), "min": Extreme(largest=False)}


class JoinRules:
    """This holds the way to join each value that the check has seen, and guesses by type for any other."""

    def __init__(self) -> None:
        self._chosen: dict[Hashable, Join] = {}
        self._refuted: dict[Hashable, set[Join]] = defaultdict(set)
        self.inexact: set[Hashable] = set()
        """Values that no way reproduces, such as a median."""
        self.undecided: set[Hashable] = set()
        """Values that were equal in all micro-batches, and so could not tell the ways apart."""
        self._seen_as: dict[Hashable, float] = {}
        self._asked_about: Counter[Hashable] = Counter()

    @property
    def weightings(self) -> set[Weighting]:
        """The rules, besides the loss's, by which every micro-batch has to be weighed."""
        return {BySamples(), *(join.by for join in self._chosen.values() if isinstance(join, Mean) and join.by)}

    def join(self, key: Hashable, parts: Sequence[Part], reduction: str | None = None) -> Any:
        known = [self._chosen[key]] if key in self._chosen else []
        for join in (*known, *_usual_ways(parts, reduction, is_loss="loss" in str(key).lower())):
            try:
                return join(parts)
            except _MISFIT:
                continue
        return parts[0].value

    def doubt(self, values: Mapping[Any, Sequence[Part]], calls: int) -> str | None:
        """Why the values of that many calls cannot be joined into those of one."""
        for key, parts in values.items():
            is_unjoinable = key in self.inexact or len(parts) != calls or key not in self._chosen
            if is_unjoinable or not _runs(self._chosen[key], parts):
                return f"micro-batches do not give the whole batch's value of {key}"
        return None

    def rows_to_compare(self, values: Mapping[Any, Sequence[Part]]) -> list[tuple[Sequence[int], Sequence[int]]]:
        """Choose pairs of micro-batches to learn from, if real ones differ in a value whose way is still undecided.

        A rare event is in one half of the micro-batch that stands out. That half twice tells a sum from the other
        ways, and the two halves together tell a mean from an extreme.
        """
        for key, parts in values.items():
            if (
                key not in self.undecided
                or self._asked_about[key] >= _MOST_QUESTIONS
                or not all(is_scalar(p.value) for p in parts)
            ):
                continue
            numbers = np.nan_to_num([float(part.value) for part in parts])
            if np.ptp(numbers) > 1e-4 * np.abs(numbers).max():
                self._asked_about[key] += 1
                order = np.argsort(np.abs(numbers - self._seen_as[key]))
                rows, usual = parts[order[-1]].rows, parts[order[0]].rows
                first, second = (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if len(rows) > 1 else (rows, usual[:1])
                return [(first, first), (second, second), (first, second), (first, usual[: len(second)])]
        return []

    def give_up_on_undecided(self) -> None:
        self.inexact |= {key for key in self.undecided if self._asked_about[key] >= _MOST_QUESTIONS}

    def learn(
        self,
        whole: Mapping[Any, Sequence[Part]],
        split: Mapping[Any, Sequence[Part]],
        reductions: Mapping[Any, str | None],
        tolerance: float,
    ) -> None:
        """Learn from the values of some rows run together, and of the same rows in micro-batches."""
        for key, parts in split.items():
            if key in whole:
                self._learn(key, whole[key][0].value, parts, reductions.get(key), tolerance)

    def _learn(self, key: Hashable, whole: Any, parts: Sequence[Part], reduction: str | None, tolerance: float) -> None:
        ways = [join for join in dict.fromkeys(_all_ways(whole, parts, reduction)) if join not in self._refuted[key]]
        errors = {join: _error(join, whole, parts) for join in ways}
        best = min(errors.values(), default=math.inf)
        if best > max(tolerance, 1e-4):
            self.inexact.add(key)
            self.undecided.discard(key)
            if is_scalar(whole) and math.isfinite(best) and is_count(whole):
                self._chosen[key] = min(errors, key=errors.__getitem__)
            return
        matching = [join for join in ways if errors[join] <= max(4 * best, _ROUNDING)]
        self._refuted[key] |= {join for join in ways if errors[join] > max(tolerance, 1e-4)}
        self._chosen[key] = chosen = matching[0]
        is_setting = not isinstance(whole, Tensor) and Total() not in matching  # such as a learning rate
        # One event in the rows fits a sum as well as a maximum.
        rivals = sum(join in matching for join in _BY_REDUCTION.values())
        # Micro-batches that are nearly equal fit a mean almost as well as a root of mean squares.
        is_near_miss = errors[chosen] > max(_ROUNDING / 2, 2 * best) and isinstance(chosen, Mean)
        is_near_miss &= any(getattr(join, "power", 1) != 1 and errors[join] == best for join in matching)
        if (rivals > 1 or is_near_miss) and not is_setting:
            self.undecided.add(key)
            self._seen_as[key] = float(whole) if is_scalar(whole) else 0.0
        else:
            self.undecided.discard(key)


def _usual_ways(parts: Sequence[Part], reduction: str | None, *, is_loss: bool = False) -> Iterator[Join]:
    """Yield the likeliest ways to join the values, going by their type and name alone."""
    value = parts[0].value
    if is_scalar(value):
        if reduction in _BY_REDUCTION:
            yield _BY_REDUCTION[reduction]
        if is_count(value):
            yield Total(unless_constant=not isinstance(value, Tensor))
        if not is_loss and any(isinstance(part.weights[None], float) and part.weights[None] % 1 for part in parts):
            # Class weights apply to the loss, and hardly ever to an accuracy.
            yield Mean(BySamples())
        yield Mean()
    elif isinstance(value, Tensor | np.ndarray | list):
        yield Chain()


def _all_ways(whole: Any, parts: Sequence[Part], reduction: str | None) -> Iterator[Join]:
    yield from _usual_ways(parts, reduction)
    if is_scalar(whole) or isinstance(whole, Tensor):
        yield from (Mean(by) for by in parts[0].weights)
        yield from _BY_REDUCTION.values()
        yield from (Mean(by, power) for power in (0, 2) for by in parts[0].weights)
    yield Join()


def _runs(join: Join, parts: Sequence[Part]) -> bool:
    """Whether ``join`` can be applied to these parts, which is told without the cost of joining them."""
    if isinstance(join, Chain):
        return len({part.value.shape[1:] for part in parts if not isinstance(part.value, list)}) <= 1
    values = [part.value for part in parts]
    if type(join) is Join:
        return all(distance(each, values[0]) == 0 for each in values[1:])
    return len({getattr(each, "shape", ()) for each in values}) == 1


def _error(join: Join, whole: Any, parts: Sequence[Part]) -> float:
    try:
        error = distance(join(parts), whole)
    except _MISFIT:
        return math.inf
    return error if math.isfinite(error) else math.inf
