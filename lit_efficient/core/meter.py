"""Counts the bytes of the tensors that some work makes, on any device, and how each would grow with the batch.

It is a dispatch mode rather than the profiler, since a profiler inside the user's own would empty theirs.
"""

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_efficient.core import private
from lit_efficient.core.devices import is_synchronous
from lit_efficient.core.scratch import hidden_copies

STOPPED = "out of memory: the trial went over the limit"
_aten = torch.ops.aten
_SIZED_IN_ADVANCE = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default}
_SIZED_IN_ADVANCE |= {_aten.new_empty.default, _aten.empty.memory_format}


class Kind(IntEnum):
    """The columns of a timeline."""

    CONSTANT = 0
    """Shaped like a weight: gradients on their way, and half-precision copies."""
    TOKENS = 1
    """Has a sequence axis."""
    PAIRS = 2
    """Has two: attention scores and masks."""
    OTHER = 3
    CHUNK = 4
    """A chunk of the loss, which stops growing when it is full."""
    PACKED = 5
    """Has an axis of real tokens only."""
    PACKED_PAIRS = 6


@dataclass(frozen=True)
class Shape:
    """The size of a batch or micro-batch."""

    rows: int
    widths: tuple[int, ...] = ()
    """Of each tensor of sequences."""
    extent: int = 1
    """What memory grows with, beside the rows: the largest width, or without any the values in a row."""
    lengths: tuple[int, ...] = ()
    """If it is packed: the real tokens of each row, on each axis."""
    slack: float = 1.0
    """The most positions that packed blocks compute for a real token."""

    @property
    def cells(self) -> int:
        return self.rows * self.extent

    @cached_property
    def tokens(self) -> int:
        """The positions that blocks compute."""
        return sum(self.lengths) or self.rows * (sum(set(self.widths)) or self.extent)

    @cached_property
    def pairs(self) -> int:
        return sum(length**2 for length in self.lengths) or self.tokens * self.extent

    def times_as_long_as(self, other: "Shape") -> float:
        if not self.widths or len(self.widths) != len(other.widths):
            return self.extent / other.extent
        return max(own / max(known, 1) for own, known in zip(self.widths, other.widths, strict=True))


