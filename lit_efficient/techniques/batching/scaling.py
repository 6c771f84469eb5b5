"""This module holds ``BatchScaling``, which gives the training loader the batch size that trials find best."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from typing_extensions import override

from lit_efficient.compat import packages, private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import log
from lit_efficient.core.errors import MemoryLimitError, SettingsError, one_of, positive_int
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching import loaders
from lit_efficient.techniques.batching.callbacks import refuse_own_loops
from lit_efficient.techniques.batching.scaling_trials import SizeSearch
from lit_efficient.techniques.batching.trial import CommunicatesError
from lit_efficient.techniques.recomputation.fitting import Fitting

_STORED_AS = "batch_scaling"
# A small model on an endless stream would otherwise fill all memory with one batch.
_MOST_FROM_STREAM = 8192


class BatchScaling(Technique):
    """Grows the training loader's batch before schedulers are sized. This changes what the optimizer sees.

    To keep the batch and make it fit, use ``MicroBatching`` instead.

    Example::

        Trainer(callbacks=[BatchScaling(goal="fastest", max_size=512)])

    Args:
        goal: ``"largest"`` grows until memory runs out, less a margin; ``"fastest"`` until speed stops rising.
        max_size: The largest batch to consider, on each rank.
        memory_limit: The peak of all tensors on the device: bytes, ``"8GiB"``, ``"8 GB"`` or ``"90%"``. ``None`` is
            what is free, less a margin.
    """

    _stage = Stage.SCALING
    _scaler: "_Scaler | None" = None

    def __init__(
        self, *, goal: str = "largest", max_size: int | None = None, memory_limit: int | float | str | None = None
    ) -> None:
        self.goal = one_of("BatchScaling's `goal`", goal, ("largest", "fastest"))
        if max_size is not None:
            positive_int("BatchScaling's `max_size`", max_size, otherwise="null")
        self.max_size = max_size
        self._memory_limit = memory_amount("BatchScaling's `memory_limit`", memory_limit)
        self.memory_limit = memory_limit

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        super()._refuse_unsupported(run)
        refuse_own_loops(self, run)

    @override
    def _brings(self, trainer: Trainer) -> list[Technique]:
        return [Fitting()]

    @override
    def _prepare(self, run: Run) -> None:
        self._scaler = _Scaler(self, run)

    @override
    def _apply(self, run: Run) -> Report:
        scaler, self._scaler = self._scaler, None
        assert scaler is not None
        rows = scaler.scale()
        return lambda: rows


class _Scaler:
    """A scaler lets Lightning build throwaway optimizers on a stand-in loader, searches, and has both made again."""

    def __init__(self, settings: BatchScaling, run: Run) -> None:
        self._settings, self._run, self._trainer = settings, run, run.trainer
        self._source = private.training_source(run.trainer)
        self._loader: Any = None
        self._obstacle: str | None = None
        self._size: int | None = None
        self._set_up_optimizers = run.trainer.strategy.setup_optimizers
        self._throwaway = run.attachments.enter_context(Attachments())
        self._throwaway.wrap(run.trainer.strategy, "setup_optimizers", self._first_optimizers)

    def _first_optimizers(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        loader = self._loader = private.request_loader(self._source)
        self._run.attachments.wrap(self._source, "dataloader", self._requested)
        self._run.attachments.wrap(trainer.strategy, "process_dataloader", self._processed)
        private.forget_training_loader(trainer)
        if loaders.batch_size_of(loader) is None:
            self._obstacle = "the training data is not one DataLoader with a `batch_size`"
        elif trainer.ckpt_path is not None:
            self._size = self._run.restored.get(_STORED_AS, {}).get("size")
            self._obstacle = "the checkpoint was trained without it, and another batch would shift its schedule"
        elif loaders.is_used_up_by_reading(loader):
            self._obstacle = "its dataset reads from a queue, a connection or an iterator, which trials would use up"
        else:
            self._throwaway.callback(loaders.saved_state(loader, trainer.strategy.root_device).restore)
            self._throwaway.callback(private.forget_training_loader, trainer)
            self._throwaway.set(self._source, "dataloader", lambda: loaders.stand_in(loader))
            # Lightning would rebuild the stand-in from the arguments of the real loader.
            private.keep_samplers(trainer, self._throwaway)
        with self._resizing_own_loaders():
            set_up(trainer)

    def scale(self) -> list[tuple[str, str]]:
        """Returns the rows of the report."""
        if self._size is not None:
            self._run.stored[_STORED_AS] = {"size": self._size}
            return [Applied("batch", f"{self._size} rows, from the checkpoint")]
        if self._obstacle is not None:
            return self._unchanged(self._obstacle)
        before, search = loaders.batch_size_of(self._loader) or 1, SizeSearch(self._run, self._loader)
        with self._throwaway, self._run.trying(Stage.OPTIMIZER):
            found = [self._search(search, before)] * self._trainer.world_size
            if len(found) > 1:
                torch.distributed.all_gather_object(found, found[0])
        size, reason = min(found)
        self._size = size or before
        self._run.stored[_STORED_AS] = {"size": self._size}
        with self._resizing_own_loaders():
            self._set_up_optimizers(self._trainer)
        if not size:
            return self._unchanged(reason)
        memory = [("memory", f"peak {search.needs[size]} of {search.budget.limit}")] if size in search.needs else []
        return [Applied("batch", f"{size} rows, was {before}: {reason}. The learning rate is unchanged"), *memory]

    def _unchanged(self, reason: str) -> list[tuple[str, str]]:
        self._settings._warn_no_effect(reason)
        return [("batch", f"unchanged: {reason}")]

    def _search(self, search: SizeSearch, before: int) -> tuple[int, str]:
        """The size that this rank would take, or 0 if it cannot tell, and the reason."""
        cap, cap_reason = self._cap(before)
        try:
            if not loaders.starts_again(self._loader):
                return 0, "its stream does not start again with the same row, and may have lost those that were read"
            first = search.smallest(min(before, cap))
        except (MemoryLimitError, SettingsError):
            raise
        except CommunicatesError:
            return 0, "the step exchanges data with other ranks"
        except Exception as error:  # it may need a hook that has not run yet; a real fault comes again in training
            return 0, f"a trial step failed ({log.summary(error)})"
        return search.best(self._settings.goal, first, min(before, cap), cap, cap_reason)

    def _cap(self, before: int) -> tuple[int, str]:
        caps = [] if self._settings.max_size is None else [(self._settings.max_size, "`max_size`")]
        if (samples := loaders.samples_of_a_rank(self._loader, self._trainer.world_size)) is not None:
            caps += [(max(1, samples), "all the samples there are"), *self._caps_for_intervals(samples)]
        return min(caps, default=(max(_MOST_FROM_STREAM, before), "the cap for a stream; `max_size` sets another"))

    def _caps_for_intervals(self, samples: int) -> Iterator[tuple[int, str]]:
        """Settings that count batches need an epoch to keep enough of them."""
        trainer = self._trainer
        share, interval = trainer.limit_train_batches, trainer.val_check_interval
        if isinstance(share, float) and share < 1:
            samples = int(share * samples)
            yield max(1, samples), "the most that leaves a batch within `limit_train_batches`"
        if isinstance(interval, int) and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches:
            yield max(1, samples // interval), "the most that leaves `val_check_interval` batches in an epoch"

    def _requested(self, request: Callable[[], Any]) -> Any:
        """The loader that was looked at is the one that trains, so the module is asked for it once."""
        loader, self._loader = self._loader, None
        return request() if loader is None else loader

    def _processed(self, process: Callable[[Any], Any], loader: Any) -> Any:
        # Only here, since Lightning rebuilds a loader from its original arguments to add a distributed sampler.
        if self._size is not None and self._trainer.training and loaders.batch_size_of(loader) is not None:
            loader = loaders.resized(loader, self._size)
        return process(loader)

    def _resizing_own_loaders(self) -> Attachments:
        """For a `configure_optimizers` that counts its steps with `len(self.train_dataloader())`."""
        attachments, owner = Attachments(), self._source.instance
        if (size := self._size) is not None and packages.is_a(owner, LightningModule, LightningDataModule):
            attachments.wrap(owner, "train_dataloader", lambda request: loaders.resized(request(), size))
        return attachments
