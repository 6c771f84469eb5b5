"""Runs a block on a single row that holds all the batch's real tokens. Only its attention tells the sequences apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import ambient, tree
from lit_efficient.core.ambient import Shapes
from lit_efficient.core.interception import OWN_CHECKPOINT, Forward, checkpoint_within
from lit_efficient.core.isolation import UnsuitableError
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.attention import router
from lit_efficient.techniques.packing.arguments import BlockCall
from lit_efficient.techniques.packing.attention import PackedAttention
from lit_efficient.techniques.packing.batch import Axis
from lit_efficient.techniques.packing.for_graphs import AttentionForm, Sequences, Sizes
from lit_efficient.techniques.packing.tokens import Tokens

NOT_BY_TOKEN = "it returns a tensor that has no value for each token"


class Result(NamedTuple):
    """What a block has given for the real tokens."""

    output: Any
    parts: dict[tree.Path, Any]
    """For each tensor that the block has made, by its path in ``output``: its (tokens, features), or ``PairParts``."""
    positions: int
    """How many positions the block has computed, with any fillers or padding that was left."""


@dataclass(frozen=True)
class PackedRow:
    """The preferred way to run a block on real tokens: it packs the arguments, and redirects the block's attention."""

    checkpointing: tuple[nn.Module, ...]
    """The layers in it that checkpoint themselves."""
    sizes: Sizes
    form: AttentionForm | None = None
    """If this is set, attention takes the path in ``for_graphs``, which the compiler can trace."""
    shapes: Shapes = Shapes.FREE

    def __str__(self) -> str:
        return "one packed row"

    def run(self, forward: Forward, call: BlockCall) -> Result:
        batch = call.batch
        found = None if self.form is None else self._for_graph(call, self.form)
        if found is not None:
            return self.run_on(forward, call, {call.axes[0]: found[0]}, found[1], hides_masks=True)
        axes, by_count = {}, {}
        for axis in call.axes:
            own = batch[axis]
            count = own.count
            while count in by_count:  # attention tells the axes apart by their numbers of tokens
                count += 1
            axes[axis], by_count[count] = own if count == own.count else own.filled(count), own
        return self.run_on(forward, call, axes, PackedAttention(batch.readings, by_count))

    def run_on(
        self,
        forward: Forward,
        call: BlockCall,
        axes: dict[Axis, Tokens],
        attention: router.PackedRow,
        *,
        hides_masks: bool = False,
    ) -> Result:
        given, tokens = list(call.tensors), axes[call.axes[0]]
        for at, role in enumerate(call.roles):
            if role.is_mask and hides_masks:
                given[at] = _blank_mask(call, call.tensors[at])
            elif role.axes and not role.is_mask:
                given[at] = _packed_once(call, at, axes[role.axes[0][1]])
            elif type(tensor := given[at]) is Deferred:
                given[at] = tensor.whole("a block that takes it as a mask")
        args, kwargs = call.given(given)
        with ambient.entered(partial(self._attending, attention)):
            output = forward(*args, **kwargs)
        originals = {id(each): call.tensors[at] for at, each in enumerate(given) if at != call.hidden}
        restored, parts = {}, {}
        for path, leaf in ({(): output} if type(output) is Tensor else tree.leaves(output)).items():
            if id(leaf) in originals:
                restored[path] = originals[id(leaf)]
            elif isinstance(leaf, Tensor):
                if leaf.ndim != 3 or (row := call.rows_first(leaf)).shape[:2] != (1, tokens.count):
                    raise UnsuitableError(NOT_BY_TOKEN)
                parts[path] = row.squeeze(0) if tokens.count == tokens.real else row.squeeze(0)[: tokens.real]
        return Result(tree.replace(output, restored) if restored else output, parts, tokens.count)

    def _for_graph(self, call: BlockCall, form: AttentionForm) -> tuple[Tokens, Sequences] | None:
        """The tokens with any fillers, and the attention that a compiled block can trace."""
        shared, masks = call.batch.shared, [call.tensors[at] for at, _ in form.masks]
        hidden = call.tensors[call.hidden]
        dtype, autocasts = (
            (hidden.like if type(hidden) is Deferred else hidden).dtype,
            torch.is_autocast_enabled(hidden_device := call.batch.device.type),
        )
        key = (
            form,
            self.shapes,
            call.axes,
            dtype,
            autocasts and torch.get_autocast_dtype(hidden_device),
            *map(id, masks),
            *private.versions(masks),
        )
        if key not in shared:
            shared[key] = self._sequences(call, form, dtype), masks  # holding the masks keeps their ids unique
        return shared[key][0]

    def _sequences(self, call: BlockCall, form: AttentionForm, dtype: torch.dtype) -> tuple[Tokens, Sequences] | None:
        batch, tokens = call.batch, call.tokens
        with private.unseen_by_modes():
            like = torch.empty(0, dtype=dtype, device=batch.device)
            found = batch.readings.kernel_for_graph(form.attention_in(call, like), tokens)
        if found is None:
            return None
        if (key := (Sequences, tokens, self.shapes, *found)) not in batch.shared:
            size = self.sizes.rounded(tokens.count, self.shapes)
            filled = batch.shared.setdefault(
                (Tokens, tokens, size), tokens if size == tokens.count else tokens.filled(size)
            )
            batch.shared[key] = filled, self.sizes.sequences(filled, self.shapes, *found)
        return batch.shared[key]

    @contextmanager
    def _attending(self, attention: router.PackedRow) -> Iterator[None]:
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it would pass the block's attention by
        router.packed.append(attention)
        try:
            if not self.checkpointing:
                yield
                return
            with Attachments() as attachments:
                for layer in self.checkpointing:
                    attachments.wrap(
                        layer, OWN_CHECKPOINT, partial(checkpoint_within, partial(self._attending, attention))
                    )
                yield
        finally:
            router.packed.pop()
            torch.backends.mha.set_fastpath_enabled(has_fast_path)


def _blank_mask(call: BlockCall, mask: Tensor) -> Tensor:
    """It stands in for a mask whose size would differ in every batch."""
    if (key := (_blank_mask, mask.dtype, mask.ndim)) not in call.batch.shared:
        with private.unseen_by_modes():
            call.batch.shared[key] = torch.zeros((1,) * mask.ndim, dtype=mask.dtype, device=call.batch.device)
    return call.batch.shared[key]


def _packed_once(call: BlockCall, at: int, tokens: Tokens) -> Tensor:
    """Pack one argument. A table that all blocks share, such as rotary angles, is packed only once for a batch."""
    tensor = call.tensors[at]
    if type(tensor) is Deferred or tensor.requires_grad or at == call.hidden or ambient.slices or ambient.checks:
        return call.packed(at, tokens)
    key = id(tensor), private.version(tensor), tokens
    if key not in call.batch.shared:
        call.batch.shared[key] = call.packed(at, tokens), tensor
    return call.batch.shared[key][0]
