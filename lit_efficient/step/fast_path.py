"""Runs short, like and roomy steps with nothing but a snapshot, since planning each of them would slow them."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lit_efficient.core import log, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import RedoError
from lit_efficient.core.generators import generators_restored, remember_generators, states_outside_torch
from lit_efficient.trials.gradients import take_gradients
from lit_efficient.trials.snapshot import Snapshot
from lit_efficient.trials.steps import loss_of, release_memory

_BATCHES_IN_A_ROW = 8
_SHORT_STEP = 0.02
_SHARE_OF_FREE_MEMORY = 0.5


class FastPath:
    """A batch that has a setback all the same is run again the careful way, and so are all later ones."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._streak, self._fastest = 0, math.inf
        self._looks: object = None
        self._layers = private.layers_of(module)
        self._weights: list[nn.Parameter] = []
        self._is_open = self._has_ended = False
        self._snapshot: Snapshot | None = None
        self._steps, self._draws = 0, False
        """Whether the first steps here drew from Python's or NumPy's generator."""

    def note(self, batch: Any, seconds: float, share_of_memory: Callable[[], float], *, was_plain: bool) -> None:
        """``was_plain``: the batch was whole, unpacked and the optimizer's only one."""
        if self._is_open or self._has_ended:
            return
        if not was_plain:
            self._streak, self._fastest = 0, math.inf
            return
        self._weights, self._layers = private.weights_of(self._module), private.layers_of(self._module)
        looks, self._looks = self._looks, self._looks_of(batch)
        # Here nothing would notice if the step began to write to a weight that is not trained, such as a teacher's.
        if looks != self._looks or any(weight.grad is None for weight in self._weights):
            self._streak, self._fastest = 0, math.inf
            return
        self._streak, self._fastest = self._streak + 1, min(self._fastest, seconds)
        if self._streak == _BATCHES_IN_A_ROW and self._fastest < _SHORT_STEP:
            self._is_open = share_of_memory() <= _SHARE_OF_FREE_MEMORY

    def suits(self, batch: Any) -> bool:
        return self._is_open and self._looks == self._looks_of(batch)

    def run(self, closure: private.TrainingClosure, careful: Callable[[], Any]) -> Any:
        batch, closure.batch = closure.batch, tree.fresh(closure.batch)
        device, self._steps = self._module.device, self._steps + 1
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = Snapshot(self._module, device, self._layers)
        restore_generators = remember_generators(
            device, only_torchs=self._steps > _BATCHES_IN_A_ROW and not self._draws
        )
        before = states_outside_torch() if self._steps <= _BATCHES_IN_A_ROW else None
        logged: Counter[str] = Counter()

        def counting(log: Callable[..., None], name: str, *args: Any, **kwargs: Any) -> None:
            log(name, *args, **kwargs)
            logged[name] += 1

        def once(log: Callable[..., None], name: str, *args: Any, **kwargs: Any) -> None:
            logged[name] -= 1
            if logged[name] < 0:
                log(name, *args, **kwargs)

        try:
            with Attachments() as attachments:
                attachments.wrap(self._module, "log", counting)
                output = closure.step(batch)
            self._draws |= before is not None and states_outside_torch() != before
            closure.zero_grad()
            if (loss := loss_of(output)) is not None:
                closure.backward(loss)
            return output
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, RedoError)):
                raise
            self._snapshot.spare_causes_of(error)
            log.info(f"MicroBatching: the batch starts again ({log.summary(error)}).")
        output = loss = None
        self._is_open, self._has_ended = False, True
        with generators_restored(device):
            self._snapshot.restore()
        restore_generators()
        take_gradients(self._weights)
        release_memory()
        with Attachments() as attachments:
            attachments.wrap(self._module, "log", once)
            return careful()

    def _looks_of(self, batch: Any) -> object:
        shapes = [getattr(leaf, "shape", None) for leaf in tree.leaves(batch).values()]
        return shapes, [weight.requires_grad for weight in self._weights]
