"""transformers' `Trainer` with its flattening collator: `size` rows joined into one sequence with no padding."""

import tempfile
from typing import Any

import torch
from torch import nn
from transformers import DataCollatorWithFlattening, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.ragged_lm import LEARNING_RATE, Batch


class TellObserver(TrainerCallback):
    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.observer.gradients_ready()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.observer.step_done()


def train(model: nn.Module, batches: list[Batch], size: int, settings: Settings, observer: Observer) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            use_cpu=settings.device == "cpu",
            bf16=settings.precision == "bf16-mixed",
            per_device_train_batch_size=size,
            gradient_accumulation_steps=len(batches[0]) // size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            # With a cache the model does not read the rows' boundaries off the positions, and attends across them.
            use_cache=False,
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
            model=model,
            args=arguments,
            train_dataset=[{"input_ids": row} for batch in batches for row in batch],
            data_collator=DataCollatorWithFlattening(),
            callbacks=[TellObserver(observer)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
