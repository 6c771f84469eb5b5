"""Tiny models of many transformers families, and ragged batches for them."""

import torch
import transformers as hf

from tests.support.models import VOCABULARY, encoded, own_loss, text_batch
from tests.support.training import Task

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
DECODER = SIZES | {"num_key_value_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CAUSAL, MASKED, PAIRED = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM, hf.AutoModelForSeq2SeqLM

ONE_ROW = {
    "llama": (CAUSAL, DECODER | {"use_cache": False}),
    "llama with a cache": (CAUSAL, DECODER),
    "qwen3": (CAUSAL, DECODER | {"head_dim": 8}),
    "phi3": (CAUSAL, DECODER),
    "gpt2": (CAUSAL, SIZES | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)),
    "gpt_neox": (CAUSAL, SIZES),
    "opt": (CAUSAL, SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}),
    "mistral": (CAUSAL, DECODER | {"sliding_window": 7}),
    "mixtral": (CAUSAL, DECODER | {"num_local_experts": 4}),
    "bert": (MASKED, SIZES | NO_DROPOUT),
    "roberta": (MASKED, SIZES | NO_DROPOUT),
    "distilbert": (MASKED, SIZES | {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0}),
    "electra": (MASKED, SIZES | NO_DROPOUT | {"embedding_size": 32}),
    "modernbert": (MASKED, SIZES | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 1}),
    "bart": (
        PAIRED,
        SIZES
        | {
            "decoder_layers": 2,
            "decoder_attention_heads": 4,
            "dropout": 0.0,
            "encoder_ffn_dim": 48,
            "decoder_ffn_dim": 48,
        },
    ),
}
IN_GROUPS = {
    "t5": (
        PAIRED,
        SIZES | {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "mamba": (CAUSAL, SIZES | {"state_size": 4}),
    "bloom": (CAUSAL, SIZES),
    "deberta-v2": (MASKED, SIZES | NO_DROPOUT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "gemma2": (CAUSAL, DECODER | {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 0.5}),
}
FAMILIES = ONE_ROW | IN_GROUPS
LENGTHS, TARGET_LENGTHS = [5, 43, 9, 3, 17, 12, 44, 6], [4, 2, 19, 7, 3, 3, 11, 5]


def family(name, step=own_loss, **settings):
    kind, sizes = FAMILIES[name]
    return Task(kind.from_config(hf.AutoConfig.for_model(name.split()[0], **sizes | settings)).train(), step)


def batches_for(name, count=2, *, left=False, lengths=LENGTHS):
    batches = [encoded(lengths[seed:] + lengths[:seed], seed, left=left) for seed in range(count)]
    for seed, batch in enumerate(batches):
        if FAMILIES[name][0] is MASKED:
            is_asked = torch.rand(batch["labels"].shape, generator=torch.Generator().manual_seed(seed)) < 0.5
            batch["labels"] = batch["labels"].masked_fill(~is_asked, -100)
        elif FAMILIES[name][0] is PAIRED:
            batch["labels"] = text_batch(TARGET_LENGTHS, seed)[1]
    return batches
