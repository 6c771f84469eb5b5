"""Stands in front of one block: runs it on the real tokens, and returns deferred tensors of the padded shape.

Their recipe is the block's own call. If the step reads the padding, that call is made, and the block runs padded in
that kind of step from then on.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, log, tree
from lit_efficient.core.copier import swap_attributes
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import DeferredError, MemoryLimitError, SettingsError
from lit_efficient.core.fingerprint import Findings, Fingerprint
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.interception import Arguments, Forward, caches_in
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.deferred.recipe import Call, Held, Recipe, View, stale
from lit_efficient.deferred.tensor import Deferred, deferred, plain
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.attention.ways_in import WaysIn
from lit_efficient.techniques.packing import caches
from lit_efficient.techniques.packing.arguments import BlockCall, hidden_in, read_call
from lit_efficient.techniques.packing.batch import PackedBatch
from lit_efficient.techniques.packing.checks import Cleared, find_way
from lit_efficient.techniques.packing.packed_row import Result
from lit_efficient.techniques.packing.packer import Packer
from lit_efficient.techniques.packing.tokens import SeesPaddingError

Kind = tuple[str, bool]
"""The kind of a call: the name of the step that it is part of, and whether gradients are on."""
Caches = dict[tree.Path, Any]

_MOST_MISREAD_BATCHES = 4


class PackedBlock:
    """The handler of one block. For each kind of call it remembers whether the block can be packed, and how."""

    def __init__(self, name: str, layer: nn.Module, packer: Packer) -> None:
        self.name, self.layer, self._packer = name, layer, packer
        self.error = 0.0
        """The largest relative error that a check of this block has measured."""
        self._findings: Findings[Cleared] | None = None
        self._outcomes: dict[Kind, Cleared | str] = {}
        self._reads: dict[Kind, str] = {}
        self._first_steps: dict[Kind, int] = {}
        self._misread = 0

    def is_packed_in(self, hook: str) -> bool:
        return any(isinstance(self._latest((hook, each)), Cleared) for each in (True, False))

    def outcome(self, hook: str) -> str | None:
        """How it has last run in that step, for the report. ``None`` if it has had no padded batch."""
        found = self._latest((hook, True)) or self._latest((hook, False))
        if not isinstance(found, Cleared):
            return found and f"padded, as {found}"
        return str(found.way) + f"; not one row, as {found.why_not_one_row}" * (found.why_not_one_row is not None)

    def _latest(self, kind: Kind) -> Cleared | str | None:
        return self._reads.get(kind) or self._outcomes.get(kind)

    def call(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, tensors = self._packer.checkpoints.around(forward), tree.found_in((args, kwargs))
        hidden = hidden_in(tensors)
        batch = None if hidden is None else self._packer.batch_for(hidden.shape[0], hidden.shape[1])
        if batch is not None:
            own = caches_in(args, kwargs)
            call = read_call(self.layer, _without(args, kwargs, own), tensors, batch)
            if call is not None and (output := self._call_packed(forward, call, own)) is not None:
                return output
        if Deferred in map(type, tensors):
            args, kwargs = plain((args, kwargs), f"{self.name}, which runs padded")
        return forward(*args, **kwargs)

    def _call_packed(self, forward: Forward, call: BlockCall, own: Caches) -> Any:
        """Run the block packed, or return ``None`` to have it run padded. That is safe, as the block writes nothing."""
        batch, step = call.batch, self._packer.step
        if step is None or private.in_backward():  # the recomputation of a slice does what its forward did
            kind, found = batch.shared.get((self, call.form), (None, None))
            return found and self._deferred(forward, call, own, kind, found, found.way.run(forward, call))
        kind = step.hook, torch.is_grad_enabled()
        found = self._outcomes[kind] = self._choose(kind, call, own)
        self._packer.ways[self] = found if isinstance(found, Cleared) else None
        if isinstance(found, Cleared):
            if not kind[1] and self._first_steps.setdefault(kind, self._packer.steps) == self._packer.steps:
                return self._watched(forward, call, own, kind)
            try:
                restore = remember_generators(batch.device, only_torchs=True) if found.draws else None
                result = found.way.run(forward, call)
            except (SettingsError, MemoryLimitError, DeferredError):
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._outcomes[kind] = self._after_failure(batch, error)
            else:
                self._misread, batch.shared[self, call.form] = 0, (kind, found)
                self._packer.count(result.positions, call.tokens.is_real.size)
                return self._deferred(forward, call, own, kind, found, result, restore)
        self._packer.count(call.tokens.is_real.size, call.tokens.is_real.size)
        return None

    def _choose(self, kind: Kind, call: BlockCall, own: Caches) -> Cleared | str:
        """Return how to pack this call, or the reason why not. The block is checked first if its state is new."""
        if not all([self._is_first_with(each, call.batch) for each in own.values()]):  # noqa: C419
            return "its key-value cache holds earlier tokens"
        if kind in self._reads or call.batch.is_misread:
            return self._reads.get(kind) or str(SeesPaddingError())
        if self._findings is None:
            self._packer.run.service(WaysIn)
            self._packer.checkpoints.bind(self._packer.run.lasting)
            self._findings = Findings(self.layer)
        findings = self._findings
        modes = (
            kind[1],
            torch.is_autocast_enabled(call.batch.device.type),
            ambient.graphs[-1].shapes if ambient.graphs else None,
        )
        found = findings.get((call.form, modes), partial(self._check, findings.fingerprint, call, own))
        if findings.fingerprint.hooks and (collected := private.outputs_being_collected() - {"hidden_states"}):
            return f"its {min(collected)} are collected"
        return found

    def _is_first_with(self, cache: Any, batch: PackedBatch) -> bool:
        """Whether the cache was empty when the first block got it, and this one has not had it since."""
        reference, blocks = batch.shared.get((caches, id(cache)), (None, None))
        if reference is None or reference() is not cache:
            blocks = set() if caches.is_empty(cache) else None
            batch.shared[caches, id(cache)] = weakref.ref(cache), blocks
        if blocks is None or self in blocks:
            return False
        blocks.add(self)
        return True

    def _check(self, fingerprint: Fingerprint, call: BlockCall, own: Caches) -> Cleared | str:
        if fingerprint.has_users_hooks:
            return "a hook watches a layer inside it"
        if any(map(nn.parameter.is_lazy, fingerprint.weights)):
            return "its weights do not exist yet"

        def with_caches(arguments: Arguments) -> Arguments:
            return tree.replace(arguments, {path: caches.throwaway_copy(each) for path, each in own.items()})

        found = find_way(self.layer, call, with_caches, self._packer.sizes)
        self.error = max(self.error, found.error if isinstance(found, Cleared) else 0)
        return found

    def _after_failure(self, batch: PackedBatch, error: Exception) -> str:
        """Return why a packed call failed, and stop packing the block. Padding that was misread gets a few chances."""
        assert self._findings is not None
        reason = str(error) if isinstance(error, UnsuitableError) else f"it fails ({log.summary(error)})"
        batch.is_misread, self._misread = isinstance(error, SeesPaddingError), self._misread + 1
        if not batch.is_misread or self._misread >= _MOST_MISREAD_BATCHES:
            self._findings.overrule(reason)
        log.detail(f"SequencePacking: {self.name} runs padded, as {reason}.")
        return reason

    def _deferred(
        self,
        forward: Forward,
        call: BlockCall,
        own: Caches,
        kind: Kind,
        found: Cleared,
        result: Result,
        restore: Callable[[], None] | None = None,
    ) -> Any:
        """Wrap the packed results as deferred tensors, whose recipe is the block's padded call."""
        assert self._findings is not None
        fingerprint, device, tokens = self._findings.fingerprint, call.batch.device, call.tokens
        again = _PaddedCall(forward, fingerprint, call, found, restore)
        operands = call.given(_operands(call))
        recipe_call, sources = Call(again, operands, device, fingerprint.weights), (partial(self._note_read, kind),)
        for path, cache in own.items():
            fill = caches.withhold(cache, partial(_fill_cache, recipe_call, sources[0], path, weakref.ref(cache)))
            self._packer.lifetime.pending += [] if fill is None or private.in_backward() else [fill]
        made, row_dim = {}, call.roles[call.hidden].row_dim or 0
        for path, part in result.parts.items():
            has_rows, pick = isinstance(part, Tensor), partial(tree.get, path=path)
            sizes = (tokens.width, tokens.rows) if row_dim else (tokens.rows, tokens.width)
            like = private.meta_tensor(
                (*sizes, part.shape[1]) if has_rows else part.shape, None, (part if has_rows else part.parts[0]).dtype
            )
            recipe = Recipe(recipe_call, like, sources, pick)
            if has_rows:
                made[path] = deferred(part, tokens.indices[row_dim], -1, recipe, device)
            else:
                made[path] = deferred(None, None, None, recipe, device)
                made[path].contents.parts = part  # type: ignore[attr-defined]
        return made[()] if () in made else tree.replace(result.output, made)

    def _watched(self, forward: Forward, call: BlockCall, own: Caches, kind: Kind) -> Any:
        """Run the first step without gradients padded, but return deferred tensors, to learn if the padding is read.

        Without gradients the weights may be swapped for their averages before such a read, and a recipe would be stale.
        """
        operands = [each.operand() for each in call.tensors if type(each) is Deferred]
        tensors = list(map(_unnoticed, call.tensors))
        args, kwargs = tree.replace(call.given(tensors), own)
        output, tokens, made = forward(*args, **kwargs), call.tokens, {}
        self._packer.count(tokens.is_real.size, tokens.is_real.size)
        for path, leaf in tree.leaves(output).items():
            is_made = type(leaf) is Tensor and leaf.ndim == 3 and not any(leaf is each for each in tensors)
            if is_made and call.rows_first(leaf).shape[:2] == tokens.is_real.shape:
                like, sources = private.meta_tensor(leaf.shape, None, leaf.dtype), (partial(self._note_read, kind),)
                recipe = Recipe(Call(tuple, operands, leaf.device), like, sources).set(leaf)
                index = tokens.indices[call.roles[call.hidden].row_dim or 0]
                made[path] = deferred(tokens.pack(call.rows_first(leaf)), index, -1, recipe, leaf.device)
        return tree.replace(output, made)

    def _note_read(self, kind: Kind, use: str) -> None:
        self._reads.setdefault(kind, f"the padding of its result is needed, for {use}")


