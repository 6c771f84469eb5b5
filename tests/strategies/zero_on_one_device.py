"""Run by test_zero.py in a process of its own, since DeepSpeed and the process group keep to their first device."""

import gc
import json
import logging
import sys
import traceback
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.strategies.zero_scenarios import build, stack, weights
from tests.support import models


def trains(name, engine, device, offload, **options):
    scenario = build(name, offload=offload)
    found = weights(scenario.under(engine, accelerator=device, **options).module)
    return scenario.error_of_movement(found, weights(scenario.plainly(accelerator=device, **options).module))


def resumes(name, engine, device, offload, folder):
    """Validates in each epoch, and goes from the engine to a plain run and back."""
    scenario = build(name, offload=offload)
    options = {"accelerator": device, "validation": scenario.batches if name == "tied" else None}
    saver = ModelCheckpoint(folder, "first", enable_version_counter=False)
    scenario.under(engine, saver, enable_checkpointing=True, **options)
    second = scenario.plainly(ckpt_path=folder / "first.ckpt", max_epochs=2, **options)
    second.trainer.save_checkpoint(folder / "second.ckpt")
    found = weights(scenario.under(engine, ckpt_path=folder / "second.ckpt", max_epochs=3, **options).module)
    return scenario.error_of_movement(found, weights(scenario.plainly(max_epochs=3, **options).module))


def share_of_peak(engine):
    """From the start of ``fit`` to its end, against the plain run's."""
    scenario = build("alone", module=stack(models.adamw, width=2048, depth=24), options={}, offload=True)
    peaks = []
    for run in (lambda **options: scenario.under(engine, **options), scenario.plainly):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(accelerator="cuda")
        peaks.append(torch.cuda.max_memory_allocated() - before)
    return peaks[0] / peaks[1]


def checks(engine, device, folder):
    """Each with the bound that its result must stay below."""
    exact = 1e-5 if device == "cpu" else 1e-3  # Adam magnifies the rounding of other kernels
    can_offload = engine != "torch 1"
    for name in (
        ("accumulated micro-batches, clipped", "odd weights", "fused", "qlora") if device == "cuda" else ["qlora"]
    ):
        for offload in (False, True)[: 1 + can_offload] if device == "cuda" else [can_offload]:
            yield f"{name}, {offload=}", exact, trains, (name, engine, device, offload)
    for name, offload in (("tied", can_offload), ("fused", False)):
        yield f"resumes {name}, {offload=}", exact, resumes, (name, engine, device, offload, folder)
    if device == "cuda":
        yield "bf16-mixed", 0.1, lambda: trains("offloaded", engine, device, can_offload, precision="bf16-mixed"), ()
    if device == "cuda" and can_offload:
        # The plain run has weights, gradients, two moments and a temporary; stage 1 keeps the first two on the device.
        yield "peak memory", {"1": 0.7, "2": 0.55, "3": 0.25}[engine[-1]], share_of_peak, (engine,)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.backends.cudnn.allow_tf32 = False
    engine, device, folder, outcomes = sys.argv[1], sys.argv[2], Path(sys.argv[3]), {}
    for name, bound, check, arguments in checks(engine, device, folder):
        try:
            found = check(*arguments)
            outcomes[name] = [found < bound, f"{found:.2g}, and the bound is {bound}"]
        except Exception:  # so that one run shows every fault
            outcomes[name] = [False, traceback.format_exc()]
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
