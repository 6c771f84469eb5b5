"""A loop written for the model at hand: sort the rows, cut them into pieces of `size` tokens, chunk the loss."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.contenders.job import Job
from benchmarks.settings import Settings
from benchmarks.workloads.base import LEARNING_RATE, Batch, Workload
from benchmarks.workloads.ragged_lm import IGNORED, RaggedLM

CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}
Piece = dict[str, Tensor]


def eager(job: Job) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
    warnings.filterwarnings("ignore", message=".*worker processes in total.*")
    model, workload = job.model.to(job.settings.device), job.workload
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    backward = backward_of_text if isinstance(workload, RaggedLM) else backward_of_classes
    collate = partial(pieces, type(workload)(workload.scale, []), job.size)
    rows = workload.dataset(job.batches)
    for batch in DataLoader(rows, len(job.batches[0]), collate_fn=collate, num_workers=workload.best_workers):
        backward(model, batch, job.settings)
        job.observer.gradients_ready()
        optimizer.step()
        optimizer.zero_grad()
        job.observer.step_done()


def compiled(job: Job) -> None:
    for block in job.workload.blocks(job.model):
        block.compile(dynamic=job.workload.unit == "tokens")
    eager(job)


def pieces(workload: Workload, max_tokens: int, batch: Batch) -> list[Piece]:
    return [workload.collate(rows) for rows in of_like_length(workload, max_tokens, batch)]


def of_like_length(workload: Workload, max_tokens: int, batch: Batch) -> Iterator[Batch]:
    """As many rows at a time as fit in `max_tokens` with their padding. An image counts as one token."""
    rows = sorted(batch, key=workload.length, reverse=True)
    while rows:
        count = max(1, max_tokens // workload.length(rows[0]))
        yield rows[:count]
        rows = rows[count:]


def backward_of_classes(model: nn.Module, batch: list[Piece], settings: Settings) -> None:
    rows = sum(len(piece["labels"]) for piece in batch)
    for piece in batch:
        with settings.autocast():
            loss = model(**{name: part.to(settings.device, non_blocking=True) for name, part in piece.items()}).loss
        (loss * (len(piece["labels"]) / rows)).backward()


def backward_of_text(model: nn.Module, batch: list[Piece], settings: Settings) -> None:
    targets = sum(int((piece["labels"][:, 1:] != IGNORED).sum()) for piece in batch)
    for piece in batch:
        backward_piece(model, piece, targets, settings)


def backward_piece(model: nn.Module, piece: Piece, targets_in_batch: int, settings: Settings) -> None:
    labels = piece["labels"][:, 1:].flatten()
    counted = (labels != IGNORED).nonzero().squeeze(1)  # found on the host, so nothing waits for the device
    inputs, targets, counted = (
        tensor.to(settings.device, non_blocking=True)
        for tensor in (piece["input_ids"][:, :-1], labels[counted], counted)
    )
    with settings.autocast():
        # Causal attention never reaches padding on the right, so no mask is needed.
        hidden = model.model(input_ids=inputs).last_hidden_state.flatten(0, 1)[counted]

    # Each chunk's logits are freed by its own backward pass; the layers below then get one pass for all chunks.
    head_input = hidden.detach().requires_grad_()
    for start in range(0, len(targets), CHUNK_TOKENS[settings.device]):
        chunk = slice(start, start + CHUNK_TOKENS[settings.device])
        with settings.autocast():
            loss = F.cross_entropy(model.lm_head(head_input[chunk]).float(), targets[chunk], reduction="sum")
        (loss / targets_in_batch).backward()
    hidden.backward(head_input.grad)
