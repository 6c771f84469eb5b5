"""Remembers how a module was before an engine took it over, and makes it so again."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.sharding import separable_blocks


@dataclass
class _LayerBefore:
    """A layer's class, attributes and weights, as they were before the engine started."""

    layer: nn.Module
    kind: type[nn.Module]
    attributes: set[str]
    slots: dict[str, nn.Parameter | None]
    engines_attributes: set[str] = field(default_factory=set)


class Skeleton:
    def __init__(self, module: nn.Module) -> None:
        self._before = [
            _LayerBefore(each, type(each), set(vars(each)), private.weight_slots(each)) for each in module.modules()
        ]
        self.weights = list(module.parameters())
        self.blocks = separable_blocks(module)
        """The layers whose weights are gathered together, and only while they run."""
        in_blocks = {weight for block in self.blocks for weight in block.parameters()}
        self.outside_blocks = [weight for weight in self.weights if weight not in in_blocks]

    def note_engines_attributes(self) -> None:
        for before in self._before:
            before.engines_attributes = vars(before.layer).keys() - before.attributes

    def make_plain(self, attachments: Attachments, weights: Mapping[nn.Parameter, nn.Parameter]) -> None:
        """Until the attachments close, the layers have no trace of the engine, and ``weights`` for their own."""
        for before in self._before:
            attachments.callback(setattr, before.layer, "__class__", type(before.layer))
            before.layer.__class__ = before.kind
            private.hide_engine(before.layer, before.engines_attributes, attachments)
            slots = {name: None if weight is None else weights[weight] for name, weight in before.slots.items()}
            private.set_weight_slots(before.layer, slots, attachments)

    def replacements(self) -> dict[nn.Parameter, Tensor]:
        """What stands in each weight's place now."""
        slots = ((before.layer, *slot) for before in self._before for slot in before.slots.items())
        return {weight: getattr(layer, name) for layer, name, weight in slots if weight is not None}
