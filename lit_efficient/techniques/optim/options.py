"""Checks ``LeanOptimizer``'s ``options``."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lit_efficient.core.errors import SettingsError, one_of
from lit_efficient.techniques.optim.recipes import RECIPES

_POSITIVE = ("a number above 0", lambda number: number > 0)
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "lr": _POSITIVE,
    "eps": _POSITIVE,
    "clip_threshold": _POSITIVE,
    "weight_decay": ("a number of at least 0", lambda number: number >= 0),
    "min_8bit_size": ("a number of at least 0", lambda number: number >= 0),
    "decay_rate": ("a number below 0", lambda number: number < 0),
    "betas": ("two numbers from 0 to below 1", lambda number: 0 <= number < 1),
}


def checked_options(name: str, given: object) -> dict[str, Any]:
    """Check the options and return them as numbers, since YAML may give a string, as it does for ``1e-4``."""
    if given is None or given == {}:
        return {}
    if not isinstance(given, Mapping):
        raise SettingsError(f"LeanOptimizer's `options` must be a mapping, such as {{lr: 0.0001}}, not {given!r}.")
    if name not in RECIPES:
        raise SettingsError(
            f"LeanOptimizer's {name!r} keeps your optimizer's settings, and takes no `options`. Remove them, or choose "
            "another `name`."
        )
    known = (*RECIPES[name].settings, *RECIPES[name].other_options)
    keys = [one_of(f"An option of LeanOptimizer's {name!r}", key, known) for key in given]
    return {key: _checked(key, value) for key, value in zip(keys, given.values(), strict=True)}


def _checked(key: str, given: Any) -> float | tuple[float, ...]:
    wanted, is_allowed = _RANGES[key]
    is_pair = isinstance(given, Sequence) and not isinstance(given, str) and len(given) == 2
    numbers = tuple(map(_as_number, given if is_pair else [given]))
    if is_pair != (key == "betas") or not all(math.isfinite(each) and is_allowed(each) for each in numbers):
        raise SettingsError(f"LeanOptimizer's option `{key}` must be {wanted}, not {given!r}.")
    return numbers if is_pair else numbers[0]


def _as_number(given: Any) -> float:
    try:
        return math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError):
        return math.nan
