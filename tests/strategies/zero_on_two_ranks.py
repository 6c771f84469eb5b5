"""Run by two processes for test_zero_ranks.py: does each job on its engines, and saves what each rank saw."""

import copy
import faulthandler
import gc
import logging
import pickle
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.zero import held_bytes
from lit_efficient import AutoPrecision, BatchScaling, LeanOptimizer, Offloading
from lit_efficient.core.errors import SettingsError
from lit_efficient.techniques.precision.hardware import Hardware
from tests.strategies.zero_scenarios import CLIPPED, ENGINES, RANK, adamw, build, gpt, stack, strategy_for, weights
from tests.support import models
from tests.support.models import table_batches
from tests.support.training import loader_of, make_trainer

LINEAR = F.linear

# DeepSpeed's first two stages share their code, and so do FSDP2's.
LOCKSTEP = ["torch 3", "deepspeed 2", "deepspeed 3"]
ONE_OF_EACH = ["torch 2", "deepspeed 3"]
WHOLE = ["torch 1"]

LIKE_ONE_PROCESS = {
    "alone": ENGINES,
    "uneven rows and micro-batches": ENGINES,
    "checkpointed": WHOLE + ONE_OF_EACH,
    "lora": [*LOCKSTEP, "ddp"],
    "stock accumulation": LOCKSTEP,
    "accumulated micro-batches, clipped": WHOLE + LOCKSTEP,
    "odd weights": WHOLE + LOCKSTEP,
    "offloaded": LOCKSTEP,
    "fused": WHOLE + LOCKSTEP,
    "fused sgd": ONE_OF_EACH,
    "watched and preloaded": ONE_OF_EACH,
    "experts": WHOLE + ONE_OF_EACH,
    "channels-last": ONE_OF_EACH,
    "compiled": ONE_OF_EACH,
    "llama with everything": ["torch 3", "deepspeed 3"],
    "qlora": ["torch 3", "deepspeed 3"],
    "automatic size": ["torch 3", "deepspeed 1"],
    "averaged accumulation": ["torch 2", "deepspeed 1"],
    "clipped by value": ONE_OF_EACH,
    "sum": ["deepspeed 2"],
    "a rank without labels": ["torch 2", "deepspeed 2"],
    "one rank meets padding later": ["torch 3"],
    "one rank's loss starts to read padding": WHOLE + ONE_OF_EACH,
    "cached": [*WHOLE, "torch 3"],
    "a step that gathers": ONE_OF_EACH,
    "8 bits": WHOLE,
    "adafactor": WHOLE,
    "manual": WHOLE,
}
LIKE_DDP = dict.fromkeys(("balanced experts", "float8", "auto precision"), ONE_OF_EACH)
RESUMED = {
    "tied": ENGINES,
    "fused": LOCKSTEP,
    "int8 adapters": ONE_OF_EACH,
    "experts with state": ["torch 2"],
    "8 bits": WHOLE,
}
LOW_PRECISION = {"bf16-mixed": ONE_OF_EACH, "bf16-true": LOCKSTEP, "16-mixed": ["torch 1", "torch 3"]}
FITTED_TWICE = WHOLE + LOCKSTEP


def pairs(table):
    return [(name, engine) for name, engines in table.items() for engine in engines]


def trains(name, engine, folder):
    handler, spy = BufferingHandler(100), mock.patch("torch._fused_adamw_", wraps=torch._fused_adamw_)
    with mock.patch.object(logging.getLogger("lit_efficient"), "handlers", [handler]), spy as kernel:
        run = build(name).under(engine)
    seen = {"passes": run.passes, "logged": run.trainer.logger.rows, "warned": run.warned, "fused": kernel.called}
    seen |= {"table": " ".join(each.getMessage() for each in handler.buffer)}
    return seen | {"weights": weights(run.module), "states": len(run.trainer.optimizers[0].state)}


