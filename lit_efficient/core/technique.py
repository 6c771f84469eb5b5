"""The base of every callback of this library, and the run that applies them in order and reports on them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, SingleDeviceXLAStrategy
from typing_extensions import override

from lit_efficient.compat import bases, packages, private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, report
from lit_efficient.core.errors import NoEffectWarning, SettingsError
from lit_efficient.core.lineage import lineage_of
from lit_efficient.core.order import Stage
from lit_efficient.core.saving import save_whole_files
from lit_efficient.core.sharding import Sharding
from lit_efficient.core.sizes import MemoryAmount
from lit_efficient.core.steps import Steps

Report = Callable[[], Iterable[tuple[str, str]]]
"""A function that gives a technique's (subject, outcome) rows of the report. It is called after the first batch."""

Service = TypeVar("Service")
AnyTechnique = TypeVar("AnyTechnique", bound="Technique")


_CHECKPOINT_KEY = "lit_efficient"
_CHECKPOINT_VERSION = 1
_LACKS = "the installed torch or Lightning has no `{}`; upgrade lit_efficient, or go back to an earlier one of those"


class Technique(bases.Callback):
    """The base class of this library's callbacks. A subclass overrides ``_apply``, which the ``Run`` calls.

    A technique holds only its settings. What it learns about the model belongs to the run, so an instance can be
    reused.
    """

    _stage: ClassVar[Stage]
    _in_evaluation: ClassVar[bool] = False
    _origin: Literal["user", "module", "strategy"] = "user"
    _run: "Run | None" = None
    _stored: dict[str, Any] | None = None
    _memory_limit: MemoryAmount | None = None

    def _refuse_unsupported(self, run: "Run") -> None:
        """Raise ``SettingsError`` if this trainer or module cannot be served."""
        strategy = run.trainer.strategy
        if not is_served(strategy):
            raise SettingsError(
                f"{type(self).__name__} cannot work under {type(strategy).__name__}. "
                "Use one device or `strategy: ddp`, or remove the callback."
            )

    def _brings(self, trainer: Trainer) -> list["Technique"]:
        """Return the techniques that this one needs. The run adds those that are not listed already."""
        return []

    def _reshape(self, run: "Run") -> None:
        """Add, replace or freeze parameters, for good: after ``configure_model``, and before weights are restored.

        The module may have been reshaped by an earlier run. Outside ``fit`` this needs ``_in_evaluation``. The run puts
        new parameters in the optimizer.
        """

    def _prepare(self, run: "Run") -> None:
        """Attach what has to be in place before the model goes to its device and its optimizers are made."""

    def _apply(self, run: "Run") -> Report:
        """Attach to ``run``, whose model is on its device and whose optimizers exist."""
        raise NotImplementedError

    def _warn_no_effect(self, reason: str) -> None:
        # A default of the strategy was not asked for, so its row in the report is enough.
        if self._origin != "strategy":
            log.warn(f"{type(self).__name__} has no effect: {reason}.", NoEffectWarning)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        techniques = [callback for callback in callbacks_of(trainer) if isinstance(callback, Technique)]
        if self is techniques[0]:
            self._finish()
            self._run = Run(trainer, pl_module, techniques, fitting=stage == "fit")
            if self._run.fitting:
                self._stored = self._run.stored  # outlives the run, for `trainer.save_checkpoint` after `fit`
        elif stage == "fit":
            self._stored = None

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.report()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Not a callback's own state: Lightning would warn of each such callback that a later run leaves out.
        if self._stored:
            checkpoint[_CHECKPOINT_KEY] = {"version": _CHECKPOINT_VERSION, **self._stored}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(_CHECKPOINT_KEY)
        if self._run is None or not self._run.fitting or not isinstance(stored, dict):
            return
        if stored.get("version") != _CHECKPOINT_VERSION:
            raise SettingsError(
                f"This checkpoint's choices are in format {stored.get('version')!r}, and this release of lit_efficient "
                f"reads format {_CHECKPOINT_VERSION}. Upgrade lit_efficient to resume from it."
            )
        self._run.restored = stored

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_after_setup(self, **_: Any) -> None:
        """Only Fabric calls this, and it calls none of the hooks through which a technique acts."""
        raise SettingsError(
            f"{type(self).__name__} needs Lightning's Trainer, and would do nothing under Fabric. "
            "Train with `Trainer`, or take it out of Fabric's `callbacks`."
        )

    def _finish(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.attachments.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}


