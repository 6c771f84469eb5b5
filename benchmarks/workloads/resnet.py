"""The "resnet" workload: bottleneck blocks on random images. With 16 layers of width 256 it is ResNet-50."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.workloads import bert, vit
from benchmarks.workloads.base import Batch, Scale
from lit_efficient.monitor.flops import FlopCounter

SCALES = {
    "tiny": replace(vit.SCALES["tiny"], width=16, layers=4, longest_row=64, contenders=("stock:8", "efficient")),
    "cpu": replace(
        vit.SCALES["cpu"], width=256, layers=8, batch_size=32, rounds=7, steps=2, contenders=("stock:32", "efficient")
    ),
    "gpu": replace(
        vit.SCALES["gpu"],
        width=256,
        layers=16,
        longest_row=224,
        batch_size=128,
        contenders=("stock:128", "stock-tuned:128", "efficient"),
    ),
}


class ResNet(vit.ViT):
    def build_model(self) -> nn.Module:
        from transformers import ResNetConfig, ResNetForImageClassification

        width, layers = self.scale.width, self.scale.layers
        sizes = {"embedding_size": width // 4, "hidden_sizes": [width * 2**stage for stage in range(4)]}
        depths = [3, 4, 6, 3] if layers == 16 else [layers // 4] * 4
        torch.manual_seed(0)
        return ResNetForImageClassification(ResNetConfig(depths=depths, num_labels=bert.CLASSES, **sizes))

    def true_gradient(self, batch: Batch, device: str) -> tuple[dict[str, Tensor], float]:
        """Of all rows together, for BatchNorm, and in 64 bits, since rounding tips ReLUs."""
        model, (images, labels) = self.build_model().to(device, torch.float64), self.collate(batch).values()
        with FlopCounter() as counter:
            model(pixel_values=images.to(device, torch.float64), labels=labels.to(device)).loss.backward()
        return {name: each.grad.float().cpu() for name, each in model.named_parameters()}, counter.flops / len(batch)

    def describe(self) -> str:
        scale, side = self.scale, self.scale.longest_row
        return (
            f"ResNet ({scale.layers} bottleneck blocks) on images of {side} × {side}, batch {scale.batch_size}, AdamW"
        )


def load(scale: Scale) -> ResNet:
    return ResNet(scale, vit.images(scale))
