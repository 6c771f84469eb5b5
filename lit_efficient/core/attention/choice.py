"""Chooses the way for a call. The choice depends on the call alone, so that recomputing a block repeats it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lit_efficient.core.attention import kernels, probe, sdpa, varlen
from lit_efficient.core.attention.call import CAUSAL, EVERYTHING, Call
from lit_efficient.core.attention.cpu_varlen import CpuVarlen
from lit_efficient.core.attention.kernels import FLASH_ATTN, Kernel
from lit_efficient.core.attention.masks import MaskReader, Reading
from lit_efficient.core.attention.plan import Plan
from lit_efficient.core.attention.torch_kernels import PaddedSdpa, TorchEfficient, TorchFlash

# Below this many scores a row, handing SDPA the mask costs less than reading it and taking the rows apart.
_SCORES_WORTH_A_PLAN = {"cpu": 256**2, "cuda": 512**2}
# SDPA runs one sequence at a time, which pays only while they are not tiny.
_SHORTEST_MEAN_SEQUENCE = {"cpu": 32, "cuda": 256}
_NEEDS_HALF = "needs 16 bits, which `precision: bf16-mixed` gives"
_UNREAD = Reading(None, "masks are not read in compiled code")


class Outcome(NamedTuple):
    """What the user is told about a call."""

    kernel: str | None
    """``None`` is quadratic attention."""
    reason: str | None = None
    """Why it is quadratic, or else why it is not flash-attn."""
    is_refusal: bool = False
    """The backend that was asked for cannot run this attention with any mask."""


class Way(NamedTuple):
    outcome: Outcome
    kernel: Kernel | None = None
    plan: Plan | None = None
    is_repaired: bool = False
    """For SDPA: whether the call needs ``sdpa.repaired``."""


class Chooser:
    """``note`` is told the outcome for packed rows."""

    def __init__(self, backend: str, device: torch.device) -> None:
        self.is_named = backend in FLASH_ATTN
        self.flash = [kind(device) for name, kind in FLASH_ATTN.items() if backend in ("auto", name)]
        self.masks = MaskReader(at_any_cost=self.is_named)
        self._device = device
        self._varlen, self._efficient = TorchFlash(device), TorchEfficient(device)
        self._for_graphs = [CpuVarlen(device), PaddedSdpa(device)]
        """These are no faster than eager code's own ways, but need no break in a graph."""
        self.note: Callable[[Outcome], None] = lambda outcome: None
        self._failures: dict[tuple[Kernel, probe.Kind], str | None] = {}

    def choose(self, call: Call, *, compiled: bool = False) -> Way:
        reading = _UNREAD if compiled else None

        def read() -> Reading:
            nonlocal reading
            reading = reading or self.masks.read(call)
            return reading

        limits = {kernel: self._limit(kernel, call, compiled) for kernel in self.flash}
        has_able_kernel = None in limits.values()
        reason = self._shape_obstacle(call, read) if has_able_kernel else None
        if has_able_kernel and reason is None:
            plan = read().plan if call.masks else None
            for kernel in self.flash:
                limits[kernel] = limits[kernel] or self._failure(kernel, call, plan)
                if limits[kernel] is None:
                    return Way(Outcome(_described(kernel, call, plan)), kernel, plan)
        is_refusal = self.is_named and reason is None
        way = self._on_sdpa(call, read)
        if way.outcome.kernel is not None or is_refusal:
            reason = reason or self._why_no_flash(call, limits)
        else:
            reason = way.outcome.reason
        return way._replace(outcome=Outcome(way.outcome.kernel, reason, is_refusal))

    def kernel_for_packed(self, call: Call, reading: Reading, *, compiled: bool = False) -> Kernel | None:
        """The best kernel that takes the sequences of a packed row in one call. ``call`` has the padded masks."""
        able = [*self.flash, self._varlen, self._efficient, *self._for_graphs * compiled]
        limits = {each: self._limit(each, call, compiled) for each in able}
        has_able_kernel = any(limits[kernel] is None for kernel in self.flash)
        reason = self._shape_obstacle(call._replace(causal=False), lambda: reading)
        for each in able if reason is None else ():
            limits[each] = limits[each] or self._failure(each, call, reading.plan)
            if limits[each] is None:
                break
        kernel = next((each for each in able if limits[each] is None and reason is None), None)
        name = _described(kernel, call, reading.plan) if kernel else sdpa.kernel_for(call._replace(masks=()))
        if kernel in self.flash:
            self.note(Outcome(name))
        else:
            is_refusal = self.is_named and not (has_able_kernel and reason)
            limits = {each: limits[each] for each in self.flash}
            reason = (has_able_kernel and reason) or self._why_no_flash(call, limits)
            is_quadratic = not is_refusal and (name is None or (call.has_learned_mask and not call.query.is_cuda))
            self.note(Outcome(None, sdpa.why_quadratic(call)) if is_quadratic else Outcome(name, reason, is_refusal))
        return kernel

    def _limit(self, kernel: Kernel, call: Call, compiled: bool) -> str | None:
        if kernel.obstacle is not None:
            return kernel.obstacle
        if call.query.device.type != self._device.type:
            return "cannot take tensors on the CPU"
        if call.query.dtype not in kernel.dtypes:
            return _NEEDS_HALF
        if compiled and not kernel.is_traceable:
            return "cannot run in compiled code"
        return kernel.limit(varlen.head_size(call), call.dropout > 0)

    def _shape_obstacle(self, call: Call, read: Callable[[], Reading]) -> str | None:
        """Why no version of flash-attn is for this call."""
        if not torch.backends.cuda.flash_sdp_enabled():
            return "the model has switched flash kernels off"
        if call.causal and call.query.shape[2] != call.key.shape[2]:
            return "flash-attn aligns `is_causal` differently when queries and keys differ in number"
        if call.dropout >= 1:
            return "the dropout rate is 1"
        return read().obstacle if call.masks else None

    def _failure(self, kernel: Kernel, call: Call, plan: Plan | None) -> str | None:
        if (
            not kernel.has_windows
            and plan
            and plan.window != EVERYTHING
            and not (plan.window == CAUSAL and plan.is_square)
        ):
            return "has no sliding window"
        case = kernel, probe.kind_of(kernel, call, plan)
        if case not in self._failures:
            self._failures[case] = probe.failure(*case, call.query.device)
        return self._failures[case]

    def _why_no_flash(self, call: Call, limits: dict[Kernel, str | None]) -> str | None:
        if not limits:
            return None
        fitting = [kernel for kernel in limits if kernel.fits_card]
        present = [kernel for kernel in fitting if not kernel.is_missing]
        # Of those that are not there, the last is the easiest to get and runs on the most cards.
        told = present or (fitting or list(limits))[-1:]
        if len(limits) > 1 and (not present or {limits[kernel] for kernel in told} == {_NEEDS_HALF}):
            reason = f"flash-attn {limits[told[0]]}"
        else:
            reason = "; ".join(f"{kernel.name} {limits[kernel]}" for kernel in told)
        needs_half = call.query.dtype not in kernels.DTYPES and _NEEDS_HALF not in reason
        return f"{reason}, and it {_NEEDS_HALF}" if needs_half else reason

    def _on_sdpa(self, call: Call, read: Callable[[], Reading]) -> Way:
        is_long = call.query.shape[2] * call.key.shape[2] >= _SCORES_WORTH_A_PLAN[call.query.device.type]
        if call.masks and is_long and (way := self._without_mask(call, read)) is not None:
            return way
        name, is_repaired = _fused(call)
        if name is None:
            return Way(Outcome(None, sdpa.why_quadratic(call)))
        if (is_repaired or call.was_quadratic) and call.has_additive_mask and not read().is_safe_to_fuse:
            return Way(Outcome(None, read().obstacle))
        return Way(Outcome(f"{name}, with the mask" if call.masks else name), is_repaired=is_repaired)

    def _without_mask(self, call: Call, read: Callable[[], Reading]) -> Way | None:
        """A way that neither keeps the mask for backward nor computes the scores that it hides."""
        has_varlen = self._limit(self._varlen, call, False) is None and torch.backends.cuda.flash_sdp_enabled()
        is_small_mask = all(mask.tensor.shape[2] == 1 for mask in call.masks)
        if is_small_mask and not has_varlen:
            return None
        name, is_repaired = _fused(call._replace(masks=()))
        plan = None if name is None else read().plan
        if plan is None:
            return None
        is_square = call.query.shape[2] == call.key.shape[2]
        if plan.is_whole_rows and (plan.window == EVERYTHING or (plan.window == CAUSAL and is_square)):
            return Way(Outcome(name), plan=plan, is_repaired=is_repaired)
        if has_varlen and self._failure(self._varlen, call, plan) is None:
            return Way(Outcome(_described(self._varlen, call, plan)), self._varlen, plan)
        if is_small_mask or plan.queries.lengths.mean() < _SHORTEST_MEAN_SEQUENCE[call.query.device.type]:
            return None
        # Tiles have masks, and so on a GPU may need more repair than whole sequences.
        return Way(Outcome(f"{name}, sequence by sequence with no full mask"), plan=plan, is_repaired=True)


def _fused(call: Call) -> tuple[str | None, bool]:
    """SDPA's fused kernel for a call, and whether it takes the call only when repaired."""
    name = sdpa.kernel_for(call)
    if name is not None:
        return name, False
    return sdpa.kernel_for(sdpa.repaired(call)), True


def _described(kernel: Kernel, call: Call, plan: Plan | None) -> str:
    parts = [kernel.name]
    if not varlen.is_dense(kernel, call, plan):
        parts.append("variable-length")
    if plan is not None and plan.window not in (EVERYTHING, CAUSAL):
        parts.append("sliding window")
    return ", ".join(parts)
