"""Decides, call by call, whether a block's activations can be dropped, and checks that they come back the same."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lit_efficient.core import log, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.interception import (
    OWN_CHECKPOINT,
    Forward,
    checkpoints_in_forward,
    checkpoints_itself,
    checkpoints_whole_call,
    intercept,
    no_checkpoint,
)
from lit_efficient.core.order import Stage
from lit_efficient.techniques.checkpointing.checks import OutputSample, checksums
from lit_efficient.techniques.checkpointing.forward_state import ForwardState
from lit_efficient.techniques.checkpointing.recomputation import Recomputation
from lit_efficient.techniques.checkpointing.selective_policy import DearResults, Position
from lit_efficient.techniques.checkpointing.store import Store

_SELECTIVE_SHARE = 0.4
_EARLY_CHECKS = (16, 256)
_CALLS_BETWEEN_CHECKS = 4096


@dataclass
class _History:
    calls: int = 0
    worth_keeping: set[Position] | None = None
    passed: set[str] = field(default_factory=set)
    """The blocks whose second run has matched their first. Blocks that are built alike may still act differently."""

    def is_check_due(self, name: str) -> bool:
        return name not in self.passed or self.calls in _EARLY_CHECKS or self.calls % _CALLS_BETWEEN_CHECKS == 0


@dataclass
class Kind:
    """What is known about blocks that are built alike."""

    obstacle: str | None = None
    first: str | None = None
    real: _History = field(default_factory=_History)
    trials: _History = field(default_factory=_History)
    """Kept apart: uncompiled and with randomness off, trial steps prove nothing about real ones."""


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

    def attach(self, attachments: Attachments) -> None:
        intercept(attachments, self.layer, Stage.CHECKPOINTING, self.call)
        if checkpoints_whole_call(self.layer) and not checkpoints_in_forward(self.layer) and not self._kind.obstacle:
            attachments.wrap(self.layer, OWN_CHECKPOINT, _only_inside_another_checkpoint)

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
        if private.inside_function_transform():
            return "it runs under `torch.func`"
        if private.parametrizations_are_cached() and any(map(parametrize.is_parametrized, self.layer.modules())):
            return "it runs under `parametrize.cached()`"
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
        history = self._kind.trials if private.compiler_is_off() else self._kind.real
        history.calls += 1
        self._kind.first = self._kind.first or self.name
        group = self._store.new_group()
        moment = ForwardState(self.layer, self._parents, (args, kwargs), group)
        dear = DearResults(self._store.device, history.worth_keeping) if self._is_selective else None
        recomputation = Recomputation(self.name, forward, moment, group, dear)
        before = checksums(moment.uncopied()) if history.is_check_due(self.name) else None
        has_passed = self.name in history.passed
        # The first block of a kind is checked without its kept results; for all, that would cost as much as `full`.
        if not has_passed and dear is not None and self.name != self._kind.first:
            recomputation.glimpses = []
        with recomputation.recording() as saved:
            output = forward(*args, **kwargs)
        if moment.was_written() or (before is not None and not torch.equal(before, checksums(moment.uncopied()))):
            self._give_up("its forward writes to a weight, a large buffer or a cache in place")
            return output
        if before is not None:
            # Not at once: a second run now would add to what hooks are collecting for this step's loss.
            sample = OutputSample(output, recomputation.glimpses or [], self._store.device)
            recomputation.on_output = partial(self._check_in_backward, history, has_passed, sample)
        saved_bytes = _activation_bytes(saved, self.layer)
        if dear is not None:
            history.worth_keeping = dear.keep_best(_SELECTIVE_SHARE * saved_bytes - group.bytes, group)
        self.sizes = (saved_bytes, group.bytes)
        recomputation.drop()
        group.close()
        return output

    def _give_up(self, obstacle: str) -> None:
        self._kind.obstacle = obstacle
        log.warn(f"ActivationCheckpointing leaves {self.name} and the blocks like it unchanged: {obstacle}.")

    def _check_in_backward(
        self, history: _History, had_passed: bool, sample: OutputSample, output: Any, glimpses: list[Tensor]
    ) -> None:
        cause = (
            "it reads something outside itself, such as a global variable or generator, that changes before backward"
        )
        if sample.matches(output, glimpses):
            history.passed.add(self.name)
        elif had_passed:
            self._give_up(f"{cause}, so its recent gradients may have been wrong")
        else:
            self._kind.obstacle = cause  # for whoever catches the error and runs the step again
            raise RuntimeError(
                f"ActivationCheckpointing would give wrong gradients for {self.name}: {cause}. "
                "Pass that to the block as an argument, or name other layers with `blocks`."
            )


def _only_inside_another_checkpoint(own: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """That one runs the layer again after the step, with its own checkpointing back, and expects the same work."""
    is_inside = private.inside_torch_checkpoint() or private.in_backward()
    return (own if is_inside else no_checkpoint)(function, *args, **kwargs)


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
