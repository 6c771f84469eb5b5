"""Imports heavy or optional packages on first use, and says how to get one that is missing."""

import logging
from importlib import import_module
from types import ModuleType

from lit_efficient.core import log
from lit_efficient.core.errors import SettingsError


def require(module: str, *, needed_by: str, package: str | None = None) -> ModuleType:
    """Import ``module``. ``package`` is its name for pip, if that is not its top-level name."""
    top_level = module.partition(".")[0]
    silenced = logging.root.manager.disable
    logging.disable(max(silenced, logging.WARNING))  # torchao lists each kernel that it cannot load, and we use none
    try:
        return import_module(module)
    except Exception as error:  # a build for another torch or CUDA can fail in any way
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == top_level
        cause = "is not installed" if is_missing else f"does not import ({log.summary(error)})"
        command = f"pip install {'' if is_missing else '--upgrade '}{package or top_level}"
        raise SettingsError(f"{needed_by} needs {top_level}, which {cause}. Run: {command}") from error
    finally:
        logging.disable(silenced)
