"""Runs short, like and roomy steps as stock Lightning does, since being ready to undo them would slow them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lit_efficient.core import log, tree
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.trials.snapshot import Snapshot
from lit_efficient.trials.steps import Step, release_memory

_BATCHES_IN_A_ROW = 32
_SHORT_STEP = 0.02
_SHARE_OF_THE_LIMIT = 0.5


class Coasting:
    """A batch that runs out of memory all the same is run again the careful way, and then none coasts."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._streak, self._fastest = 0, math.inf
        self._looks: object = None
        self._weights: list[Tensor] = []
        self._has_ended = False
        self._again: Callable[[], Any] | None = None

    def note(self, batch: Any, weights: list[Tensor], seconds: float, share_of_limit: Callable[[], float]) -> None:
        """``batch`` stayed whole, like the one before it."""
        self._streak, self._fastest = self._streak + 1, min(self._fastest, seconds)
        is_due = self._streak == _BATCHES_IN_A_ROW and not self._has_ended
        if is_due and self._fastest < _SHORT_STEP and share_of_limit() <= _SHARE_OF_THE_LIMIT:
            self._weights = weights
            self._looks = self._looks_of(batch)

    def note_another_kind(self) -> None:
        self._streak, self._fastest = 0, math.inf

    def suits(self, batch: Any) -> bool:
        return self._looks is not None and self._looks == self._looks_of(batch)

    def step(self, batch: Any, plain: Step, careful: Step) -> Any:
        again = partial(careful, tree.fresh(batch))
        try:
            output, self._again = plain(batch), again
            return output
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._end("Anything that its step had already logged or counted counts twice.")
        return again()

    def backward(self, plain: Callable[[], Tensor], changing_buffers: set[str]) -> Tensor | None:
        """``None`` if the batch had to be run the careful way, which has then set its gradients aside."""
        again, self._again = self._again, None
        try:
            return plain()
        except Exception as error:
            if again is None or not is_out_of_memory(error):
                raise
        self._end()
        with Attachments() as attachments:  # the step has finished once, so its logs and counts are there
            attachments.callback(Snapshot(self._module, self._module.device, changing_buffers).restore)
            attachments.set(self._module, "log", lambda *args, **kwargs: None)
            again()
        return None

    def _end(self, caveat: str = "") -> None:
        self._looks, self._has_ended = None, True
        log.info(f"MicroBatching: out of memory far below the limit; the batch starts again. {caveat}".strip())
        release_memory()

    def _looks_of(self, batch: Any) -> object:
        shapes = [getattr(leaf, "shape", None) for leaf in tree.leaves(batch).values()]
        return shapes, [weight.requires_grad for weight in self._weights]
