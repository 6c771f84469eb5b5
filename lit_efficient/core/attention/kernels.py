"""The kernels that take sequences and a window instead of a mask: how each is loaded and called, and its limits."""

import importlib
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_efficient.core import log
from lit_efficient.core.attention.call import CAUSAL, Window
from lit_efficient.core.attention.plan import Side

DTYPES: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)


def capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


class Kernel:
    """Takes (rows, length, heads, size), or (tokens, heads, size) with bounds. A window aligns the sequences' ends."""

    name: ClassVar[str]
    package: ClassVar[str]
    install: ClassVar[str]
    generations: ClassVar[range]
    """Major compute capabilities on which it trains."""
    cards: ClassVar[str]
    has_dropout: ClassVar[bool] = False
    has_windows: ClassVar[bool] = True
    """Without, it takes all keys, or causal attention between the tokens of one sequence."""
    pads: ClassVar[bool] = False
    """Whether each sequence costs as much as the longest."""
    has_dense_form: ClassVar[bool] = True
    dtypes: ClassVar[tuple[torch.dtype, ...]] = DTYPES
    unbounded: ClassVar[int | None] = -1

    def __init__(self, device: torch.device) -> None:
        self.device, self.capability = device, capability(device)
        self.is_traceable = False
        self.is_missing = False
        self.fits_card = self._card_obstacle() is None
        self.obstacle = self._card_obstacle() or self._import_obstacle()
        """Why it cannot run at all here."""

    def limit(self, head_size: int, has_dropout: bool) -> str | None:
        """Which limit rules out this attention, if one does."""
        if has_dropout and not self.has_dropout:
            return "has no attention dropout"
        largest = self._largest_head(has_dropout)
        return f"takes heads up to {largest} wide, not {head_size}" if head_size > largest else None

    def dense(self, query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float, dropout: float) -> Tensor:
        return _output(self._dense(query, key, value, **self._options(window, scale, dropout)))

    def packed(
        self, tensors: list[Tensor], queries: Side, keys: Side, window: Window, scale: float, dropout: float
    ) -> Tensor:
        longest_query, longest_key = longest_of(queries, keys, window)
        output = self._packed(
            *tensors,
            cu_seqlens_q=queries.bounds,
            cu_seqlens_k=keys.bounds,
            max_seqlen_q=longest_query,
            max_seqlen_k=longest_key,
            **self._options(window, scale, dropout),
        )
        return _output(output)

    def _options(self, window: Window, scale: float, dropout: float) -> dict[str, Any]:
        # All by keyword: the versions disagree on the order.
        before, after = Window() if window == CAUSAL else window
        options = {
            "softmax_scale": scale,
            "causal": window == CAUSAL,
            "window_size": (self.unbounded if before is None else before, self.unbounded if after is None else after),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        return {**options, "dropout_p": dropout} if self.has_dropout else options

    def _largest_head(self, has_dropout: bool) -> int:
        return 256

    def _card_obstacle(self) -> str | None:
        if self.capability is None:
            return "needs a CUDA GPU"
        major, minor = self.capability
        return None if major in self.generations else f"needs {self.cards}, not compute capability {major}.{minor}"

    def _import_obstacle(self) -> str | None:
        try:
            self._bind(importlib.import_module(self.package))
        except Exception as error:  # a build for another torch or CUDA fails in many ways
            # flash-attn 4 alone leaves a `flash_attn` that lacks the functions of version 2.
            is_absent = isinstance(error, ModuleNotFoundError) and f"{self.package}.".startswith(f"{error.name}.")
            self.is_missing = is_absent or (isinstance(error, AttributeError) and error.name == "flash_attn_func")
            return f"is not installed ({self.install})" if self.is_missing else f"fails to load ({log.summary(error)})"
        return None

    def _bind(self, package: Any) -> None:
        self._dense, self._packed = package.flash_attn_func, package.flash_attn_varlen_func


class FlashAttn2(Kernel):
    name, package, install = "flash-attn 2", "flash_attn", "`pip install flash-attn --no-build-isolation`"
    generations, cards = range(8, 100), "Ampere or later"
    has_dropout = True

    def _largest_head(self, has_dropout: bool) -> int:
        return 192 if has_dropout and self.capability not in ((8, 0), (9, 0)) else 256

    def _bind(self, package: Any) -> None:
        super()._bind(package)
        self.is_traceable = _has_operators("flash_attn")


class FlashAttn3(Kernel):
    name, package = "flash-attn 3", "flash_attn_interface"
    install = "`python setup.py install` in the `hopper` folder of the flash-attention repository"
    generations, cards = range(9, 10), "Hopper"

    def _bind(self, package: Any) -> None:
        super()._bind(package)
        self.is_traceable = _has_operators("flash_attn_3")


class FlashAttn4(Kernel):
    name, package, install = "flash-attn 4", "flash_attn.cute", "`pip install --pre flash-attn-4`"
    generations, cards = range(9, 13), "Hopper or Blackwell"
    unbounded = None

    def _largest_head(self, has_dropout: bool) -> int:
        return 256 if self.capability is not None and self.capability[0] == 9 else 128


FLASH_ATTN: dict[str, type[Kernel]] = {"fa4": FlashAttn4, "fa3": FlashAttn3, "fa2": FlashAttn2}
"""The best first."""


def padded_size(size: int) -> int:
    """Every GPU kernel takes a head of this size. Zeros in the added columns change no score."""
    return 8 * math.ceil(size / 8)


def longest_of(queries: Side, keys: Side, window: Window) -> tuple[int, int]:
    if window.before is None and not window.after:
        return queries.longest, keys.longest
    # Version 2 measures a window against the longest key alone, which cuts it short where queries outnumber keys.
    longest = max(queries.longest, keys.longest)
    return longest, longest


def _has_operators(namespace: str) -> bool:
    """The compiler can trace the releases that register their kernels with torch."""
    return hasattr(getattr(torch.ops, namespace), "_flash_attn_forward")


def _output(returned: Tensor | tuple[Tensor, ...]) -> Tensor:
    return returned[0] if isinstance(returned, tuple) else returned
