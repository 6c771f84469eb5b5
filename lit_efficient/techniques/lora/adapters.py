"""peft's LoRA layers as stand-ins. Importing this imports peft."""

from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import layer as lora
from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.core import log
from lit_efficient.core.layers import is_transposed
from lit_efficient.techniques.lora.settings import Settings
from lit_efficient.techniques.lora.stand_in import StandIn

_NAME = "default"


class Adapted(StandIn):
    """Computes ``base(x) + alpha / rank * B(A(dropout(x)))``. One of ``A`` and ``B`` starts at zero."""

    settings: Settings
    shape_of_weight: torch.Size

    if TYPE_CHECKING:  # the rest comes from peft's layer

        def __getattr__(self, name: str) -> Any: ...

    @property
    @override
    def weight(self) -> Tensor:
        base = self.base_layer.weight
        return (base + self.get_delta_weight(_NAME).to(base.device)).to(base.dtype)

    @override
    def unrounded_weight(self) -> Tensor:
        base = self.base_layer.weight  # it may be offloaded
        return base + self.get_delta_weight(_NAME).to(base.device)

    @property
    @override
    def plain_shape(self) -> torch.Size:
        return self.shape_of_weight

    @property
    def matrices(self) -> dict[str, Tensor]:
        """``A`` and ``B``, by their names in peft's files. The one that starts at zero is last."""
        return {"lora_A.weight": self.lora_A[_NAME].weight, "lora_B.weight": self.lora_B[_NAME].weight}

    @override
    def parts(self) -> dict[str, Tensor]:
        base = self.base_layer
        return (base.parts() if isinstance(base, StandIn) else {"weight": base.weight}) | self.matrices

    @override
    def take_weight(self, weight: Tensor) -> None:
        *_, last = self.matrices.values()
        if isinstance(self.base_layer, StandIn):
            if last.any():
                log.warn(
                    "Weights that are loaded into a quantized LoRA model are quantized, which rounds most of what "
                    "adapters had added to them away. To go back to trained adapters, give the Trainer `ckpt_path`."
                )
            self.base_layer.take_weight(weight)
        else:
            self.base_layer.weight.copy_(weight)
        last.zero_()


class AdaptedLinear(Adapted, lora.Linear):
    @property
    def cast_input_dtype_enabled(self) -> bool:  # type: ignore[override]
        """Under autocast peft's cast to 32 bits is undone at once, and leaves a copy of the input for each adapter."""
        return not torch.is_autocast_enabled(self.matrices["lora_A.weight"].device.type)


class AdaptedConv1d(Adapted, lora.Conv1d):
    pass


class AdaptedConv2d(Adapted, lora.Conv2d):
    pass


class AdaptedConv3d(Adapted, lora.Conv3d):
    pass


class AdaptedEmbedding(Adapted, lora.Embedding):
    @property
    @override
    def matrices(self) -> dict[str, Tensor]:
        return {"lora_embedding_B": self.lora_embedding_B[_NAME], "lora_embedding_A": self.lora_embedding_A[_NAME]}


_SUBCLASSES = {kind.__bases__[1]: kind for kind in Adapted.__subclasses__()}


def adapted(layer: Any, settings: Settings) -> Adapted:
    """``layer`` with a new adapter, which has at least 32 bits."""
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=["layer"],
        fan_in_fan_out=is_transposed(layer),
    )
    # In a holder of its own, so that peft neither changes the user's model nor guesses from its class.
    new: Any = inject_adapter_in_model(config, nn.ModuleDict({"layer": layer})).layer
    new.__class__ = _SUBCLASSES[type(new)]
    new.settings, new.shape_of_weight = settings, layer.weight.shape
    for matrix in new.matrices.values():
        matrix.data = matrix.data.to(torch.promote_types(matrix.dtype, torch.float32))
    return new.train(layer.training)
