"""Errors, warnings, and the checks of constructor arguments that raise them."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, Literal

from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities import exceptions


class NoEffectWarning(UserWarning):
    """A technique that was asked for could do nothing on this model or data."""


class SettingsError(MisconfigurationException, exceptions.MisconfigurationException, ValueError):
    """A setting cannot work. The message names the cause and the fix, so the command shows no traceback."""


class MemoryLimitError(MisconfigurationException, exceptions.MisconfigurationException, RuntimeError):
    """The run does not fit in memory. The message gives the need, the limit, and what would close the gap."""


class DeferredError(RuntimeError):
    """A step has used a deferred tensor in one of the few ways that cannot be served. The message names the fix."""


def suggestion(given: str, known: Collection[str]) -> str:
    """Return `` Did you mean 'x'?`` for the nearest known name, or nothing when none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(given.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def one_of(setting: str, given: object, choices: Collection[str]) -> str:
    """Return the choice that ``given`` spells, in any letter case."""
    for choice in choices:
        if isinstance(given, str) and given.strip().lower() == choice.lower():
            return choice
    listed = ", ".join(map(repr, choices))
    raise SettingsError(f"{setting} must be one of {listed}, not {given!r}.{suggestion(str(given), choices)}")


def positive_int(setting: str, given: object, *, otherwise: str) -> int:
    """Return ``given`` if it is a whole number above zero; ``otherwise`` names the setting's other legal value."""
    if isinstance(given, bool) or not isinstance(given, int) or given < 1:
        raise SettingsError(f"{setting} must be a whole number of at least 1, or {otherwise}, not {given!r}.")
    return given


def share_or_auto(setting: str, given: Any) -> float | Literal["auto"]:
    if given != "auto" and (isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given <= 1):
        raise SettingsError(f"{setting} must be from 0 to 1, such as 0.5 for half, or 'auto', not {given!r}.")
    return given


def size_or_auto(setting: str, given: object) -> int | Literal["auto"]:
    is_auto = isinstance(given, str) and given.strip().lower() == "auto"
    return "auto" if is_auto else positive_int(setting, given, otherwise="'auto'")
