"""Shows, call by call, that a step is plain: that its micro-batches together do what one call on all rows would."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_efficient.core import private, sites
from lit_efficient.core.blocks import router_in
from lit_efficient.core.generators import states_outside_torch
from lit_efficient.core.settings import settings_of
from lit_efficient.core.sites import Site
from lit_efficient.core.variables import Variable
from lit_efficient.step.denominators import COMPILED
from lit_efficient.step.layout import Layout, RowLayout
from lit_efficient.step.tracing import StepTrace
from lit_efficient.trials.snapshot import Snapshot

WRITES, DRAWS = "it changes ", "it draws from a generator of Python or NumPy"

_MOST_DOUBTED_BATCHES = 4
# Data with endless novelty (a log name for each sample, say) must not make every step a check.
_FIRST_CHECKS, _BATCHES_FOR_A_CHECK = 24, 50
_EARLY_EPOCHS, _BATCHES_BETWEEN_CHECKS = 4, 16


class Behaviour(NamedTuple):
    """A trait that counts as checked only if a check has shown it too."""

    what: str
    detail: Hashable


class PlainWatch:
    """Watches the micro-batches of one batch.

    Evaluation may append to its lists, since it does not read them.
    """

    def __init__(self, module: LightningModule, *, trains: bool) -> None:
        self._module, self._trains = module, trains
        self._state: Snapshot | None = None
        self._branches: list[sites.Branches] = []
        self._factors: list[set[tuple[Site, float]]] = []
        self.traits: set[Hashable] = set()
        hooked = _hooked_weight(module) if trains else None
        self.doubt = hooked and f"a hook would see each micro-batch's part of the gradient of {hooked}"
        self.doubt = self.doubt or (router_in(module) if trains else None)
        self.first_writes: set[str] = set()

    @contextmanager
    def call(self, trace: StepTrace) -> Iterator[None]:
        """Around a step that ``trace`` follows. ``after_call`` has to follow."""
        self._state = self._state or Snapshot(self._module, self._module.device, with_written=False)
        self._trace, generators = trace, states_outside_torch()
        with sites.noting_branches(set()) as branches:
            self._branches.append(branches)
            yield
        self._factors.append(trace.factors)
        if changing := _changing(self._factors):
            self.doubt = self.doubt or f"a number that was read from the batch acts on its rows, at {min(changing)}"
        self.doubt = self.doubt or trace.doubt or (DRAWS if states_outside_torch() != generators else None)
        self.traits |= {Behaviour("path", frozenset(trace.path)), *trace.constants}
        self.traits |= {Behaviour("branch", each) for each in self._branches[-1]}
        self.traits |= {Behaviour("mixed branch", site) for site in sites.differing(self._branches)}

    def after_call(self, loss: Tensor | None, *, is_last: bool) -> None:
        if self._trains and (loss is None or not loss.requires_grad):
            self.doubt = self.doubt or "it gives no loss for some rows"
        elif loss is not None and (curve := self._trace.curve_before(loss)) is not None:
            self.doubt = self.doubt or f"its loss is no sum over rows, at {curve}"
        if self._state is None or (len(self._branches) > 2 and not is_last):
            return
        changes = [name for name, place in self._state.changes().items() if self._trains or not _is_list(place)]
        if changes and len(self._branches) > 1:
            self.doubt = self.doubt or WRITES + changes[0]
        elif changes:
            # What only the first call writes may be a cache, such as a table of positions. A check has to show that.
            self.traits |= {Behaviour("first write", name) for name in changes}
            self.first_writes, self._state = set(changes), None


class Plainness:
    """What the checks of one step have cleared, and which batches have to stay whole."""

    def __init__(self) -> None:
        self.checked: frozenset[Hashable] = frozenset()
        self.refusal: str | None = None
        """Why the step stays whole for good."""
        self.doubt: str | None = None
        """Why the last batch that was held back stayed whole."""
        self.batches, self.checked_at = 0, -1
        """Of those that have depended on it."""
        self._held_back: weakref.ref[Layout] | None = None
        self._doubted = self._checks = self._epoch = 0

    @property
    def reason(self) -> str | None:
        return self.refusal or self.doubt

    @property
    def may_check(self) -> bool:
        return self._checks < _FIRST_CHECKS + self.batches // _BATCHES_FOR_A_CHECK

    def keeps_whole(self, layout: Layout | None) -> bool:
        return self.refusal is not None or (self._held_back is not None and layout is self._held_back())

    def see(self, layout: Layout) -> None:
        """A batch that nobody has asked to split."""
        if layout.has_other_rows:
            self.after_doubt(layout, "the parts of its batch have different numbers of rows", has_run=False)

    def is_stale(self, epoch: int) -> bool:
        """A schedule inside a layer may show in no trait. Short epochs are not all checked."""
        is_old = epoch < _EARLY_EPOCHS or self.batches - self.checked_at >= _BATCHES_BETWEEN_CHECKS
        return epoch != self._epoch and is_old

    def after_batch(self) -> None:
        self.batches += 1
        self.checked -= {each for each in self.checked if isinstance(each, Behaviour) and each.what == "first write"}

    def after_check(self, shown: set[Hashable], wanted: set[Hashable], epoch: int) -> None:
        """``wanted`` are the traits of the real batch that the check was made for."""
        self._checks, self.checked_at, self._epoch = self._checks + 1, self.batches, epoch
        is_compiled = COMPILED in wanted  # trials run its code eagerly, and so take another path
        self.checked |= shown | {trait for trait in wanted if is_compiled or not isinstance(trait, Behaviour)}

    def after_doubt(self, layout: Layout, doubt: str, *, has_run: bool = True, is_lasting: bool = False) -> None:
        """The batch stays whole. If it ``has_run`` in vain, as a few others have, so do all later ones."""
        self._held_back, self.doubt, self._doubted = weakref.ref(layout), doubt, self._doubted + has_run
        if is_lasting or self._doubted > _MOST_DOUBTED_BATCHES + self.batches // _BATCHES_FOR_A_CHECK:
            self.refusal = self.refusal or doubt


def traits_of(layout: Layout, module: nn.Module) -> set[Hashable]:
    """What is known of a batch and the layers before the step runs, and could make a difference."""
    differences = layout.profile.differences if isinstance(layout, RowLayout) else ()
    return {("structure", layout.structure), ("several rows", layout.count > 1), settings_of(module), *differences}


def unchecked_behaviour(traits: Iterable[Hashable]) -> str:
    """Why a batch with these traits stays whole."""
    details = [each.detail for each in traits if isinstance(each, Behaviour) and each.what.endswith("branch")]
    site = next((each if isinstance(each, Site) else each[0] for each in details), None)  # type: ignore[index]
    return "no check could be made of what it does" + f", at {site}" * (site is not None)


def _hooked_weight(module: nn.Module) -> str | None:
    hooked = (name for name, weight in module.named_parameters() if sites.are_users(private.gradient_hooks(weight)))
    return next(hooked, None)


def steps_in_backward(module: nn.Module) -> bool:
    return sites.are_users(
        hook for weight in private.weights_of(module) for hook in private.hooks_after_accumulation(weight).values()
    )


def _changing(calls: list[set[tuple[Site, float]]]) -> set[Site]:
    """The lines to which the first and the last call gave other numbers."""
    first, last = calls[0], calls[-1]
    return {site for site, _ in first - last} & {site for site, _ in last - first}


def _is_list(place: tuple[object, str]) -> bool:
    value = None if isinstance(place[0], Variable) else getattr(*place, None)
    return all(type(each) is list for each in (value.values() if isinstance(value, dict) else [value]))