def saves_and_resumes(name, engine, folder):
    """Saves in mid-run and after the end, and resumes from the checkpoint of one process."""
    saver = ModelCheckpoint(folder / f"{name} {engine}", "running")
    first = build(name).under(engine, saver, enable_checkpointing=True)
    first.trainer.save_checkpoint(folder / f"{name} {engine}" / "final.ckpt")
    return {"weights": weights(build(name).under(engine, ckpt_path=folder / f"{name}.ckpt", max_epochs=2).module)}


def fit_twice(scenario, make_options):
    """With an optimizer that outlives the first fit."""
    module, early = scenario.module, adamw(scenario.module.parameters())
    module.make_optimizer = lambda _: early
    seen = {}
    module.on_train_end = lambda: seen.update(at_end=weights(module) if RANK == 0 else None)
    for _ in range(2):
        trainer = make_trainer(val_check_interval=1, num_sanity_val_steps=1, **make_options())
        trainer.fit(module, *[loader_of(scenario.share)] * 2)
    seen["validated"] = trainer.callback_metrics["loss"].item()
    seen["tested"] = trainer.test(module, loader_of(scenario.share), verbose=False)[0]["loss"]
    del module.on_train_end, module.make_optimizer
    return {**seen, "weights": weights(pickle.loads(pickle.dumps(copy.deepcopy(module)))), "traces": traces(module)}


def validates_and_fits_again(_, engine, folder):
    scenario = build("tied")
    scenario.module.net.head.weight.data += RANK  # as if the ranks had been seeded differently
    return fit_twice(
        scenario, lambda: {"strategy": strategy_for(engine), "devices": 2, "use_distributed_sampler": False}
    )


def traces(module):
    """Classes, attributes and hooks that the module lacked before."""

    def described(net):
        hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
        layers = [(type(each), sorted(vars(each)), [len(vars(each)[name]) for name in hooks]) for each in net.modules()]
        return layers + [(type(each), sorted(vars(each))) for each in net.parameters()]

    both = zip(described(module.net), described(gpt().net), strict=True)
    return [str(found) for found, plain in both if found != plain] + ["F.linear"] * (F.linear is not LINEAR)


def in_low_precision(precision, engine, folder):
    def run(**options):
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        options |= {"plugins": scaler} if precision == "16-mixed" else {"precision": precision}
        return build("alone", module=build("offloaded").module, options=CLIPPED).under(engine, **options)

    first = run()
    first.trainer.save_checkpoint(folder / "low.ckpt")
    resumed, unbroken = run(max_epochs=2, ckpt_path=folder / "low.ckpt"), run(max_epochs=2)
    return {"weights": weights(first.module), "resumed": weights(resumed.module), "unbroken": weights(unbroken.module)}


class Holdings(Callback):
    def on_before_backward(self, trainer, *_):
        self.after_forward = held_bytes() if trainer.global_step else None

    def on_before_optimizer_step(self, trainer, *_):
        self.before_update = held_bytes() if trainer.global_step else None


def holds(_, engine, folder):
    """All tensors in the second step, in multiples of the weights."""
    before, holdings = held_bytes(), Holdings()
    module = stack(models.adamw, width=128, depth=24)
    size = sum(each.nbytes for each in module.parameters())
    make_trainer(holdings, strategy=strategy_for(engine), devices=2).fit(module, loader_of(table_batches(4)))
    return {moment: (held - before) / size for moment, held in vars(holdings).items() if isinstance(held, int)}


def scales_the_batch(_, engine, folder):
    scenario = build("alone", batches=table_batches(1, 32))
    trainer = make_trainer(BatchScaling(max_size=8), strategy=strategy_for(engine), devices=2)
    trainer.fit(scenario.module, DataLoader(TensorDataset(*scenario.batches[0]), 1))
    return {"weights": weights(scenario.module), "states": len(trainer.optimizers[0].state)}


