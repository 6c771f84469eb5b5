"""The three matrix products of a chunk of the loss, written into buffers that exist.

torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN is twice as fast.
"""

import functools
import platform
from pathlib import Path

import torch
from torch import Tensor

from lit_efficient.compat import private

# oneDNN makes its own result, so it gets a few classes at a time, whose result stays in the cache.
_CLASSES_A_CALL = 1024
# For less, preparing its kernel for a new shape takes longer than it saves.
_FEWEST_WEIGHTS, _FEWEST_TOKENS = 2**22, 32


def write_logits(out: Tensor, hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if _suits_onednn(hidden, matrix):
        for classes in _runs_of_classes(matrix):
            out[:, classes] = private.onednn_linear(hidden, matrix[classes], None if bias is None else bias[classes])
    elif bias is None:
        torch.mm(hidden, matrix.T, out=out)
    else:
        torch.addmm(bias, hidden, matrix.T, out=out)


def write_hidden_gradient(out: Tensor, slope: Tensor, matrix: Tensor) -> None:
    if _suits_onednn(slope, matrix):
        out.copy_(private.onednn_linear(slope, matrix.T))
    else:
        torch.mm(slope, matrix, out=out)


def add_weight_gradient(total: Tensor, slope: Tensor, hidden: Tensor, *, is_first: bool) -> None:
    """Add one chunk's part to the weight's gradient. The first chunk overwrites ``total``, which is uninitialised."""
    add = Tensor.copy_ if is_first else Tensor.add_
    if _suits_onednn(hidden, total):
        columns = hidden.T.contiguous()
        for classes in _runs_of_classes(total):
            # Transposing rows that lie a whole vocabulary apart is slower than copying them first.
            add(total[classes], private.onednn_linear(slope[:, classes].contiguous().T, columns))
    elif slope.dtype == total.dtype:
        total.addmm_(slope.T, hidden, beta=0 if is_first else 1)
    else:
        add(total, torch.mm(slope.T, hidden))


def _runs_of_classes(matrix: Tensor) -> list[slice]:
    return [slice(start, start + _CLASSES_A_CALL) for start in range(0, len(matrix), _CLASSES_A_CALL)]


def _suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    is_large = matrix.numel() >= _FEWEST_WEIGHTS and len(rows) >= _FEWEST_TOKENS
    is_plain = matrix.is_cpu and rows.dtype == matrix.dtype == torch.float32 and matrix.is_contiguous()
    return is_large and is_plain and bool(torch.backends.mkldnn.enabled) and onednn_is_faster()


@functools.cache
def onednn_is_faster() -> bool:
    """Decide by the hardware and not by timing, so that a resumed run rounds as the first did."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in description
