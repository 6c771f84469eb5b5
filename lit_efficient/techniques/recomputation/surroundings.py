"""Carries the global state of a forward pass over to its recomputation, as that state is gone by backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient
from lit_efficient.core.generators import remember_generators

# (read, write) for what Lightning's precision plugins, `sdpa_kernel` and torch function modes set around a step.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (private.attention_priority, private.set_attention_priority),
    (private.function_modes, private.set_function_modes),
]


class Surroundings:
    """Records the random generators, autocast, default dtype, attention backends and active contexts of this moment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._restore_generators = remember_generators(device)
        self._contexts = list(ambient.active)
        self._switches = [read() for read, _ in _SWITCHES]
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        ]

    def enter(self, attachments: Attachments) -> None:
        """Restore the recorded state until ``attachments`` close."""
        attachments.callback(remember_generators(self._device))
        self._restore_generators()
        for context in self._contexts:
            attachments.enter_context(ambient.entered(context))
        for settings in self._autocasts:
            attachments.enter_context(torch.autocast(*settings))
        for (read, write), value in zip(_SWITCHES, self._switches, strict=True):
            if (now := read()) != value:
                attachments.callback(write, now)
                write(value)
