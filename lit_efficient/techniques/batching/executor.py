"""Runs a batch as its ``Plan`` says. It decides nothing: after a setback it undoes the batch and asks again."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from lightning.pytorch import LightningModule
from torch import Tensor

from lit_efficient.core import log, private, workspace
from lit_efficient.core.attach import Attachments
from lit_efficient.core.devices import is_out_of_memory
from lit_efficient.core.errors import MemoryLimitError, RedoError, SettingsError
from lit_efficient.core.guard import running
from lit_efficient.techniques.batching.layout import Layout, MicroBatch, RowLayout
from lit_efficient.techniques.batching.plainness import PlainWatch
from lit_efficient.techniques.batching.plan import Plan, Planning, Setback
from lit_efficient.techniques.batching.ranks import Ranks
from lit_efficient.techniques.batching.recording import Recorder, Recording
from lit_efficient.techniques.batching.tracing import StepTrace
from lit_efficient.techniques.batching import workload
from lit_efficient.techniques.batching.snapshot import Snapshot
from lit_efficient.techniques.batching.trial_steps import Failure, Step, release_memory


class Work(Protocol):
    """What differs between training and evaluation, for one batch."""

    hook: str
    loss: Tensor | None
    """Between forward and backward."""

    def begin(self, plan: Plan, *, sign: float = 1.0) -> None:
        """With a ``sign`` of -1 the gradients are subtracted."""

    def end(self) -> None:
        """After an attempt, however far it came."""

    def forward(self, micro_batch: MicroBatch, recording: Recording) -> set[Hashable]:
        """Call the step. Gives the traits of its loss."""

    def backward(self, micro_batch: MicroBatch, recording: Recording, *, counts: bool = True) -> None: ...

    def doubt(self) -> str | None:
        """Why the micro-batches' losses do not add up to the batch's."""

    def undo(self) -> None: ...

    def keep(self, returned: dict[str, Any] | None) -> Any:
        """Gives what the step would have for the whole batch. ``returned`` is joined from its micro-batches."""


@dataclass(frozen=True)
class StepExecutor:
    module: LightningModule
    planning: Planning
    ranks: Ranks
    recorder: Recorder

    def run(self, layout: Layout, work: Work, trial_step: Step) -> Any:
        setback = None
        while True:
            plan = self.planning.plan(layout, trial_step, setback)
            snapshot = Snapshot(self.module, self.module.device)
            work.begin(plan)
            recording, setback = self._attempt(layout, plan, work, snapshot)
            if not self.ranks.any(setback is not None):
                break
            del recording
            work.undo()
            snapshot.restore()
            if self.ranks.in_lockstep:  # the engine has taken the gradients in, so the same passes subtract them
                work.begin(plan, sign=-1.0)
                self._attempt(layout, plan, work, snapshot)
                work.undo()
                snapshot.restore()
            setback = setback or Setback()
            if setback.shortage is not None:
                release_memory()
        with private.logging_as(self.module, work.hook):
            returned = recording.pass_on(plan.joins)
        return work.keep(returned)

    def _attempt(self, layout: Layout, plan: Plan, work: Work, snapshot: Snapshot) -> tuple[Recording, Setback | None]:
        """Nothing outside sees an attempt before it is kept."""
        micro_batches = layout.micro_batches(plan.micro_batches) if plan.is_split else [layout.whole()]
        fillers, in_lockstep = self.ranks.passes_to_add(len(plan.micro_batches)), self.ranks.in_lockstep
        watch = PlainWatch(self.module, trains=work.hook == "training_step") if plan.must_be_plain else None
        with Attachments() as attachments:
            if plan.is_split and not in_lockstep:
                attachments.enter_context(workspace.shared(workspace.large_embeddings(self.module), self.module.device))
            if plan.slicing is not None:
                attachments.enter_context(plan.slicing())
            recording = attachments.enter_context(self.recorder.record(layout.count, split=plan.is_split))
            run_one = partial(self._run_one, layout, plan, work, recording, watch, snapshot)
            setback = self._run_all(micro_batches, plan, snapshot, run_one)
        work.end()
        for _ in range(fillers):
            self._run_filler(layout, plan, work)
        if setback is None and plan.is_split and plan.joins.undecided and isinstance(layout, RowLayout):
            pairs = plan.joins.telling_pairs(recording.joinable())
            setback = Setback(telling_pairs=pairs) if pairs else None
        if setback is None and watch is not None:
            doubt = work.doubt() or recording.doubt(plan.joins, len(plan.micro_batches))
            setback = Setback(doubt=doubt) if doubt else None
        return recording, setback

    def _run_all(
        self,
        micro_batches: Iterable[MicroBatch],
        plan: Plan,
        snapshot: Snapshot,
        run_one: Callable[[MicroBatch], Setback | None],
    ) -> Setback | None:
        setback = None
        for micro_batch in micro_batches:
            try:
                setback = run_one(micro_batch) or setback
            except (SettingsError, MemoryLimitError):
                raise
            except workload.OutgrownError as error:
                return Setback(outgrown=error.args[0])
            except Exception as error:
                if is_out_of_memory(error):
                    self.ranks.refuse_retry(error)
                    snapshot.spare_causes_of(error)
                    return Setback(Failure(log.summary(error), out_of_memory=True), micro_batch.rows)
                if isinstance(error, RedoError) and not self.ranks.in_lockstep:
                    return Setback()
                if self.ranks.in_lockstep or (plan.packing is None and not plan.must_be_plain):
                    raise
                # If the fault is the step's own, it comes again when the batch is whole and padded.
                if plan.must_be_plain:
                    return Setback(doubt=f"it fails on a micro-batch ({log.summary(error)})")
                return Setback(tripped=f"the packed step fails ({log.summary(error)})")
            if setback is not None and not self.ranks.in_lockstep:
                break
        return setback

    def _run_one(
        self,
        layout: Layout,
        plan: Plan,
        work: Work,
        recording: Recording,
        watch: PlainWatch | None,
        snapshot: Snapshot,
        micro_batch: MicroBatch,
    ) -> Setback | None:
        trace = StepTrace(self.module, micro_batch.batch, len(micro_batch.rows), snapshot.keep)
        if plan.must_be_plain and not self.ranks.in_lockstep:  # an engine that shards assigns to `.data` itself
            trace.watch_compiled_writes()
        with micro_batch.guarded() as guard, Attachments() as attachments:
            guard.counts = partial(layout.counts, micro_batch.rows) if plan.may_guess else None
            running.append(guard)
            attachments.callback(running.pop)
            recording.begin_micro_batch(micro_batch)
            with (
                nullcontext() if plan.most_work is None else workload.watching(self.module, plan.most_work),
                nullcontext() if watch is None else watch.call(trace),
                trace.following(),
            ):
                traits = work.forward(micro_batch, recording)
            if watch is not None:
                watch.after_call(work.loss, is_last=micro_batch.rows.stop == plan.micro_batches[-1].stop)
            keys, doubt = recording.keys, watch.doubt if watch else None
            traits |= (keys if plan.is_split else set()) | (watch.traits if watch else set())
            unchecked = frozenset(() if plan.checked is None or doubt else traits - plan.checked)
            new_values: frozenset[Hashable] = frozenset()
            if plan.packing is not None:  # its guard sees only gradients, and new code may read padding without one
                shown = (key for key in keys if key.kind in ("logged", "returned"))
                new_values = frozenset({*shown, *trace.course} - plan.packing.checked)
            if not (doubt or unchecked or new_values) or self.ranks.in_lockstep:
                work.backward(micro_batch, recording)
            if guard.has_guessed_wrong():
                return Setback()
            tripped = guard.why_tripped()
        setback = Setback(tripped=tripped, unchecked=unchecked, new_values=new_values, doubt=doubt)
        return None if setback == Setback() else setback

    def _run_filler(self, layout: Layout, plan: Plan, work: Work) -> None:
        """A pass that counts for nothing, since another rank has more micro-batches."""
        snapshot = Snapshot(self.module, self.module.device)
        filler = layout.sample(min(plan.micro_batches, key=len)).whole()
        with self.recorder.record(layout.count, split=True) as recording, filler.guarded():
            work.forward(filler, recording)
            work.backward(filler, recording, counts=False)
        snapshot.restore()
