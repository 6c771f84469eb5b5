"""Sets up bitsandbytes' 8-bit optimizers as its authors advise. Importing this file imports bitsandbytes."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from bitsandbytes import functional, optim
from torch import Tensor

_MOMENTS = (("exp_avg", "state1", "absmax1", "qmap1"), ("exp_avg_sq", "state2", "absmax2", "qmap2"))
_LARGE = {"state1", "state2"}
_BLOCK = 256
_SMALLEST_PAGED = 100_000

# bitsandbytes never frees a page, so state that a trial step makes and drops has to get the same ones again.
_pages: WeakKeyDictionary[Any, dict[tuple[int, str], Tensor]] = WeakKeyDictionary()


class _Careful(optim.optimizer.Optimizer8bit):
    """Extends an 8-bit optimizer to keep 32 bits for chosen weights, keep their layout, and page loaded state too."""

    precise: frozenset[Tensor] = frozenset()
    """Weights whose state keeps 32 bits: embeddings, whose rare rows get gradients far larger than their mean."""
    waiting: dict[int, dict[str, Tensor]] | None = None

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        config = super().get_config(gindex, pindex, group)
        config["lr"] = float(config["lr"])
        return {**config, "optim_bits": 32} if group["params"][pindex] in self.precise else config

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(p.shape, dtype=dtype, device=p.device)

    def update_step(self, group: dict[str, Any], p: Tensor, gindex: int, pindex: int) -> None:
        if self._pages(p):
            self._page(p)
        data, gradient = p.data, p.grad
        super().update_step(group, p, gindex, pindex)
        if not data.is_contiguous():  # bitsandbytes has put a contiguous copy in the place of, say, channels-last
            p.data, p.grad = data.copy_(p.data), gradient

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Load the state. What will be paged waits outside ``state``, which Lightning would move to the device."""
        super().load_state_dict(state_dict, move_to_device=False)
        self.waiting = {}
        for weight, state in self.state.items():
            if self._pages(weight):
                self.waiting[id(weight)] = {key: state.pop(key) for key in state.keys() & _LARGE}
            tensors = state.keys() & self.non_castable_tensor_keys if move_to_device else ()
            state.update({key: state[key].to(weight.device) for key in tensors})

    def state_dict(self) -> dict[str, Any]:
        for weight in self.state:
            self._end_wait(weight)
        return super().state_dict()

    def prefetch_state(self, p: Tensor) -> None:
        self._end_wait(p)
        super().prefetch_state(p)

    def _end_wait(self, weight: Tensor) -> None:
        if self.waiting and id(weight) in self.waiting:
            self.state[weight].update(self.waiting.pop(id(weight)))
            self._page(weight)

    def _pages(self, weight: Tensor) -> bool:
        return self.is_paged and weight.is_cuda and weight.numel() >= _SMALLEST_PAGED

    def _page(self, weight: Tensor) -> None:
        """Move a weight's state to paged memory. Paging it only when it is made would miss state from a checkpoint."""
        state, pages = self.state[weight], _pages.setdefault(self, {})
        for key in state.keys() & _LARGE:
            if (id(weight), key) not in pages:
                pages[id(weight), key] = super().get_state_buffer(weight, state[key].dtype)
            if state[key] is not pages[id(weight), key]:
                torch.cuda.synchronize(weight.device)  # the host is about to write to the page
                state[key] = pages[id(weight), key].copy_(state[key])


class Lion8bit(_Careful, optim.Lion8bit):
    """Adds the changes of ``_Careful`` to bitsandbytes' 8-bit Lion."""

    pass


class AdamW8bit(_Careful, optim.AdamW8bit):
    """Extends bitsandbytes' 8-bit AdamW so that it can take over the state of torch's AdamW."""

    def state_from_moments(self, weight: Tensor, moments: dict[str, Any]) -> dict[str, Any]:
        """Return this optimizer's state for a weight that has the state ``moments`` in torch's AdamW."""
        state: dict[str, Any] = {"step": int(moments["step"])}
        for (moment, values, scales, levels), signed in zip(_MOMENTS, (True, False), strict=True):
            state[values] = moments[moment].float().contiguous()
            if weight not in self.precise and weight.numel() >= vars(self.args)["min_8bit_size"]:
                state[levels] = functional.create_dynamic_map(signed=signed)
                state[values], found = functional.quantize_blockwise(state[values], state[levels], blocksize=_BLOCK)
                state[scales] = found.absmax
        if "qmap2" in state:  # a mean square that rounds to zero under a mean that does not would give a huge step
            state["state2"] = torch.where(moments["exp_avg_sq"] > 0, state["state2"].clamp(min=1), 0).contiguous()
        return state


def moments_from_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert one weight's 8-bit state to the state that torch's AdamW would have."""
    moments: dict[str, Any] = {"step": state["step"]}
    for moment, values, scales, levels in _MOMENTS:
        moments[moment] = state[values]
        if scales in state:
            moments[moment] = functional.dequantize_blockwise(
                state[values], absmax=state[scales], code=state[levels], blocksize=_BLOCK
            )
    return moments
