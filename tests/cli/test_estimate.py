import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from tests.support.meters import peak_bytes

STEPS = """\
import torch
import torch.nn.functional as F
from project import Deep
from torchmetrics import Accuracy


class Contrastive(Deep):
    def training_step(self, tokens):
        queries, keys = (self.net[:2](half).mean(1) for half in tokens.chunk(2, 1))
        return F.cross_entropy(queries @ keys.T, torch.arange(len(tokens)))


class Manual(Deep):
    automatic_optimization = False

    def training_step(self, tokens):
        self.manual_backward(super().training_step(tokens))
        self.optimizers().step()
        self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Heavy(Deep):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)) for _ in range(16)]
        self.net = nn.Sequential(nn.Embedding(50, 256), *blocks, nn.Linear(256, 50))

    def training_step(self, tokens):
        return super().training_step(tokens[:2, :8])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Selects(Deep):
    def training_step(self, tokens):
        logits = self.net(tokens)
        return logits[logits > 0].mean()


class Waits(Deep):
    def training_step(self, tokens):
        loss = super().training_step(tokens)
        while not loss > 0:
            pass
        return loss


class Ordinary(Deep):
    def __init__(self):
        super().__init__()
        self.accuracy = Accuracy("multiclass", num_classes=50)

    def training_step(self, tokens):
        logits, kept = self.net(tokens), tokens > 10
        assert logits.isfinite().all()
        loss = F.cross_entropy(logits[kept], tokens[kept])
        self.log_dict({"loss": loss.item(), "accuracy": self.accuracy(logits.argmax(-1), tokens)})
        if loss > 100:
            return None
        return loss


class Padded(Deep):
    def __init__(self, family: str):
        super().__init__()
        import transformers as hf

        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
        self.net = hf.AutoModel.from_config(hf.AutoConfig.for_model(family, vocab_size=50, **sizes))

    def on_before_batch_transfer(self, tokens, dataloader_idx):
        mask = torch.arange(256) < torch.tensor([256, 40, 30, 20])[:, None]
        return {"input_ids": tokens * mask, "attention_mask": mask}

    def training_step(self, batch):
        return self.net(**batch).last_hidden_state[batch["attention_mask"]].sin().mean()


class Pretrained(Deep):
    def __init__(self):
        super().__init__()
        from transformers import AutoModelForCausalLM

        self.net = AutoModelForCausalLM.from_pretrained("llama", device_map="cuda").train()

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
"""
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@pytest.fixture
def estimate(command):
    Path("steps.py").write_text(STEPS)

    def with_model(model):
        trainer = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False}
        config = {"model": {"class_path": model}, "data": {"class_path": "project.Text"}, "trainer": trainer}
        Path("base.yaml").write_text(yaml.safe_dump(config | {"seed_everything": 0}))
        return command

    return with_model


def peaks(text):
    """By the name of each row: weights, gradients, state, activations and their sum."""
    rows = re.findall(r"^ (?:\+ )?(\S.*?)(?: \*)?((?: +[\d.]+ \w?i?B){5})", text, re.MULTILINE)
    return {name: [float(n) * UNITS[u] for n, u in re.findall(r"([\d.]+) (\w+)", sizes)] for name, sizes in rows}


def test_the_first_that_fits_is_written_and_keeps_the_limit(estimate):
    command, before = estimate("project.Deep"), set(Path().iterdir())
    out = command.succeeds("estimate", "--memory-limit", "2.6MiB", "--output", "fits.yaml").out
    assert {path.name for path in set(Path().iterdir()) - before} - {"__pycache__"} == {"fits.yaml"}
    assert "The first that fits in 2.60 MiB: caching in 4 slices. It gives the same gradients." in out, out
    assert max(map(len, out.splitlines())) <= 100
    assert re.search(r"LoRA \*.*\n.*QLoRA \*", out)
    assert peak_bytes(lambda: command.succeeds("fit")) == pytest.approx(peaks(out)["plain training"][-1], rel=0.1)
    assert peak_bytes(lambda: command.succeeds("fit", "--config", "fits.yaml")) <= 2.6 * 2**20


def test_a_loss_over_pairs_of_rows_gets_caching(estimate):
    command = estimate("steps.Contrastive")
    rows = peaks(command.succeeds("estimate", "--memory-limit", "1.8MiB", "--output", "fits.yaml").out)
    assert rows["caching in 4 slices"][-1] < 1.8 * 2**20 < rows["checkpointing"][-1]
    assert peak_bytes(lambda: command.succeeds("fit", "--config", "fits.yaml")) <= 1.8 * 2**20


