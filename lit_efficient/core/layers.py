"""Finds layers by class name or name pattern."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from lit_efficient.core.errors import SettingsError, suggestion

_MOST_LISTED = 12


def patterns(setting: str, given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """``given`` as a tuple of patterns."""
    if given is None:
        return None
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(each, str) and each for each in listed):
        raise SettingsError(f"{setting} must be a class name, a name pattern, a list of those, or null, not {given!r}.")
    return tuple(listed)


def fits(pattern: str, name: str, layer: nn.Module) -> bool:
    return bool(name) and (fnmatchcase(type(layer).__name__, pattern) or fnmatchcase(f".{name}", f"*.{pattern}"))


def matching(
    setting: str, wanted: Sequence[str], module: nn.Module, candidates: dict[str, nn.Module]
) -> dict[str, nn.Module]:
    """The layers of ``module`` whose class name, name or end of name fits a pattern. Each pattern must fit one."""
    found: dict[str, nn.Module] = {}
    for pattern in wanted:
        fitting = {name: layer for name, layer in module.named_modules() if fits(pattern, name, layer)}
        if not fitting:
            listed = ", ".join(
                f"{name} ({type(layer).__name__})" for name, layer in list(candidates.items())[-_MOST_LISTED:]
            )
            known = [
                spelling
                for name, layer in candidates.items()
                for spelling in (name, name.rpartition(".")[2], type(layer).__name__)
            ]
            raise SettingsError(
                f"{setting} {pattern!r} matches no layer.{suggestion(pattern, known)} Candidates: {listed or 'none'}."
            )
        found |= fitting
    return found


def is_transposed(layer: nn.Module) -> bool:
    """Whether this is transformers' ``Conv1D``: a linear layer that stores its weight the other way round."""
    return any(kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in type(layer).mro())
