"""Runs in forked processes that are killed at a chosen moment, each followed by a resume. Prints what came of them."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.models import text_batches
from tests.support.stacks import decoder
from tests.support.training import error, flat, loader_of, make_trainer


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def copy_half(source, target):
    """What a move between two disks has done halfway."""
    content = Path(source).read_bytes()
    Path(target).write_bytes(content[: len(content) // 2])
    die()


def train(folder, epochs, moment=None):
    torch.manual_seed(0)
    module, failures = decoder(), []
    step = module.training_step

    def training_step(batch, batch_idx):
        if moment == "a step" or failures:
            die()
        if moment == "a retry":
            failures.append(batch_idx)
            raise torch.OutOfMemoryError
        return step(batch, batch_idx)

    module.training_step = training_step
    if moment == "a save":
        shutil.move = copy_half
    saving = ModelCheckpoint(folder, filename="last", enable_version_counter=False)
    trainer = make_trainer(saving, strategy="efficient", max_epochs=epochs, enable_checkpointing=True)
    trainer.fit(module, loader_of(text_batches()), ckpt_path="last")


def run(*arguments):
    process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def weights(folder):
    return flat(torch.load(folder / "last.ckpt", weights_only=True)["state_dict"].values())


if __name__ == "__main__":
    torch.set_num_threads(1)  # threads do not survive a fork
    root, results = Path(sys.argv[1]), {}
    run(root / "first", 1)
    run(root / "unbroken", 2)
    for moment in ("a step", "a retry", "a save"):
        folder = shutil.copytree(root / "first", root / moment)
        code = run(folder, 2, moment)
        is_whole = (folder / "last.ckpt").read_bytes() == (root / "first" / "last.ckpt").read_bytes()
        codes = [code, run(folder, 2)]
        results[moment] = [codes, is_whole, os.listdir(folder), error(weights(folder), weights(root / "unbroken"))]
    print(json.dumps(results))
