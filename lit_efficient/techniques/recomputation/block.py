"""Stands in front of a block that may be recomputed, and decides call by call whether its activations can be dropped.

``ActivationCheckpointing`` gives a block a policy, and it then always drops them. Under a memory limit any other block
holds them until room runs short.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrize

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, probe, steps, tree
from lit_efficient.core.blocks import Layers, kind_of, talks_to_other_ranks
from lit_efficient.core.devices import read_later
from lit_efficient.core.interception import (
    OWN_CHECKPOINT,
    Arguments,
    Forward,
    checkpoints_in_forward,
    checkpoints_whole_call,
    intercept,
    no_checkpoint,
)
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Run
from lit_efficient.deferred.tensor import Deferred, plain
from lit_efficient.techniques.recomputation import call as recomputation
from lit_efficient.techniques.recomputation.forward_state import ForwardState, parents_of
from lit_efficient.techniques.recomputation.hooks import UsersHooks
from lit_efficient.techniques.recomputation.room import CountedRoom, Means, means
from lit_efficient.techniques.recomputation.selective_policy import Position, SelectivePolicy, traced_contexts
from lit_efficient.techniques.recomputation.store import Store
from lit_efficient.techniques.recomputation.tiles import Tiles

_SELECTIVE_SHARE = 0.4
_TRANSFORM = "it runs under or uses `torch.func`"


@dataclass
class Family:
    """What is known about blocks that are built alike."""

    obstacle: str | None = None
    worth_keeping: dict[bool, set[Position]] = field(default_factory=dict)
    """By whether the compiler is off, as in trials."""


class RecomputedBlocks:
    """A service of the run. It binds each block once, whichever technique asks first."""

    def __init__(self, run: Run) -> None:
        self._run, self.store = run, Store(run.trainer.strategy.root_device)
        self.named: Layers | None = None
        """The blocks that the user has named, if any."""
        self._families: dict[Hashable, Family] = {}
        self._blocks: dict[str, RecomputedBlock] = {}

    def bound(self, name: str) -> "RecomputedBlock":
        if name not in self._blocks:
            family = self._families.setdefault(kind_of(self._run.module.get_submodule(name)), Family())
            self._blocks[name] = RecomputedBlock(self._run, name, family, self.store)
        return self._blocks[name]


class RecomputedBlock:
    """The handler of one block's calls. It makes each call plainly, or in a way that can be recomputed."""

    def __init__(self, run: Run, name: str, family: Family, store: Store) -> None:
        self.name, self.layer = name, run.module.get_submodule(name)
        self._parents, self._family, self._store = parents_of(run.module, name), family, store
        self.policy: str | None = None
        self.parks = False
        self.spares_deferred = False
        """Whether a call on deferred tensors is left as it is. Recomputing it would need their padding."""
        self.tiles = Tiles(run, name)
        self.sizes = (0, 0)
        """The bytes that a call saved for backward, and those that were kept instead."""
        self._passed_over: str | None = "it did not run with gradients in the first batch"
        self._has_run = False
        # Ranks drop different blocks, and the others would not join in a second exchange.
        self._is_local = run.trainer.world_size == 1 or not talks_to_other_ranks(self.layer)
        intercept(run.lasting, self.layer, Stage.CHECKPOINTING, self.call, always=True)
        if checkpoints_whole_call(self.layer) and not checkpoints_in_forward(self.layer):
            run.lasting.wrap(self.layer, OWN_CHECKPOINT, self._own_checkpoint)

    @property
    def why_unchanged(self) -> str | None:
        return self._family.obstacle or self._passed_over

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            is_asked = (self.policy is not None or means) and not ambient.checks
            return self._call_eagerly(forward, args, kwargs) if is_asked else forward(*args, **kwargs)
        if self.policy is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        def traced() -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            # The compiler has given up on the block, and torch's second run would repeat its side effects.
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):
                return self._call_eagerly(forward, args, kwargs)

        self._passed_over = None
        options: dict[str, Any] = {"context_fn": traced_contexts} if self.policy == "selective" else {}
        # By its full name, since the compiler knows it by what stands there, and packing may have put a stand-in.
        return torch.utils.checkpoint.checkpoint(traced, use_reentrant=False, **options)

    @private.never_compiled
    def _call_eagerly(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = steps.running[-1] if steps.running else None
        own = means[-1] if means else Means(recomputes=False)
        room = step.room if step is not None and isinstance(step.room, CountedRoom) and not ambient.slices else None
        policy = self.policy if private.in_backward() or (step and step.hook == steps.TRAINING) else None
        has_tiles = policy == "tiled" or (own.tiles and own.recomputes)
        is_wanted = own.recomputes and self._is_local and (own.at_once or (room and room.live >= room.recomputes_from))
        with Attachments() as attachments:
            if has_tiles:
                self.tiles.bind()
                tiled = own._replace(tiles=True, tilings={} if own.tilings is None else own.tilings)
                attachments.enter_context(ambient.entered(partial(ambient.pushed, means, tiled)))
            if not torch.is_grad_enabled() or not (policy or is_wanted):
                return forward(*args, **kwargs)
            layers = private.layers_of(self.layer)
            if (reason := self._family.obstacle or self._reason_to_pass(layers, args, kwargs)) is not None:
                self._passed_over = self._passed_over and reason
                return forward(*args, **kwargs)
            self._passed_over = None
            for layer in (each for each in layers if OWN_CHECKPOINT in vars(each)):
                attachments.set(layer, OWN_CHECKPOINT, no_checkpoint)
            if tree.found_in((args, kwargs), Deferred):
                args, kwargs = plain((args, kwargs), f"the recomputation of {self.name}")
            # Compiled code would get a graph for each call's hooks, and kept results go by the order of operations.
            if not ambient.graphs and UsersHooks(layers[1:], self._store.device, attachments).are_any:
                policy = policy and "full"
            try:
                return self._checkpoint(layers, forward, (args, kwargs), policy, room, at_once=own.at_once)
            except RuntimeError as error:
                if "saved tensor hooks" in str(error) and policy is None and room and room.can_call_again:
                    self._family.obstacle = _TRANSFORM
                    raise CallAgainError from None
                raise

    def _reason_to_pass(self, layers: list[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if recomputation.is_recomputed_by_others():
            return "the model checkpoints it by itself"
        if private.is_transformed():
            return _TRANSFORM
        if self.spares_deferred and tree.found_in((args, kwargs), Deferred):
            return "it works on the real tokens alone"
        if private.parametrizations_are_cached() and any(map(parametrize.is_parametrized, layers)):
            return "it runs under `parametrize.cached()`"
        weights = private.weights_in(layers)
        tensors: chain[Any] = chain(weights, *(private.buffer_table(each).values() for each in layers))
        if any(map(nn.parameter.is_lazy, tensors)):
            self._passed_over = None  # from the next call on it is checkpointed
            return "its weights do not exist yet"
        if any(each.requires_grad for each in weights) or any(
            each.requires_grad for each in tree.tensors((args, kwargs))
        ):
            return None
        return "it is frozen, like all before it, and so keeps no activations"

    def _checkpoint(
        self,
        layers: list[nn.Module],
        forward: Forward,
        arguments: Arguments,
        policy: str | None,
        room: CountedRoom | None,
        *,
        at_once: bool,
    ) -> Any:
        is_eager, group = private.compiler_is_off(), self._store.new_group()
        # Inside a slice that is recomputed itself, kept results would outlive the slice.
        is_selective = policy == "selective" and not (at_once or recomputation.is_running())
        is_selective &= not any(each.are_captured for each in ambient.graphs)
        selective = SelectivePolicy(group.device, self._family.worth_keeping.get(is_eager)) if is_selective else None
        state = ForwardState(layers, self._parents, arguments, group.device)
        give_up = partial(_give_up, self._family, self.name, is_asked=policy is not None)
        call = recomputation.RecomputedCall(forward, state, group, give_up, selective or recomputation.Policy())
        if room is not None:
            room.before_layer()
        before, output = probe.checksum(state.uncopied()), call.run(*arguments)
        call.was_written = read_later(probe.differs(before, probe.checksum(state.uncopied())))
        # After a block's first call an accelerator's host does not wait, and so learns of a write only in backward.
        is_first, self._has_run = not self._has_run, self._has_run or not is_eager
        if state.was_written() or ((before.is_cpu or is_first) and call.was_written()):
            give_up(recomputation.WRITES)
            return output
        if is_first or selective is not None or room is not None:
            saved = recomputation.activations(call.saved_tensors(), private.weights_in(layers))
            size = recomputation.bytes_held_by(saved)
            if selective is not None:
                room_left = _SELECTIVE_SHARE * size - group.bytes
                self._family.worth_keeping[is_eager] = selective.keep_best(room_left, group)
            self.sizes = (size, group.bytes)
            if room is not None:
                room.after_layer(saved)
            del saved
        if room is not None and policy is None:
            room.hold(call, self.sizes[0], is_block=True, at_once=at_once)
        else:
            call.drop()
            if room is not None:
                room.may_park(group)
        if self.parks or (at_once and room is not None):
            group.park()
        return output

    def _own_checkpoint(self, own: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Older transformers checkpoints around the block. A policy takes its place, unless that would be run again."""
        is_replaced = self.policy and not self._family.obstacle and not recomputation.is_recomputed_by_others()
        return (no_checkpoint if is_replaced else own)(function, *args, **kwargs)


class CallAgainError(BaseException):
    """Has ``ladder`` make the outermost layer's call again. Not an ``Exception``, which the model might catch."""


def _give_up(family: Family, name: str, obstacle: str, *, is_asked: bool) -> str:
    if family.obstacle is None:
        (log.warn if is_asked else log.detail)(
            f"ActivationCheckpointing leaves {name} and the blocks like it unchanged: {obstacle}."
        )
    family.obstacle = obstacle
    other = "name other layers with `blocks`" if is_asked else "give the strategy `exclude: [ActivationCheckpointing]`"
    return (
        f"ActivationCheckpointing would give wrong gradients for {name}: {obstacle}. "
        f"Pass what it reads to the block as an argument, or {other}."
    )
