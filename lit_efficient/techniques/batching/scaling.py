"""This module holds ``BatchScaling``, which gives the training loader the batch size that trials find best."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from typing_extensions import override

from lit_efficient.compat import packages, private
from lit_efficient.compat.attach import Attachments
from lit_efficient.core import aligned_sizes, log
from lit_efficient.core.errors import MemoryLimitError, SettingsError, one_of, positive_int
from lit_efficient.core.generators import remember_generators
from lit_efficient.core.order import Stage
from lit_efficient.core.report import Applied
from lit_efficient.core.sizes import memory_amount
from lit_efficient.core.technique import Report, Run, Technique
from lit_efficient.techniques.batching import peek, search
from lit_efficient.techniques.batching.callbacks import refuse_own_loops
from lit_efficient.techniques.batching.scaling_trials import SizeTrials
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
    """A scaler has Lightning build throwaway optimizers on a stand-in loader, finds the size, and has both remade."""

    def __init__(self, settings: BatchScaling, run: Run) -> None:
        self._settings, self._run, self._trainer = settings, run, run.trainer
        self._source = private.training_source(run.trainer)
        self._loader: Any = None
        self._peek: peek.Peek | None = None
        self._size: int | None = None
        self._set_up_optimizers = run.trainer.strategy.setup_optimizers
        self._throwaway = run.attachments.enter_context(Attachments())
        self._throwaway.wrap(run.trainer.strategy, "setup_optimizers", self._first_optimizers)

    def _first_optimizers(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        self._loader = private.request_loader(self._source)
        self._run.attachments.wrap(self._source, "dataloader", self._requested)
        private.forget_training_loader(trainer)
        if peek.batch_size_of(self._loader) is not None and not peek.is_used_up_by_reading(self._loader):
            self._peek = peek.Peek(self._loader)
            self._run.attachments.wrap(trainer.strategy, "process_dataloader", self._processed)
            if trainer.ckpt_path is not None:
                self._size = self._run.restored.get(_STORED_AS, {}).get("size")
            else:
                self._throwaway.callback(remember_generators(trainer.strategy.root_device))
                self._throwaway.callback(private.forget_training_loader, trainer)
                self._throwaway.set(self._source, "dataloader", self._peek.stand_in)
                # Lightning would rebuild the stand-in from the arguments of the real loader.
                private.keep_samplers(trainer, self._throwaway)
        with self._resizing_own_loaders():
            set_up(trainer)

    def scale(self) -> list[tuple[str, str]]:
        """Choose the batch size, set the optimizers up for it, and return the rows of the report."""
        if peek.batch_size_of(self._loader) is None:
            return self._unchanged("the training data is not one DataLoader with a `batch_size`")
        if self._peek is None:
            return self._unchanged("its dataset takes rows from a queue or a connection, which trials would use up")
        if self._trainer.ckpt_path is not None:
            if self._size is None:
                return self._unchanged(
                    "the checkpoint was trained without it, and another batch would shift its schedule"
                )
            self._run.stored[_STORED_AS] = {"size": self._size}
            return [Applied("batch", f"{self._size} rows, from the checkpoint")]
        before = peek.batch_size_of(self._peek.loader)
        assert before is not None
        trials = SizeTrials(self._run, self._peek)
        with self._throwaway, self._run.trying(Stage.OPTIMIZER):
            size, reason = self._agreed(trials, before)
        self._size = size or before
        self._run.stored[_STORED_AS] = {"size": self._size}
        with self._resizing_own_loaders():
            self._set_up_optimizers(self._trainer)
        if size is None:
            return self._unchanged(reason)
        rows: list[tuple[str, str]] = [
            Applied("batch", f"{size} rows, was {before}: {reason}. The learning rate is unchanged")
        ]
        return rows + (
            [("memory", f"peak {trials.needs[size]} of {trials.budget.limit}")] if size in trials.needs else []
        )

    def _unchanged(self, reason: str) -> list[tuple[str, str]]:
        self._settings._warn_no_effect(reason)
        return [("batch", f"unchanged: {reason}")]

    def _agreed(self, trials: SizeTrials, before: int) -> tuple[int | None, str]:
        found = [self._search(trials, before)] * self._trainer.world_size
        if len(found) > 1:
            torch.distributed.all_gather_object(found, found[0])
        return min(found, key=lambda each: each[0] or 0)

    def _search(self, trials: SizeTrials, before: int) -> tuple[int | None, str]:
        cap, cap_reason = self._cap(before)
        try:
            first = self._smallest(trials, min(before, cap))
        except (MemoryLimitError, SettingsError):
            raise
        except CommunicatesError:
            return None, "the step exchanges data with other ranks"
        except Exception as error:  # it may need a hook that has not run yet; a real fault comes again in training
            return None, f"a trial step failed ({log.summary(error)})"
        steps = aligned_sizes.multiples(self._trainer.strategy.root_device, str(self._trainer.precision))
        fits = partial(self._fits, trials)
        fastest, most = None, search.largest(first, min(before, cap), fits, search.PRECISION)
        if most == min(before, cap):
            if self._settings.goal == "fastest":
                fastest, most = search.plateau(most, cap, fits, trials.seconds)
            if fastest is None or fastest > (1 - search.MARGIN) * most:
                fastest, most = None, search.largest(most, cap, fits, search.PRECISION)
        if fastest is not None:
            return fastest, "larger batches were no faster"
        if most == cap:
            return most, cap_reason
        if self._peek is not None and self._peek.samples_in_stream() == most:
            return most, "all the samples in the stream"
        assert self._peek is not None
        # Each worker fills its own batches from its share of a stream.
        shares = max(1, self._peek.loader.num_workers) if trials.ran_dry else 1
        size = search.with_margin(most // shares, first, steps)
        while size > first and size not in trials.needs and not trials.fits(size):
            size = search.with_margin(size, first, steps)
        if trials.ran_dry:
            return size, f"the stream has about {most} samples"
        return size, f"{most} is the most that fits, less a margin"

    def _fits(self, trials: SizeTrials, size: int) -> bool:
        return self._peek is not None and self._peek.has_samples(size) and trials.fits(size)

    def _smallest(self, trials: SizeTrials, usual: int) -> int:
        """Find the smallest size that runs. BatchNorm or `squeeze()` may need more than one row."""
        for size in dict.fromkeys((1, min(2, usual), usual)):
            try:
                fits = trials.fits(size)
            except Exception as error:
                if size == usual or isinstance(error, SettingsError):
                    raise
            else:
                if trials.ran_dry:
                    raise ValueError("the loader has no batch")
                if not fits:
                    raise trials.error(size)
                break
        return size

    def _cap(self, before: int) -> tuple[int, str]:
        assert self._peek is not None
        caps = [] if self._settings.max_size is None else [(self._settings.max_size, "`max_size`")]
        samples = peek.sample_count(self._peek.loader)
        if samples is not None:
            is_shared = (
                self._trainer.world_size > 1 and not self._peek.is_stream and not peek.is_distributed(self._peek.loader)
            )
            samples //= self._trainer.world_size if is_shared else 1
            caps.append((max(1, samples), "all the samples there are"))
            caps += self._caps_for_intervals(samples)
        return min(caps, default=(max(_MOST_FROM_STREAM, before), "the cap for a stream; `max_size` sets another"))

    def _caps_for_intervals(self, samples: int) -> Iterator[tuple[int, str]]:
        """Yield the caps, each with its reason, that leave an epoch enough batches for settings that count them."""
        trainer = self._trainer
        share, interval = trainer.limit_train_batches, trainer.val_check_interval
        if isinstance(share, float) and share < 1:
            samples = int(share * samples)
            yield max(1, samples), "the most that leaves a batch within `limit_train_batches`"
        if isinstance(interval, int) and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches:
            yield max(1, samples // interval), "the most that leaves `val_check_interval` batches in an epoch"

    def _requested(self, request: Callable[[], Any]) -> Any:
        """Give Lightning the loader that was peeked at, so that the module is asked for its loader only once."""
        loader, self._loader = self._loader, None
        return request() if loader is None else loader

    def _processed(self, process: Callable[[Any], Any], loader: Any) -> Any:
        # Only here, since Lightning rebuilds a loader from its original arguments to add a distributed sampler.
        if self._size is not None and self._trainer.training and peek.batch_size_of(loader) is not None:
            loader = peek.resized(loader, self._size)
            if self._peek is not None:
                self._peek.give_back(loader)
        return process(loader)

    def _resizing_own_loaders(self) -> Attachments:
        """Resize what `train_dataloader()` returns, since `configure_optimizers` may count its steps from that."""
        attachments, owner = Attachments(), self._source.instance
        if self._size is not None and packages.is_a(owner, LightningModule, LightningDataModule):
            attachments.wrap(owner, "train_dataloader", lambda request: peek.resized(request(), self._size))
        return attachments
