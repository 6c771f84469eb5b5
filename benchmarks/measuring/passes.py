"""The two training runs that each contender makes, both from the same weights and batches."""

from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike

from benchmarks.contenders import Contender
from benchmarks.contenders.job import Job
from benchmarks.measuring.gradient import GradientError
from benchmarks.measuring.memory import peak_tensor_bytes
from benchmarks.measuring.speed import RoundTimer
from benchmarks.settings import Settings
from benchmarks.workloads.base import Batch, Workload

# The optimizer's state exists only from the second step on.
INSPECTED_STEPS = 2


def timed_batches(workload: Workload, settings: Settings) -> list[Batch]:
    """One batch to warm up, then those of each round."""
    return workload.batches(1 + settings.rounds * settings.steps)


def timed_pass(contender: Contender, workload: Workload, settings: Settings, report: Callable[[float], None]) -> None:
    """Call `report` with the seconds of the first step, and then with those of each round."""
    train, model, batches = contender.load(), workload.build_model(), timed_batches(workload, settings)
    train(Job(workload, model, batches, contender.size, settings, RoundTimer(settings, report), is_timed=True))


def inspected_pass(
    contender: Contender, workload: Workload, settings: Settings, true_gradient: Mapping[str, ArrayLike]
) -> tuple[int, float]:
    """Return the peak of tensor memory in bytes, and the gradient error."""
    train, batches, error = contender.load(), workload.batches(INSPECTED_STEPS), GradientError(true_gradient)
    # The model is built under the meter so that its weights count.
    peak = peak_tensor_bytes(
        lambda: train(Job(workload, error.watch(workload.build_model()), batches, contender.size, settings, error)),
        settings.device,
    )
    if error.value is None:
        raise RuntimeError(f"{contender} never reported a gradient.")
    return peak, error.value
