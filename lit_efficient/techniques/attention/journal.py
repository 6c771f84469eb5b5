"""Records which attention kernel ran in which layer, for the report and the log."""

import hashlib
import inspect
from collections import Counter

from torch import nn

from lit_efficient.core import ambient, log
from lit_efficient.core.attention.choice import Outcome
from lit_efficient.core.errors import SettingsError

_COMPILED = "compiled code"

# A later run of the same model reuses the graphs of an earlier one, and so sees none of its choices being made.
_traced: dict[str, dict[Outcome, None]] = {}


class Journal:
    """Collects the outcomes of a run's attention calls, and raises if the ``backend`` that was asked for cannot run."""

    def __init__(self, module: nn.Module, backend: str, circumstances: object) -> None:
        self._backend = backend
        self._layers = Counter(kind.__name__ for layer in module.modules() for kind in type(layer).__mro__)
        del self._layers["Module"]
        shapes = [(weight.shape, weight.dtype) for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        self.fingerprint = hashlib.sha256(repr((self._layers, shapes, backend, circumstances)).encode()).hexdigest()
        self.is_in_step = False
        self.is_in_reported_step = False
        self._entries: dict[tuple[str, Outcome], None] = {}
        self._told: set[Outcome] | None = None
        self._refusal: Outcome | None = None

    def note(self, outcome: Outcome, *, compiled: bool = False) -> None:
        # A trial or a check runs in another precision and without dropout, so it says nothing of the real steps.
        if not self.is_in_step or ambient.trials or ambient.checks:
            return
        if outcome.is_refusal:
            self._refusal = outcome
            if not compiled:  # the compiler would bury the message in an error of its own
                self.raise_if_refused()
        if not self.is_in_reported_step or (self._told is not None and outcome in self._told):
            return
        subject = _COMPILED if compiled else self._calling_layer()
        if compiled:
            _traced.setdefault(self.fingerprint, {})[outcome] = None
        if self._told is None:
            self._entries[subject, outcome] = None
        else:
            self._told.add(outcome)
            log.info(f"FlashAttention: {subject} now also runs on {describe(outcome)}.")

    def raise_if_refused(self) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise cannot_run(self._backend, refusal.reason)

    def first_batch(self) -> list[tuple[str, Outcome]]:
        """Return the outcomes so far, for the report. From here on, each new outcome gets a log line."""
        entries = list(self._entries) or [(_COMPILED, outcome) for outcome in _traced.get(self.fingerprint, ())]
        self._told = {outcome for _, outcome in entries}
        return entries

    def subject(self, class_name: str) -> str:
        count = self._layers[class_name]
        return f"{class_name} × {count}" if count > 1 else class_name

    def _calling_layer(self) -> str:
        """Name the calling layer from the stack, since hooks on the layers would travel with copies of the module."""
        frame = inspect.currentframe()
        while frame is not None:
            owner = frame.f_code.co_qualname.rpartition(".")[0].rpartition(".")[2]
            if frame.f_code.co_qualname == "MultiheadForward.__call__":
                owner = nn.MultiheadAttention.__name__
            if owner in self._layers:
                return self.subject(owner)
            frame = frame.f_back
        return "attention"


def describe(outcome: Outcome) -> str:
    if outcome.kernel is None:
        return f"quadratic attention, as {outcome.reason}"
    return outcome.kernel if outcome.reason is None else f"{outcome.kernel}; {outcome.reason}"


def cannot_run(backend: str, reason: str | None) -> SettingsError:
    return SettingsError(
        f"FlashAttention's `backend: {backend}` cannot run: {reason}. With `backend: auto` it takes the best that can."
    )