class _PaddedCall:
    """A packed block's recipe: its call on the padded batch, with the attributes and weights that it had then."""

    def __init__(
        self,
        forward: Forward,
        fingerprint: Fingerprint,
        call: BlockCall,
        found: Cleared,
        restore: Callable[[], None] | None,
    ) -> None:
        self._forward, self._attributes, self._weights = forward, fingerprint.attributes, fingerprint.weights
        self._probe, self._values = fingerprint.probe, fingerprint.probe.read()
        self._way, self._device = found.way, call.batch.device
        # Without the tensors, which would keep the deferred ones among them alive.
        self._call = BlockCall(((), {}), [], call.batch, call.roles, call.hidden, call.axes, call.form)
        self._draws_of_tokens, self._draws_of_padding = restore, None
        # These contexts include the ``Means`` by which the block saves memory.
        self._contexts: list[ambient.Context] = [*ambient.active, partial(ambient.pushed, router.packed, None)]

    def __call__(
        self, weights: Sequence[Tensor], /, *args: Any, _lit_caches: Caches | None = None, **kwargs: Any
    ) -> Any:
        if self._probe.differs(self._values):
            raise stale()
        stand_ins = dict(zip(map(id, self._weights), weights, strict=True))
        attributes = {
            layer: own | {"_parameters": {name: stand_ins.get(id(each)) for name, each in own["_parameters"].items()}}
            for layer, own in self._attributes.items()
        }
        with Attachments() as attachments:
            for context in self._contexts:
                attachments.enter_context(ambient.entered(context))
            swap_attributes(attachments, attributes)
            if self._draws_of_padding is not None:  # a second call repeats the first
                attachments.callback(remember_generators(self._device, only_torchs=True))
                self._draws_of_padding()
            self._draws_of_padding = remember_generators(self._device, only_torchs=True)  # type: ignore[assignment]
            own_args, own_kwargs = tree.replace((args, kwargs), _lit_caches or {})
            output = self._forward(*own_args, **own_kwargs)
            if self._draws_of_tokens is None:
                return output
            # Real tokens keep the values that have been handed out, and so the draws that those came from.
            attachments.callback(remember_generators(self._device, only_torchs=True))
            self._draws_of_tokens()
            call = self._call.on((args, kwargs))
            parts = self._way.run(self._forward, call).parts
        merged = {
            path: call.rows_first(call.tokens.unpack(rows, call.rows_first(tree.get(output, path))))
            for path, rows in parts.items()
            if isinstance(rows, Tensor)
        }
        return tree.replace(output, merged)


