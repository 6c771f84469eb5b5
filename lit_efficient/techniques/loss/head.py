"""Makes a linear head return deferred logits, which keep its input and compute only what the step asks of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import aligned_sizes, log, steps, tree
from lit_efficient.core.devices import traits
from lit_efficient.core.interception import Forward
from lit_efficient.deferred.index import Index
from lit_efficient.deferred.recipe import Call, Held, Recipe
from lit_efficient.deferred.tensor import Deferred, deferred
from lit_efficient.deferred.terms import Linear
from lit_efficient.techniques.loss.chunked_cross_entropy import LossOptions, chunked_cross_entropy

# Unless the user has listed ChunkedLoss, logits are deferred only from this many values, or this share of the room.
_LARGE_LOGITS, _LARGE_SHARE_OF_ROOM = 2**22, 1 / 8
_COPIES_IN_A_PLAIN_LOSS = 3
# Below this the matrix products are bound by reading the weights.
_FEWEST_FAST_TOKENS = 256
_FEWEST_TOKENS, _CHUNKS_SHARE_OF_ROOM, _CHUNKS_SHARE_OF_SPARE = 16, 1 / 4, 0.6


class Head:
    """The handler of one linear layer. It defers large logits, until a step turns out to need them all at once."""

    def __init__(self, name: str, layer: nn.Linear, chunk_tokens: int | None, is_asked: bool) -> None:
        self.name, self.layer, self.asked_tokens, self._is_asked = name, layer, chunk_tokens, is_asked
        self.is_on = True
        self.reads: dict[str, str] = {}
        """For each kind of step, the use that has needed all the logits. The head runs plainly there from then on."""
        self.tokens_in_a_chunk = 0
        """The chunk size of the last loss that ran in chunks, or 0 if none has."""
        self.last_size = 0
        """The number of values in the last logits that were deferred."""
        self.why_plain = "did not run, or ran in compiled code; name the head with `head`"

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if not (steps.running and self.is_on) or steps.running[-1].hook in self.reads:
            return forward(*args, **kwargs)
        (input,), weight, bias, step = (*args, *kwargs.values()), self.layer.weight, self.layer.bias, steps.running[-1]
        # Checkpointing would run the head again in backward, and expect the same work.
        if private.saved_tensors_are_hooked() or private.is_transformed() or private.in_backward():
            self.why_plain = "runs under checkpointing or a transform"
            return forward(input)
        is_packed = type(input) is Deferred and input.has_plain_rows and input.tokens[1] == -1
        if not (is_packed or (tree.is_plain(input) and input.ndim > 1)) or not tree.is_plain(weight):
            return forward(input)
        like, device = input.like if is_packed else input, weight.device
        autocasts = torch.is_autocast_enabled(device.type) and weight.dtype != torch.float64
        if like.shape[-1] != weight.shape[1] or not (autocasts or like.dtype == weight.dtype) or len(weight) < 2:
            return forward(input)
        size = like.shape[:-1].numel() * len(weight)
        is_large = size >= _LARGE_LOGITS or 4 * _COPIES_IN_A_PLAIN_LOSS * size >= _LARGE_SHARE_OF_ROOM * step.room.total
        # Without gradients the weight is copied, as it may be swapped for an average before the logits are used.
        copies = not (torch.is_grad_enabled() and (weight.requires_grad or input.requires_grad))
        is_generating = like.ndim == 3 and like.shape[1] == 1
        if not (size and (is_large or self._is_asked)) or (
            copies and (is_generating or _COPIES_IN_A_PLAIN_LOSS * size < weight.numel())
        ):
            self.why_plain = "has too few logits to gain anything"
            return forward(input)

        self.last_size = size
        held = Held(weight, "ChunkedLoss", copies=copies)
        own_bias = None if bias is None else Held(bias, "ChunkedLoss", copies=True)
        if is_packed:
            hidden, index, operand = input.rows(), input.tokens[0].in_order, input.operand()
        else:  # a copy, since the step may go on to change its input in place
            operand = Held(input, "ChunkedLoss", copies=True)
            hidden = operand.tensor.reshape(-1, like.shape[-1])
            index = Index(np.arange(len(hidden)).reshape(*like.shape[:-1], 1), device)
        dtype = torch.get_autocast_dtype(device.type) if autocasts else weight.dtype
        term = Linear(
            _InStep(self, step, weight),
            hidden,
            held.tensor,
            None if own_bias is None else own_bias.tensor,
            held,
            dtype,
            dtype,
        )
        shape = private.meta_tensor((*like.shape[:-1], len(weight)), None, dtype)
        return deferred(term, index, -1, Recipe(Call(F.linear, ((operand, held, own_bias), {}), device), shape), device)


@dataclass(frozen=True, eq=False)
class _InStep:
    """The ``Head`` of ``deferred/terms.py`` for one call: it sizes chunks by the step's room, and runs the loss."""

    head: Head
    step: steps.Step
    weight: Tensor
    """The weight that the call has used, which is a copy on the device if the head is offloaded."""

    def chunk_tokens(self, *, recomputes: bool) -> int:
        """Choose how many tokens a chunk has, and make room for one chunk and for the weight's gradient."""
        head, room, weight = self.head, self.step.room, self.weight
        gradient, token = self._bytes()
        taken = max(0, gradient - room.freed_for_backward * recomputes)
        share = min(_CHUNKS_SHARE_OF_ROOM * (room.total - taken), _CHUNKS_SHARE_OF_SPARE * (room.free - taken))
        usual = max(_FEWEST_FAST_TOKENS, 1 << (traits(weight.device).chunk_logits // len(weight)).bit_length())
        fitting = min(usual, max(_FEWEST_TOKENS, share / token))
        head.tokens_in_a_chunk = head.asked_tokens or aligned_sizes.power_of_two(int(fitting))
        need = gradient + head.tokens_in_a_chunk * token
        room.reserve_for_backward(need) if recomputes else room.make(need)
        return head.tokens_in_a_chunk

    def _bytes(self) -> tuple[int, int]:
        """The bytes of the weight's gradient, and of one token in a chunk. A CPU works on a 32-bit chunk in place."""
        weight = self.weight
        in_place = traits(weight.device).softmax_in_place and not torch.is_autocast_enabled(weight.device.type)
        copies = 1 if in_place else 3
        return 4 * weight.numel() * (weight.requires_grad and torch.is_grad_enabled()), 4 * len(weight) * copies

    def cross_entropy(
        self,
        logits: Linear,
        classes: Tensor,
        weight: Tensor | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        (gradient, token), room = self._bytes(), self.step.room
        is_short = _CHUNKS_SHARE_OF_SPARE * (room.free - gradient) < _FEWEST_FAST_TOKENS / 2 * token
        waits = is_short and 0 < gradient <= room.freed_for_backward and gradient > _FEWEST_FAST_TOKENS * token
        recomputes = logits.requires_grad and (waits or reduction == "none" or logits.matmul_dtype == torch.float16)
        size = self.chunk_tokens(recomputes=recomputes)
        options = LossOptions(size, logits.matmul_dtype, weight, reduction, label_smoothing, logits.pointwise, waits)
        return chunked_cross_entropy(logits.hidden, logits.weight, logits.bias, classes, options)

    def note_read(self, use: str) -> None:
        if self.step.hook not in self.head.reads:
            self.head.reads[self.step.hook] = use
            tell = log.info if self.head.tokens_in_a_chunk and self.step.module.global_step else log.detail
            tell(f"ChunkedLoss: `{self.step.hook}` needs the output of {self.head.name} in full, for {use}.")
