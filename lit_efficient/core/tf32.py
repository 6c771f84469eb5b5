"""Switches off TF32, which keeps 11 of a 32-bit float's 24 bits in matrix products, and switches it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lit_efficient.compat.attach import Attachments

_backends: Any = torch.backends


@contextmanager
def without_tf32() -> Iterator[None]:
    """Matrix products and convolutions inside keep all bits, on any device."""
    with Attachments() as attachments:
        if (switches := _older_switches()) is None:
            for each in (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn, _backends.mkldnn.matmul):
                attachments.callback(setattr, each, "fp32_precision", each.fp32_precision)
                each.fp32_precision = "ieee"
        else:
            matmul, convolution = switches
            if matmul != "highest":
                attachments.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
            if convolution and torch.cuda.is_available():
                attachments.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
        yield


def _older_switches() -> tuple[str, bool] | None:
    """torch refuses to read these once the per-backend switches disagree with them, so they go first."""
    try:
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return None
