"""Decides, call by call, whether a block's activations can be dropped."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from lit_efficient.core import ambient, log, private, tree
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
from lit_efficient.techniques.recomputation import call as recomputation
from lit_efficient.techniques.recomputation.forward_state import ForwardState, parents_of
from lit_efficient.techniques.recomputation.store import Store
from lit_efficient.core.technique import Run
from lit_efficient.techniques.recomputation.selective_policy import Position, SelectivePolicy, traced_contexts
from lit_efficient.techniques.recomputation.tiles import Tiles

_SELECTIVE_SHARE = 0.4
_EARLY_CHECKS = (16, 256)
_CALLS_BETWEEN_CHECKS = 4096


@dataclass
class Kind:
    """What is known about blocks that are built alike."""

    obstacle: str | None = None
    worth_keeping: dict[bool, set[Position]] = field(default_factory=dict)
    """By whether the compiler is off, as in trials."""


class CheckpointedBlock:
    def __init__(self, run: Run, name: str, kind: Kind, store: Store, policy: str) -> None:
        module = run.module
        self.tiles = Tiles(run.trainer, module, name) if policy == "tiled" else None
        self.name, self.layer, self._parents = name, module.get_submodule(name), parents_of(module, name)
        self._kind, self._store, self._is_selective = kind, store, policy == "selective"
        self.sizes = (0, 0)
        """The bytes that the last call saved for backward, and those that were kept instead."""
        self._passed_over: str | None = "it did not run with gradients in the first batch"
        self._calls = 0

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
        if not torch.compiler.is_compiling():
            return self._call_eagerly(forward, args, kwargs)

        def traced() -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            # The compiler has given up on the block, and torch's second run would repeat its side effects.
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):
                return self._call_eagerly(forward, args, kwargs)

        self._passed_over = None
        if self._is_selective:
            return checkpoint(traced, use_reentrant=False, context_fn=traced_contexts)
        return checkpoint(traced, use_reentrant=False)

    @private.never_compiled
    def _call_eagerly(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = self._kind.obstacle or self._reason_to_pass(args, kwargs)
        if reason is not None:
            self._passed_over = self._passed_over and reason
            return forward(*args, **kwargs)
        self._passed_over = None
        with Attachments() as attachments:
            for layer in filter(checkpoints_itself, private.layers_of(self.layer)):
                attachments.set(layer, OWN_CHECKPOINT, no_checkpoint)
            if self.tiles is not None:
                self.tiles.attach(attachments)
            return self._checkpoint(forward, args, kwargs)

    def _reason_to_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if recomputation.is_recomputed_by_others():
            return "the model checkpoints it by itself"
        if private.inside_function_transform():
            return "it runs under `torch.func`"
        if private.parametrizations_are_cached() and any(
            map(parametrize.is_parametrized, private.layers_of(self.layer))
        ):
            return "it runs under `parametrize.cached()`"
        weights = private.weights_of(self.layer)
        if any(map(nn.parameter.is_lazy, chain(weights, self.layer.buffers()))):
            self._passed_over = None  # from the next call on it is checkpointed
            return "its weights do not exist yet"
        if any(weight.requires_grad for weight in weights):
            return None
        if any(isinstance(each, Tensor) and each.requires_grad for each in tree.leaves((args, kwargs)).values()):
            return None
        return "it is frozen, like all before it, and so keeps no activations"

    def _checkpoint(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_eager, group = private.compiler_is_off(), self._store.new_group()
        is_thorough = self._calls % _CALLS_BETWEEN_CHECKS == 0 or self._calls in _EARLY_CHECKS
        self._calls += not is_eager or not self._calls
        # Inside a slice that is recomputed itself, kept results would outlive the slice.
        is_selective = self._is_selective and not recomputation.is_running()
        is_selective &= not any(each.are_captured for each in ambient.graphs)
        policy = SelectivePolicy(group.device, self._kind.worth_keeping.get(is_eager)) if is_selective else None
        state = ForwardState(self.layer, self._parents, (args, kwargs), group)
        call = recomputation.RecomputedCall(forward, state, partial(_give_up, self._kind, self.name), policy)
        output = call.run(args, kwargs, group, is_thorough=is_thorough)
        if call.has_written:
            _give_up(self._kind, self.name, recomputation.WRITES)
            return output
        saved_bytes = _activation_bytes(call.saved_tensors(), self.layer)
        if policy is not None:
            self._kind.worth_keeping[is_eager] = policy.keep_best(_SELECTIVE_SHARE * saved_bytes - group.bytes, group)
        self.sizes = (saved_bytes, group.bytes)
        call.drop()
        group.close()
        return output


def _give_up(kind: Kind, name: str, obstacle: str) -> str:
    if kind.obstacle is None:
        log.warn(f"ActivationCheckpointing leaves {name} and the blocks like it unchanged: {obstacle}.")
    kind.obstacle = obstacle
    return (
        f"ActivationCheckpointing would give wrong gradients for {name}: {obstacle}. "
        "Pass what it reads to the block as an argument, or name other layers with `blocks`."
    )


def _only_inside_another_checkpoint(own: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """That one runs the layer again after the step, with its own checkpointing back, and expects the same work."""
    return (own if recomputation.is_recomputed_by_others() else no_checkpoint)(function, *args, **kwargs)


def _activation_bytes(saved: list[Tensor], block: nn.Module) -> int:
    """The memory of the saved tensors, apart from the weights and autocast's copies of them."""
    weights = [weight for weight in private.weights_of(block) if type(weight) is nn.Parameter and not weight.is_sparse]
    own = {weight.untyped_storage().data_ptr() for weight in weights}
    dtypes = {shape: weight.dtype for weight in weights for shape in (weight.shape, weight.shape[::-1])}
    storages = [
        tensor.untyped_storage()
        for tensor in saved
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if dtypes.get(tensor.shape, tensor.dtype) == tensor.dtype
    ]
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() not in own}.values())
