from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from examples.finetune import PretrainedLM, TextFileData


@pytest.mark.parametrize("sample", ["chats.jsonl", "completions.jsonl", "paragraphs.txt"])
def test_config_fine_tunes_on_a_sample_and_saves_the_model(fit_config, model_folder, sample):
    options = [f"--model.name={model_folder}", "--model.learning_rate=0.01"]
    cli = fit_config("finetune", *options, f"--data.path=examples/finetune/samples/{sample}")

    batch = next(iter(cli.datamodule.train_dataloader()))
    before, after = (
        PretrainedLM(name).model(**batch).loss for name in (model_folder, str(Path(cli.trainer.log_dir, "model")))
    )
    assert after < before - 0.05
    assert cli.trainer.callback_metrics["val_loss"].isfinite()


def test_the_model_is_loaded_for_training(model_folder):
    module = PretrainedLM(model_folder)
    assert all(layer.training for layer in module.modules())
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}


def test_a_file_too_small_to_hold_anything_out_still_trains(fit_config, model_folder, tmp_path):
    (tmp_path / "one.txt").write_text("The only example.")
    cli = fit_config("finetune", f"--model.name={model_folder}", f"--data.path={tmp_path / 'one.txt'}")
    assert cli.trainer.global_step == 2


def test_rows_longer_than_the_model_allows_are_refused(fit_config, model_folder):
    with pytest.raises(MisconfigurationException, match=r"--data\.max_length 1024"):
        fit_config("finetune", f"--model.name={model_folder}", "--data.max_length=2000")


def test_a_folder_without_a_model_names_the_setting(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(MisconfigurationException, match=r"--model\.name"):
        PretrainedLM(str(tmp_path))


@pytest.mark.parametrize(("name", "value"), [("batch_size", 0), ("max_length", 1), ("validation_fraction", 1.0)])
def test_bad_settings_are_refused_at_once(name, value):
    with pytest.raises(MisconfigurationException, match=name):
        TextFileData("data.txt", **{name: value})
