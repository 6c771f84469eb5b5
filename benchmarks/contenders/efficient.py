"""The same module as `stock`, given the whole batch and `strategy: efficient`."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace

import torch
from lightning.pytorch import Callback

from benchmarks.contenders.job import Job
from benchmarks.contenders.lightning_fit import fit
from benchmarks.measuring.observer import Observer
from benchmarks.settling import NoPlainSteps, StopWhenSettled
from lit_efficient import Compile, EfficientStrategy

# Where steps are slow, even a hundred would be enough for the planner to try it.
_NEVER_COMPILED = ("Compile",)


def short(job: Job) -> None:
    """The first steps of a run that is too short to compile. The size is a limit in MiB."""
    _plan_for(job, 100, exclude=_NEVER_COMPILED)


def without_onednn(job: Job) -> None:
    """With the peers' matrix kernels, to show what is left without the one that only AMD's processors gain from."""
    with torch.backends.mkldnn.flags(enabled=False):
        short(job)


def with_workers(job: Job) -> None:
    _plan_for(job, 100, "workers", exclude=_NEVER_COMPILED)


def long(job: Job) -> None:
    _plan_for(job, 10_000)


def compiled(job: Job) -> None:
    _plan_for(job, 100, callbacks=[Compile()])


def _plan_for(
    job: Job, steps: int, *allow: str, exclude: Sequence[str] = (), callbacks: Sequence[Callback] = ()
) -> None:
    def train(job: Job, *more: Callback) -> None:
        strategy = EfficientStrategy(memory_limit=job.size and job.size * 2**20, allow=allow, exclude=exclude)
        own = [NoPlainSteps(), *copy.deepcopy(callbacks), *more]
        fit(job, loader_rows=len(job.batches[0]), strategy=strategy, planned_steps=steps, callbacks=own)

    # The rounds are to time the plan, not the candidates' turns. So a run that counts toward the first step's time goes
    # through those, and leaves its choice in the cache of timings.
    if job.is_timed and os.environ.get("LIT_EFFICIENT_CACHE"):
        train(replace(job, observer=Observer()), StopWhenSettled())
    train(job)
