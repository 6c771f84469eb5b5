"""One layer that may run in slices: its checks, and the guard on each real call."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torchmetrics import Metric

from lit_efficient.core import ambient, log, private, sites
from lit_efficient.core.attach import Attachments
from lit_efficient.core.blocks import batch_norm_in, router_in
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import RedoError, SettingsError
from lit_efficient.core.generators import states_outside_torch
from lit_efficient.core.interception import OWN_CHECKPOINT, Forward, checkpoint_within, checkpoints_itself
from lit_efficient.techniques.recomputation import call as recomputation
from lit_efficient.techniques.recomputation.forward_state import Arguments, ForwardState, Stateless, parents_of
from lit_efficient.techniques.recomputation.store import Store
from lit_efficient.core.settings import settings_of
from lit_efficient.techniques.recomputation.cuts import Cut, MixesError, form_of, join, tensors_of, without_caches
from lit_efficient.techniques.recomputation.independence import Independence, check_independence, refuse_log
from lit_efficient.techniques.batching.snapshot import Snapshot
from lit_efficient.techniques.batching.writes import WriteWatch, may_write

# A layer's memory is measured again for rows this many times as large.
MOST_GROWTH = 1.3
_MOST_FORMS, _MOST_FAILURES = 64, 3


class SlicedLayer:
    """With ``of_batch``, its slices are rows of the batch, which packing inside it has to know."""

    def __init__(self, trainer: Trainer, module: LightningModule, name: str, *, of_batch: bool) -> None:
        self._trainer, self._module, self._of_batch = trainer, module, of_batch
        self.name, self.layer, self._parents = name, module.get_submodule(name), parents_of(module, name)
        self._store = Store(trainer.strategy.root_device, offload=False)
        self._checked: dict[Hashable, Independence | str] = {}
        self._failures = 0
        self.obstacle: str | None = None
        """Why its last call was not in slices."""

    def independence(self, forward: Forward, arguments: Arguments, cuts: list[Cut], room: float) -> Independence | None:
        """The first of ``cuts`` that a check has cleared. A check is made for each new form of call and mode."""
        if self._failures >= _MOST_FAILURES:
            return None
        self.obstacle = self._known_obstacle(arguments) or (None if cuts else "its arguments show no rows")
        if self.obstacle is not None:
            return None
        grad, device = torch.is_grad_enabled(), self._store.device.type
        form = form_of(arguments), settings_of(self.layer), grad, torch.is_autocast_enabled(device)
        for cut in cuts:
            found = self._checked.get((form, cut))
            is_outgrown = isinstance(found, Independence) and (
                cut.values_in_a_row(arguments) > MOST_GROWTH * found.values_in_a_row
            )
            if (found is None and len(self._checked) < _MOST_FORMS) or is_outgrown:
                found = self._checked[form, cut] = self._check(forward, arguments, cut, room)
            if isinstance(found, Independence):
                self.obstacle = None
                return found
            self.obstacle = self.obstacle or found or "it is called in too many ways to check them all"
        return None

    def run(self, forward: Forward, arguments: Arguments, found: Independence, sizes: Sequence[int], kept: int) -> Any:
        """All but the last ``kept`` slices are recomputed. After a ``MixesError`` nothing has changed."""
        if private.in_backward():  # the second run of a checkpoint around it
            return join(self._slices(forward, arguments, found, sizes, kept, None), found.axes, sizes)
        guard = _Guard(self._module, self._parents, self.layer, found.first_writes)
        try:
            with Attachments() as attachments:
                attachments.set(self._module, "log", refuse_log)
                return join(self._slices(forward, arguments, found, sizes, kept, guard), found.axes, sizes)
        except (SettingsError, RedoError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.obstacle = str(error) if isinstance(error, MixesError) else f"a slice fails ({log.summary(error)})"
        self._failures += 1
        if recomputation.is_running():  # that has recorded the slices, and would expect them again
            raise RedoError(self._give_up(self.obstacle))
        guard.before.restore()
        raise MixesError(self.obstacle)

    def _slices(
        self,
        forward: Forward,
        arguments: Arguments,
        found: Independence,
        sizes: Sequence[int],
        kept: int,
        guard: "_Guard | None",
    ) -> list[Any]:
        trained = any(each.requires_grad for each in (*self.layer.parameters(), *tensors_of(arguments).values()))
        recomputed = (len(sizes) - kept) * (trained and torch.is_grad_enabled())
        spans, outputs = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])], []
        layers: nn.Module | Stateless = self.layer
        checkpointing = [each for each in self.layer.modules() if checkpoints_itself(each)]
        for index, (rows, part) in enumerate(zip(spans, found.cut.slices(arguments, sizes), strict=True)):
            context = partial(ambient.rows_in_play, (rows, sum(sizes))) if self._of_batch else nullcontext
            with ambient.entered(context), Attachments() as attachments:
                for each in checkpointing:
                    attachments.wrap(each, OWN_CHECKPOINT, partial(checkpoint_within, context))
                is_settled = index > 0 or not found.first_writes
                if is_settled and index < recomputed and (checkpointing or not isinstance(layers, Stateless)):
                    layers = Stateless(self.layer)
                with nullcontext() if guard is None else guard.watching():
                    output = (
                        self._recomputed(forward, part, layers) if index < recomputed else forward(*part[0], **part[1])
                    )
            outputs.append(without_caches(output, self._refuse_cache))
            if guard is not None and (index < 2 or index == len(sizes) - 1):
                guard.judge(is_first=index == 0)
        return outputs

    def _recomputed(self, forward: Forward, arguments: Arguments, layers: nn.Module | Stateless) -> Any:
        group = self._store.new_group()
        state = ForwardState(layers, self._parents, arguments, group)
        call = recomputation.RecomputedCall(forward, state, self._give_up)
        output = call.run(*arguments, group, is_thorough=False)
        if call.has_written:
            raise MixesError(recomputation.WRITES)
        call.drop()
        return output

    def _give_up(self, obstacle: str) -> str:
        self._failures, self.obstacle = _MOST_FAILURES, obstacle
        return f"Slices of {self.name} would give wrong gradients: {obstacle}."

    def _refuse_cache(self) -> NoReturn:
        raise RedoError(self._give_up("the step reads its key-value cache; call it with `use_cache=True`"))

    def _known_obstacle(self, arguments: Arguments) -> str | None:
        inner = [each for each in self.layer.modules() if each is not self.layer]
        hooks = private.call_hooks(inner) if inner else []
        if sites.are_users(hooks) or (hooks and private.outputs_being_collected()):
            return "a hook watches a layer inside it"
        if any(isinstance(each, Metric) for each in inner):
            return "it holds a metric"
        if any(map(nn.parameter.is_lazy, self.layer.parameters())):
            return "its weights do not exist yet"
        if arguments[1].get("use_cache"):
            return "its key-value cache is asked for"
        return batch_norm_in(self.layer) or router_in(self.layer)

    def _check(self, forward: Forward, arguments: Arguments, cut: Cut, room: float) -> Independence | str:
        try:
            return check_independence(self._trainer, self._module, self.layer, forward, arguments, cut, room)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, SettingsError):
                raise
            return str(error) if isinstance(error, MixesError) else f"it fails on a few rows ({log.summary(error)})"


class _Guard:
    """A check has seen only some rows of one call."""

    def __init__(
        self, module: LightningModule, parents: list[nn.Module], layer: nn.Module, first_writes: frozenset[str]
    ) -> None:
        layers = private.layers_of(layer)
        self._take = partial(Snapshot, module, module.device, [*parents, *layers], with_written=False)
        self.before = self._latest = self._take()
        self._writes = WriteWatch(lambda: chain(private.weights_of(layer), layer.buffers()), self.before.keep)
        self._writes.breaks_graphs, self._may_write = True, any(map(may_write, layers))
        self._first_writes, self._generators = first_writes, states_outside_torch()
        self._branches: list[sites.Branches] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._branches.append(set())
        with Attachments() as attachments:
            if self._may_write:
                attachments.enter_context(self._writes.seeing_new_data())
                attachments.enter_context(self._writes)
            with sites.noting_branches(self._branches[-1]):
                yield

    def judge(self, *, is_first: bool) -> None:
        if self._writes.saw_uncopied:
            raise MixesError(recomputation.WRITES)
        changes = self._latest.changes().keys()
        if unexpected := changes - (self._first_writes if is_first else set()):
            raise MixesError(f"it changes {min(unexpected)}")
        if changes:
            self._latest = self._take()
        if states_outside_torch() != self._generators:
            raise MixesError("it draws from a generator of Python or NumPy")
        if mixed := sites.differing(self._branches):
            raise MixesError(f"its slices go different ways at {min(mixed)}")
