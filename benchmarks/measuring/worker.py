"""A process for each contender, which works only when it is its turn.

Each training run stays alive between rounds, so contenders alternate without warming up again, and none can change
another's global state or heap.
"""

import multiprocessing
import os
import pickle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Contender
from benchmarks.measuring.passes import inspected_pass, timed_pass
from benchmarks.settings import Settings
from benchmarks.workloads.base import Workload


class ContenderFailed(RuntimeError):
    pass


class Worker:
    """Its turns give, in order: nothing (the imports), the first step's seconds, each round's, the inspected pass."""

    def __init__(self, contender: Contender, workload_file: Path, settings: Settings, gradient_file: Path) -> None:
        context = multiprocessing.get_context("spawn")  # neither CUDA nor OpenMP survives a fork
        self.contender = contender
        self.connection, other_end = context.Pipe()
        # Large arguments would fill the pipe, and `start` would wait for each process's imports in turn.
        arguments = (other_end, contender, workload_file, settings, gradient_file)
        self.process = context.Process(target=_work, args=arguments)
        self.process.start()
        other_end.close()

    def take_turn(self) -> Any:
        try:
            self.connection.send(None)
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise ContenderFailed(
                f"{self.contender} stopped with exit code {self.process.exitcode}. "
                "Its error is above; with none, it probably ran out of memory."
            ) from None

    def stop(self) -> None:
        self.process.kill()  # Lightning catches a request to terminate, and would go on waiting for its turn
        self.process.join()
        self.connection.close()


def _work(
    connection: Connection, contender: Contender, workload_file: Path, settings: Settings, gradient_file: Path
) -> None:
    def end_turn(result: object) -> None:
        if settings.device == "cuda":
            torch.cuda.empty_cache()  # the other contenders need the room
        connection.send(result)
        connection.recv()

    multiprocessing.set_start_method(None, force=True)  # loaders' workers start as in a user's script
    # So that the rounds and the inspected pass have the plan that the start has chosen.
    os.environ["LIT_EFFICIENT_CACHE"] = str(workload_file.with_name(f"timings-{os.getpid()}"))
    contender.load()
    workload: Workload = pickle.loads(workload_file.read_bytes())
    workload.import_model()
    connection.recv()
    end_turn(None)
    timed_pass(contender, workload, settings, report=end_turn)
    # As arrays, since live tensors count toward a contender's `memory_limit`.
    true_gradient = {name: part.numpy().copy() for name, part in torch.load(gradient_file).items()}
    end_turn(inspected_pass(contender, workload, settings, true_gradient))