class Run:
    """One call of ``fit``, ``validate``, ``test`` or ``predict``, and the state that its techniques share.

    The first technique among the callbacks makes it. It applies all techniques in the order of ``core/order.py`` once
    the strategy is set up, and its attachments undo their patches when the run ends.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, listed: list[Technique], *, fitting: bool) -> None:
        self.trainer = trainer
        self.module = module
        self.fitting = fitting
        self.attachments = self.lasting = Attachments()
        """Patches in ``lasting`` stay for the whole run; those in ``attachments`` may go with their technique."""
        self.steps = Steps(module)
        last_of_each = {type(technique): technique for technique in listed if fitting or technique._in_evaluation}
        for technique in (bringers := list(last_of_each.values())):
            for brought in technique._brings(trainer):
                if not is_covered(brought, (*listed, *bringers)) and (fitting or brought._in_evaluation):
                    brought._origin, last_of_each[type(brought)] = "strategy", brought
                    bringers.append(brought)
        self.missing = private.missing_names(trainer)
        """Maps each technique that cannot work to the private name that the installed torch or Lightning lacks."""
        self.techniques = sorted(filter(self._can_work, last_of_each.values()), key=lambda technique: technique._stage)
        self._repeated = {type(technique) for technique in listed if technique not in self.techniques}
        self._reports: dict[Technique, Report] = {}
        self.has_reported = self.report_waits = False
        self.is_plain_step = False
        """Whether the strategy's own techniques stand aside, so that this batch can be timed without them."""
        self.restored: dict[str, Any] = {}
        """The choices in the checkpoint that this run resumes from."""
        self.stored: dict[str, Any] = {}
        """The choices to save in checkpoints, as plain data."""
        self.checkpoint: dict[str, Any] | None = None
        """While techniques reshape the module: the checkpoint whose weights are about to be restored."""
        self.services: dict[object, Any] = {}
        """The objects that techniques share, mostly keyed by their class. See ``service``."""
        self._is_reshaped = False
        for technique in self.techniques:
            technique._refuse_unsupported(self)
        # Callback.setup is too early: `configure_model` may still build the layers.
        self.attachments.wrap(trainer.strategy, "setup", self._set_up_and_apply)
        self.attachments.wrap(trainer.strategy, "load_model_state_dict", self._reshape_and_load)
        self.attachments.wrap(trainer.strategy, "setup_optimizers", self._set_up_and_mend_optimizers)
        save_whole_files(trainer.strategy, self.attachments)

    def _can_work(self, technique: Technique) -> bool:
        name = next(
            (self.missing[base.__name__] for base in type(technique).__mro__ if base.__name__ in self.missing), None
        )
        if name is not None:
            technique._warn_no_effect(_LACKS.format(name))
        return name is None

    def find(self, kind: type[AnyTechnique]) -> AnyTechnique | None:
        return next((technique for technique in self.techniques if isinstance(technique, kind)), None)

    def replace(self, old: Technique | None, new: Technique | None, report: Report = list) -> None:
        """Change which techniques count as in use. A loop over ``techniques`` that has begun is not affected."""
        kept = [technique for technique in (*self.techniques, new) if technique is not None and technique is not old]
        self.techniques = sorted(kept, key=lambda technique: technique._stage)
        if new is not None:
            self._reports[new] = report

    @property
    def memory_limits(self) -> list[MemoryAmount]:
        """Every limit that the user set, on a technique or on the strategy."""
        limits = (getattr(each, "_memory_limit", None) for each in (*self.techniques, self.trainer.strategy))
        return [limit for limit in limits if limit is not None]

    @property
    def accumulates(self) -> bool:
        is_scheduled = any(packages.is_a(each, GradientAccumulationScheduler) for each in callbacks_of(self.trainer))
        return is_scheduled or self.trainer.accumulate_grad_batches > 1

    @contextmanager
    def trying(self, stage: Stage) -> Iterator[None]:
        """Apply the techniques of a later stage, for the length of the block only."""
        with Attachments() as attachments:
            attachments.set(self, "attachments", attachments)
            for technique in self.techniques:
                if technique._stage == stage:
                    technique._apply(self)
            yield

    def applied(self, technique: Technique) -> Attachments:
        """Apply one more technique between two steps. Closing the result takes it away again."""
        own = self.attachments.enter_context(Attachments())
        technique._origin = "strategy"
        self.replace(None, technique)
        own.callback(self.replace, technique, None)
        with Attachments() as attachments:
            attachments.set(self, "attachments", own)
            self._reports[technique] = technique._apply(self)
        return own

    def service(self, kind: Callable[["Run"], Service]) -> Service:
        """The one instance of ``kind`` that techniques share. It stays attached until the run ends."""
        if kind not in self.services:
            with Attachments() as attachments:
                attachments.set(self, "attachments", self.lasting)
                self.services[kind] = kind(self)
        return self.services[kind]

    def _reshape(self, checkpoint: dict[str, Any] | None) -> None:
        if self._is_reshaped:
            return
        self._is_reshaped = True
        with Attachments() as attachments, lineage_of(self.module).watching(self.module):
            attachments.set(self, "checkpoint", checkpoint)
            for technique in self.techniques:
                technique._reshape(self)

    def _reshape_and_load(self, load: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kw: Any) -> None:
        self._reshape(checkpoint)
        load(checkpoint, *args, **kw)

    def _set_up_and_mend_optimizers(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        set_up(trainer)
        lineage_of(self.module).mend(self.module, trainer.optimizers)

    def _set_up_and_apply(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        self._reshape(None)
        for technique in self.techniques:
            technique._prepare(self)
        set_up(trainer)
        self.steps.attach(trainer.strategy, self.attachments)
        for technique in self.techniques:
            self._reports[technique] = technique._apply(self)

    def report(self) -> None:
        """Print the report once: after the first batch, or later if ``report_waits`` for timed steps."""
        if self.has_reported or self.report_waits:
            return
        self.has_reported = True
        strategy, plugin = self.trainer.strategy, self.trainer.precision_plugin
        rows = report.of(strategy, strategy.rows()) if isinstance(strategy, Sharding) else []
        rows += report.of(plugin, getattr(plugin, "_table_rows", list)())
        for name in dict.fromkeys(self.missing.values()):
            off = ", ".join(technique for technique, own in self.missing.items() if own == name)
            rows += report.of(strategy, [report.GivenUp(off, _LACKS.format(name))])
        for technique in self.techniques:
            lines = list(self._reports[technique]())
            if type(technique) in self._repeated:
                lines.append(("settings", "listed more than once; the last entry is used"))
            rows += report.of(technique, lines)
        report.tell(rows, self.trainer)


def is_served(strategy: object) -> bool:
    """Whether techniques that change the step can work under this strategy."""
    is_single = packages.is_a(strategy, SingleDeviceStrategy) and not packages.is_a(strategy, SingleDeviceXLAStrategy)
    return is_single or (packages.is_a(strategy, DDPStrategy) and not strategy.handles_gradient_accumulation)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def logging_interval(trainer: Trainer) -> int:
    return trainer.log_every_n_steps  # type: ignore[attr-defined]


def is_covered(technique: Technique, others: Iterable[Callback]) -> bool:
    """Whether one of ``others`` is the same technique, perhaps as a subclass."""
    kind = next(base for base in type(technique).__mro__ if "_stage" in vars(base))
    return any(isinstance(other, kind) for other in others)


def module_hook(module: LightningModule, name: str) -> Callable[..., Any] | None:
    """The module's own ``efficient_*`` method, if it has one. The mixin's placeholders do not count."""
    hook = getattr(module, name, None)
    return None if getattr(hook, "is_placeholder", False) else hook
