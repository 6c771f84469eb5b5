"""The callback ``DataPreloading``, which joins each loader of a run and reports on what it does for them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal
from weakref import WeakSet

import torch
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log, tree
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.host import own_hook
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied, Row
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.data.iterator import PreloadingIterator
from lit_efficient.techniques.data.transfer import Transfer
from lit_efficient.techniques.data.tuner import Settings, Tuner

_ROLES: dict[Any, str] = {
    RunningStage.SANITY_CHECKING: "validation",
    RunningStage.VALIDATING: "validation",
    RunningStage.TESTING: "test",
    RunningStage.PREDICTING: "prediction",
}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
"""These hooks expect to find the batch on the host."""


class DataPreloading(Technique):
    """Measures how long the step waits for each loader, and adds the workers that end the wait.

    They are torch's own, as with the loader's ``num_workers``: the order is kept, and each pass gives them a fresh copy
    of the dataset, which does not see later changes. On CUDA, batches are pinned and copied on a side stream.

    Example::

        Trainer(callbacks=[DataPreloading()])

    Args:
        num_workers: ``"auto"`` leaves a loader that keeps up alone, and gives any other as many workers as it needs
            and the CPUs can serve. A number is used without measuring; 0 adds none.
        pin_memory: Whether to pin batches and copy them on a side stream. ``"auto"`` does on CUDA.
        prefetch: How many batches each added worker loads ahead, if shared memory has room.
    """

    _stage = Stage.DATA
    _in_evaluation = True
    _loaders: "_Loaders | None" = None
    _is_asked = True
    """Whether the user asked for workers: by listing this callback, or by the strategy's ``allow``."""
    _most_workers = 0
    """The most workers that a training loader of the last run was to have, for the monitor's advice."""

    def __init__(self, *, num_workers: int | str = "auto", pin_memory: bool | str = "auto", prefetch: int = 2) -> None:
        if not _is_auto(num_workers) and (type(num_workers) is not int or num_workers < 0):
            raise SettingsError(
                f"DataPreloading's `num_workers` must be a whole number of at least 0, or 'auto', not {num_workers!r}."
            )
        if not _is_auto(pin_memory) and not isinstance(pin_memory, bool):
            raise SettingsError(f"DataPreloading's `pin_memory` must be true, false or 'auto', not {pin_memory!r}.")
        if type(prefetch) is not int or prefetch < 1:
            raise SettingsError(f"DataPreloading's `prefetch` must be a whole number of at least 1, not {prefetch!r}.")
        self.num_workers: int | Literal["auto"] = num_workers if isinstance(num_workers, int) else "auto"
        self.pin_memory: bool | Literal["auto"] = pin_memory if isinstance(pin_memory, bool) else "auto"
        self.prefetch = prefetch

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        """Loaders are the same under every strategy."""

    @override
    def _prepare(self, run: Run) -> None:
        # A `configure_optimizers` that asks for `estimated_stepping_batches` starts the first pass.
        self._loaders = _Loaders(self, run)

    @override
    def _apply(self, run: Run) -> Report:
        loaders, self._loaders = self._loaders, None
        assert loaders is not None
        return loaders.rows


