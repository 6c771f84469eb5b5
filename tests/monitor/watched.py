"""A fit under the monitor, and what it logged."""

from lit_efficient import EfficiencyMonitor
from tests.support.training import fit


def watched(module, batches, *callbacks, settings=None, **options):
    """``metrics`` are those of the whole run, without their prefix."""
    monitor = EfficiencyMonitor(**{"report": False, "peak_flops": 1e12, **(settings or {})})
    record = fit(module, batches, *callbacks, monitor, **options)
    rows = [row for row in record.logged if any(name.startswith("efficiency/") for name in row)]
    record.rows = [{name.removeprefix("efficiency/"): value for name, value in row.items()} for row in rows]
    record.metrics, record.summary = record.rows[-1], monitor._summary
    return record


def flops_per_sample(record):
    return record.metrics["mfu"] * 1e12 / record.metrics["samples_per_second"]
