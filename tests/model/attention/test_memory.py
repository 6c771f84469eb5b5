"""Memory against length, measured on the real CPU kernels."""

import gc

import pytest
import torch
from torch import nn

from lit_efficient import FlashAttention
from tests.support.attention import decoder, stack, three_axes
from tests.support.meters import peak_bytes
from tests.support.models import encoded, text_batch
from tests.support.training import Task, fit

SHORT, LONG = 256, 2560
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}


def direct_call(length):
    return stack(three_axes, width=32), text_batch([length, length])


def multihead(length):
    layer = nn.MultiheadAttention(32, 2, batch_first=True)
    return Task(layer, lambda task, x: task.net(x, x, x)[0].square().mean()), torch.randn(2, length, 32)


def padded_encoder(length):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), 2)
    future = nn.Transformer.generate_square_subsequent_mask(length)
    padding = torch.zeros(2, length)
    padding[1, length // 2 :] = -torch.inf
    return Task(encoder, lambda task, x: task.net(x, future, padding, True).sin().mean()), torch.randn(2, length, 32)


def padded_llama(length):
    return decoder(**NARROW), encoded([length, length // 2])


def sliding_window(length):
    return decoder("Mistral", **NARROW, sliding_window=64), encoded([length, length // 2])


def peak(case, length, *callbacks):
    module, batch = case(length)
    gc.collect()  # or the meter sees the last run's tensors being freed
    return peak_bytes(lambda: fit(module, [batch], *callbacks)) / 2**20


@pytest.mark.parametrize("case", [direct_call, multihead, padded_encoder, padded_llama, sliding_window])
def test_ten_times_the_length_takes_ten_times_the_memory(case):
    short, long, plain_short, plain_long = (
        peak(case, length, *callbacks) for callbacks in ([FlashAttention()], []) for length in (SHORT, LONG)
    )
    print(f"\n{case.__name__}: {plain_short:.1f} to {plain_long:.1f} MiB plain, {short:.1f} to {long:.1f} MiB with it")
    # transformers builds its mask before any attention runs: a byte for each pair of positions in a row.
    mask = 2 * LONG**2 / 2**20 if case in (padded_llama, sliding_window) else 0
    assert long - mask < 11 * short
    assert long - mask < (plain_long - mask) / 4
