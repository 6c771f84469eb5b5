"""The plugin ``Float8Precision``, which gives the products of linear layers to torchao."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log
from lit_efficient.core.errors import NoEffectWarning, SettingsError
from lit_efficient.core.extras import require
from lit_efficient.core.report import Applied
from lit_efficient.core.technique import callbacks_of
from lit_efficient.techniques.precision.hardware import Hardware
from lit_efficient.techniques.precision.plugin import WatchfulPrecision

_MULTIPLE = 16


class Float8Precision(WatchfulPrecision):
    """Trains linear layers with float8 products, and everything else in bf16 mixed. The weights stay as they are.

    Example::

        Trainer(plugins=[Float8Precision()], callbacks=[Compile()])

    Args:
        emulate: Round to float8 but multiply in 32 bits. This is slow, and shows the effect on any hardware.
    """

    def __init__(self, *, emulate: bool = False) -> None:
        if not isinstance(emulate, bool):
            raise SettingsError(f"Float8Precision's `emulate` must be true or false, not {emulate!r}.")
        super().__init__("bf16-mixed")
        self.emulate = emulate
        self._product: _Product | None = None

    @override
    def _decide(self, hardware: Hardware, module: LightningModule, attachments: Attachments) -> list[tuple[str, str]]:
        if module.trainer.state.fn != TrainerFn.FITTING:
            return [("precision", "bf16-mixed: float8 is for training steps")]
        if not (hardware.has_float8 or self.emulate):
            raise SettingsError(
                f"Float8Precision needs a GPU with float8 units (NVIDIA Ada, Hopper or later), and {hardware.name} has "
                "none. Use `AutoPrecision`, or set `emulate: true` to see the effect of float8 without its speed."
            )
        require("torchao", needed_by="Float8Precision")
        product = _Product(private.float8_matmul(emulate=self.emulate))
        attachments.set(self, "_product", product)
        obstacles = _obstacles(module)
        chosen = [layer for layer, obstacle in obstacles.items() if obstacle is None]
        for layer in chosen:
            attachments.set(layer, "forward", partial(product.linear, layer))
        rows: list[tuple[str, str]] = [
            Applied("linear layers", f"{len(chosen)} of {len(obstacles)} in {'emulated ' * self.emulate}float8")
        ]
        if left := Counter(filter(None, obstacles.values())):
            rows.append(("left in bf16", "; ".join(f"{count}: {reason}" for reason, count in left.items())))
        if not chosen:
            log.warn(
                "Float8Precision has no effect: no linear layer qualifies, so this is bf16-mixed.", NoEffectWarning
            )
        elif not self.emulate and not any(type(each).__name__ == "Compile" for each in callbacks_of(module.trainer)):
            rows.append(Applied("speed", "add `Compile`: uncompiled, the casts cost more than float8 saves"))
        return rows

    @override
    @contextmanager
    def val_step_context(self) -> Iterator[None]:
        """Validation measures the model as it will be used: without float8."""
        with Attachments() as attachments, self.forward_context():
            if self._product is not None:
                attachments.set(self._product, "is_on", False)
            yield

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_product": None}


class _Product:
    def __init__(self, matmul: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        self._matmul, self.is_on = matmul, True

    def linear(self, layer: nn.Linear, input: Tensor) -> Tensor:
        # Where autocast is off, the author or a gradient check wants all bits.
        if self._matmul is None or not (self.is_on and torch.is_autocast_enabled(input.device.type) and input.numel()):
            return F.linear(input, layer.weight, layer.bias)
        rows = input.reshape(-1, layer.in_features).to(torch.get_autocast_dtype(input.device.type))
        count = rows.shape[0]
        # The weight's gradient sums over rows, so their number has to qualify too. Zeros change no scale and no sum.
        output = self._matmul(F.pad(rows, (0, 0, 0, -count % _MULTIPLE)), layer.weight.t())[:count]
        output = output if layer.bias is None else output + layer.bias.to(output.dtype)
        return output.view(*input.shape[:-1], layer.out_features)

    def __reduce__(self) -> tuple[type, tuple[None]]:
        """A copy of the model that is made during training, such as an average, computes plainly."""
        return _Product, (None,)


def _obstacles(module: nn.Module) -> dict[nn.Linear, str | None]:
    """For each linear layer, why it cannot be in float8, if it cannot."""
    linear = {
        name.removesuffix(".base_layer"): layer  # a layer with an adapter counts as itself, and the adapter not at all
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and ".lora_" not in name
    }
    tables = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
    embeddings, vocabularies = {table.weight for table in tables}, {table.num_embeddings for table in tables}
    widths = Counter(width for layer in linear.values() for width in (layer.in_features, layer.out_features))
    last = next(reversed(linear), None)

    def obstacle(name: str, layer: nn.Linear) -> str | None:
        if type(layer) is not nn.Linear or "forward" in vars(layer):
            return "not a plain nn.Linear"
        gives_tokens = layer.out_features in vocabularies and widths[layer.out_features] == 1
        if name == last or name.endswith(("head", "classifier")) or gives_tokens or layer.weight in embeddings:
            return "the head"
        if layer.in_features % _MULTIPLE or layer.out_features % _MULTIPLE:
            return f"sizes are not multiples of {_MULTIPLE}"
        return None

    return {layer: obstacle(name, layer) for name, layer in linear.items()}
