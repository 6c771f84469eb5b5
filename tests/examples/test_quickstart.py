import csv
import email
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.quickstart import DocstringData, SmallGPT
from examples.quickstart.data import pad_rows

FOLDER = str(Path(email.__file__).parent)
SMALL_RUN = [
    f"--data.folder={FOLDER}",
    "--data.validation_docstrings=16",
    "--data.vocab_size=256",
    "--data.max_length=64",
    "--model.vocab_size=256",
    "--model.width=32",
    "--model.layers=1",
    "--model.warmup_steps=0",
]


def validation_losses(log_dir: str) -> list[float]:
    with Path(log_dir, "metrics.csv").open() as file:
        return [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]]


def test_config_learns_what_plain_training_learns_and_saves_a_checkpoint(fit_config, tmp_path, caplog):
    logger = ["--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={tmp_path}"]
    runs = {
        strategy: fit_config("quickstart", *SMALL_RUN, *logger, f"--trainer.strategy={strategy}")
        for strategy in ("auto", "efficient")
    }

    plain, efficient = (validation_losses(cli.trainer.log_dir) for cli in runs.values())
    assert efficient[-1] < efficient[0] - 0.1
    assert efficient == pytest.approx(plain, rel=1e-3)
    assert "real tokens a second" in caplog.messages[-2]
    restored = SmallGPT.load_from_checkpoint(runs["efficient"].trainer.checkpoint_callback.best_model_path)
    assert restored.head.weight is restored.token_embedding.weight


def test_long_docstrings_lose_no_target():
    def targets(max_length: int) -> torch.Tensor:
        data = DocstringData(folder=FOLDER, validation_docstrings=16, max_length=max_length)
        data.setup("fit")
        assert all(2 <= len(row) <= max_length + 1 for row in data.training_rows)
        return torch.cat([row[1:] for row in data.training_rows])

    assert torch.equal(targets(7), targets(100_000))


def test_padding_does_not_change_the_loss():
    model, short, long = SmallGPT(vocab_size=32, width=16), torch.arange(3, 7), torch.arange(3, 13)
    separately = (3 * model.loss(*pad_rows([short])) + 9 * model.loss(*pad_rows([long]))) / 12
    torch.testing.assert_close(model.loss(*pad_rows([short, long])), separately)


def test_a_model_too_small_for_the_data_names_the_fix(fit_config):
    with pytest.raises(MisconfigurationException, match=r"--model\.vocab_size 512"):
        fit_config("quickstart", *SMALL_RUN, "--data.vocab_size=512", "--trainer.strategy=auto")
