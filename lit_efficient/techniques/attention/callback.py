"""Defines ``FlashAttention``, the callback that routes a model's attention to fused kernels, and reports which ran."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core import log
from lit_efficient.core.attention.choice import Chooser, Outcome
from lit_efficient.core.attention.kernels import FLASH_ATTN
from lit_efficient.core.errors import one_of
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, GivenUp
from lit_efficient.core.steps import TRAINING, Step
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.attention import eager, router
from lit_efficient.techniques.attention.handwritten import layers_with_softmax_attention
from lit_efficient.techniques.attention.journal import Journal, cannot_run, describe
from lit_efficient.techniques.attention.ways_in import WaysIn

_HAND_WRITTEN = "it is written out with a softmax; call `F.scaled_dot_product_attention` there"
_NO_SDPA_FORM = "transformers has no fused form of this layer that can be switched on from outside"


class FlashAttention(Technique):
    """Puts every attention of the model on the best exact kernel: flash-attn 4, 3 or 2, else SDPA's fused kernels.

    It covers transformers models, ``nn.MultiheadAttention`` and calls of ``F.scaled_dot_product_attention``, in
    training and in evaluation. It never lowers the precision, so flash-attn needs ``precision: bf16-mixed``.

    Example::

        Trainer(callbacks=[FlashAttention()], precision="bf16-mixed")

    Args:
        backend: ``"auto"`` takes the best that can run. ``"fa2"``, ``"fa3"`` and ``"fa4"`` insist on a version of
            flash-attn, and use SDPA only for masks that it does not take. ``"sdpa"`` keeps to torch's own kernels.
    """

    _stage = Stage.ATTENTION
    _in_evaluation = True

    def __init__(self, *, backend: str = "auto") -> None:
        self.backend = one_of("FlashAttention's `backend`", backend, ("auto", *sorted(FLASH_ATTN), "sdpa"))

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        super()._refuse_unsupported(run)
        if self.backend in FLASH_ATTN:
            kernel = FLASH_ATTN[self.backend](run.trainer.strategy.root_device)
            if kernel.obstacle is not None:
                raise cannot_run(self.backend, f"{kernel.name} {kernel.obstacle}")

    @override
    def _apply(self, run: Run) -> Report:
        device = run.trainer.strategy.root_device
        chooser = Chooser(self.backend, device)
        circumstances = device, run.trainer.precision, [kernel.obstacle for kernel in chooser.flash]
        steps = Routing(run, router.Router(chooser, Journal(run.module, self.backend, circumstances)))
        chooser.note = steps.router.journal.note
        steps.switch(True)
        run.attachments.callback(steps.switch, False)
        run.service(WaysIn)
        eager.attach(run.module, run.attachments)
        run.steps.add(run.attachments, Stage.ATTENTION, steps.run)
        run.services[self] = steps
        return partial(self._report, run.module, steps)

    def _report(self, module: nn.Module, steps: "Routing") -> list[tuple[str, str]]:
        entries = steps.router.journal.first_batch()
        rows: list[tuple[str, str]] = [
            (Applied if outcome.kernel else GivenUp)(subject, describe(outcome)) for subject, outcome in entries
        ]
        rows += _hand_written_rows(steps, entries)
        settings = {str(private.attention_implementation(model)) for model in eager.transformers_models(module)}
        rows += [("transformers", f"left on its own `{name}`") for name in sorted(settings - {"None", "eager", "sdpa"})]
        rows = rows or [("attention", "none found: no `F.scaled_dot_product_attention` or `nn.MultiheadAttention` ran")]
        if all(outcome.kernel is None for _, outcome in entries):
            self._warn_no_effect(": ".join(rows[0]))
        elif self.backend in FLASH_ATTN:
            for reason in dict.fromkeys(outcome.reason for _, outcome in entries if outcome.reason is not None):
                log.warn(f"FlashAttention cannot use `{self.backend}` for some attention, as {reason}.")
        return rows


def _hand_written_rows(steps: "Routing", entries: list[tuple[str, Outcome]]) -> Iterator[tuple[str, str]]:
    """Yield report rows for the layers with a hand-written softmax attention that no journal entry explains."""
    explained = {subject for subject, outcome in entries if outcome.kernel is None}
    explains_transformers = any(outcome.reason == eager.STAYS_IN_COMPILED_CODE for _, outcome in entries)
    names_of: dict[type, list[str]] = defaultdict(list)
    for name, layer in steps.hand_written.items():
        names_of[type(layer)].append(name)
    for kind, (first, *others) in names_of.items():
        is_of_transformers = kind.__module__.startswith("transformers.")
        if steps.router.journal.subject(kind.__name__) in explained or (is_of_transformers and explains_transformers):
            continue
        more = f" and {len(others)} more" if others else ""
        outcome = Outcome(None, _NO_SDPA_FORM if is_of_transformers else _HAND_WRITTEN)
        yield f"{first}{more} ({kind.__name__})" if first else kind.__name__, describe(outcome)


class Routing:
    """Tells the router where steps begin and end. Outside steps it routes alike, but reports and raises nothing."""

    def __init__(self, run: Run, routing: router.Router) -> None:
        self.router = routing
        self.hand_written: dict[str, nn.Module] = {}
        self._module = run.module
        self._has_searched = False

    def switch(self, is_on: bool) -> None:
        router.active[:] = [each for each in router.active if each is not self.router] + [self.router] * is_on

    def run(self, step: Step, call: Callable[[], Any]) -> Any:
        journal, in_training = self.router.journal, step.hook == TRAINING
        self.router.chooser.masks.start_step()
        journal.is_in_step, journal.is_in_reported_step = True, in_training
        try:
            output = call()
        finally:
            journal.is_in_step = False
        journal.raise_if_refused()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if in_training and not self._has_searched and isinstance(loss, Tensor):
            self._has_searched, found = True, layers_with_softmax_attention(loss, self._module)
            self.hand_written = {
                name: each for name, each in found.items() if not isinstance(each, nn.MultiheadAttention)
            }
        return output
