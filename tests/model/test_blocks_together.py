"""ActivationCheckpointing and Compile with each other, with the other techniques, and across runs."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

from lit_efficient import ActivationCheckpointing, ChunkedLoss, Compile, FlashAttention, MicroBatching
from lit_efficient.compat import private
from tests.model.blocks_under_ddp import build
from tests.support.models import encoded, table_batches, text_batches
from tests.support.stacks import Counting, Residual, count_runs, decoder, llama, stack
from tests.support.training import assert_same_gradients, error, fit, loader_of, make_trainer

CONFIG = """
seed_everything: false
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: lit_efficient.Compile
      init_args: {backend: eager, blocks: [DecoderBlock]}
    - class_path: lit_efficient.ActivationCheckpointing
      init_args: {policy: full, fraction: 0.67}
"""


@pytest.mark.parametrize(("scope", "order"), [("blocks", 1), ("blocks", -1), ("model", 1)])
def test_all_together_in_any_order(scope, order, accelerator):
    module, batches, backend = llama(), [encoded([6, 9, 4, 8], seed) for seed in range(2)], Counting()
    callbacks = [Compile(scope=scope, backend=backend), MicroBatching(size=2), ActivationCheckpointing(), ChunkedLoss()]
    callbacks.append(FlashAttention())
    found = fit(module, batches, *callbacks[::order], accelerator=accelerator)
    assert_same_gradients(found, fit(module, batches, accelerator=accelerator))
    assert [len(micro_batches) for micro_batches in found.micro_batches] == [2, 2]
    assert backend.runs >= 16  # two batches of two micro-batches through two blocks, twice
    assert not found.no_effect
    assert not found.messages


def test_under_the_efficient_strategy():
    module, batches, backend = decoder(), text_batches(), Counting()
    found = fit(module, batches, ActivationCheckpointing(policy="full"), Compile(backend=backend), strategy="efficient")
    assert_same_gradients(found, fit(module, batches))
    assert backend.runs >= 8


def test_checkpointing_lets_a_memory_limit_take_more_rows():
    module, batches = decoder(8, 32), text_batches(lengths=[128] * 8)
    alone = fit(module, batches, MicroBatching(memory_limit="10MB"))
    found = fit(module, batches, MicroBatching(memory_limit="10MB"), ActivationCheckpointing(policy="full"))
    assert_same_gradients(found, alone)
    assert len(found.micro_batches[-1]) < len(alone.micro_batches[-1])


def test_running_out_of_memory_in_a_recomputation_costs_only_a_retry():
    class Tight(Residual):
        def forward(self, x):
            if len(x) > 4 and private.in_backward():
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(x)

    module = stack(Tight)
    found = fit(module, table_batches(3), MicroBatching(size=10), ActivationCheckpointing())
    assert_same_gradients(found, fit(module, table_batches(3)))
    assert len(found.micro_batches[-1]) > 1


def test_the_proof_of_micro_batches_holds_for_checkpointed_blocks_with_dropout():
    module = decoder(dropout=0.3)
    alone = fit(module, text_batches(), MicroBatching(size=3))
    found = fit(module, text_batches(), MicroBatching(size=3), ActivationCheckpointing())
    assert_same_gradients(found, alone)
    assert not found.messages
    assert not found.no_effect


@pytest.mark.parametrize("first_is_on", [True, False])
def test_checkpoints_load_strictly_and_resume_either_way(first_is_on, tmp_path):
    def callbacks(are_on):
        return [ActivationCheckpointing(), Compile(backend="eager")] * are_on

    module, batches, path = stack(optimizer=torch.optim.Adam), table_batches(), tmp_path / "first.ckpt"
    fit(module, batches, *callbacks(first_is_on)).trainer.save_checkpoint(path)
    saved = torch.load(path, weights_only=True)
    stack().load_state_dict(saved["state_dict"], strict=True)
    assert "lit_efficient" not in repr(saved)
    resumed = fit(module, batches, *callbacks(not first_is_on), ckpt_path=path, max_epochs=2)
    assert error(resumed.weights, fit(module, batches, max_epochs=2).weights) < 1e-6


def test_evaluation_runs_each_block_once_and_eagerly():
    module, backend = stack(), Counting()
    module.validation_step = module.test_step = lambda batch, batch_idx: module.net(batch[0])
    runs = count_runs([module.net.blocks[0].up])
    trainer = make_trainer(ActivationCheckpointing(), Compile(backend=backend), inference_mode=False)
    for evaluate in (trainer.validate, trainer.test):
        evaluate(module, loader_of(table_batches()), verbose=False)
    assert (runs, backend.graphs) == ([4], [])


def test_two_ranks_have_the_whole_batchs_gradient(tmp_path, pytestconfig):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, "-m", "tests.model.blocks_under_ddp", str(tmp_path)]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=240)
    plain = fit(*build())
    for rank in range(2):
        for result in torch.load(tmp_path / f"{rank}.pt", weights_only=True):
            assert_same_gradients(SimpleNamespace(**result), plain)
            assert result["runs"] >= 8


def test_from_yaml(tmp_path, monkeypatch, caplog):
    (tmp_path / "run.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "argv", ["lightning", "--config", str(tmp_path / "run.yaml")])
    trainer = LightningCLI(LightningModule, run=False, save_config_callback=None).trainer
    trainer.fit(decoder(3), loader_of(text_batches()))
    assert re.search(r"2 × DecoderBlock in net.1 +full: .*\n.*3 × DecoderBlock in net.1 +eager: 1 graph", caplog.text)
