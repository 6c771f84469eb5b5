"""Amounts of memory and time, as users write them and as messages show them."""

import math
import re
from dataclasses import dataclass

from lit_efficient.core.errors import SettingsError

_AMOUNT = re.compile(r"(?P<number>(\d[\d_]*\.?\d*|\.\d+)(e\+?\d+)?)\s*(?P<unit>%|b|bytes|[kmgt]i?b)?", re.IGNORECASE)
_PREFIXES = "kmgt"


@dataclass(frozen=True)
class MemoryAmount:
    """A number of bytes, or a share of a device's memory."""

    value: float
    is_share: bool = False

    def bytes_of(self, total: int) -> int:
        return int(self.value * total if self.is_share else self.value)


def memory_amount(setting: str, given: object) -> MemoryAmount | None:
    if given is None:
        return None
    match = None if isinstance(given, bool) else _AMOUNT.fullmatch(str(given).strip())
    if match is not None:
        number, unit = float(match["number"].replace("_", "")), (match["unit"] or "b").lower()
        if unit == "%":
            if 0 < number <= 100:
                return MemoryAmount(number / 100, is_share=True)
        else:
            size = number * (1024 if "i" in unit else 1000) ** (_PREFIXES.find(unit[0]) + 1)
            # A fraction of a byte is someone's 0.9 for 90%, or 7.5 for gigabytes.
            if 1 <= size < math.inf and (unit[0] != "b" or size.is_integer()):
                return MemoryAmount(size)
    raise SettingsError(
        f"{setting} must be a number of bytes, a size with a unit such as '8GiB', '8 GB' or '512MiB', a share of the "
        f"device such as '90%' (at most 100%), or null for what is free; not {given!r}."
    )


def show(size: float) -> str:
    """Bytes, with a binary unit and three or four digits."""
    power = min(int(math.log2(max(size, 1)) // 10), len(_PREFIXES))
    scaled = size / 1024**power
    return (
        f"{scaled:.{2 - (scaled >= 10) - (scaled >= 100)}f} {_PREFIXES[power - 1].upper()}iB"
        if power
        else f"{size:.0f} B"
    )


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (2 * size if size > 1 else 1):
            return f"{seconds / size:.1f} {unit}"
    return f"{figure(1000 * seconds)} ms"


def figure(value: float) -> str:
    """Three digits, or all of those before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
