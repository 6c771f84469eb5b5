"""Makes the call of an outermost layer fit, by making it again with the next means whenever room runs out.

The call of a layer is as far back as anything is ever undone. The step around it runs on, and notices nothing.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_efficient.compat import private
from lit_efficient.core import ambient, log, sites, tree
from lit_efficient.core.blocks import talks_to_other_ranks
from lit_efficient.core.budget import budget_of
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.interception import Arguments, caches_in
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.technique import Run
from lit_efficient.deferred.tensor import Deferred
from lit_efficient.techniques.recomputation.block import CallAgainError
from lit_efficient.techniques.recomputation.room import CountedRoom, Means, ShortageError, means

# From the cheapest to the dearest. The second adds only parking, which a CPU does not have.
RUNGS = (
    Means(),
    Means(at_once=True),
    Means(tiles=True),
    *(Means(tiles=True, slice_share=share) for share in (1 / 2, 1 / 8, 0)),
)
_PARKING, SLICES, EVERY_MEANS = 1, 3, len(RUNGS) - 1
# A layer that keeps more than this of the room, with all dropped that can be, leaves too little for what follows it.
_MOST_KEPT_SHARE = 0.6
# The need for a means holds for inputs down to this share of the one that showed it.
_LIKE_SIZE = 0.8


class Ladder:
    """Tries ``RUNGS`` in order until a layer's call fits, and remembers which it took. Each step hook has its own."""

    def __init__(self, run: Run) -> None:
        self._run, self._budget = run, budget_of(run)
        self._contents: dict[nn.Module, Contents] = {}
        self._needs: dict[Hashable, list[tuple[float, int]]] = {}
        """By layer: sizes of input, each with the rung that it has needed."""
        self._writers: set[nn.Module] = set()
        self.highest = 0
        """The rung that the running step has reached."""

    def forget(self) -> None:
        self._needs.clear()

    def call(
        self,
        name: str,
        layer: nn.Module,
        forward: Callable[..., Any],
        arguments: Arguments,
        size: float,
        room: CountedRoom,
        lowest: tuple[int, int],
    ) -> Any:
        """Call the layer. ``lowest`` has two rungs to start from: for a call that can be repeated, and for others."""
        state, needs = self._saved_state(layer, arguments), self._needs.setdefault((name, torch.is_grad_enabled()), [])
        rung = max([lowest[state is None], *(rung for least, rung in needs if size >= _LIKE_SIZE * least)])
        while True:
            least, is_last = room.least, state is None or rung == EVERY_MEANS
            room.can_call_again = None if is_last else partial(self._is_unwritten, layer, state)
            try:
                output = self._call_with(RUNGS[rung], partial(forward, *arguments[0], **arguments[1]), room)
                if state and rung < SLICES and _leaves_too_little(room, arguments, output) and state.is_complete:
                    rung, output = SLICES - 1, None
                    raise ShortageError("out of memory: the layer leaves too little room")
                self.highest = max(self.highest, rung * (state is not None or bool(room.dropped_bytes)))
                return output
            except CallAgainError:
                pass
            except Exception as error:
                if not is_out_of_memory(error) or state is None or is_last:
                    raise
                if not state.is_complete:
                    what = f"{name}, which writes to a weight or an input,"
                    raise self._budget.error(what, self._budget.fixed(), log.summary(error)) from None
                if not isinstance(error, ShortageError):  # the room is smaller than it seemed
                    room.drop_all()
                rung += 2 if rung + 1 == _PARKING and isinstance(error, ShortageError) else 1
                needs.append((size, rung))
            finally:
                room.can_call_again = None
            assert state is not None
            state.restore()
            release_memory()
            room.start_again(least)

    def _is_unwritten(self, layer: nn.Module, state: SavedState | None) -> bool:
        if state is None or not state.is_complete:
            self._writers.add(layer)
        return layer not in self._writers

    def _call_with(self, own: Means, call: Callable[[], Any], room: CountedRoom) -> Any:
        if "GradientCaching" in getattr(self._run.trainer.strategy, "exclude", ()):
            own = own._replace(slice_share=None)
        if own != RUNGS[0]:
            room.recomputes_from = 0
        layers = room.layers
        with ambient.entered(partial(ambient.pushed, means, own)):
            output = call()
        if torch.is_grad_enabled() and room.layers == layers:
            room.after_layer([])
        return output

    def _saved_state(self, layer: nn.Module, arguments: Arguments) -> SavedState | None:
        """Save what a second call must start from. Return ``None`` if a hook, a cache or another rank would notice."""
        if layer not in self._contents:
            self._contents[layer] = Contents(layer, reads_all=torch.is_grad_enabled())
        contents = self._contents[layer]
        if layer in self._writers or sites.are_users(private.call_hooks(contents.layers[1:])) or caches_in(*arguments):
            return None
        if private.saved_tensors_are_hooked() or private.is_transformed():
            return None
        if self._run.trainer.world_size > 1 and talks_to_other_ranks(layer):
            return None
        if contents.lazy:  # their first call draws their weights
            del self._contents[layer]
            return None
        plain = [each for each in tree.found_in(arguments) if type(each) is not Deferred]
        return SavedState(contents, [self._run.module, *contents.layers], self._budget.device, plain)


def _leaves_too_little(room: CountedRoom, arguments: Arguments, output: Any) -> bool:
    """Whether a call that has fitted leaves too little room for the rest of the step. Little follows a loss."""
    if any(type(each) is Tensor and not each.ndim for each in tree.tensors(output)):
        return False
    first = next(iter(tree.found_in(arguments)), None)
    has_rows = type(first) is Tensor and not first.is_nested and first.ndim > 1 and len(first) > 1
    is_short = room.dropped_bytes > 0 and room.free < (1 - _MOST_KEPT_SHARE) * room.total
    return has_rows and is_short and torch.is_grad_enabled()
