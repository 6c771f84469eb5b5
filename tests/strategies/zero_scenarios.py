"""Run by two processes for test_zero_ranks.py: fits each scenario on each engine, and saves what each rank saw."""

import copy
import logging
import os
import pickle
import sys
from dataclasses import dataclass, field
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.zero import held_bytes
from lit_efficient import (
    ActivationCheckpointing,
    AveragedAccumulation,
    BatchScaling,
    ChunkedLoss,
    Compile,
    FlashAttention,
    LoRA,
    MicroBatching,
    ZeroStrategy,
)
from lit_efficient.core.errors import SettingsError
from tests.batching.ddp_scenarios import gathered_negatives, llama_loss, logging_step
from tests.support import models
from tests.support.models import class_loss, in_batches, rows_of, table_batches, text_batch, text_batches, token_loss
from tests.support.training import Evaluated, Task, fit, flat, loader_of, make_trainer

ENGINES = [(engine, stage) for engine in ("torch", "deepspeed") for stage in (1, 2, 3)]
DDP = ("ddp", 0)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.9)


def scheduled_adamw(parameters):
    """Two groups and a schedule. The large ``eps`` keeps rounding in a gradient of zero from becoming a full step."""
    parameters = list(parameters)
    groups = [[weight for weight in parameters if (weight.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 0.05, eps=1e-2)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


def logged_loss(task, batch):
    task.log("loss", token_loss(task, batch, reduction="sum"), reduce_fx="sum", sync_dist=True, batch_size=1)


def gpt(step=token_loss, optimizer=momentum, **attributes):
    return Evaluated(models.GPT(layers=2), step, optimizer, evaluate=logged_loss, **attributes)


def llama(optimizer=momentum):
    return Task(models.transformer("llama").net, llama_loss, optimizer)


class Odd(nn.Module):
    """No blocks, a scalar, sizes that two ranks cannot share evenly, and a frozen and an unused layer."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.last = nn.Linear(6, 7), nn.LayerNorm(7).requires_grad_(False), nn.Linear(7, 5)
        self.recurrent, self.gate = nn.GRU(7, 7), nn.Linear(7, 1)
        self.temperature, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Embedding(3, 3).requires_grad_(False)

    def forward(self, x):
        hidden = self.recurrent(self.frozen(self.first(x))[None])[0][0]
        return self.last(hidden) * self.gate(hidden).sigmoid() * self.temperature


@dataclass
class Scenario:
    """Rank 0 gets the first ``first`` rows of each batch. One process gets ``changing``, but no ``exact`` callbacks."""

    module: object
    batches: list
    exact: list
    changing: list = field(default_factory=list)
    first: int = 2
    accumulate: int = 1
    options: dict = field(default_factory=dict)
    offload: bool = False

    def share(self, rank, batches=None):
        shares = [rows_of(each, *((self.first, None) if rank else (0, self.first))) for each in batches or self.batches]
        return [part for share in shares for part in in_batches(share, len(share[0]) // self.accumulate)]

    def in_one_process(self, **options):
        return fit(self.module, self.batches, *self.changing, **(self.options | options))

    def on_this_rank(self, engine, *callbacks, **options):
        strategy = "ddp" if engine == DDP else ZeroStrategy(engine=engine[0], stage=engine[1], offload=self.offload)
        options |= {"strategy": strategy, "accumulate_grad_batches": self.accumulate, **ON_RANKS, **self.options}
        return fit(self.module, self.share(RANK), *self.exact, *self.changing, *callbacks, **options)


def pieces(**settings):
    return [MicroBatching(size=2, **settings)]


def summed_metric():
    return gpt(logging_step, total=tm.SumMetric(dist_sync_on_step=True))


CLIPPED = {"gradient_clip_val": 0.3}
SCENARIOS = {
    "alone": lambda: Scenario(gpt(), text_batches(3, lengths=[9] * 8), [], first=4, options=CLIPPED),
    "stock accumulation": lambda: Scenario(gpt(), text_batches(lengths=[9] * 8), [], first=4, accumulate=2),
    "uneven rows and pieces": lambda: Scenario(summed_metric(), text_batches(3), pieces()),
    "automatic size": lambda: Scenario(gpt(), text_batches(), [MicroBatching()]),
    "accumulated pieces, clipped": lambda: Scenario(gpt(), text_batches(), pieces(), accumulate=2, options=CLIPPED),
    "averaged accumulation": lambda: Scenario(
        gpt(optimizer=scheduled_adamw), text_batches(3), [AveragedAccumulation()], accumulate=2
    ),
    "clipped by value": lambda: Scenario(
        gpt(), text_batches(), pieces(), options={"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}
    ),
    "sum": lambda: Scenario(gpt(partial(token_loss, reduction="sum")), text_batches(1), pieces()),
    "a rank without labels": lambda: Scenario(gpt(), text_batches(prompts=[5, 23, 0, 0, 0, 0, 0, 0]), pieces()),
    "one rank meets padding later": lambda: Scenario(
        gpt(), [text_batch([9] * 8), text_batch([9, 9, 9, 9, 9, 2, 5, 3], 1)], pieces(), first=4
    ),
    "a step that gathers": lambda: Scenario(models.mlp(gathered_negatives), table_batches(), pieces(), first=5),
    "odd weights": lambda: Scenario(
        Task(Odd(), class_loss, scheduled_adamw), table_batches(), pieces(), options=CLIPPED
    ),
    "selective checkpointing": lambda: Scenario(gpt(), text_batches(), [*pieces(), ActivationCheckpointing()]),
    "llama with everything": lambda: Scenario(
        llama(), text_batches(), [*pieces(), ChunkedLoss(), FlashAttention(), ActivationCheckpointing(policy="full")]
    ),
    "compiled": lambda: Scenario(llama(), text_batches(lengths=[9] * 8), [Compile(backend="aot_eager")], first=4),
    "lora": lambda: Scenario(gpt(), text_batches(3), pieces(), [LoRA(also_train="norm1")], options=CLIPPED),
    "qlora": lambda: Scenario(
        llama(), text_batches(3), [*pieces(), ActivationCheckpointing(policy="full")], [LoRA(quantize="nf4")]
    ),
    "offloaded": lambda: Scenario(
        gpt(optimizer=scheduled_adamw), text_batches(), pieces(), options=CLIPPED, offload=True
    ),
}
RESUMED = {
    "adamw": lambda: Scenario(gpt(optimizer=scheduled_adamw), text_batches(), pieces()),
    "odd weights": SCENARIOS["odd weights"],
    "qlora": lambda: Scenario(gpt(optimizer=scheduled_adamw), text_batches(), pieces(), [LoRA(quantize="int8")]),
}
RANK = int(os.environ.get("RANK", 0))
ON_RANKS = {"devices": 2, "use_distributed_sampler": False}


def build(table, name):
    torch.manual_seed(0)
    return table[name]()


def engines_for(name):
    """torch's stage 1 does not offload, and LoRA is also tried under plain DDP."""
    return [each for each in ENGINES if name != "offloaded" or each != ("torch", 1)] + [DDP] * ("lora" in name)


def weights(module):
    """Merged, if it has adapters."""
    return flat(module.state_dict().values())


def trains(name, engine, folder):
    handler = BufferingHandler(100)
    logging.getLogger("lit_efficient").addHandler(handler)
    record = build(SCENARIOS, name).on_this_rank(engine)
    logging.getLogger("lit_efficient").removeHandler(handler)
    table = "".join(each.getMessage() for each in handler.buffer)
    passes = [len(each) for each in record.pieces]
    return {"weights": weights(record.module), "pieces": passes, "logged": record.logged, "table": table}


def saves_and_resumes(name, engine, folder):
    """Saves in mid-run and at the end, and resumes from the checkpoint of one process."""
    saver = ModelCheckpoint(folder / f"{name}-{engine}", "running")
    first = build(RESUMED, name).on_this_rank(engine, saver, enable_checkpointing=True)
    first.trainer.save_checkpoint(folder / f"{name}-{engine}" / "final.ckpt")
    second = build(RESUMED, name).on_this_rank(engine, ckpt_path=folder / f"{name}.ckpt", max_epochs=2)
    return {"weights": weights(second.module)}


def validates_and_fits_again(_, engine, folder):
    """With ranks that were seeded differently, and an optimizer that outlives the first fit."""
    scenario = build(RESUMED, "adamw")
    module, early = scenario.module, scheduled_adamw(scenario.module.parameters())
    module.make_optimizer = lambda _: early
    module.net.head.weight.data += RANK
    seen = {}
    module.on_train_end = lambda: seen.update(at_end=weights(module) if RANK == 0 else None)
    for _ in range(2):
        strategy = ZeroStrategy(engine=engine[0], stage=engine[1])
        trainer = make_trainer(*pieces(), strategy=strategy, val_check_interval=1, num_sanity_val_steps=1, **ON_RANKS)
        trainer.fit(module, *[loader_of(scenario.share(RANK))] * 2)
    seen["validated"] = trainer.callback_metrics["loss"].item()
    seen["tested"] = trainer.test(module, loader_of(scenario.share(RANK)), verbose=False)[0]["loss"]
    del module.on_train_end, module.make_optimizer
    return {**seen, "weights": weights(pickle.loads(pickle.dumps(copy.deepcopy(module)))), "traces": traces(module)}


def traces(module):
    """Classes, attributes and hooks that the module lacked before."""

    def described(net):
        layers = [
            (type(each), sorted(vars(each)), len(each._forward_hooks | each._forward_pre_hooks))
            for each in net.modules()
        ]
        return layers + [(type(each), sorted(vars(each))) for each in net.parameters()]

    return [
        str(found) for found, plain in zip(described(module.net), described(gpt().net), strict=True) if found != plain
    ]


def in_low_precision(precision, engine, folder):
    def run(**options):
        scenario = build(RESUMED, "adamw")
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        scenario.options = CLIPPED | ({"plugins": scaler} if precision == "16-mixed" else {"precision": precision})
        return scenario.on_this_rank(engine, **options)

    try:
        first = run()
    except SettingsError as error:
        return {"refusal": str(error)}
    first.trainer.save_checkpoint(folder / "low.ckpt")
    resumed, unbroken = run(max_epochs=2, ckpt_path=folder / "low.ckpt"), run(max_epochs=2)
    return {"weights": weights(first.module), "resumed": weights(resumed.module), "unbroken": weights(unbroken.module)}


class Holdings(Callback):
    def on_before_optimizer_step(self, trainer, *_):
        self.bytes = held_bytes()


def holds(_, engine, folder):
    """All tensors before the second update, in multiples of the weights."""
    before, holdings = held_bytes(), Holdings()
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(24)]
    module = Task(nn.Sequential(nn.Linear(6, 128), nn.Sequential(*blocks), nn.Linear(128, 4)), class_loss, models.adamw)
    size = sum(each.nbytes for each in module.parameters())
    strategy = ZeroStrategy(engine=engine[0], stage=engine[1])
    make_trainer(holdings, strategy=strategy, **ON_RANKS).fit(module, loader_of(table_batches()))
    return {"copies": (holdings.bytes - before) / size}


def with_whole_tensors(name, engine, folder):
    """What only torch's stage 1 serves."""
    scenario = build(WHOLE_TENSORS, name)
    if name != "scaled":
        record = scenario.on_this_rank(engine)
    else:
        options = {"strategy": ZeroStrategy(stage=1), "devices": 2}
        record = fit(
            scenario.module, DataLoader(TensorDataset(*scenario.batches[0]), 1), BatchScaling(max_size=8), **options
        )
    return {"weights": weights(record.module), "states": len(record.trainer.optimizers[0].state)}


class ByHand(Task):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(F.cross_entropy(self.net(batch[0]), batch[1]))
        self.optimizers().step()


WHOLE_TENSORS = {
    "adafactor": lambda: Scenario(
        models.mlp(optimizer=partial(torch.optim.Adafactor, lr=0.1)), table_batches(), pieces()
    ),
    "manual": lambda: Scenario(
        ByHand(models.mlp().net, None, momentum, automatic_optimization=False), table_batches(), [], first=5
    ),
    "scaled": lambda: Scenario(models.mlp(optimizer=momentum), table_batches(1, 16), []),
}


def evaluates_unevenly(_, engine, folder):
    try:
        build(RESUMED, "adamw").on_this_rank(engine, validation=text_batches(1 + RANK))
    except SettingsError as error:
        return {"refusal": str(error)}
    return {"refusal": ""}


PRECISIONS = ("bf16-mixed", "bf16-true", "16-mixed")
JOBS = [
    *((holds, "", engine) for engine in ENGINES),
    *((trains, name, engine) for name in SCENARIOS for engine in engines_for(name)),
    *((saves_and_resumes, name, engine) for name in RESUMED for engine in ENGINES),
    *((validates_and_fits_again, "", engine) for engine in ENGINES),
    *((in_low_precision, name, engine) for name in PRECISIONS for engine in ENGINES),
    *((with_whole_tensors, name, ("torch", 1)) for name in WHOLE_TENSORS),
    *((evaluates_unevenly, "", engine) for engine in ENGINES),
]

if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    folder = Path(sys.argv[1])
    results = {(job.__name__, name, engine): job(name, engine, folder) for job, name, engine in JOBS}
    torch.save(results, folder / f"{RANK}.pt")
