"""The "mlp" workload: so small that there is nothing to win, and only bookkeeping shows."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from benchmarks.workloads import bert, vit
from benchmarks.workloads.base import Scale

_CONTENDERS = ("stock:64", "stock-tuned:64", "hand-written:64", "efficient")
_SCALE = replace(vit.SCALES["cpu"], width=128, longest_row=4, rounds=9, steps=300, contenders=_CONTENDERS)
SCALES = {"tiny": replace(_SCALE, rounds=2, steps=1), "cpu": _SCALE, "gpu": _SCALE}


class Classifier(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, bert.CLASSES))

    def forward(self, pixel_values: Tensor, labels: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=nn.functional.cross_entropy(self.layers(pixel_values.flatten(1)), labels))


class MLP(vit.ViT):
    def build_model(self) -> nn.Module:
        torch.manual_seed(0)
        return Classifier(3 * self.scale.longest_row**2, self.scale.width)

    def blocks(self, model: nn.Module) -> nn.ModuleList:
        return nn.ModuleList([model.layers])

    def import_model(self) -> None:
        """It needs no library."""

    def describe(self) -> str:
        return f"an MLP of three layers and width {self.scale.width}, batch {self.scale.batch_size}, AdamW"


def load(scale: Scale) -> MLP:
    return MLP(scale, vit.images(scale))
