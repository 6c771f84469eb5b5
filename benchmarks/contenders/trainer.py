"""transformers' `Trainer`, with `size` rows at a time."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from transformers import DataCollatorWithFlattening, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.contenders.job import Job
from benchmarks.measuring.observer import Observer
from benchmarks.workloads.base import LEARNING_RATE


class TellObserver(TrainerCallback):
    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.observer.gradients_ready()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.observer.step_done()


def usual(job: Job) -> None:
    _train(job, job.workload.collate, workers=0)


def tuned(job: Job) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
    _train(job, job.workload.collate, job.workload.best_workers)


def flattened(job: Job, *, compiles: bool = False, with_bounds: bool = False) -> None:
    """For causal language models: the rows are joined into one sequence, whose bounds a kernel may be given."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)
    _train(job, lambda rows: flatten([{"input_ids": row} for row in rows]), workers=0, compiles=compiles)


def flattened_and_compiled(job: Job) -> None:
    flattened(job, compiles=True)


def _train(job: Job, collate: Callable[[list], dict], workers: int, *, compiles: bool = False) -> None:
    settings = job.settings
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            use_cpu=settings.device == "cpu",
            bf16=settings.precision == "bf16-mixed",
            per_device_train_batch_size=job.size,
            gradient_accumulation_steps=len(job.batches[0]) // job.size,
            dataloader_num_workers=workers,
            remove_unused_columns=False,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            # With a cache the model does not read the rows' boundaries off the positions, and attends across them.
            use_cache=False,
            torch_compile=compiles,
            optim="adamw_torch_fused",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            weight_decay=0.0,
            max_grad_norm=0.0,
            logging_nan_inf_filter=False,  # it would wait for the device after every forward pass
            dataloader_pin_memory=settings.device == "cuda",
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model=job.model,
            args=arguments,
            train_dataset=job.workload.dataset(job.batches),
            data_collator=collate,
            callbacks=[TellObserver(job.observer)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
