"""Checks that each project ends as without the line, and compares the time of a step.

The two runs take turns step by step, so that both meet the same load on the machine.
"""

import argparse
import multiprocessing
import statistics

import numpy as np

from benchmarks.projects.jobs import JOBS
from benchmarks.projects.worker import Result, work
from benchmarks.reporting import markdown

TOLERANCES = {"weights": 2e-3, "buffers": 1e-4, "predictions": 1e-4}
MOST_TIME = 1.05


def in_turns(name: str, steps: int) -> list[Result]:
    """Of plain Lightning, and of the strategy."""
    context, workers, results = multiprocessing.get_context("spawn"), {}, {}
    for strategy in ("auto", "efficient"):
        workers[strategy], theirs = context.Pipe()
        context.Process(target=work, args=(theirs, name, strategy, steps), daemon=True).start()
        theirs.close()  # so that a worker's death ends the wait for it
    while len(results) < len(workers):
        for strategy, worker in workers.items():
            if strategy not in results:
                worker.send(None)
                if (result := worker.recv()) is not None:
                    results[strategy] = result
    return [results[strategy] for strategy in workers]


def errors(plain: Result, found: Result) -> dict[str, float]:
    """Relative; for weights, to how far training has moved them."""
    scales = plain.values | {"weights": plain.values["weights"] - plain.values["start"]}
    return {
        name: float(np.linalg.norm(found.values[name] - plain.values[name]) / (np.linalg.norm(scales[name]) or 1))
        for name in TOLERANCES
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.projects", description=__doc__)
    parser.add_argument("--projects", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=100)
    options, lines, faults = parser.parse_args(argv), [], []
    for name in options.projects:
        try:
            plain, found = in_turns(name, options.steps)
        except (EOFError, ConnectionError):
            faults.append(f"{name} failed; its error is above.")
            continue
        ratio = statistics.median(own / known for own, known in zip(found.seconds, plain.seconds, strict=True))
        differences = errors(plain, found)
        times = [f"{1000 * statistics.median(plain.seconds):.1f} ms", f"{ratio:.3f}"]
        times.append(f"{sum(found.seconds) / sum(plain.seconds):.3f}")
        lines.append([name, *times, *(f"{error:.1e}" for error in differences.values())])
        faults += [
            f"{name}: the {what} differ." for what, error in differences.items() if not error <= TOLERANCES[what]
        ]
        faults += [f"{name}: a step takes over {MOST_TIME} times as long."] * (ratio > MOST_TIME)
    header = [
        "Project",
        "Plain step",
        "× with the line",
        "× over all steps",
        *(f"Error of {each}" for each in TOLERANCES),
    ]
    print(markdown(header, lines), *faults, sep="\n")
    return int(bool(faults))
