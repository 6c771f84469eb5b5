"""Everything that a call of a block starts from, so that it can be run again without leaving a trace.

The second run works on throwaway copies of the block's attributes and arguments. It thus reads what the first read, and
whatever it writes there (running statistics, counters, a key-value cache) is lost.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lit_efficient.compat import packages, private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core.copier import Copier, Placeholder, swap_attributes
from lit_efficient.core.fingerprint import Fingerprint
from lit_efficient.core.interception import Arguments
from lit_efficient.core.tables import SMALL_TENSOR
from lit_efficient.core.tree import is_plain
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.recomputation.store import Kept
from lit_efficient.techniques.recomputation.surroundings import Surroundings

# An encoder-decoder cache holds caches, which hold layers.
_ARGUMENT_DEPTH = 3


@dataclass(frozen=True, slots=True)
class _Held(Placeholder):
    """A tensor without its graph, which would form a cycle with the graph that holds this."""

    value: Tensor | Kept | int
    """An integer numbers an input, which the call keeps."""
    requires_grad: bool = False
    is_private: bool = False
    """Each run gets its own copy, and may write to it."""

    def tensor(self, inputs: Sequence[Tensor], unwritten: Container[int]) -> Tensor:
        value = inputs[self.value] if isinstance(self.value, int) else self.value
        value = value.get() if isinstance(value, Kept) else value
        if not self.is_private or (isinstance(self.value, int) and self.value in unwritten):
            return value.detach().requires_grad_(self.requires_grad)
        value = Kept(value).get().detach()
        return _Tracked.apply(value, torch.empty(0, requires_grad=True)) if self.requires_grad else value


class _Tracked(torch.autograd.Function):
    """Makes a tensor need gradients without making it a leaf, which could not be changed in place."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(value)
        return value


def parents_of(module: nn.Module, name: str) -> list[nn.Module]:
    path = name.split(".")
    return [module.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


class ForwardState:
    """``block`` is all the layers of a block, or the ``Fingerprint`` of one that a check has shown to write nothing.

    The latter is not copied. With ``shares_batch``, nor are the inputs that need no gradient: they stay alive anyway.
    """

    def __init__(
        self,
        block: list[nn.Module] | Fingerprint,
        parents: list[nn.Module],
        arguments: Arguments,
        device: torch.device,
        *,
        shares_batch: bool = False,
    ) -> None:
        self._shares_batch = shares_batch
        self._checked = block.attributes if isinstance(block, Fingerprint) else {}
        self._surroundings = Surroundings(device)
        self._inputs: list[tuple[Tensor, int]] = []
        self._unwritten: set[int] = set()
        self._uncopied: list[tuple[Tensor, int, bool]] = []
        self._copied: list[Tensor] = []
        seen: dict[int, Any] = {}
        self._arguments = Copier(self._hold_argument, seen).copy(arguments, _ARGUMENT_DEPTH)
        inside, outside = Copier(self._hold_attribute, seen), Copier(_hold_as_it_is, seen)
        # Blocks and their hooks often report to a list or a dictionary of the model around them.
        self._attributes = [(layer, outside.attributes_of_layer(vars(layer), 0), 0) for layer in parents]
        if isinstance(block, Fingerprint):
            for weight in block.weights:
                self._share(weight)
        else:
            self._attributes[:0] = [(each, inside.attributes_of_layer(vars(each), 1), 1) for each in block]

    def inputs(self) -> list[Tensor]:
        """The tensors among the arguments that ``restored`` will need copies of."""
        return [tensor for tensor, _ in self._inputs]

    def note_return(self) -> None:
        """The first run has ended. An input that it has not written to needs no further copy for the second."""
        self._unwritten = {at for at, (each, version) in enumerate(self._inputs) if private.version(each) == version}
        self._inputs = []

    def uncopied(self) -> list[Tensor]:
        """The weights and other tensors that a second run shares with the first."""
        return [tensor for tensor, _, _ in self._uncopied]

    def copied_memory(self) -> set[int]:
        """The addresses of the buffers and attributes that a second run gets copies of."""
        return {tensor.untyped_storage().data_ptr() for tensor in self._copied}

    def was_written(self) -> bool:
        return private.versions(self.uncopied()) != [version for _, version, _ in self._uncopied]

    @contextmanager
    def restored(self, inputs: Sequence[Tensor]) -> Iterator[Arguments]:
        """Go back to this state for a while. Gives the arguments for the block."""
        with Attachments() as attachments:
            copier = Copier(partial(self._release, inputs), {}, attachments)
            layers = {layer: copier.attributes_of_layer(held, depth) for layer, held, depth in self._attributes}
            layers |= {layer: held.copy() for layer, held in self._checked.items()}
            for layer, attributes in layers.items():
                attributes.update(dict.fromkeys(_reporting_methods(layer), _report_nothing))
            swap_attributes(attachments, layers)
            for tensor, _, requires_grad in self._uncopied:
                if tensor.requires_grad != requires_grad:  # frozen for the length of the forward only
                    attachments.callback(tensor.requires_grad_, tensor.requires_grad)
                    tensor.requires_grad_(requires_grad)
            arguments = copier.copy(self._arguments, _ARGUMENT_DEPTH)
            self._surroundings.enter(attachments)
            yield arguments

    def _release(self, inputs: Sequence[Tensor], held: Tensor | _Held, depth: int) -> Tensor:
        return held.tensor(inputs, self._unwritten) if isinstance(held, _Held) else held

    def _hold_argument(self, tensor: Tensor, depth: int) -> Any:
        # What lies in a cache stays alive there, so a copy would double it.
        is_input = depth == _ARGUMENT_DEPTH and (tensor.requires_grad or not self._shares_batch)
        if not is_input or type(tensor) is not Tensor or not is_plain(tensor):
            return self._share(tensor)
        self._inputs.append((tensor, private.version(tensor)))
        return _Held(len(self._inputs) - 1, tensor.requires_grad, is_private=True)

    def _hold_attribute(self, tensor: Tensor, depth: int) -> Any:
        if type(tensor) is Tensor and is_plain(tensor) and not tensor.requires_grad and tensor.numel() <= SMALL_TENSOR:
            self._copied.append(tensor)
            return _Held(Kept(tensor), is_private=True)
        return self._share(tensor)

    def _share(self, tensor: Tensor) -> Any:
        held = _hold_as_it_is(tensor, 0)
        shared: Any = held.value if isinstance(held, _Held) else tensor
        self._uncopied.append((shared, private.version(shared), shared.requires_grad))
        return held


def _hold_as_it_is(tensor: Tensor, depth: int) -> Any:
    # Asking a deferred tensor for its node would compute it.
    return tensor if type(tensor) is Deferred or tensor.grad_fn is None else _Held(tensor.detach(), requires_grad=True)


def _reporting_methods(layer: nn.Module) -> tuple[str, ...]:
    if packages.is_a(layer, LightningModule):
        return "log", "log_dict"
    return ("forward", "update") if isinstance(layer, Metric) else ()


def _report_nothing(*args: Any, **kwargs: Any) -> None:
    pass