class _Loaders:
    """Joins each loader as Lightning finishes preparing it, and so after it has added a distributed sampler."""

    def __init__(self, settings: DataPreloading, run: Run) -> None:
        self._settings, self._run = settings, run
        strategy = run.trainer.strategy
        self._on_cuda = _is_cuda(strategy.root_device)
        pins = bool(settings.pin_memory) and self._on_cuda
        self._own_hook = own_hook(run, *_TRANSFER_HOOKS)
        transfer = Transfer(strategy.root_device) if pins and self._own_hook is None else None
        number = None if settings.num_workers == "auto" else settings.num_workers
        warn = settings._warn_no_effect if settings._origin != "strategy" else _tell
        self._shared = Settings(run.trainer, number, settings._is_asked, settings.prefetch, pins, transfer, warn)
        self._joined: dict[str, list[_IteratorFactory]] = {}
        self._obstacles: dict[str, None] = {}
        if transfer is not None:
            run.attachments.wrap(strategy, "batch_to_device", transfer.to_device)
            run.attachments.callback(transfer.forget)
        run.attachments.wrap(strategy, "process_dataloader", self._processed)
        run.attachments.callback(self._release)
        for early in tree.leaves(run.trainer.train_dataloader if run.fitting else ()).values():
            if why_left_alone(early) is None:  # started by a `setup` hook, so served from its second pass on
                self._join(early, "training")

    def rows(self) -> list[tuple[str, str]]:
        started = [each.tuner.loader for each in self._joined.get("training", []) if each.has_started]
        if not started and not self._obstacles:
            self._leave("training", "its class iterates by itself, or this epoch began during `setup`")
        rows: list[tuple[str, str]] = [("loader", f"unchanged: {obstacle}") for obstacle in self._obstacles]
        if started:
            rows.append((Applied if self._shared.is_asked else Row)("workers", self._describe_workers(started)))
        return [*rows, ("copies", self._describe_copies())]

    def _describe_workers(self, loaders: list[DataLoader[Any]]) -> str:
        if self._shared.num_workers is not None:
            return f"{self._shared.num_workers} workers" if self._shared.num_workers else "none added"
        if self._shared.is_asked:
            return "workers are added if the next batches show that the step waits"
        if any(loader.num_workers for loader in loaders):
            return "more from the next epoch, if the step waits and the batches stay the same"
        return "none without `allow: [workers]`; if the step waits, a later line says what they would gain"

    def _describe_copies(self) -> str:
        if not self._on_cuda:
            return "unchanged: pinned memory and a side stream are for CUDA"
        if not self._shared.pins:
            return "unchanged: `pin_memory` is false"
        return "pinned, on a side stream" if self._own_hook is None else f"left to your `{self._own_hook}`"

    def _processed(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader, trainer = process(loader), self._run.trainer
        role = _ROLES.get(trainer.state.stage, "training")
        if (obstacle := why_left_alone(loader)) is not None:
            self._leave(role, obstacle)
        elif not any(each.tuner.loader is loader for joined in self._joined.values() for each in joined):
            self._join(loader, role)
        return loader

    def _join(self, loader: DataLoader[Any], role: str) -> None:
        joined, trainer = self._joined.setdefault(role, []), self._run.trainer
        in_use = set(map(id, tree.leaves([trainer.train_dataloader, trainer.val_dataloaders]).values()))
        for replaced in [each for each in joined if each.has_started and id(each.tuner.loader) not in in_use]:
            joined.remove(replaced)  # reloaded each epoch: its dataset must not be kept alive
            replaced.release()
        joined.append(_IteratorFactory(Tuner(loader, f"{role} loader", self._shared)))

    def _leave(self, role: str, obstacle: str) -> None:
        if role != "training":
            say = log.info if self._shared.is_asked else log.detail
            say(f"DataPreloading: the {role} loader is left as it is: {obstacle}.")
        elif obstacle not in self._obstacles:
            self._obstacles[obstacle] = None
            self._settings._warn_no_effect(f"the training loader is left as it is: {obstacle}")

    def _release(self) -> None:
        self._settings._most_workers = max((each.tuner.wanted for each in self._joined.get("training", [])), default=0)
        for joined in self._joined.values():
            for each in joined:
                each.release()


class _IteratorFactory:
    """Starts each pass of a loader in place of torch's own method, which a copy of the loader gets back."""

    def __init__(self, tuner: Tuner) -> None:
        self.tuner, self.has_started = tuner, False
        self._iterators: WeakSet[PreloadingIterator] = WeakSet()
        self._attachments = Attachments()
        private.replace_iterators(tuner.loader, self._attachments, self)

    def __call__(self) -> PreloadingIterator:
        self.has_started = True
        self._iterators.add(iterator := PreloadingIterator(self.tuner))
        return iterator

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (private.new_iterator, self.tuner.loader)

    def release(self) -> None:
        """End all workers, and leave the loader as it was."""
        for iterator in list(self._iterators):
            iterator.stop()
        self._attachments.close()


def _tell(outcome: str) -> None:
    log.info(f"DataPreloading: {outcome}.")


def why_left_alone(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if not private.makes_usual_iterators(loader) or hasattr(loader, "load_state_dict"):
        return f"{type(loader).__name__} keeps its own place in the data"
    if isinstance(loader.dataset, IterableDataset):
        return "workers would repeat or reorder the samples of an IterableDataset"
    return None


def _is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_auto(setting: object) -> bool:
    return isinstance(setting, str) and setting.strip().lower() == "auto"