def on_an_old_gpu(engine, offload):
    old = mock.Mock(return_value=Hardware("it", "16-mixed", "is old"))
    with mock.patch("lit_efficient.strategies.zero.lockstep.inspect_hardware", old):
        build("alone", offload=offload).under(engine, plugins=AutoPrecision())


def with_optimizer(make):
    return lambda engine, _: build("alone", module=stack(make)).under(engine)


class Thawing(Callback):
    def setup(self, trainer, module, stage):
        module.net[2].requires_grad_(False)

    def on_train_batch_end(self, trainer, module, *_):
        module.net[2].requires_grad_(True)


MISTAKES = {
    "uneven validation": lambda engine, _: build("tied").under(engine, validation=models.text_batches(1 + RANK)),
    "adafactor": with_optimizer(torch.optim.Adafactor),
    "lbfgs": with_optimizer(torch.optim.LBFGS),
    "thawing": lambda engine, _: build("alone").under(engine, Thawing()),
    "offloading": lambda engine, _: build("alone").under(engine, Offloading()),
    "no loss": lambda engine, _: build("alone", module=models.mlp(lambda *_: None)).under(engine),
    "fp16 by itself": lambda engine, _: on_an_old_gpu(engine, offload=False),
    "offloaded fp16": lambda engine, _: on_an_old_gpu(engine, offload=True),
    "8-bit checkpoint": lambda engine, folder: build("8 bits", changing=[LeanOptimizer()]).under(
        engine, ckpt_path=folder / "8 bits.ckpt"
    ),
}
REFUSED = [
    ("uneven validation", "torch 2", "The ranks have [1, 2] batches"),
    ("uneven validation", "deepspeed 3", "The ranks have [1, 2] batches"),
    ("adafactor", "torch 2", "or `stage: 1` with `engine: torch`, which keeps tensors whole"),
    ("adafactor", "deepspeed 1", "or `stage: 1` with `engine: torch`, which keeps tensors whole"),
    ("lbfgs", "torch 1", "works on all weights at once"),
    ("thawing", "torch 1", "frozen, unfrozen or added"),
    ("thawing", "deepspeed 2", "frozen, unfrozen or added"),
    ("offloading", "torch 1", "Offloading works on one device"),
    ("no loss", "torch 2", "`training_step` returned None"),
    ("fp16 by itself", "deepspeed 2", "not in 16-mixed"),
    ("offloaded fp16", "torch 2", "cannot check gradients in host memory"),
    ("8-bit checkpoint", "torch 2", "cannot be cut into shares"),
    ("8-bit checkpoint", "deepspeed 2", "cannot be cut into shares"),
]


def is_refused(name, engine, folder):
    try:
        MISTAKES[name](engine, folder)
    except SettingsError as error:
        return {"refusal": str(error)}
    return {"refusal": ""}


JOBS = [
    *((holds, "", engine) for engine in ["ddp", *ENGINES]),
    *((trains, *pair) for pair in pairs(LIKE_ONE_PROCESS) + pairs(LIKE_DDP) + [(name, "ddp") for name in LIKE_DDP]),
    *((saves_and_resumes, *pair) for pair in pairs(RESUMED)),
    *((validates_and_fits_again, "", engine) for engine in FITTED_TWICE),
    *((in_low_precision, *pair) for pair in pairs(LOW_PRECISION)),
    *((scales_the_batch, "", engine) for engine in ("ddp", "torch 1")),
    *((is_refused, name, engine) for name, engine, _ in REFUSED),
]

if __name__ == "__main__":
    faulthandler.enable()
    logging.getLogger("lit_efficient").setLevel(logging.DEBUG)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    folder, results = Path(sys.argv[1]), {}
    for job, name, engine in JOBS:
        print(job.__name__, name, engine, file=sys.stderr)
        gc.freeze()  # or every collection would walk all imported libraries
        results[job.__name__, name, engine] = job(name, engine, folder)
    torch.save(results, folder / f"{RANK}.pt")
