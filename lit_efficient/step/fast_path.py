"""Runs short, like and roomy steps as stock Lightning does, since being ready to undo them would slow them."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lit_efficient.core import log, private, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.trials.gradients import take_gradients
from lit_efficient.trials.snapshot import Snapshot
from lit_efficient.trials.steps import loss_of, release_memory

_BATCHES_IN_A_ROW = 32
_SHORT_STEP = 0.02
_SHARE_OF_THE_LIMIT = 0.5


class FastPath:
    """A batch that runs out of memory all the same is run again the careful way, and so are all later ones."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._streak, self._fastest = 0, math.inf
        self._looks: object = None
        self._weights: list[Tensor] = []
        self._is_open = self._has_ended = False

    def note(self, batch: Any, seconds: float, share_of_limit: Callable[[], float], *, was_plain: bool) -> None:
        """``was_plain``: the batch was whole, unpacked and the optimizer's only one."""
        if self._is_open or self._has_ended:
            return
        self._weights = list(self._module.parameters())
        looks, self._looks = self._looks, self._looks_of(batch)
        if not was_plain or looks != self._looks:
            self._streak, self._fastest = 0, math.inf
            return
        self._streak, self._fastest = self._streak + 1, min(self._fastest, seconds)
        if self._streak == _BATCHES_IN_A_ROW and self._fastest < _SHORT_STEP:
            self._is_open = share_of_limit() <= _SHARE_OF_THE_LIMIT

    def suits(self, batch: Any) -> bool:
        return self._is_open and self._looks == self._looks_of(batch)

    def run(self, closure: private.TrainingClosure, careful: Callable[[], Any]) -> Any:
        batch, closure.batch, has_stepped = closure.batch, tree.fresh(closure.batch), False
        try:
            output, has_stepped = closure.step(batch), True
            closure.zero_grad()
            if (loss := loss_of(output)) is not None:
                closure.backward(loss)
            return output
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        output = loss = None
        self._is_open, self._has_ended = False, True
        caveat = "" if has_stepped else " Anything that its step had already logged or counted counts twice."
        log.info(f"MicroBatching: out of memory far below the limit; the batch starts again.{caveat}")
        take_gradients(self._weights)
        release_memory()
        with Attachments() as attachments:
            if has_stepped:  # so its logs and counts are there
                attachments.callback(Snapshot(self._module, self._module.device).restore)
                attachments.set(self._module, "log", lambda *args, **kwargs: None)
            return careful()

    def _looks_of(self, batch: Any) -> object:
        shapes = [getattr(leaf, "shape", None) for leaf in tree.leaves(batch).values()]
        return shapes, [weight.requires_grad for weight in self._weights]
