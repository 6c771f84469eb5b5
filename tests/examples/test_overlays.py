"""configs/lora.yaml and configs/zero.yaml, on top of other configs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import lora
from examples.finetune import PretrainedLM

pytest.importorskip("peft")


def test_qlora_lowers_the_validation_loss_and_the_saved_model_has_it(fit_config, model_folder):
    options = [f"--model.name={model_folder}", "--model.learning_rate=0.02", "--data.validation_fraction=0.25"]
    cli = fit_config("finetune", "--config=configs/lora.yaml", *options, "--trainer.max_epochs=4")
    batch = next(iter(cli.datamodule.val_dataloader()))
    saved = PretrainedLM(str(Path(cli.trainer.log_dir, "model")))
    before, trained, loaded = (
        each.model(**batch).loss.item() for each in (PretrainedLM(model_folder), cli.model, saved)
    )
    assert loaded == pytest.approx(trained, rel=1e-5)
    assert trained < before - 0.02


def test_both_overlays_on_two_processes_that_lightning_starts(model_folder, tmp_path, pytestconfig):
    configs = [f"--config=configs/{name}.yaml" for name in ("finetune", "zero", "lora")]
    options = [f"--model.name={model_folder}", "--data.batch_size=3", f"--trainer.default_root_dir={tmp_path}"]
    place = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.max_epochs=1"]
    command = [sys.executable, "-m", "lit_efficient", "fit", *configs, *options, *place]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-5000:]
    assert all(
        part in done.stdout + done.stderr for part in ("2 rank(s) by FSDP2", "adapters of rank 8", "weighted by")
    )
    (file,) = tmp_path.glob("lightning_logs/*/checkpoints/*")
    plain = PretrainedLM(model_folder)
    plain.load_state_dict(torch.load(file, weights_only=True)["state_dict"])
    torch.testing.assert_close(plain.state_dict(), PretrainedLM(str(file.parents[1] / "model")).state_dict())


def test_the_memory_benchmark(model_folder, tmp_path):
    lora.main(["--model", model_folder, "--length", "8", "--device", "cpu", "--json", str(tmp_path / "memory.json")])
    full, adapted, int8, nf4 = json.loads((tmp_path / "memory.json").read_text())["results"].values()
    assert full["trained_parameters"] > adapted["trained_parameters"] == nf4["trained_parameters"]
    assert nf4["weight_bytes"] < int8["weight_bytes"] < adapted["weight_bytes"] < adapted["peak_bytes"]
