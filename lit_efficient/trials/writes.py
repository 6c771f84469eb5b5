"""Notices that a torch function is about to write to a weight or another lasting tensor."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_efficient.core import private
from lit_efficient.core.variables import names_in_class
from lit_efficient.trials.snapshot import SMALL_TENSOR

_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_WAYS_PAST_AUTOGRAD = {"data", "detach", "no_grad", "set_grad_enabled", "inference_mode"}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class WriteWatch(TorchFunctionMode):
    """Gives each of ``lasting()`` to ``before_write`` when its memory is about to change."""

    def __init__(self, lasting: Callable[[], Iterable[Tensor]], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._lasting, self._before_write = lasting, before_write
        self.written: list[Tensor] = []
        self.breaks_graphs = False

    @private.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            self.see_in_graph(func, args, kwargs)
        else:
            self.see(func, args, kwargs)
        return func(*args, **kwargs)

    def see_in_graph(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Only eager code can tell a lasting tensor, so the graph breaks at each write that autograd does not see."""
        if self.breaks_graphs and any(
            not (each.requires_grad and torch.is_grad_enabled()) for each in _written_by(func, args, kwargs)
        ):
            _see_eagerly(self, func, args, kwargs)

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this call writes to one."""
        if not (targets := _written_by(func, args, kwargs)):
            return False
        found = [each for target in targets for each in self._by_address.get(address_of(target), ())]
        for tensor in found:
            self._before_write(tensor)
        self.written += found
        return bool(found)

    @contextmanager
    def seeing_new_data(self) -> Iterator[None]:
        """A graph assigns to ``.data`` past every mode. The old memory is still there, so this is seen afterwards."""
        before = [(each, each.data) for each in self._lasting() if address_of(each)]
        try:
            yield
        finally:
            for tensor, old in before:
                if address_of(new := tensor.data) != address_of(old):
                    tensor.data = old
                    self._before_write(tensor)
                    self.written.append(tensor)
                    tensor.data = new

    @property
    def saw_uncopied(self) -> bool:
        """Whether a weight or a large buffer was written. A snapshot compares the small ones, which may be caches."""
        return any(isinstance(each, nn.Parameter) or each.numel() > SMALL_TENSOR for each in self.written)

    @cached_property
    def _by_address(self) -> dict[int | None, list[Tensor]]:
        found: dict[int | None, list[Tensor]] = {}
        for tensor in self._lasting():
            if (address := address_of(tensor)) and 0 not in tensor.stride():
                found.setdefault(address, []).append(tensor)
        return found


class WriteRelay(WriteWatch):
    """One mode in the place of any number of watches, since a graph is tied to the modes that it was traced under."""

    def __init__(self, watches: list[WriteWatch]) -> None:
        super().__init__(tuple, lambda tensor: None)
        self._watches, self.breaks_graphs = watches, True

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        return sum(watch.see(func, args, kwargs) for watch in self._watches) > 0


@private.never_compiled
def _see_eagerly(watch: WriteWatch, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    watch.see(func, args, kwargs)


def may_write(layer: nn.Module) -> bool:
    """Whether its own code has a way to write to a weight or a buffer. Watching slows every operation."""
    kind: Any = type(layer)
    names = names_in_class(kind)
    return bool(names and (names & _WAYS_PAST_AUTOGRAD or any(name in names for name, _ in private.own_buffers(layer))))


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    targets = kwargs.get("out") if kwargs else None
    if func is F.embedding and kwargs.get("max_norm") is not None:
        targets = args[1]
    elif _writes_to_first(func):
        targets = args[0] if args else kwargs.get("tensor")
    if targets is None:
        return []
    return [each for each in (targets if isinstance(targets, list | tuple) else [targets]) if isinstance(each, Tensor)]


@private.constant_in_graphs
def _writes_to_first(func: Any) -> bool:
    return _names_a_write(getattr(func, "__name__", "")) or func == _SET_DATA


@cache
def _names_a_write(name: str) -> bool:
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def address_of(tensor: Tensor) -> int | None:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    try:
        return tensor.untyped_storage().data_ptr() if has_storage else None
    except NotImplementedError:  # inside vmap and other transforms
        return None
