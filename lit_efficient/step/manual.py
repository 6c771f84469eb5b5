"""Runs the step of a module that optimizes by hand, whole, with the savings that lie inside its layers.

Such a step can be done again only until its first backward has ended, or an optimizer steps. What would need a redo
to be safe, as packing does, ends there.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor

from lit_efficient.core import ambient, log, private
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import MemoryLimitError, RedoError, SettingsError
from lit_efficient.core.guard import Guard
from lit_efficient.step.layout import Layout
from lit_efficient.step.plan import Plan, Setback
from lit_efficient.step.planner import StepPlanner
from lit_efficient.step.recording import Recording
from lit_efficient.step.sampling import first_samples
from lit_efficient.step.tracing import StepTrace
from lit_efficient.trials import workload
from lit_efficient.trials.gradients import add_gradients, take_gradients
from lit_efficient.trials.manual import ManualTrials, around_backward
from lit_efficient.trials.snapshot import Snapshot
from lit_efficient.trials.steps import Failure, StepTrials, attempt, release_memory
from lit_efficient.trials.trial import CommunicatesError

_BATCHES_OF_A_CYCLE = 16


class _UndoError(BaseException):
    """Leaves the user's step, which might catch an ``Exception``."""


class ManualExecutor:
    def __init__(self, planner: StepPlanner, step: Callable[..., Any]) -> None:
        self._planner, self._step = planner, step
        self.trials = ManualTrials(planner.run.trainer, step)
        self._has_looked_ahead = False

    def run(self, layout: Layout, *arguments: Any) -> tuple[Any, Plan]:
        planner, setback = self._planner, None
        while True:
            plan = planner.plan(layout, self.trials.step(*arguments), setback)
            call = _Call(planner, layout, plan)
            output, setback = call.run(self._step, arguments)
            if setback is None:
                break
            call.snapshot.restore()
            if setback.shortage is not None:
                release_memory()
        if call.outgrown is not None:
            self.trials.other_calls.append(arguments)
            planner.fitter.after_outgrowing(call.outgrown)
        return output, plan

    def look_ahead(self, layout: Layout, first: int) -> None:
        """Under a limit, find the batches on which the optimizers that rest on this one will work."""
        run, budget, trials = self._planner.run, self._planner.budget, self.trials
        if self._has_looked_ahead or not (budget.has_asked_limit and len(run.trainer.optimizers) > 1):
            return
        self._has_looked_ahead, sample, found = True, list(first_samples(layout))[-2:][0], []
        for index in range(first, first + _BATCHES_OF_A_CYCLE):
            count, steps = len(trials.stepped), StepTrials(run.trainer, run.module, trials.step(index))
            with suppress(CommunicatesError):
                attempt(partial(steps.measure, sample.make, sample.shape, False, budget.room))
            found += [(index,)] * (len(trials.stepped) > count)
            if len(trials.stepped) == len(run.trainer.optimizers):
                break
        trials.other_calls += found if len(found) > 1 else []


class _Call:
    """One call of the step."""

    def __init__(self, planner: StepPlanner, layout: Layout, plan: Plan) -> None:
        self._planner, self._layout, self._plan, self._module = planner, layout, plan, planner.run.module
        self.snapshot = Snapshot(self._module, self._module.device)
        self.outgrown: workload.Call | None = None
        self._is_kept = False
        self._guard = Guard()
        self._recording: Recording
        self._trace: StepTrace

    def run(self, step: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Setback | None]:
        try:
            return self._watched(step, arguments), None
        except _UndoError as error:
            return None, error.args[0]
        except workload.OutgrownError as error:
            return None, Setback(outgrown=error.args[0])
        except (SettingsError, MemoryLimitError):
            raise
        except Exception as error:
            if is_out_of_memory(error) and self._is_kept:
                what = "A step that could not start again, as it had changed gradients or weights,"
                raise self._planner.budget.error(what, self._planner.budget.fixed, log.summary(error)) from error
            if is_out_of_memory(error):
                self.snapshot.spare_causes_of(error)
                return None, Setback(Failure(log.summary(error), out_of_memory=True), range(self._layout.count))
            if self._is_kept or not (isinstance(error, RedoError) or self._plan.packing is not None):
                raise
            tripped = None if isinstance(error, RedoError) else f"the packed step fails ({log.summary(error)})"
            return None, Setback(tripped=tripped)

    def _watched(self, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        plan, trainer, self._whole = self._plan, self._planner.run.trainer, self._layout.whole()
        self._trace = StepTrace(self._module, self._whole.batch, self._layout.count, self._before_write)
        with Attachments() as attachments:
            attachments.enter_context(nullcontext() if plan.slicing is None else plan.slicing())
            self._recording = attachments.enter_context(self._planner.recorder.record(self._layout.count, split=False))
            self._guard = attachments.enter_context(self._whole.guarded())
            attachments.enter_context(around_backward(self._backward))
            for optimizer, wrapper in zip(trainer.optimizers, private.optimizer_wrappers(trainer), strict=True):
                attachments.callback(optimizer.register_step_pre_hook(lambda *_: self._keep()).remove)
                attachments.wrap(wrapper, "step", self._after_keeping)
            if trainer.world_size > 1:  # the others would wait for a rank that starts again
                self._keep()
            seen = attachments.enter_context(workload.watching(self._module, plan.most_work))
            with self._trace.following():
                output = step(self._whole.batch, *arguments)
            self._keep()
        most = plan.most_work
        self.outgrown = next((call for call in seen if most is not None and seen[call] > most.get(call, -1)), None)
        return output

    def _before_write(self, tensor: Tensor) -> None:
        if not self._is_kept:
            self.snapshot.keep(tensor)

    def _after_keeping(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._keep()
        return step(*args, **kwargs)

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        weights = private.weights_of(self._module)
        # Without packing, only a shortage could call for a redo, which is not worth a second set of gradients.
        if self._plan.packing is None and any(weight.grad is not None for weight in weights):
            self._keep()
        if self._is_kept:
            backward(*args, **kwargs)
            if (reason := self._guard.why_tripped()) is not None:
                raise SettingsError(
                    f"SequencePacking cannot serve this step, as in a later backward {reason}. No optimizer has used "
                    "that gradient. Remove the callback, or give the strategy `exclude: [SequencePacking]`."
                )
            return
        if any(weight.grad is not None for weight in weights) and self._planner.budget.expect_earlier_gradients():
            raise _UndoError(Setback())
        earlier = take_gradients(weights)
        try:
            backward(*args, **kwargs)
            self._keep()
        finally:
            if not self._is_kept:
                take_gradients(weights)
            with private.unseen_by_modes():
                add_gradients(earlier)

    def _keep(self) -> None:
        """The last moment at which the step can be undone."""
        if self._is_kept:
            return
        if (packing := self._plan.packing) is not None:
            shown = (key for key in self._recording.keys if key.kind == "logged")
            new_values = frozenset({*shown, *self._trace.course} - packing.checked)
            if (tripped := self._guard.why_tripped()) or new_values:
                raise _UndoError(Setback(tripped=tripped, new_values=new_values))
        self._is_kept, ambient.can_be_undone[-1] = True, False
        self._recording.end_micro_batch(self._whole, {None: 1.0})
        with private.logging_as(self._module, "training_step"):
            self._recording.release(self._plan.joins)
