import pytest
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException


@pytest.fixture
def options(tmp_path, tokenizer):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(tokenizer), hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    BertModel(config).save_pretrained(tmp_path / "encoder")
    tokenizer.pad_token = "<end>"
    tokenizer.save_pretrained(tmp_path / "encoder")
    functions = (f'def f{at}():\n    """Query {at}.\n\n    Passage {at}{"!" * at}"""\n' for at in range(96))
    (tmp_path / "source.py").write_text("".join(functions))
    return [f"--model.name={tmp_path / 'encoder'}", f"--data.folder={tmp_path}", "--trainer.enable_progress_bar=false"]


def test_it_learns_what_plain_lightning_does_with_its_encoder_in_slices(fit_config, options, caplog, recwarn):
    options.append("--data.batch_size=32")
    found = fit_config("embeddings", *options, "--trainer.strategy.memory_limit=3MiB").trainer
    assert "32 rows in slices" in caplog.text
    assert not [each for each in recwarn if "called again" in str(each.message)]
    plain = fit_config("embeddings", *options, "--trainer.strategy=auto").trainer
    assert found.global_step == 2
    torch.testing.assert_close(found.callback_metrics, plain.callback_metrics, rtol=1e-4, atol=1e-4)


def test_too_few_pairs_name_the_fix(fit_config, options):
    with pytest.raises(MisconfigurationException, match=r"has 96 docstrings.*Lower `--data.batch_size`"):
        fit_config("embeddings", *options)
