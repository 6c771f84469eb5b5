"""Models whose attention is the point, and ways to see which kernel ran."""

import logging

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

from lit_efficient import FlashAttention
from tests.support.models import VOCABULARY, own_loss, token_loss
from tests.support.training import EXACT, Task, assert_same_gradients, fit

BF16 = 0.03


def causal(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def masked(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask)


def three_axes(query, key, value, mask):
    tensors = (each.flatten(0, 1) for each in (query, key, value))
    return F.scaled_dot_product_attention(*tensors, is_causal=True).view(query.shape)


def causal_with_padding(tokens):
    length = tokens.shape[1]
    return tokens.ne(0)[:, None, None] & torch.ones(length, length, dtype=torch.bool, device=tokens.device).tril()


class Block(nn.Module):
    def __init__(self, attend, width, heads):
        super().__init__()
        self.attend, self.heads = attend, heads
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, hidden, mask):
        query, key, value = self.inputs(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return hidden + self.output(self.attend(query, key, value, mask).transpose(1, 2).flatten(2))


class Stack(nn.Module):
    def __init__(self, attend, make_mask, width, heads, layers, call_block):
        super().__init__()
        self.make_mask, self.call_block = make_mask, call_block
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(attend, width, heads) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        hidden, mask = self.embedding(tokens), self.make_mask and self.make_mask(tokens)
        for block in self.blocks:
            hidden = self.call_block(block, hidden, mask) if self.call_block else block(hidden, mask)
        return self.head(hidden)


def stack(attend=causal, make_mask=None, width=16, heads=2, layers=2, call_block=None, step=token_loss):
    return Task(Stack(attend, make_mask, width, heads, layers, call_block), step)


def padded_stack(attend=masked, **options):
    return stack(attend, causal_with_padding, **options)


def decoder(family="Llama", **options):
    import transformers as hf

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    settings = {**sizes, **heads, "initializer_range": 0.2, "use_cache": False, **options}
    return Task(getattr(hf, f"{family}ForCausalLM")(getattr(hf, f"{family}Config")(**settings)), own_loss)


def fit_and_read(module, batches, *callbacks, **options):
    """The record of a run, with all that the library logged as ``record.text``."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda entry: lines.append(entry.getMessage())
    logging.getLogger("lit_efficient").addHandler(handler)
    try:
        record = fit(module, batches, *callbacks, **options)
    finally:
        logging.getLogger("lit_efficient").removeHandler(handler)
    record.text = "\n".join(lines)
    return record


def compared(module, batches, *callbacks, backend="auto", tolerance=EXACT, **options):
    """Fit with the callback, check the gradients against a plain run, and return the record."""
    found = fit_and_read(module, batches, FlashAttention(backend=backend), *callbacks, **options)
    assert_same_gradients(found, fit(module, batches, **{**options, "strategy": "auto"}), tolerance)
    return found


def operators(work):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return {event.name() for event in profiler.profiler.kineto_results.events()}


def runs_fused(work):
    names = operators(work)
    is_quadratic = {"aten::_scaled_dot_product_attention_math", "aten::_softmax"} & names
    return "aten::_scaled_dot_product_flash_attention_for_cpu" in names and not is_quadratic
