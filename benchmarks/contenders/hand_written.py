"""A loop written for this one model: sort the rows, cut them into pieces of `size` tokens, chunk the loss."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.measuring.observer import Observer
from benchmarks.settings import Settings
from benchmarks.workloads.ragged_lm import IGNORED, LEARNING_RATE, Batch, pad_rows

CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}


def train(model: nn.Module, batches: list[Batch], size: int, settings: Settings, observer: Observer) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
    model.to(settings.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    for batch in batches:
        targets_in_batch = sum(len(row) - 1 for row in batch)
        for piece in pieces(batch, size):
            backward_piece(model, pad_rows(piece), targets_in_batch, settings)
        observer.gradients_ready()
        optimizer.step()
        optimizer.zero_grad()
        observer.step_done()


def pieces(batch: Batch, max_tokens: int) -> Iterator[Batch]:
    """Yield rows of like length, as many at a time as fit in `max_tokens` with their padding."""
    rows = sorted(batch, key=len, reverse=True)
    while rows:
        count = max(1, max_tokens // len(rows[0]))
        yield rows[:count]
        rows = rows[count:]


def backward_piece(model: nn.Module, piece: dict[str, Tensor], targets_in_batch: int, settings: Settings) -> None:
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
