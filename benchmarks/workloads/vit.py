"""The "vit" workload: random images, whose side is the scale's `longest_row`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.workloads import bert
from benchmarks.workloads.base import Row, Scale, Workload

PATCHES_A_SIDE = 12
SCALES = {
    "tiny": replace(bert.SCALES["tiny"], longest_row=12, contenders=("stock:8", "hand-written:4", "efficient")),
    "cpu": replace(
        bert.SCALES["cpu"],
        width=192,
        mlp_width=768,
        heads=3,
        longest_row=96,
        batch_size=64,
        rounds=5,
        contenders=("stock:64", "stock-tuned:64", "trainer:64", "hand-written:64", "efficient"),
    ),
    "gpu": replace(
        bert.SCALES["gpu"],
        longest_row=192,
        batch_size=256,
        contenders=("stock:256", "stock-tuned:256", "trainer-tuned:256", "hand-written:256", "efficient"),
    ),
}


class ViT(Workload):
    """A row is an image and its class."""

    unit = "samples"

    def build_model(self) -> nn.Module:
        from transformers import ViTConfig, ViTForImageClassification

        side = self.scale.longest_row
        torch.manual_seed(0)
        config = ViTConfig(image_size=side, patch_size=side // PATCHES_A_SIDE, **bert.encoder_settings(self.scale, 0.0))
        return ViTForImageClassification(config)

    def blocks(self, model: nn.Module) -> nn.ModuleList:
        return next(layer for layer in model.modules() if isinstance(layer, nn.ModuleList))

    @staticmethod
    def collate(rows: list[Row]) -> dict[str, Tensor]:
        images, classes = zip(*rows, strict=True)
        return {"pixel_values": torch.from_numpy(np.stack(images)), "labels": torch.tensor(classes)}

    def length(self, row: Row) -> int:
        return 1

    def describe(self) -> str:
        scale = self.scale
        return (
            f"ViT (width {scale.width}, {scale.layers} layers) on images of {scale.longest_row} × {scale.longest_row}, "
            f"batch {scale.batch_size}, AdamW"
        )


def images(scale: Scale) -> list[Row]:
    shape = (2 * scale.batch_size, 3, scale.longest_row, scale.longest_row)
    pixels = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    return [(image, index % bert.CLASSES) for index, image in enumerate(pixels)]


def load(scale: Scale) -> ViT:
    return ViT(scale, images(scale))