def _without(args: tuple[Any, ...], kwargs: dict[str, Any], own: Caches) -> Arguments:
    if not own:
        return args, kwargs
    positional = [None if (0, at) in own else each for at, each in enumerate(args)]
    return tuple(positional), kwargs | {str(key): None for side, key in own if side}


def _operands(call: BlockCall) -> list[Any]:
    """The call's tensors as a recipe's operands. Blocks share their masks and tables, and so one ``Held`` for each."""
    shared, operands = call.batch.shared, []
    for tensor, version in zip(call.tensors, private.versions(call.tensors), strict=True):
        reference, earlier = shared.get(key := (Held, id(tensor), version), (None, None))
        if type(tensor) is Deferred:
            operand: Held | View = tensor.operand()
        elif reference is None or reference() is not tensor or (operand := earlier()) is None:
            shared[key] = weakref.ref(tensor), weakref.ref(operand := Held(tensor))
        operands.append(operand)
    return operands


def _unnoticed(tensor: Tensor) -> Tensor:
    """Return the tensor's plain value, without that counting as a read of the padding."""
    if type(tensor) is not Deferred:
        return tensor
    operand = tensor.operand()
    return operand.of(operand.recipe.value()) if isinstance(operand, View) else tensor.whole("")


def _fill_cache(call: Call, source: Callable[[str], None], path: tree.Path, cache: weakref.ref[Any]) -> None:
    source("its key-value cache")
    with private.without_saved_tensor_hooks():
        call.run(call.inputs(), _lit_caches={path: cache()})
