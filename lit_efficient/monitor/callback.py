"""The callback ``EfficiencyMonitor``, which logs a run's metrics and ends it with a report."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lit_efficient.compat import private
from lit_efficient.core import log, pages
from lit_efficient.core.errors import SettingsError
from lit_efficient.core.order import Stage
from lit_efficient.core.technique import Report, Run, Technique, logging_interval
from lit_efficient.monitor import report as reports
from lit_efficient.monitor.advice import advise
from lit_efficient.monitor.summary import Summary
from lit_efficient.monitor.watch import Watch

_PREFIX = "efficiency/"


class EfficiencyMonitor(Technique):
    """Measures where the time, memory and money of ``fit`` go, and ends it with a table and the changes to try.

    It logs, under ``efficiency/``: ``samples_per_second``, ``tokens_per_second``, ``padding_fraction``,
    ``data_wait_fraction``, ``mfu``, ``peak_memory_bytes`` and ``cost``.

    Example::

        Trainer(callbacks=[EfficiencyMonitor(price_per_hour=2.5)])

    Args:
        price_per_hour: What all the run's machines cost an hour, in any currency. ``None`` leaves the cost out.
        peak_flops: The most FLOPs a second of one device, for the MFU. ``None`` looks it up, or times a matrix product.
        report: Whether to write ``efficiency.html`` to the log folder.
    """

    _stage = Stage.MONITOR
    _watch: Watch | None = None
    _summary: Summary | None = None
    """The summary of the last run, for ``lightning compare``."""

    def __init__(
        self, *, price_per_hour: float | None = None, peak_flops: float | None = None, report: bool = True
    ) -> None:
        if price_per_hour is not None and not (_is_number(price_per_hour) and price_per_hour >= 0):
            raise SettingsError(
                "EfficiencyMonitor's `price_per_hour` must be a number of at least 0, without a currency, or null, "
                f"not {price_per_hour!r}."
            )
        if peak_flops is not None and not (_is_number(peak_flops) and peak_flops >= 1e6):
            raise SettingsError(
                "EfficiencyMonitor's `peak_flops` must be the FLOPs a second of one device, such as 989e12 for 989 "
                f"TFLOP/s, or null, not {peak_flops!r}."
            )
        if not isinstance(report, bool):
            raise SettingsError(f"EfficiencyMonitor's `report` must be true or false, not {report!r}.")
        self.price_per_hour, self.peak_flops, self.report = price_per_hour, peak_flops, report

    @override
    def _refuse_unsupported(self, run: Run) -> None:
        """It only watches, under any strategy."""

    @override
    def _prepare(self, run: Run) -> None:
        self._summary, self._started = None, time.perf_counter()
        # Now, since asking for it makes the ranks wait for each other. A logger that writes to a server has none.
        self._folder = str(run.trainer.log_dir or run.trainer.default_root_dir)

    @override
    def _apply(self, run: Run) -> Report:
        watch = self._watch = Watch(run, self.price_per_hour, self.peak_flops, self._started)
        every = logging_interval(run.trainer)
        logged = f"every {every} step{'s' * (every != 1)}" if every and run.trainer.loggers else "at the end"
        return lambda: [("metrics", f"under {_PREFIX}, {logged}; the MFU is of {watch.describe_peak_flops()}")]

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._watch.timeline.switch("validation")

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._watch.timeline.switch("other")

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args, **kwargs)
        step, every = private.logger_step(trainer), logging_interval(trainer)
        if self._watch is not None and every and (step + 1) % every == 0 and private.optimizer_steps_now(trainer):
            _log(trainer, self._watch.recent_metrics(), step)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None and self._watch.batches:
            self._summary = self._watch.summary()
            _log(trainer, self._summary.metrics, private.logger_step(trainer))

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._conclude(exception)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._conclude(None)  # here, to come after the progress bar's last lines

    def _conclude(self, interruption: BaseException | None) -> None:
        watch, self._watch = self._watch, None
        if watch is None or not watch.batches:
            return
        try:
            summary = self._summary = self._summary or watch.summary(interruption=interruption)
            if watch.run.trainer.is_global_zero:
                advice = advise(summary, watch.run)
                log.info(reports.as_text(summary, advice))
                if self.report:
                    path = pages.save(reports.as_page(summary, advice), self._folder, "efficiency")
                    log.info(f"\nThe report is in {path}")
        except Exception as error:  # a full disk or a failed device must not cost the run, or hide its own error
            log.warn(f"EfficiencyMonitor could not finish its report: {log.summary(error)}")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_watch": None}


def _log(trainer: Trainer, metrics: dict[str, float], step: int) -> None:
    named = {_PREFIX + name: value for name, value in metrics.items()}
    trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in named.items()})
    for logger in trainer.loggers if named else ():
        logger.log_metrics(named, step=step)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
