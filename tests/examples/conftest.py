from pathlib import Path

import pytest
import torch

CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


@pytest.fixture
def tokenizer():
    """One token for each byte, so that a test can read off what is counted."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<start>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<start>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture
def model_folder(tmp_path, tokenizer) -> str:
    """A tiny Llama, stored in bf16 as real ones are."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
    )
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path / "pretrained")
    tokenizer.save_pretrained(tmp_path / "pretrained")
    return str(tmp_path / "pretrained")


@pytest.fixture
def fit_config(tmp_path, monkeypatch):
    """Return a function that fits one of the shipped configs, with overrides, and returns its LightningCLI."""
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    import lit_efficient  # noqa: F401 (registers the strategy's name)

    def fit(name: str, *overrides: str) -> LightningCLI:
        arguments = [f"--config=configs/{name}.yaml", f"--trainer.default_root_dir={tmp_path / 'run'}", *overrides]
        monkeypatch.setattr("sys.argv", ["lightning", "fit", "--trainer.accelerator=cpu", *arguments])
        return LightningCLI()

    monkeypatch.chdir(Path(__file__).parents[2])
    return fit
