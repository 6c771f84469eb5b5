"""Small runs for ZeroStrategy, and how one process or one of several does each."""

import copy
import os
import warnings
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch import Callback
from torch import nn

from lit_efficient import (
    ActivationCheckpointing,
    AutoPrecision,
    AveragedAccumulation,
    ChannelsLast,
    ChunkedLoss,
    Compile,
    DataPreloading,
    EfficiencyMonitor,
    FlashAttention,
    Float8Precision,
    GradientCaching,
    LeanOptimizer,
    LoRA,
    MicroBatching,
    MixtureOfExperts,
    SequencePacking,
    ZeroStrategy,
)
from tests.batching.ddp_scenarios import gathered_negatives, llama_loss, logging_step, reads_padding_later
from tests.support import models
from tests.support.models import class_loss, in_batches, rows_of, table_batches, text_batch, text_batches, token_loss
from tests.support.optimizers import wide
from tests.support.stacks import ConvNet, flatten, image_batches
from tests.support.training import Evaluated, Task, error, flat, loader_of, make_trainer

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ENGINES = [f"{engine} {stage}" for engine in ("torch", "deepspeed") for stage in (1, 2, 3)]


def strategy_for(engine, offload=False):
    name, _, stage = engine.partition(" ")
    return ZeroStrategy(engine=name, stage=int(stage), offload=offload) if stage else name


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.9)


