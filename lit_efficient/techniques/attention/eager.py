"""Routes the attention of transformers models built with ``attn_implementation="eager"``. The others call SDPA.

The configuration and the masks stay as they are. Only the model file's attention function is replaced, and only for
layers on which it proves to be plain softmax attention.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.aside import aside
from lit_efficient.core.attention import sdpa
from lit_efficient.core.attention.call import Call, Mask, autocast, from_sdpa_arguments, is_ordinary
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.techniques.attention import router

STAYS_IN_COMPILED_CODE = 'the model was built with `attn_implementation="eager"`; build it with `"sdpa"`'
_NAME = "eager_attention_forward"
_LEADING = ["module", "query", "key", "value", "attention_mask"]
_UNDERSTOOD = {*_LEADING, "scaling", "dropout", "kwargs"}


def transformers_models(module: nn.Module) -> list[nn.Module]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return [layer for layer in module.modules() if base is not None and isinstance(layer, base)]


def attach(module: nn.Module, attachments: Attachments) -> None:
    models = [model for model in transformers_models(module) if private.attention_implementation(model) == "eager"]
    layers = {layer for model in models if private.works_without_attention_weights(model) for layer in model.modules()}
    for file in {sys.modules.get(type(layer).__module__) for layer in layers}:
        original = getattr(file, _NAME, None)
        if inspect.isfunction(original) and list(inspect.signature(original).parameters)[:5] == _LEADING:
            attachments.set(file, _NAME, EagerAttention(original, layers))


class EagerAttention:
    """Stands in for a model file's ``eager_attention_forward``, and sends plain softmax attention to the router."""

    def __init__(self, original: Callable[..., Any], layers: set[nn.Module]) -> None:
        self._original = original
        self._extras = [name for name in inspect.signature(original).parameters if name not in _UNDERSTOOD]
        self._is_plain: dict[nn.Module, bool | None] = dict.fromkeys(layers)

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if router.is_on():
            if torch.compiler.is_dynamo_compiling():
                router.note_quadratic(STAYS_IN_COMPILED_CODE, True)
            elif (output := self._routed(module, args, kwargs)) is not None:
                return output, None
        return self._original(module, *args, **kwargs)

    @torch.compiler.disable
    def _routed(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if layer not in self._is_plain:  # of another model from the same file
            return None
        given = dict(zip(_LEADING[1:], args, strict=False)) | kwargs
        query, key, value, mask = (given.pop(name, None) for name in _LEADING[1:])
        extras = [name for name in self._extras if given.get(name) is not None]
        understood = None
        if len(args) < len(_LEADING) and is_ordinary(query, key, value, mask) and query.ndim == 4:
            query, key, value = autocast(query, key, value)
            understood = from_sdpa_arguments(query, key, value, mask, may_group=True)
        if given.get("output_attentions") or private.has_forward_hooks(layer):
            reason = "its attention weights may be collected"
        elif extras:
            reason = f"fused kernels do not take its `{extras[0]}`"
        elif understood is None or not self._proves_plain(layer, understood[0], given):
            reason = "its eager attention is more than a softmax over masked scores"
        else:
            dropout = given.get("dropout", 0.0) if layer.training else 0.0
            call = understood[0]._replace(dropout=dropout, scale=given.get("scaling"), was_quadratic=True)
            output = router.attend(call)
            return None if output is None else output.transpose(1, 2).contiguous()
        router.note_quadratic(reason, False)
        return None

    def _proves_plain(self, layer: nn.Module, call: Call, options: dict[str, Any]) -> bool:
        if call.masks and not call.has_additive_mask:  # eager attention would add it as ones and zeros
            return False
        if self._is_plain[layer] is None:
            try:
                with aside(call.query.device):
                    self._is_plain[layer] = self._agrees(layer, call, options)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._is_plain[layer] = False
        return bool(self._is_plain[layer])

    def _agrees(self, layer: nn.Module, call: Call, options: dict[str, Any]) -> bool:
        """Compare with SDPA on made-up inputs, as a new model's own scores are too small to show a cap or a clamp."""
        generator = torch.Generator().manual_seed(0)

        def drawn(heads: int, size: int, spread: float) -> Tensor:
            values = torch.randn(2, heads, 6, size, generator=generator, dtype=torch.float64, device="cpu")
            return (spread * values).to(call.query.device)

        scale = options.get("scaling")
        for spread in (0.3, 3.0, 30.0):
            query, key = (drawn(each.shape[1], each.shape[3], spread) for each in (call.query, call.key))
            value, bias = drawn(call.value.shape[1], call.value.shape[3], 1.0), drawn(1, 6, 1.0)
            for mask in (bias, None):
                found = self._original(layer, query, key, value, mask, **{**options, "dropout": 0.0})[0]
                expected = sdpa.run(Call(query, key, value, () if mask is None else (Mask(mask),), scale=scale))
                if found.shape != expected.transpose(1, 2).shape:
                    return False
                if not (found - expected.transpose(1, 2)).norm() < 1e-4 * expected.norm():
                    return False
        return True
