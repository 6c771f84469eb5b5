"""The selective policy: keeps the results that cost the most work for their size, and reuses them in recomputation.

Inside a compiled graph torch's own contexts do that. Elsewhere they cannot serve: they refuse a kept result that is
changed in place, miss that compiled code reuses its memory, and shift the dropout masks after a skipped attention.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.tree import is_plain
from lit_efficient.techniques.recomputation.call import Policy
from lit_efficient.techniques.recomputation.store import Group, Kept

Position = int
"""The index of a costly operation among those in one call of a block."""

Work = Callable[[Any], float]
"""From an operation's arguments, the multiplications that each value of its result takes."""

_PRODUCTS: dict[str, Work] = {
    "mm": lambda args: args[0].shape[-1],
    "bmm": lambda args: args[0].shape[-1],
    "addmm": lambda args: args[1].shape[-1],
    "baddbmm": lambda args: args[1].shape[-1],
    "_scaled_mm": lambda args: args[0].shape[-1],
    "convolution": lambda args: args[1].numel() / len(args[1]),
}
_ATTENTION = (
    "aten::_scaled_dot_product",
    "aten::_flash_attention",
    "aten::_efficient_attention",
    "torch_attn::",
    "lit_efficient::varlen",
)


@dataclass
class _Result:
    """Describes the result of one costly operation, which may be kept so that recomputation can skip the operation."""

    key: Hashable
    work: float
    bytes: int
    value: Any = None
    """The result with copies in the place of its tensors, if it was copied."""
    restore_generators: Callable[[], None] | None = None
    """Sets the generators to where the operation left them, so that skipping it does not shift later dropout masks."""


class _Watcher(private.DispatchMode):
    """Sends the costly operations to ``handle``, with a key that is the same in a second run."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[Hashable] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets compiled blocks run under the mode, which sees the products and attention that they call."""
        return True

    @private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work = _work_of(func)
        if work is None or types:
            return func(*args, **(kwargs or {}))
        form = (func, *(arg.shape for arg in args if is_plain(arg)))
        self._seen[form] += 1
        return self.handle((form, self._seen[form]), work, func, args, kwargs or {})

    def handle(self, key: Hashable, work: Work, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class SelectivePolicy(_Watcher, Policy):
    """Copies the results of costly operations in forward, at once, as models and compiled code change them in place.

    If ``likely`` has the positions that the last call kept, only those are copied.
    """

    def __init__(self, device: torch.device, likely: set[Position] | None) -> None:
        super().__init__()
        self._device, self._likely = device, likely
        self._results: list[_Result] = []
        self._needed = 0

    def handle(self, key: Hashable, work: Work, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        value = func(*args, **kwargs)
        tensors = {path: leaf for path, leaf in tree.leaves(value).items() if isinstance(leaf, Tensor)}
        if all(map(is_plain, tensors.values())):
            result = _Result(key, work(args), sum(tensor.nbytes for tensor in tensors.values()))
            if self._likely is None or len(self._results) in self._likely:
                result.value = tree.replace(value, {path: Kept(tensor) for path, tensor in tensors.items()})
                result.restore_generators = remember_generators(self._device) if math.isinf(result.work) else None
            self._results.append(result)
        return value

    def forward(self) -> "SelectivePolicy":
        return self

    def note_saved(self) -> None:
        """Mark the results so far as useful. Recomputation stops at the last saved tensor, so later ones are not."""
        self._needed = len(self._results)

    def keep_best(self, room: float, group: Group) -> set[Position]:
        """Keep what fits in ``room`` bytes, the costliest first. Attention is kept in any case."""
        results, best = self._results, set()
        for position in sorted(range(self._needed), key=lambda at: (-results[at].work, results[at].bytes)):
            if results[position].bytes <= room or math.isinf(results[position].work):
                room -= results[position].bytes
                best.add(position)
        self._results = [results[position] for position in sorted(best) if results[position].value is not None]
        for result in self._results:
            for kept in _copies_in(result).values():
                group.add(kept)
        return best

    def recomputation(self) -> "_Reuse":
        """Hand the kept results to a mode that reuses them. A second backward through the block has to compute them."""
        results, self._results = self._results, []
        return _Reuse({result.key: result for result in results})


class _Reuse(_Watcher):
    """Returns the kept results during recomputation, instead of running their operations again."""

    def __init__(self, results: dict[Hashable, _Result]) -> None:
        super().__init__()
        self._results = results

    def handle(self, key: Hashable, work: Work, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._results.pop(key, None)
        if result is None:
            return func(*args, **kwargs)
        if result.restore_generators is not None:
            result.restore_generators()
        value = tree.replace(result.value, {path: kept.get() for path, kept in _copies_in(result).items()})
        return kwargs["out"].resize_(value.shape).copy_(value) if "out" in kwargs else value


def traced_contexts() -> Any:
    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_attention = hasattr(operator, "overloadpacket") and operator.name().startswith(_ATTENTION)
        return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _copies_in(result: _Result) -> dict[tree.Path, Kept]:
    return {path: leaf for path, leaf in tree.leaves(result.value).items() if isinstance(leaf, Kept)}


@cache
def _work_of(operator: Any) -> Work | None:
    name = operator.name().partition(".")[0]
    if name.startswith((*_ATTENTION, "flash_attn")) and "backward" not in name:
        # Fused attention does far more work for each byte of its result than a linear layer.
        return None if private.writes_to_arguments(operator) else lambda args: math.inf
    return _PRODUCTS.get(name.removeprefix("aten::"))
