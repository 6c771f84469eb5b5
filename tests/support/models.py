"""Small models and batches of the kinds that users bring."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.training import Task

VOCABULARY = 97
LENGTHS = [5, 23, 9, 3, 17, 12, 24, 6]


class GPT(nn.Module):
    def __init__(self, vocabulary=VOCABULARY, width=16, dropout=0.0, bias=False, layers=1, positions=128):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout, "gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary, bias=bias)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.3)

    def hidden(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device, self.embedding.weight.dtype)
        return self.blocks(self.embedding(tokens) + self.positions.weight[:length], mask, is_causal=True)

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def token_loss(task, batch, **options):
    tokens, labels = batch
    return F.cross_entropy(task.net(tokens).flatten(0, 1), labels.flatten(), **options)


def gpt(step=token_loss, dropout=0.0, **attributes):
    return Task(GPT(dropout=dropout), step, **attributes)


def text_batch(lengths=LENGTHS, seed=0, width=None, ignore=-100, prompts=None, vocabulary=VOCABULARY):
    """(tokens, labels), padded on the right with 0 and ``ignore``."""
    generator = torch.Generator().manual_seed(seed)
    shape = (len(lengths), width or max(lengths))
    tokens, labels = torch.randint(1, vocabulary, (2, *shape), generator=generator)
    columns = torch.arange(shape[1])
    is_padding = columns >= torch.tensor(lengths)[:, None]
    is_prompt = columns < torch.tensor(prompts or [0] * len(lengths))[:, None]
    return tokens.masked_fill(is_padding, 0), labels.masked_fill(is_padding | is_prompt, ignore)


def text_batches(count=2, **options):
    return [text_batch(seed=seed, **options) for seed in range(count)]


def encoded(lengths=LENGTHS, seed=0, left=False):
    """What a transformers collator gives for a causal model."""
    tokens, _ = text_batch(lengths, seed)
    tokens = tokens.flip(1) if left else tokens
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def rows_of(batch, start, stop):
    return tuple(part[start:stop] for part in batch)


def in_batches(batch, size):
    return [rows_of(batch, start, start + size) for start in range(0, len(batch[0]), size)]


def class_loss(task, batch, **options):
    inputs, labels = batch
    return F.cross_entropy(task.net(inputs), labels, **options)


def mlp(step=class_loss, middle=None, **attributes):
    return Task(
        nn.Sequential(nn.Linear(6, 12), middle or nn.Identity(), nn.Tanh(), nn.Linear(12, 4)), step, **attributes
    )


def table_batch(rows=10, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 6, generator=generator), torch.randint(4, (rows,), generator=generator)


def table_batches(count=2, rows=10):
    return [table_batch(rows, seed) for seed in range(count)]


def own_loss(task, batch):
    return task.net(**batch).loss


def transformer(name, dropout=0.0, vocabulary=VOCABULARY):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    decoder = {"vocab_size": vocabulary, "num_key_value_heads": 1, "attention_dropout": dropout, **sizes}
    gpt2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    gpt2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    build = {
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **decoder)),
        "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(head_dim=8, final_logit_softcapping=0.5, **decoder)),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=vocabulary, **gpt2)),
        "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=vocabulary, **sizes, **drops)),
        "bert classifier": lambda: hf.BertForSequenceClassification(
            hf.BertConfig(vocab_size=vocabulary, num_labels=3, **sizes, **drops)
        ),
        "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=vocabulary, dropout_rate=dropout, **t5)),
        "vit": lambda: hf.ViTForImageClassification(
            hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **sizes, **drops)
        ),
    }
    return Task(build[name](), own_loss)


def transformer_batch(name, seed=0):
    generator = torch.Generator().manual_seed(seed)
    batch = encoded(seed=seed)
    classes = torch.randint(3, (len(LENGTHS),), generator=generator)
    if name == "bert":
        is_masked = torch.rand(batch["labels"].shape, generator=generator) < 0.3
        batch["labels"] = batch["labels"].masked_fill(~is_masked, -100)
    elif name == "bert classifier":
        second = torch.arange(max(LENGTHS)) >= torch.tensor(LENGTHS)[:, None] // 2
        batch |= {"labels": classes, "token_type_ids": second * batch["attention_mask"]}
    elif name == "t5":
        batch["labels"] = text_batch([4, 2, 9, 7, 3, 3, 11, 5], seed)[1]
    elif name == "vit":
        batch = {"pixel_values": torch.randn(len(LENGTHS), 3, 8, 8, generator=generator), "labels": classes}
    return batch


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4)


def wide_mlp(middle=None):
    return Task(
        nn.Sequential(nn.Linear(6, 2048), middle or nn.Identity(), nn.GELU(), nn.Linear(2048, 4)), class_loss, adamw
    )


def ragged(longest, seed, rows=48):
    lengths = torch.randint(longest // 4, longest + 1, (rows,), generator=torch.Generator().manual_seed(seed))
    return text_batch([longest, *lengths[1:].tolist()], seed, vocabulary=500)
