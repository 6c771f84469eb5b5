"""Run by two processes for test_ddp.py: fits each scenario under DDP and saves what each rank saw."""

import gc
import logging
import os
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from logging.handlers import BufferingHandler

import torch
import torch.nn.functional as F
import torchmetrics as tm
import yaml
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lit_efficient import (
    AveragedAccumulation,
    BatchScaling,
    ChunkedLoss,
    EfficientStrategy,
    GradientCaching,
    MemoryLimitError,
    MicroBatching,
    ZeroStrategy,
)
from tests.fitting.test_manual import ByHand
from tests.support import models
from tests.support.memory import At, Tight, out_of_memory
from tests.support.models import (
    class_loss,
    gpt,
    in_batches,
    mlp,
    rows_of,
    table_batches,
    text_batch,
    text_batches,
    token_loss,
)
from tests.support.same_run import tables, wide
from tests.support.stacks import decoder
from tests.support.training import Evaluated, Notes, fit

LIMIT_OF_LONG_ROWS = "1.8MiB"


@dataclass
class Scenario:
    """Rank 0 gets the first ``first`` rows of each batch, and rank 1 the rest."""

    module: object
    batches: list
    callbacks: list
    first: int = 2
    accumulate: int = 1
    ddp: dict = field(default_factory=dict)
    strategy: object = None

    def share(self, rank):
        shares = [rows_of(batch, *((0, self.first) if rank == 0 else (self.first, None))) for batch in self.batches]
        return [part for share in shares for part in in_batches(share, len(share[0]) // self.accumulate)]


def logging_step(task, batch):
    loss = token_loss(task, batch)
    task.log("rows", float(len(batch[0])), sync_dist=True, reduce_fx="sum")
    task.log("first tokens", task.total(batch[0][:, 0]))
    return loss


def llama_loss(task, batch):
    return task.net(input_ids=batch[0], attention_mask=batch[0].ne(0), labels=batch[1]).loss


def skips_without_labels(task, batch):
    return token_loss(task, batch) if (batch[1] != -100).any() else None


def gathered_negatives(task, batch):
    own = task.net(batch[0])
    everyones = task.all_gather(task.net(batch[0].flip(1)), sync_grads=True).flatten(0, -2)
    return F.cross_entropy(own @ everyones.T, torch.arange(len(own)) + task.global_rank * len(own))


def reads_padding_later(task, batch):
    """From the second step on, in the rows of nine tokens, which only the first rank has."""
    hidden, lengths = task.net.hidden(batch[0]), batch[0].ne(0).sum(1)
    ends = (hidden[:, -1].sin().sum(1) * (lengths == 9) * task.global_step).sum()
    loss = F.cross_entropy(task.net.head(hidden).flatten(0, 1), batch[1].flatten(), reduction="sum")
    return (loss + ends) / lengths.sum()


def limited_negatives():
    module = wide(gathered_negatives)
    return Scenario(module, tables(2, 512), [MicroBatching(memory_limit="3MiB")], first=256)


def long_on_rank_one():
    module, batches = decoder(layers=4, width=32), [text_batch([8, 8, 120, 120], seed) for seed in range(2)]
    return Scenario(module, batches, [], strategy=EfficientStrategy(memory_limit=LIMIT_OF_LONG_ROWS))


def short_at_the_very_end():
    failures = Notes()

    def fail(*_):
        if os.environ.get("RANK") == "1" and not failures:
            failures.append(1)
            raise out_of_memory()

    def step(task, batch):
        inputs = batch[0].clone().requires_grad_() * 1
        if task.global_step == 1:
            inputs.grad_fn.register_hook(fail)
        return class_loss(task, (inputs, batch[1]))

    return Scenario(mlp(step), table_batches(4), [MicroBatching()], first=5)


def twice_reentrant(task, batch):
    hidden = task.net[0](batch[0])
    for block in (task.net[1], task.net[2], task.net[1]):
        hidden = checkpoint(block, hidden, use_reentrant=True)
    return F.cross_entropy(task.net[3](hidden), batch[1])


def too_large(rank):
    try:
        fit(deep(), table_batches(), strategy=EfficientStrategy(memory_limit=limit_for_zero()), devices=2)
    except MemoryLimitError as error:
        config = yaml.safe_load(str(error).partition("on each:")[2].partition("Or set")[0])["trainer"]
    options = {"strategy": ZeroStrategy(**config["strategy"]["init_args"], engine="torch"), "devices": 2}
    try:
        record = fit(deep(), table_batches(), MicroBatching(**config["callbacks+"][0]["init_args"]), **options)
    except MemoryLimitError as error:
        return {"config": config, "steps": str(error)}
    return {"config": config, "steps": record.trainer.global_step}


def unused(rank):
    try:
        fit(mlp(unused=torch.nn.Linear(2, 2)), table_batches(6), strategy="efficient", devices=2)
    except RuntimeError as error:
        return {"error": str(error)}
    return {"error": ""}


def unlike_losses(rank):
    """Only the first rank's loss is a mean."""
    module, batches = gpt(partial(token_loss, reduction=("mean", "sum")[rank])), text_batches(lengths=[5, 9 + rank])
    options = {"devices": 2, "use_distributed_sampler": False}
    return {name: fit(module, batches, strategy=name, **options).weights for name in ("ddp", "efficient")}


def deep():
    return wide(depth=8, optimizer=adamw)


def limit_for_zero():
    return int(4.2 * sum(each.nbytes for each in deep().parameters()))


def llama():
    module = models.transformer("llama")
    module.step = llama_loss
    return module


def adamw(parameters):
    return torch.optim.AdamW(parameters, weight_decay=0.5)


def short_on_rank_one(where):
    tight = Tight(logging_step, 8, where)
    squeeze = At({1: lambda: setattr(tight, "most", 2 if os.environ["RANK"] == "1" else 8)})
    module = gpt(tight, total=tm.SumMetric(dist_sync_on_step=True))
    return Scenario(module, text_batches(3, lengths=[9] * 8), [MicroBatching(), squeeze], first=4)


def scaled(rank):
    """Rank 1 has less memory, in training and in validation."""

    def validate(task, batch):
        task.log("validation", batch[0].mean(), sync_dist=True)

    data = TensorDataset(*models.table_batch(400))
    module = Evaluated(mlp().net, Tight(class_loss, (100, 40)[rank]), evaluate=Tight(validate, (50, 4)[rank]))
    options = {"validation": DataLoader(data, 50), "strategy": "ddp", "devices": 2}
    record = fit(module, DataLoader(data, 2, shuffle=True), BatchScaling(), MicroBatching(), **options)
    sizes = [sum(len(micro_batch[0]) for micro_batch in micro_batches) for micro_batches in record.micro_batches]
    return {
        "sizes": sizes,
        "weights": record.weights,
        "error": record.logged[-1]["validation"] - float(data[:][0].mean()),
    }


SCENARIOS = {
    "one rank runs out of memory in forward": lambda: short_on_rank_one("forward"),
    "one rank runs out of memory in backward": lambda: short_on_rank_one("backward"),
    "uneven tokens and micro-batches": lambda: Scenario(
        gpt(logging_step, total=tm.SumMetric(dist_sync_on_step=True)), text_batches(3), [MicroBatching(size=2)]
    ),
    "llama": lambda: Scenario(llama(), text_batches(), [MicroBatching(size=2), ChunkedLoss()], first=5),
    "accumulated micro-batches": lambda: Scenario(gpt(), text_batches(), [MicroBatching(size=2)], accumulate=2),
    "averaged accumulation": lambda: Scenario(gpt(), text_batches(), [AveragedAccumulation()], accumulate=2),
    "averaged, with unused parameters": lambda: Scenario(
        gpt(unused=torch.nn.Linear(2, 2)),
        text_batches(),
        [AveragedAccumulation()],
        ddp={"find_unused_parameters": True},
    ),
    "sum": lambda: Scenario(
        gpt(partial(token_loss, reduction="sum")), text_batches(), [MicroBatching(size=2, weight_by="sum")]
    ),
    "a rank without labels": lambda: Scenario(
        gpt(skips_without_labels), text_batches(prompts=[5, 23, 0, 0, 0, 0, 0, 0]), [MicroBatching(size=2)]
    ),
    "one rank meets padding later": lambda: Scenario(
        gpt(), [text_batch([9] * 8), text_batch([9, 9, 9, 9, 9, 2, 5, 3], 1)], [MicroBatching(size=2)], first=4
    ),
    "unused parameters": lambda: Scenario(
        mlp(class_loss, unused=torch.nn.Linear(2, 2), optimizer=adamw),
        table_batches(),
        [MicroBatching(size=3)],
        ddp={"find_unused_parameters": True, "gradient_as_bucket_view": True},
    ),
    "one rank's loss starts to read padding": lambda: Scenario(
        gpt(reads_padding_later), text_batches(3), [MicroBatching()], first=4
    ),
    "gathered negatives in slices": lambda: Scenario(
        wide(gathered_negatives), tables(2, 16), [GradientCaching(size=3)], first=8
    ),
    "gathered negatives under a limit": limited_negatives,
    "the one line": lambda: Scenario(llama(), text_batches(3), [], first=5, strategy="efficient"),
    "the one line, accumulating": lambda: Scenario(gpt(), text_batches(), [], accumulate=2, strategy="efficient"),
    "the one line under a limit": lambda: Scenario(
        wide(), tables(2, 512), [], first=64, strategy=EfficientStrategy(memory_limit="2.5MiB")
    ),
    "the one line, with long rows on one rank": long_on_rank_one,
    "the one line, with gathered negatives": lambda: replace(
        limited_negatives(), callbacks=[], strategy=EfficientStrategy(memory_limit="3MiB")
    ),
    "the one line, by hand": lambda: Scenario(ByHand(wide()), tables(2), [], first=128, strategy="efficient"),
    "one rank runs out of memory after the last gradient": short_at_the_very_end,
    "reentrant and shared": lambda: Scenario(wide(twice_reentrant), tables(2, 16), [MicroBatching()], first=8),
    "a step that gathers": lambda: Scenario(mlp(gathered_negatives), table_batches(), [MicroBatching(size=2)], first=5),
}


def counting(rows):
    """Notes the rows of each call, without a hook, which would keep the layer from being sliced."""
    return type("Counting", (torch.nn.GELU,), {"forward": lambda self, x: rows.append(len(x)) or F.gelu(x)})


def build(name):
    torch.manual_seed(0)
    return SCENARIOS[name]()


if __name__ == "__main__":
    rank, results = int(os.environ["RANK"]), {}
    logging.getLogger("lit_efficient").setLevel(logging.DEBUG)
    logging.getLogger("lit_efficient").addHandler(told := BufferingHandler(1000))
    for name in sys.argv[2:] or SCENARIOS:
        print(name, file=sys.stderr)
        gc.freeze()  # or every collection would walk all imported libraries
        scenario = build(name)
        rows = Notes()
        if "negatives" in name:
            scenario.module.net[1].middle.__class__ = counting(rows)
        told.buffer.clear()
        record = fit(
            scenario.module,
            scenario.share(rank),
            *scenario.callbacks,
            strategy=scenario.strategy or DDPStrategy(**scenario.ddp),
            devices=2,
            use_distributed_sampler=False,
            accumulate_grad_batches=scenario.accumulate,
        )
        results[name] = {
            "gradients": record.gradients,
            "weights": record.weights,
            "micro_batches": [len(micro_batches) for micro_batches in record.micro_batches],
            "logged": record.logged,
            "messages": record.messages,
            "told": "\n".join(each.getMessage() for each in told.buffer),
            "calls": record.calls,
            "rows": list(rows[-1:]),
        }
    torch.manual_seed(0)
    results |= {job.__name__: job(rank) for job in (scaled, too_large, unlike_losses, unused)}
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
