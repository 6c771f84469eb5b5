"""One comparison: the contenders take turns on the same batches."""

import contextlib
import pickle
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.contenders import Contender
from benchmarks.measuring.matmul import matmul_flops
from benchmarks.measuring.passes import timed_batches
from benchmarks.measuring.worker import Worker
from benchmarks.settings import Settings
from benchmarks.workloads.base import Workload
from lit_efficient.compat import private


@dataclass(frozen=True)
class Measurement:
    contender: str
    first_step_seconds: float
    round_seconds: list[float]
    peak_bytes: int
    gradient_error: float
    best_tokens_per_second: float
    """If a token took only its own matrix products, at the machine's best rate."""
    peak_tokens_per_second: float | None
    """The same at the rate of the card's data sheet, which MFU is a share of."""


def tokens_by_round(workload: Workload, settings: Settings) -> list[int]:
    """The real tokens of each round: padding does not count."""
    tokens = [sum(map(workload.length, batch)) for batch in timed_batches(workload, settings)[1:]]
    return [sum(tokens[start : start + settings.steps]) for start in range(0, len(tokens), settings.steps)]


def compare(contenders: list[Contender], workload: Workload, settings: Settings) -> list[Measurement]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gradient_file, workload_file = folder / "true_gradient.pt", folder / "workload.pickle"
        workload_file.write_bytes(pickle.dumps(workload))
        workers = []
        for contender in contenders:
            workers.append(Worker(contender, workload_file, settings, gradient_file))
            stack.callback(workers[-1].stop)

        _progress("Computing the true gradient")
        gradient, flops_per_token = workload.true_gradient(workload.batches(1)[0], settings.device)
        torch.save(gradient, gradient_file)
        del gradient
        if settings.device == "cuda":
            torch.cuda.empty_cache()
        for worker in workers:
            worker.take_turn()  # no timing starts while another process still imports

        _progress(f"Tokens in each round: {tokens_by_round(workload, settings)}")
        first_step = {worker: _timed_turn(worker, "First step") for worker in workers}
        rounds: dict[Worker, list[float]] = {worker: [] for worker in workers}
        flops = 0.0
        for index in range(settings.rounds):
            flops = max(flops, matmul_flops(settings))
            first = index % len(workers)  # rotate, so that a drift in the machine's speed favours nobody
            for worker in workers[first:] + workers[:first]:
                rounds[worker].append(_timed_turn(worker, f"Round {index + 1} of {settings.rounds}"))

        measurements = []
        dtype = torch.bfloat16 if settings.precision == "bf16-mixed" else torch.float32
        rated = private.peak_flops_of(torch.device(settings.device, 0), dtype)
        for worker in workers:
            peak_bytes, error = worker.take_turn()
            _progress(f"Memory and gradient: {worker.contender}, {peak_bytes / 2**20:,.0f} MiB, error {error:.1e}")
            worker.stop()  # its heap would take the room of the next
            times = first_step[worker], rounds[worker]
            rates = flops / flops_per_token, rated and rated / flops_per_token
            measurements.append(Measurement(str(worker.contender), *times, peak_bytes, error, *rates))
        return measurements


def _timed_turn(worker: Worker, title: str) -> float:
    seconds = worker.take_turn()
    _progress(f"{title}: {worker.contender}, {seconds:.2f} s")
    return seconds


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