def adamw(parameters, **settings):
    """Two groups and a schedule. The large ``eps`` keeps rounding in a gradient of zero from becoming a full step."""
    parameters = list(parameters)
    matrices, rest = ([each for each in parameters if (each.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.05, eps=1e-2, **settings)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


def logged_loss(task, batch):
    task.log("loss", token_loss(task, batch, reduction="sum"), reduce_fx="sum", sync_dist=True, batch_size=1)


def gpt(step=token_loss, optimizer=momentum, **attributes):
    """Its head is tied to its embedding."""
    return Evaluated(models.GPT(layers=2), step, optimizer, evaluate=logged_loss, **attributes)


def llama(optimizer=momentum):
    return Task(models.transformer("llama").net, llama_loss, optimizer)


def stack(optimizer=momentum, width=16, depth=3):
    """Its first block gets the data itself, which needs no gradient, and its last one's output is changed in place."""
    blocks = (nn.Sequential(nn.Linear(width if index else 6, width), nn.LayerNorm(width)) for index in range(depth))
    return Task(nn.Sequential(nn.Sequential(*blocks), nn.ReLU(True), nn.Linear(width, 4)), class_loss, optimizer)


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


class ByHand(Task):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(F.cross_entropy(self.net(batch[0]), batch[1]))
        self.optimizers().step()


class Passes(Callback):
    """Counts the backward passes of each batch."""

    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.counts.append(0)

    def on_before_backward(self, *_):
        self.counts[-1] += 1


@dataclass
class Scenario:
    """Rank 0 gets the first ``first`` rows of each batch. The plain run gets ``changing``, but nothing ``exact``."""

    module: object
    batches: list
    exact: list
    changing: list = field(default_factory=list)
    first: int = 2
    accumulate: int = 1
    options: dict = field(default_factory=dict)
    offload: bool = False

    @property
    def share(self):
        bounds = (self.first, None) if RANK else (0, self.first if RANKS > 1 else None)
        shares = [rows_of(batch, *bounds) for batch in self.batches]
        return [part for share in shares for part in in_batches(share, len(share[0]) // self.accumulate)]

    def plainly(self, *callbacks, **options):
        return self._fit(self.batches, *callbacks, **options)

    def under(self, engine, *callbacks, **options):
        options |= {"strategy": strategy_for(engine, self.offload), "accumulate_grad_batches": self.accumulate}
        return self._fit(self.share, *self.exact, *callbacks, devices=RANKS, use_distributed_sampler=False, **options)

    def _fit(self, batches, *callbacks, validation=None, ckpt_path=None, **options):
        module, passes = copy.deepcopy(self.module), Passes()
        trainer = make_trainer(passes, *self.changing, *callbacks, **(self.options | options))
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True, action="always") as warned:
            trainer.fit(module, loader_of(batches), validation and loader_of(validation), ckpt_path=ckpt_path)
        text = "\n".join(str(each.message) for each in warned)
        return SimpleNamespace(module=module, trainer=trainer, passes=passes.counts, warned=text)

    def error_of_movement(self, found, expected):
        """Against how far the weights have moved, which is far less than their size."""
        start = weights(self.plainly(limit_train_batches=0).module)
        return error(found - start, expected - start)


def weights(module):
    """Merged, if it has adapters."""
    return flat(value for _, value in sorted(module.state_dict().items()))


def micro_batches():
    return [MicroBatching(size=2)]


def even_batches(count=2):
    return text_batches(count, lengths=[9] * 8)


CLIPPED = {"gradient_clip_val": 0.3}
BY_VALUE = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}
SCENARIOS = {
    "alone": lambda: Scenario(stack(), table_batches(4), [], first=5, options=CLIPPED),
    "stock accumulation": lambda: Scenario(stack(), table_batches(2, 8), [], first=4, accumulate=2),
    "uneven rows and micro-batches": lambda: Scenario(
        gpt(logging_step, total=tm.SumMetric(dist_sync_on_step=True)), text_batches(), micro_batches()
    ),
    "automatic size": lambda: Scenario(gpt(), text_batches(), [MicroBatching()]),
    "accumulated micro-batches, clipped": lambda: Scenario(
        gpt(), text_batches(), micro_batches(), accumulate=2, options=CLIPPED
    ),
    "averaged accumulation": lambda: Scenario(
        gpt(optimizer=adamw), text_batches(), [AveragedAccumulation()], accumulate=2
    ),
    "clipped by value": lambda: Scenario(Task(Odd(), class_loss), table_batches(), micro_batches(), options=BY_VALUE),
    "sum": lambda: Scenario(
        gpt(partial(token_loss, reduction="sum")), text_batches(1), [MicroBatching(size=2, weight_by="sum")]
    ),
    "a rank without labels": lambda: Scenario(gpt(), text_batches(prompts=[5, 23, 0, 0, 0, 0, 0, 0]), micro_batches()),
    "one rank meets padding later": lambda: Scenario(
        gpt(), [text_batch([9] * 8), text_batch([9, 9, 9, 9, 9, 2, 5, 3], 1)], micro_batches(), first=4
    ),
    "one rank's loss starts to read padding": lambda: Scenario(
        gpt(reads_padding_later), text_batches(3), [SequencePacking(), AveragedAccumulation()], first=4
    ),
    "cached": lambda: Scenario(stack(), table_batches(), [GradientCaching(size=2)], first=5),
    "a step that gathers": lambda: Scenario(models.mlp(gathered_negatives), table_batches(), micro_batches(), first=5),
    # `foreach` is what torch chooses on a GPU.
    "odd weights": lambda: Scenario(
        Task(Odd(), class_loss, partial(adamw, foreach=True)), table_batches(), micro_batches(), options=CLIPPED
    ),
    "checkpointed": lambda: Scenario(stack(), table_batches(3), [*micro_batches(), ActivationCheckpointing()]),
    "llama with everything": lambda: Scenario(
        llama(),
        text_batches(),
        [*micro_batches(), ChunkedLoss(), FlashAttention(), ActivationCheckpointing(policy="full")],
    ),
    "channels-last": lambda: Scenario(Task(ConvNet(flatten), class_loss), image_batches(2), [ChannelsLast()], first=3),
    "compiled": lambda: Scenario(stack(), table_batches(), [Compile(backend="aot_eager")], first=5),
    "lora": lambda: Scenario(gpt(), text_batches(3), micro_batches(), [LoRA(also_train="norm1")], options=CLIPPED),
    "qlora": lambda: Scenario(
        llama(), text_batches(), [*micro_batches(), ActivationCheckpointing(policy="full")], [LoRA(quantize="nf4")]
    ),
    "offloaded": lambda: Scenario(stack(adamw), table_batches(), micro_batches(), options=CLIPPED, offload=True),
    "fused": lambda: Scenario(Task(Odd(), class_loss, adamw), table_batches(), [LeanOptimizer()], first=5),
    "fused sgd": lambda: Scenario(stack(), table_batches(), [LeanOptimizer()], first=5),
    "watched and preloaded": lambda: Scenario(
        stack(), table_batches(3), [*micro_batches(), EfficiencyMonitor(report=False), DataPreloading(num_workers=1)]
    ),
    "experts": lambda: Scenario(gpt(), text_batches(), micro_batches(), [MixtureOfExperts(experts=3, aux_weight=0)]),
    # These need whole tensors.
    "8 bits": lambda: Scenario(wide(adamw), table_batches(), micro_batches(), [LeanOptimizer(name="adamw_8bit")]),
    "adafactor": lambda: Scenario(
        wide(adamw), table_batches(), [MicroBatching()], [LeanOptimizer(name="adafactor", options={"lr": 0.05})]
    ),
    "manual": lambda: Scenario(
        ByHand(models.mlp().net, None, momentum, automatic_optimization=False), table_batches(), [], first=5
    ),
    # These depend on which rows are together, so that DDP is the run to match.
    "balanced experts": lambda: Scenario(gpt(), even_batches(), [], [MixtureOfExperts(aux_weight=1.0)], first=4),
    "float8": lambda: Scenario(
        stack(), table_batches(), [], first=5, options={"plugins": Float8Precision(emulate=True)}
    ),
    "auto precision": lambda: Scenario(stack(), table_batches(), [], first=5, options={"plugins": AutoPrecision()}),
    # These are for resuming.
    "tied": lambda: Scenario(gpt(optimizer=adamw), even_batches(), [], first=4),
    "int8 adapters": lambda: Scenario(stack(adamw), table_batches(), [], [LoRA(quantize="int8")], first=5),
    "experts with state": lambda: Scenario(
        gpt(optimizer=adamw), even_batches(), [], [MixtureOfExperts(experts=3, aux_weight=0)], first=4
    ),
}


def build(name, **changes):
    torch.manual_seed(0)
    scenario = SCENARIOS[name]()
    vars(scenario).update(changes)
    return scenario