class MemoryMeter(private.DispatchMode):
    """``timeline`` holds the live bytes by kind at each moment when they stopped rising.

    Work that holds more than ``most`` bytes is stopped as if an allocation had failed. That is one tensor late, so it
    is also stopped when another activation like its largest would take it more than ``leeway`` past that.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        device: torch.device,
        shape: Shape | None = None,
        weights: Iterable[Tensor] = (),
        most: float = math.inf,
        leeway: float = math.inf,
    ) -> None:
        super().__init__()
        weights, shape = list(weights), shape or Shape(0)
        self._device, self._most, self._leeway, self._largest = device, most, leeway, 0
        self._weight_shapes = {sizes for weight in weights for sizes in (weight.shape, weight.shape[::-1])}
        self._columns = {width + shift for width in shape.widths for shift in (-1, 0, 1)} - {0, 1}
        self._tokens = {shape.rows * columns for columns in self._columns}
        self._leading = self._tokens | {shape.rows}
        self._totals: set[int] = set()
        self._lengths: set[int] = set()
        self._unreached = {id(storage): storage for storage in _storages([weight.grad for weight in weights])}
        self._sizes: dict[int, tuple[Kind, int]] = {}
        self._live = [0] * len(Kind)
        self._moments = [tuple(self._live)]
        self._is_rising = False
        self._chunk_columns: int | None = None
        self.chunk_growth = 1.0
        """How many times larger a full chunk is than the one seen."""

    @property
    def timeline(self) -> np.ndarray:
        return np.array([*self._moments, self._live], dtype=np.float64)

    @property
    def peak(self) -> int:
        return int(self.timeline.sum(1).max())

    @property
    def live(self) -> int:
        return sum(self._live)

    def was_reached(self, gradient: Tensor) -> bool:
        return not any(id(storage) in self._unreached for storage in _storages([gradient]))

    def expect_chunk(self, rows: int, most_rows: int, columns: int) -> None:
        self._chunk_columns, self.chunk_growth = columns, max(self.chunk_growth, most_rows / max(rows, 1))

    def expect_packed(self, totals: Iterable[int], lengths: Iterable[int]) -> None:
        self._totals.update(totals)
        self._lengths.update(length for length in lengths if length > 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_higher_order(func):  # such as `flex_attention`, of which only the results show
            result = func(*args, **kwargs)
            self._count(func, result if isinstance(result, list | tuple) else [result], list(args), has_out=False)
            return result
        if torch.is_inference_mode_enabled():
            # Without autograd, composite operators arrive whole, and would hide what they make inside.
            with self:
                result = private.call_composite(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        if math.isfinite(self._most):
            self._stop_above(self._bytes_to_come(func, args, kwargs))
        result = func(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        self._count(func, results, [*args, *kwargs.values()], has_out="out" in kwargs)
        if is_synchronous(self._device):
            self._note_scratch(hidden_copies(func.name(), args, results))
        self._stop_above(max(0, self._largest - self._leeway))
        return result

    def _bytes_to_come(self, func: Any, args: Any, options: dict[str, Any]) -> int:
        """Of the results that can dwarf every activation before them: buffers, logits and attention scores."""
        if func not in _SIZED_IN_ADVANCE:
            return 0
        if func is _aten.new_empty.default:
            like, sizes = args
        elif func is _aten.empty.memory_format:
            like, sizes = func([0], **options), args[0]
        else:
            like, sizes = args[-1], (*args[-2].shape[:-1], args[-1].shape[-1])
        return (like.device.type == self._device.type) * math.prod(sizes) * like.itemsize

    def _stop_above(self, more: float) -> None:
        if self.live + more > self._most:
            self._most = math.inf  # unwinding may run operators too
            raise torch.OutOfMemoryError(STOPPED)

    def _count(self, func: Any, results: Sequence[Any], operands: list[Any], *, has_out: bool) -> None:
        given = None
        for tensor in results:
            for storage in _storages([tensor]):
                if storage.device.type != self._device.type:
                    continue
                key = id(storage)
                self._unreached.pop(key, None)
                if key not in self._sizes:
                    given = given or {id(each) for each in _storages(operands)}
                    if key in given and not has_out:
                        continue
                    self._sizes[key] = (self._kind(tensor), 0)
                    weakref.finalize(storage, self._free, key).atexit = False
                # Under a mode autograd sums two gradients into a third, where it otherwise reuses one of them.
                is_artifact = func is _aten.add.Tensor and private.in_backward()
                self._resize(key, storage.nbytes(), counts=not is_artifact)

    def _note_scratch(self, copies: list[tuple[Tensor, float]]) -> None:
        if copies:
            moment = list(self._live)
            for tensor, times in copies:
                moment[self._kind(tensor)] += int(times * tensor.nbytes)
            self._moments.append(tuple(moment))

    def _resize(self, key: int, size: int, *, counts: bool) -> None:
        kind, before = self._sizes[key]
        if size > before:
            if not counts:
                self._note_peak()
            self._sizes[key] = (kind, size)
            self._live[kind] += size - before
            self._is_rising = counts
            self._largest = self._largest if kind in (Kind.CONSTANT, Kind.CHUNK) else max(self._largest, size)

    def _free(self, key: int) -> None:
        self._note_peak()
        kind, size = self._sizes.pop(key)
        self._live[kind] -= size

    def _note_peak(self) -> None:
        if self._is_rising:
            self._moments.append(tuple(self._live))
        self._is_rising = False

    def _kind(self, tensor: Tensor) -> Kind:
        sizes = tensor.shape
        if sizes in self._weight_shapes and sizes and not (sizes[0] in self._leading or sizes[0] in self._totals):
            return Kind.CONSTANT
        if len(sizes) == 2 and sizes[1] == self._chunk_columns:
            return Kind.CHUNK
        if len(sizes) > 1 and sizes[-1] in self._columns and sizes[-2] in self._columns:
            return Kind.PAIRS
        if len(sizes) > 3 and sizes[-1] in self._lengths and sizes[-2] in self._lengths:
            return Kind.PACKED_PAIRS
        is_padded = any(size in self._columns or size in self._tokens for size in sizes)
        is_packed = any(size in self._totals or size in self._lengths for size in sizes[:-1])
        return Kind.OTHER if is_padded == is_packed else Kind.PACKED if is_packed else Kind.TOKENS


class StepMeter(MemoryMeter, private.Bystander):
    """Meters a real step. The tensors in ``held`` count from the start until they are freed."""

    def __init__(self, device: torch.device, held: Iterable[Any]) -> None:
        super().__init__(device)
        self._watches = []
        for storage in _storages(held):
            if storage.device.type == device.type and id(storage) not in self._sizes:
                self._sizes[id(storage)] = (Kind.OTHER, 0)
                self._resize(id(storage), storage.nbytes(), counts=True)
                self._watches.append(weakref.finalize(storage, self._free, id(storage)))

    def close(self) -> None:
        """Stop watching the held tensors, which would keep this meter alive."""
        for watch in self._watches:
            watch.detach()


def bytes_of(tensors: Iterable[Any], device: torch.device) -> int:
    """The memory that the tensors among ``tensors`` take on ``device``, each counted once."""
    found = {
        id(tensor): tensor
        for tensor in tensors
        if isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
    }
    here = [tensor for tensor in found.values() if tensor.device.type == device.type]
    return sum(tensor.nbytes for tensor in here if tensor.layout == torch.strided and not tensor.is_nested)


def bytes_kept_for(loss: Tensor) -> int:
    """What its graph holds for backward. This can be read of compiled code too, which allocates past any mode."""
    nodes, seen = [loss.grad_fn], set()
    kept: list[Tensor] = []
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            kept += private.kept_for_backward(node)
            nodes += [source for source, _ in node.next_functions]
    return sum({each.data_ptr(): each.nbytes() for each in _storages(kept) if each.device == loss.device}.values())


def _storages(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value)
        elif type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield value.untyped_storage()
