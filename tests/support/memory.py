"""Modules that run out of memory on cue, and a meter of whole runs."""

import copy
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Callback

from tests.support.meters import peak_bytes
from tests.support.training import Notes, loader_of, make_trainer

MIB = 2**20


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@dataclass(eq=False, slots=True)
class Tight:
    """Wraps a step, and fails when its batch has more than ``most`` rows, or tokens.

    Copies of a module share it.
    """

    step: object
    most: float
    where: str = "forward"
    by_tokens: bool = False
    error: object = out_of_memory
    seen: Notes = field(default_factory=Notes)
    failures: int = 0

    def __call__(self, task, batch):
        size = batch[0].numel() if self.by_tokens else len(batch[0])
        self.seen.append(size)
        loss = self.step(task, batch)
        if self.where == "forward":
            self.check(size)
        elif self.where == "backward":
            loss.register_hook(lambda _: self.check_at_the_end(task, size))
        return loss

    def check_at_the_end(self, task, size):
        """The first layer's gradient comes last, when the others hold theirs already."""
        node = torch.autograd.graph.get_gradient_edge(next(task.parameters())).node
        handle = node.register_prehook(lambda _: (handle.remove(), self.check(size))[1])

    def check(self, size):
        if size > self.most:
            self.failures += 1
            raise self.error()

    def __deepcopy__(self, memo):
        return self


class At(Callback):
    """Calls ``actions[step]`` before that step."""

    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_start(self, trainer, *_):
        self.actions.get(trainer.global_step, lambda: None)()


def peak_of_fit(module, batches, *callbacks, validation=None, **options):
    """The peak of all tensors by the profiler's allocator events: weights, batches, trials and checks included."""

    def run():
        loaders = loader_of(batches), None if validation is None else loader_of(validation)
        make_trainer(*callbacks, **options).fit(copy.deepcopy(module), *loaders)

    return peak_bytes(run)


class Untrained(Callback):
    def on_before_optimizer_step(self, *_):
        raise AssertionError("training began")
