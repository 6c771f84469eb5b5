"""This module calls a step again if it runs out of memory outside a layer, the one exception to calling it once.

Plain Lightning would die there. Before the second call, gradients, generators, buffers, metrics, logs and the module's
own attributes are put back, and that call uses every means to save memory. No second set of gradients is kept, so if
those of earlier batches are already mixed with this one's, or other ranks are waiting, the run ends.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core import log, tree
from lit_efficient.core.devices import is_out_of_memory, release_memory
from lit_efficient.core.order import Stage
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.steps import STEPS, TRAINING, takes_batches
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.recomputation.fitting import Fitter


class Retry(Technique):
    """This callback calls a step again after it has run out of memory, unless ``MicroBatching`` does that itself."""

    _stage = Stage.RETRY
    _in_evaluation = True

    @override
    def _apply(self, run: Run) -> Report:
        if (
            not any(type(each).__name__ == "MicroBatching" for each in run.techniques)
            or not run.module.automatic_optimization
        ):
            _Retrier(run)
        return list


class _Retrier:
    """A retrier wraps a run's steps, saves the state before each, and puts it back for the second call."""

    def __init__(self, run: Run) -> None:
        self._run, self._fitter, self._contents = run, run.service(Fitter), Contents(run.module)
        self._epoch = run.trainer.current_epoch
        for hook in (each for each in STEPS if takes_batches(run.module, each)):
            if hook == TRAINING and run.module.automatic_optimization:
                private.around_stock_closures(run.trainer, run.attachments, partial(self._call, hook))
            else:
                run.attachments.wrap(run.trainer.strategy, hook, partial(self._call_step, hook))

    def _call_step(self, hook: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        return self._call(hook, partial(step, batch, *args), batch, False)

    def _call(self, hook: str, call: Callable[[], Any], batch: Any, clears_gradients: bool) -> Any:
        before = self._save(hook, batch) if self._run.trainer.world_size == 1 else None
        for is_last in (before is None, True):
            try:
                return call()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failure = log.summary(error)
            # Outside the handler, whose traceback keeps the activations alive.
            obstacle = "with every means" if before is not None else "which cannot start again on one rank alone"
            if is_last or (obstacle := before(clears_gradients)) is not None:  # type: ignore[misc, assignment]
                break
            release_memory()
            self._fitter.after_shortage(hook)
            log.warn(
                f"`{hook}` ran out of memory in step {self._run.trainer.global_step} ({failure}), and is called "
                "again for that batch. What it had done outside its module, such as writing a file, is done twice."
            )
        raise self._fitter.budget.error(f"`{hook}`, {obstacle},", self._fitter.budget.fixed(), failure)

    def _save(self, hook: str, batch: Any) -> Callable[[bool], str | None]:
        """Save the state before a step. Return a function that puts it back, or says why it cannot."""
        trainer, module = self._run.trainer, self._run.module
        if trainer.current_epoch != self._epoch or not trainer.global_step:  # layers may be added or built late
            self._epoch, self._contents = trainer.current_epoch, Contents(module)
        results = found if (found := private.logged_results(trainer)) is not None else {}
        logged, weights = dict(results), self._contents.weights
        state = SavedState(self._contents, [module], trainer.strategy.root_device, tree.found_in(batch))
        tables = [(vars(each), vars(each).copy()) for each in logged.values()]
        tables += [(batch, batch.copy())] if type(batch) is dict else []
        gradients = private.gradient_marks(weights) if hook == TRAINING else []
        trained = [each.requires_grad for each in weights] if not module.automatic_optimization else []

        def restore(clears_gradients: bool) -> str | None:
            if not state.is_complete:
                return "which had already changed a weight or its batch in place"
            now = private.gradient_marks(weights)
            changed = [(weight, old) for weight, old, new in zip(weights, gradients, now, strict=False) if old != new]
            if not clears_gradients and any(old is not None and weight.grad is not None for weight, old in changed):
                return "whose gradients were already mixed with those of earlier batches"
            for weight, _ in changed:
                weight.grad = None
            for weight, is_trained in zip(weights, trained, strict=False):  # `toggle_optimizer` was stopped halfway
                weight.requires_grad = is_trained
            state.restore()
            for table, contents in (*tables, (results, logged)):
                table.clear()
                table.update(contents)
            return None

        return restore
