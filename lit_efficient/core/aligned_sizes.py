"""Sizes that the matrix units of a device like."""

import torch

# Bytes that one row of a tile takes: 16 on all tensor cores, and 128 for the full rate from the A100 on.
_TILE_BYTES = 16
_LARGE_TILE_BYTES = 128


def multiples(device: torch.device, precision: str) -> tuple[int, ...]:
    """What sizes should be multiples of, the best first: 4, 8 or 16 for 32, 16 or 8 bits; 32, 64 or 128 on an A100."""
    value_bytes = 1 if "transformer-engine" in precision else 2 if "16" in precision else 4
    is_large = device.type == "cuda" and torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0), (10, 3))
    return (*([_LARGE_TILE_BYTES // value_bytes] if is_large else []), _TILE_BYTES // value_bytes)


def power_of_two(size: int) -> int:
    """The largest that is at most ``size``."""
    return 1 << max(size, 1).bit_length() - 1


def round_down(size: int, steps: tuple[int, ...]) -> int:
    """The best aligned size that gives up no more than an eighth, else the largest that is aligned at all."""
    choices = [power_of_two(size), *(size // step * step for step in steps)]
    return next((choice for choice in choices if choice >= 0.875 * size), max(choices))
