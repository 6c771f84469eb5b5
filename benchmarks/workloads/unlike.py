"""Three unlike models with two batches each: a ragged LM, a BERT classifier and a ViT."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from benchmarks.workloads import bert, ragged_lm, vit
from benchmarks.workloads.base import Scale

# (width, layers, rows)
SCALES = {"tiny": (16, 2, 4), "cpu": (96, 4, 16), "gpu": (768, 12, 64)}


@dataclass(frozen=True)
class Workload:
    build_model: Callable[[], nn.Module]
    batches: list[dict[str, Tensor]]


def _scale(name: str, expansion: int) -> Scale:
    width, layers, rows = SCALES[name]
    vocabulary = {"tiny": 512, "cpu": 4096, "gpu": 49_152}[name]
    sizes = {"width": width, "mlp_width": expansion * width, "layers": layers, "heads": max(2, width // 64)}
    return replace(ragged_lm.SCALES[name], vocabulary=vocabulary, batch_size=rows, kv_heads=2, **sizes)


def language(scale: str) -> Workload:
    text = ragged_lm.load(_scale(scale, 3))
    return Workload(text.build_model, list(map(text.collate, text.batches(2))))


def classifier(scale: str) -> Workload:
    text = bert.load(_scale(scale, 4))
    return Workload(partial(text.build_model, dropout=0.1), list(map(text.collate, text.batches(2))))


def images(scale: str) -> Workload:
    pictures = vit.load(replace(_scale(scale, 4), longest_row=vit.SCALES[scale].longest_row))
    return Workload(pictures.build_model, list(map(pictures.collate, pictures.batches(2))))


WORKLOADS = {"ragged-lm": language, "bert": classifier, "vit": images}
