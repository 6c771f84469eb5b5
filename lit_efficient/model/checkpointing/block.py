"""Decides, call by call, whether a block's activations can be dropped, and checks that they come back the same."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.core import log, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.model.checkpointing.checks import OutputSample, checksums
from lit_efficient.model.checkpointing.dear_results import DearResults, Position
from lit_efficient.model.checkpointing.moment import Moment
from lit_efficient.model.checkpointing.recomputation import Recomputation
from lit_efficient.model.checkpointing.store import Store
from lit_efficient.model.interception import OWN_CHECKPOINT, Forward, checkpoints_itself, no_checkpoint

_SELECTIVE_SHARE = 0.4
_EARLY_CHECKS = (1, 16, 256)
_CALLS_BETWEEN_CHECKS = 4096
_OUTSIDE_STATE = "a second run gives another output, so it depends on something outside itself and its arguments"


@dataclass
class Kind:
    """What is known about blocks that are built alike."""

    obstacle: str | None = None
    calls: Counter[bool] = field(default_factory=Counter)
    """Trial steps are counted apart: with randomness off, they prove nothing about real ones."""
    worth_keeping: dict[bool, set[Position]] = field(default_factory=dict)


class CheckpointedBlock:
    def __init__(self, module: nn.Module, name: str, kind: Kind, store: Store, policy: str) -> None:
        self.name, self.layer = name, module.get_submodule(name)
        path = name.split(".")
        self._parents = [module.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        self._kind, self._store, self._is_selective = kind, store, policy == "selective"
        self.sizes = (0, 0)
        """The bytes that the last call saved for backward, and those that were kept instead."""
        self._passed_over: str | None = "it did not run with gradients in the first batch"

    @property
    def why_unchanged(self) -> str | None:
        return self._kind.obstacle or self._passed_over

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return self._call_with_gradients(forward, args, kwargs, torch.compiler.is_compiling())

    @private.never_compiled
    def _call_with_gradients(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool
    ) -> Any:
        reason = self._kind.obstacle or self._reason_to_pass(args, kwargs)
        if reason is not None:
            self._passed_over = self._passed_over and reason
            return forward(*args, **kwargs)
        if traced and self._passed_over:
            log.warn(
                "ActivationCheckpointing runs its blocks eagerly inside your own `torch.compile`. "
                "Remove that and add the `Compile` callback, which works with checkpointing."
            )
        self._passed_over = None
        with Attachments() as attachments:
            for layer in filter(checkpoints_itself, self.layer.modules()):
                attachments.set(layer, OWN_CHECKPOINT, no_checkpoint)
            return self._checkpoint(forward, args, kwargs)

    def _reason_to_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if private.inside_torch_checkpoint() or private.in_backward():
            return "the model checkpoints it by itself"
        if not private.can_hook_saved_tensors():
            return "it runs under `torch.func`"
        weights = list(self.layer.parameters())
        if any(map(nn.parameter.is_lazy, chain(weights, self.layer.buffers()))):
            self._passed_over = None  # from the next call on it is checkpointed
            return "its weights do not exist yet"
        if any(weight.requires_grad for weight in weights):
            return None
        if any(isinstance(each, Tensor) and each.requires_grad for each in tree.leaves((args, kwargs)).values()):
            return None
        return "it is frozen, like all before it, and so keeps no activations"

    def _checkpoint(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind, in_trial = self._kind, private.compiler_is_off()
        number = kind.calls[in_trial] + 1
        is_checked = number in _EARLY_CHECKS or number % _CALLS_BETWEEN_CHECKS == 0
        group = self._store.new_group()
        moment = Moment(self.layer, self._parents, (args, kwargs), group)
        dear = DearResults(self._store.device, kind.worth_keeping.get(in_trial)) if self._is_selective else None
        recomputation = Recomputation(self.name, forward, moment, group, dear)
        before = checksums(moment.uncopied()) if is_checked else None
        with recomputation.recording() as saved:
            output = forward(*args, **kwargs)
        obstacle = self._written(moment, before)
        if obstacle is None and is_checked and saved:
            sample = OutputSample(output, self._store.device)
            obstacle = _why_not_repeatable(recomputation, sample)
            recomputation.on_output = lambda again: self._check_in_backward(sample, again, is_first=number == 1)
        kind.calls[in_trial] = number
        if obstacle is not None:
            kind.obstacle = obstacle
            log.warn(f"ActivationCheckpointing leaves {self.name} and the blocks like it unchanged: {obstacle}.")
            return output
        saved_bytes = _activation_bytes(saved, self.layer)
        if dear is not None:
            kind.worth_keeping[in_trial] = dear.keep_best(_SELECTIVE_SHARE * saved_bytes - group.bytes, group)
        self.sizes = (saved_bytes, group.bytes)
        recomputation.drop()
        group.close()
        return output

    def _written(self, moment: Moment, before: Tensor | None) -> str | None:
        if moment.was_written() or (before is not None and not torch.equal(before, checksums(moment.uncopied()))):
            return "its forward writes to a weight, a large buffer or a cache in place"
        return None

    def _check_in_backward(self, sample: OutputSample, output: Any, *, is_first: bool) -> None:
        if sample.matches(output):
            return
        cause = f"{self.name} gave another output in backward than in forward: something that it reads has changed"
        if is_first:
            raise RuntimeError(
                f"ActivationCheckpointing would give wrong gradients. {cause}, such as a global variable. "
                "Pass that to the block as an argument, or name other layers with `blocks`."
            )
        self._kind.obstacle = _OUTSIDE_STATE
        log.warn(f"ActivationCheckpointing stops for some blocks, whose recent gradients may be wrong. {cause}.")


def _why_not_repeatable(recomputation: Recomputation, sample: OutputSample) -> str | None:
    try:
        return None if sample.matches(recomputation.rehearse()) else _OUTSIDE_STATE
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it cannot be run a second time ({log.summary(error)})"


def _activation_bytes(saved: list[Tensor], block: nn.Module) -> int:
    """The memory of the saved tensors, apart from the weights and autocast's copies of them."""
    weights = [weight for weight in block.parameters() if type(weight) is nn.Parameter and not weight.is_sparse]
    own = {weight.untyped_storage().data_ptr() for weight in weights}
    dtypes = {shape: weight.dtype for weight in weights for shape in (weight.shape, weight.shape[::-1])}
    storages = [
        tensor.untyped_storage()
        for tensor in saved
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if dtypes.get(tensor.shape, tensor.dtype) == tensor.dtype
    ]
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() not in own}.values())