def test_manual_optimization_counts_its_optimizer(estimate):
    command = estimate("steps.Manual")
    rows = peaks(command.succeeds("estimate").out)
    weights, gradients, state, _, peak = rows["plain training"]
    assert [gradients, state] == pytest.approx([weights, 2 * weights], rel=0.02)
    assert peak_bytes(lambda: command.succeeds("fit")) == pytest.approx(peak, rel=0.1)


def test_masks_metrics_and_reads_of_values_are_no_obstacle(estimate):
    out = estimate("steps.Ordinary").succeeds("estimate").out
    assert "plain training" in peaks(out)
    assert "`if loss > 100:` branches on a computed value" in out


@pytest.mark.parametrize(("model", "line"), [("Selects", "logits[logits > 0]"), ("Waits", "while not loss > 0")])
def test_a_step_that_needs_values_gets_its_line(estimate, model, line, monkeypatch):
    monkeypatch.setattr("lit_efficient.planner.fake._MOST_READS_OF_A_LINE", 100)
    message = estimate(f"steps.{model}").fails("estimate")
    assert re.search(rf"fake tensors at steps.py:\d+ `.*{re.escape(line)}", message)


def test_nothing_is_written_without_a_choice(estimate):
    command = estimate("project.Deep")
    assert "needs a --memory-limit" in command.fails("estimate", "--output", "fits.yaml")
    assert "nothing fits" in command.fails("estimate", "--memory-limit", "1KiB", "--output", "fits.yaml")
    assert not Path("fits.yaml").exists()


@pytest.mark.skipif(not psutil.LINUX, reason="limits the memory of a process")
def test_a_pretrained_model_needs_no_weights_no_memory_and_no_gpu(estimate):
    pytest.importorskip("peft")
    estimate("steps.Pretrained")
    Path("llama").mkdir()
    sizes = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 2, "num_attention_heads": 128}
    Path("llama/config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **sizes}))
    code = "import resource as r, lit_efficient.cli as c; r.setrlimit(r.RLIMIT_DATA, [2**32] * 2); exit(c.main())"
    arguments = "estimate", "--config", "base.yaml", "--trainer.accelerator", "gpu", "--memory-limit", "12GiB"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    rows, weights = peaks(done.stdout), 2 * (4 * 16384**2 + 3 * 16384 * 65536) + 2 * 32_000 * 16384
    assert rows["fused optimizer"][:3] == pytest.approx([2 * weights, 2 * weights, 4 * weights], rel=0.01)
    assert "The first that fits in 12.0 GiB: QLoRA. It changes the numbers.\nAdapters need about ten" in done.stdout


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_for_a_gpu_packing_is_counted_too(estimate, family):
    pytest.importorskip("transformers")
    out = estimate("steps.Padded").succeeds("estimate", "--trainer.accelerator", "gpu", "--model.family", family).out
    rows = peaks(out)
    assert rows["packing"][3] < 0.6 * rows["plain training"][3], out


def test_on_a_gpu_offloading_comes_before_what_changes_the_numbers(estimate):
    arguments = "estimate", "--trainer.accelerator", "gpu", "--output", "fits.yaml", "--memory-limit", "14MiB"
    out = estimate("steps.Heavy").succeeds(*arguments).out
    assert "The first that fits in 14.0 MiB: offloading. It gives the same gradients." in out, out
    held = float(re.search(r"With offloading, the host holds up to ([\d.]+) MiB", out)[1]) * 2**20
    assert held == pytest.approx(sum(peaks(out)["fused optimizer"][:3]), rel=0.02)
    written = yaml.safe_load(Path("fits.yaml").read_text())["trainer"]
    assert written == {
        "strategy": {"class_path": "lit_efficient.EfficientStrategy", "init_args": {"memory_limit": "14MiB"}}
    }


def test_adafactor_trains_all_weights_where_it_fits_and_adapters_name_their_rate(estimate):
    command, arguments = estimate("steps.Heavy"), ("estimate", "--output", "fits.yaml", "--force", "--memory-limit")
    out = command.succeeds(*arguments, "19MiB").out
    assert "The first that fits in 19.0 MiB: Adafactor." in out, out
    assert peak_bytes(lambda: command.succeeds("fit", "--config", "fits.yaml")) <= 19 * 2**20
    assert "The first that fits in 12.0 MiB: LoRA." in command.succeeds(*arguments, "12MiB").out
    assert "ten times the learning rate" in Path("fits.yaml").read_text()


def test_it_leaves_torch_as_it_was(estimate):
    before = torch.load, torch.nn.functional.dropout
    estimate("project.Deep").succeeds("estimate", "--trainer.accelerator", "gpu")
    assert (torch.load, torch.nn.functional.dropout) == before
    assert torch.nn.Linear(200, 200).weight.any()
