"""Finds the layers that can be offloaded, and works out what each saves on the device and needs on the host.

It is arithmetic on shapes, so a run and ``lightning estimate`` share it.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.blocks import Layers, find_blocks, has_forward
from lit_efficient.core.footprint import Footprint

_GOLDEN_RATIO = 0.618


@dataclass(eq=False)
class Candidate:
    """Describes a layer that can be offloaded. Its weights move between the host and the device together."""

    name: str
    layer: nn.Module
    weights: Sequence[Tensor]
    is_block: bool
    is_head: bool
    """Whether the chunked loss may read its weight."""

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in self.weights)

    @property
    def trained_bytes(self) -> int:
        return sum(each.nbytes for each in self.weights if each.requires_grad)

    @property
    def is_recomputed(self) -> bool:
        """Whether the layer is recomputed, to free its copies. Embeddings keep none, and a head's backward is next."""
        return not (self.is_head or isinstance(self.layer, nn.Embedding))

    def working_bytes(self, *, trains: bool) -> float:
        """Return its bytes on the device while it runs: weights, 16-bit casts, the next block's, and both gradients."""
        return self.bytes / 2 + (1 + self.is_block) * (self.bytes + trains * self.trained_bytes)


def find_candidates(module: nn.Module, targets: Sequence[str] | None, heads: Collection[nn.Module]) -> list[Candidate]:
    """List the layers in the order of offloading: frozen ones first, and blocks spread out to hide their transfers."""
    layers = find_blocks("Offloading's `targets`", targets, module)
    blocks = {layer for layer in layers.values() if next(layer.children(), None) is not None}
    if targets is None:
        layers = dict(_largest_with_weights(module, "", {*layers.values(), *heads}))
    inside = {each for layer in layers.values() for each in layer.modules()}
    fixed = set(private.weights_in(each for each in module.modules() if each not in inside or _holds_on(each)))
    fixed |= {each for name, each in module.named_parameters() if "lora_" in name}  # adapters are small
    found = []
    for layer, name in {layer: name for name, layer in reversed(layers.items())}.items():
        weights = [each for each in layer.parameters() if tree.is_plain(each) and each.numel() and each not in fixed]
        if any(each.ndim > 1 for each in weights):
            found.append(Candidate(name, layer, weights, layer in blocks, layer in heads))
    places = {each: at * _GOLDEN_RATIO % 1 if each.is_block else -each.bytes for at, each in enumerate(found[::-1])}
    return sorted(found, key=lambda each: (2 * each.trained_bytes > each.bytes, not each.is_block, places[each]))


def all_offloaded(need: Footprint, module: nn.Module, candidates: list[Candidate]) -> tuple[Footprint, float]:
    """Return what is left of ``need`` on the device with all candidates offloaded, and the bytes on the host."""
    weights = {weight for each in candidates for weight in each.weights}
    trained = [each for each in module.parameters() if each.requires_grad]
    share = sum(each.nbytes for each in trained if each in weights) / max(1, sum(each.nbytes for each in trained))
    moved = Footprint(sum(each.nbytes for each in weights), share * need.gradients, share * need.optimizer)
    left = Footprint(*(own - gone for own, gone in zip(astuple(need), astuple(moved), strict=True)))
    return replace(
        left, weights=left.weights + max(each.working_bytes(trains=True) for each in candidates)
    ), moved.total


def tied_weights(candidates: Collection[Candidate]) -> set[Tensor]:
    return {weight for weight, count in Counter(w for each in candidates for w in each.weights).items() if count > 1}


def layers_of(candidates: Collection[Candidate]) -> Layers:
    return {each.name: each.layer for each in candidates}


def _largest_with_weights(parent: nn.Module, prefix: str, whole: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers in ``whole``, and beside those the outermost ones that have weights of their own."""
    for name, layer in parent.named_children():
        has_own = has_forward(layer) and bool(private.weights_in([layer]))
        if layer in whole or (has_own and whole.isdisjoint(layer.modules())):
            yield prefix + name, layer
        elif has_forward(layer) or not private.weights_in([layer]):
            yield from _largest_with_weights(layer, f"{prefix}{name}.", whole)


def _holds_on(layer: nn.Module) -> bool:
    """Whether a layer must stay on the device: it keeps references to its weights, writes to them, or is sparse."""
    is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    return isinstance(layer, nn.RNNBase) or (is_table and (bool(layer.sparse) or layer.max_norm is not None))
