"""Reports the first loss that is NaN or infinite, without making the host wait for the device."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_efficient.core import log, tree

_HISTORY = 50
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class _Loss:
    step: int
    value: Tensor
    batch: Any
    arrival: torch.cuda.Event | None


class LossWatch:
    def __init__(self, *, in_fp16: bool) -> None:
        self._in_fp16 = in_fp16
        self._on_their_way: deque[_Loss] = deque()
        self._history: deque[float] = deque(maxlen=_HISTORY)
        self._has_reported = False

    def see(self, loss: Tensor, batch: Any, step: int) -> None:
        if self._has_reported or loss.numel() != 1:
            return
        arrival = torch.cuda.Event() if loss.is_cuda else None
        value = loss.detach().to("cpu", non_blocking=loss.is_cuda)
        if arrival is not None:
            arrival.record(torch.cuda.current_stream(loss.device))
        self._on_their_way.append(_Loss(step, value, batch, arrival))
        self.look(wait=False)

    def look(self, *, wait: bool) -> None:
        """Judge the losses that have reached the host."""
        while self._on_their_way and not self._has_reported:
            arrival = self._on_their_way[0].arrival
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._judge(self._on_their_way.popleft())
        self._on_their_way.clear()

    def _judge(self, loss: _Loss) -> None:
        value = float(loss.value)
        if math.isfinite(value):
            self._history.append(value)
            return
        self._has_reported = True
        what = "NaN" if math.isnan(value) else "infinite"
        # The other ranks' losses may be fine.
        log.warn_on_every_rank(f"The loss is {what} at step {loss.step}. {self._cause(loss.batch)}")

    def _cause(self, batch: Any) -> str:
        tensors = {path: each for path, each in tree.leaves(batch).items() if isinstance(each, Tensor) and each.numel()}
        for path, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.isnan().any():
                return f"The likely cause is the data: {tree.name_of(path)} holds NaN. Mend or drop that sample."
            if tensor.dtype == torch.int64 and (tensor == _IGNORED_LABEL).all():
                return f"The likely cause is a mean over nothing: every label in {tree.name_of(path)} is ignored."
        if self._history and self._history[-1] - min(self._history) > 2 * abs(min(self._history)):
            return (
                f"It had grown from {min(self._history):.3g} to {self._history[-1]:.3g}, so training has likely "
                "diverged. Lower the learning rate, warm it up, or set `gradient_clip_val`."
            )
        for path, tensor in tensors.items():  # only now, since masks hold infinities on purpose
            if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.isinf().any():
                return f"The likely cause is the data: {tree.name_of(path)} holds an infinity."
        if self._in_fp16:
            return "The likely cause is an activation above 65,504, the largest fp16 number. Try `precision: 32-true`."
        return (
            "The likely cause is a logarithm, root or division at zero, or too high a learning rate. "
            "`detect_anomaly: true` names the operation."
        )
