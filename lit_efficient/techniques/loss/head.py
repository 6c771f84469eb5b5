"""A linear layer whose logits are lazy during a step, and the check of its chunked loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_efficient.core import private
from lit_efficient.core.devices import traits
from lit_efficient.core.interception import Forward
from lit_efficient.core.tf32 import without_tf32
from lit_efficient.techniques.loss.chunked_cross_entropy import LossOptions, chunked_cross_entropy
from lit_efficient.techniques.loss.labels import LabelFinder
from lit_efficient.techniques.loss.lazy_logits import Family, lazy_tensor, with_real_logits
from lit_efficient.techniques.loss.terms import Formula
from lit_efficient.core.gradients import Sketch, relative_error, sketch

_CHECKED_POSITIONS = 16
_COPIES_IN_A_PLAIN_LOSS = 3
# Below this the matrix products are bound by reading the weights.
_FEWEST_CHUNK_TOKENS = 256


def usual_chunk_tokens(head: nn.Linear) -> int:
    fitting = traits(head.weight.device).chunk_logits // head.out_features
    return max(_FEWEST_CHUNK_TOKENS, 1 << fitting.bit_length())


class LazyHead:
    def __init__(self, name: str, layer: nn.Linear, chunk_tokens: int | None, *, is_updated_in_step: bool) -> None:
        self.name, self.layer, self._is_updated_in_step = name, layer, is_updated_in_step
        self.chunk_tokens = chunk_tokens or usual_chunk_tokens(layer)
        self.in_training = True
        self.families: list[Family] = []
        self.reached_loss = False
        self.error: float | None = None
        """Of the chunked loss's gradients against the plain ones; ``None`` until checked."""
        self.obstacle: str | None = None
        """Why the chunked loss was not used."""
        self.other_use: str | None = None
        """What else the step did with the logits that needed them in full."""
        self._finder = LabelFinder()

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Real logits always come from ``forward``, which may know positions to skip."""
        (input,), weight, bias = (*args, *kwargs.values()), self.layer.weight, self.layer.bias
        if torch.compiler.is_compiling():
            return forward(input)
        # Checkpointing runs the head again during backward, when it is no longer lazy.
        is_hidden = private.saved_tensors_are_hooked() or private.inside_custom_function() or private.in_backward()
        if is_hidden or (self.in_training and torch.is_inference_mode_enabled()):
            self.obstacle = "it runs under checkpointing or in inference mode"
            return forward(input)
        input = with_real_logits(input, self.name)
        device = input.device.type
        autocasts = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        is_usual = type(input) is Tensor and input.layout == torch.strided and not input.is_nested and input.numel()
        if not is_usual or input.shape[-1] != weight.shape[1] or not (autocasts or input.dtype == weight.dtype):
            return forward(input)
        dtype = torch.get_autocast_dtype(device) if autocasts else weight.dtype
        formula = Formula(input, weight, bias, dtype, dtype, input.ndim - 1)
        make: Callable[[], Tensor] = partial(forward, input)
        is_trained = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        if self.in_training and (self._is_updated_in_step or not is_trained):
            # An optimizer, or a teacher's moving average, may change the weights before the logits are used.
            is_generating = input.ndim == 3 and input.shape[1] == 1
            if is_generating or _COPIES_IN_A_PLAIN_LOSS * formula.shape.numel() < weight.numel():
                self.obstacle = "its logits are smaller than the copy of its weights that waiting would take"
                return forward(input)
            formula = formula.changed(torch.clone, torch.clone)
            make = formula.compute
        self.families.append(Family(self))
        return lazy_tensor(self.families[-1:], formula, make)

    def note_computed(self, use: str) -> None:
        if self.in_training:
            self.other_use = self.other_use or use

    def loss(self, logits: Formula, target: Tensor, **arguments: Any) -> Tensor | None:
        positions = logits.shape[:1] + logits.shape[2:]
        class_weights = arguments.get("weight")
        is_usual = arguments["reduction"] in ("mean", "sum", "none") and 0 <= arguments["label_smoothing"] <= 1
        is_usual &= class_weights is None or not class_weights.requires_grad
        if not is_usual or logits.class_axis != 1 or target.dtype != torch.int64 or target.shape != positions:
            self.obstacle = "the loss has unusual arguments"
            return None
        autocasts = torch.is_autocast_enabled(target.device.type) and logits.dtype != torch.float64
        options = LossOptions(
            chunk_tokens=self.chunk_tokens,
            matmul_dtype=logits.matmul_dtype,
            loss_dtype=torch.float32 if autocasts else logits.dtype,
            class_weights=class_weights,
            ignore_index=arguments["ignore_index"],
            reduction=arguments["reduction"],
            label_smoothing=arguments["label_smoothing"],
            pointwise=logits.pointwise,
        )
        rows, classes = logits.as_rows(), target.reshape(-1)
        if self.error is None and torch.is_grad_enabled() and any(each.requires_grad for each in rows.tensors):
            self.error = _gradient_error(rows, classes, options)
        if self.error is not None and self.error > 1e-4:
            self.obstacle = f"its gradient differed from the plain one by {self.error:.1e}"
            return None
        self.reached_loss = True
        kept = self._finder.kept(classes != options.ignore_index)
        loss = chunked_cross_entropy(rows.hidden, rows.weight, rows.bias, classes, options, kept)
        return loss.view(positions) if options.reduction == "none" else loss


def _gradient_error(rows: Formula, classes: Tensor, options: LossOptions) -> float | None:
    """Compare with the plain loss on a few real positions, in full precision. ``None`` if they cannot tell."""
    counted = (classes != options.ignore_index).nonzero().squeeze(1)[:_CHECKED_POSITIONS]
    if not len(counted):
        return None
    exact = torch.promote_types(rows.matmul_dtype, torch.float32)
    few = replace(rows, hidden=rows.hidden[counted], matmul_dtype=exact, dtype=exact).detached(track=True)
    target = classes[counted]
    class_weights = None if options.class_weights is None else options.class_weights.to(exact)
    in_two_chunks = replace(
        options, chunk_tokens=_CHECKED_POSITIONS // 2, matmul_dtype=exact, loss_dtype=exact, class_weights=class_weights
    )

    def gradients_of(loss: Tensor) -> Sketch:
        return sketch(dict(zip(("hidden", "weight", "bias"), few.gradients(loss.sum()), strict=False)))

    with torch.autocast(target.device.type, enabled=False), without_tf32():
        plain = F.cross_entropy(
            few.compute(), target, class_weights, reduction=options.reduction, label_smoothing=options.label_smoothing
        )
        # A loss near zero has a gradient that is mostly rounding.
        if not 1e-2 < float(plain.detach().mean()) < float("inf"):
            return None
        expected = gradients_of(plain)
        return relative_error(
            gradients_of(chunked_cross_entropy(few.hidden, few.weight, few.bias, target, in_two_chunks)), expected
        )
