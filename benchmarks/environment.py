"""The hardware and versions that a result belongs to."""

import importlib.metadata
import logging
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

PACKAGES = ("lightning", "transformers", "accelerate")


def describe_hardware(device: str) -> str:
    host = f"{_processor_name()}, {torch.get_num_threads()} threads"
    if device == "cpu":
        return host
    card = torch.cuda.get_device_properties(0)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}; {host}"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


@contextmanager
def silence() -> Iterator[None]:
    """No warnings, and no greetings or tables in the log."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _processor_name() -> str:
    # On Linux `platform.processor()` gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE)
    return named[1] if named else platform.processor() or platform.machine()
