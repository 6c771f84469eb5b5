"""Finds attention that a model writes out as a product, a softmax and a product, in the autograd graph of its loss."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.autograd.graph import Node

from lit_efficient.core.gradients import inputs_of, nodes_below

# Scaling, masking, casts, views and dropout lie between the softmax and the two products.
_MOST_STEPS_TO_A_PRODUCT = 12
_LAYER_PRODUCTS = ("Mm", "Addmm", "Linear", "Convolution")


def layers_with_softmax_attention(loss: Tensor, module: nn.Module) -> dict[str, nn.Module]:
    """Find the layers with such attention, by name. Each is the layer around the projection nearest to the scores."""
    users: dict[Node, list[Node]] = defaultdict(list)
    nodes = list(nodes_below(loss.grad_fn))
    for node in nodes:
        for source in inputs_of(node):
            users[source].append(node)
    names = {weight: name for name, weight in module.named_parameters()}
    found = {}
    for node in reversed(nodes):
        scores = _nearest_product(node, inputs_of) if _kind(node) == "Softmax" else None
        if scores is not None and _nearest_product(node, users.__getitem__) is not None:
            weights = (getattr(each, "variable", None) for each in nodes_below(scores))
            name = next((names[weight] for weight in weights if weight in names), "")
            owner = _attention_layer(module, name.rpartition(".")[0])
            found[owner] = module.get_submodule(owner)
    return found


def _attention_layer(module: nn.Module, name: str) -> str:
    """Walk up from the layer that holds a weight, past torch's basic layers and adapters, to the attention layer."""
    while name:
        layer = module.get_submodule(name)
        is_basic = type(layer).__module__.startswith("torch.") or not any(layer.children())
        if isinstance(layer, nn.MultiheadAttention) or not (is_basic or hasattr(layer, "in_features")):
            break
        name = name.rpartition(".")[0]
    return name


def _nearest_product(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Node | None:
    ring = {start}
    for _ in range(_MOST_STEPS_TO_A_PRODUCT):
        ring = {each for node in ring for each in neighbours(node) if _kind(each) not in _LAYER_PRODUCTS}
        for node in ring:
            if _kind(node) in ("Bmm", "Baddbmm"):
                return node
    return None


def _kind(node: Node) -> str:
    return node.name().partition("Backward")[0]
