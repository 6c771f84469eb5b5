"""The small models and batches that the cases share."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HIDDEN, VOCABULARY = 16, 40, 61
"""Only an MLP's first layer has ``HIDDEN`` features, so its products show how many tokens a block computes."""
LENGTHS = [64, 9, 21, 6, 13, 30, 7, 10]
POSITIONS = len(LENGTHS) * max(LENGTHS)


class Block(nn.Module):
    """A causal block. ``extra`` acts on its input to the MLP."""

    def __init__(self, extra=nn.Identity, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.norm, self.heads, self.extra = nn.LayerNorm(width), nn.Linear(width, 3 * width), extra()
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x):
        query, key, value = self.heads(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(self.extra(x))


class GPT(nn.Module):
    def __init__(self, extra=nn.Identity, vocabulary=VOCABULARY, depth=2, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(extra, width, hidden) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def features(self, tokens):
        return self.norm(self.blocks(self.embedding(tokens)))

    def forward(self, tokens):
        return self.head(self.features(tokens))


def text(lengths=LENGTHS, seed=0, vocabulary=VOCABULARY):
    """What a collator gives: rows that are padded on the right."""
    shape, generator = (len(lengths), max(lengths)), torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(1, vocabulary, (2, *shape), generator=generator)
    mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels.masked_fill(~mask, -100)}


def texts(count=4, **options):
    return [text(seed=seed, **options) for seed in range(count)]


def cross_entropy(logits, batch):
    return F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())


def token_loss(module, batch):
    return cross_entropy(module.net(batch["input_ids"]), batch)


def own_loss(module, batch):
    return module.net(**batch).loss


def _sizes(**others):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2}
    return sizes | {"vocab_size": VOCABULARY, "initializer_range": 0.2} | others


def bert():
    from transformers import BertConfig, BertModel

    config = BertConfig(**_sizes(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    return BertModel(config, add_pooling_layer=False)


def llama(**sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**_sizes(**sizes)))


class Wide(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(WIDTH, 256), middle(), nn.Linear(256, WIDTH)

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)).tanh())


TABLE_LIMIT = 3 * 2**20


def classifier(middle=nn.GELU):
    """Plain training on ``tables`` needs nearly twice ``TABLE_LIMIT``."""
    return nn.Sequential(nn.Linear(6, WIDTH), *(Wide(middle) for _ in range(8)), nn.Linear(WIDTH, 4))


def tables(count=4, rows=256):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(rows, 6, generator=generator), torch.randint(4, (rows,), generator=generator))
        for _ in range(count)
    ]


def class_loss(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])
