import dataclasses

import pytest
import torch

from benchmarks.contenders import parse_contender
from benchmarks.contenders.lightning_fit import LanguageModel
from benchmarks.measuring.passes import inspected_pass, timed_pass
from benchmarks.settings import Settings
from benchmarks.settling import is_timing
from benchmarks.workloads import WORKLOADS, ragged_lm

pytest.importorskip("transformers")

SCALE = ragged_lm.SCALES["tiny"]
ON_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(scope="module")
def workload():
    return ragged_lm.load(SCALE)


def contender(name: str):
    if name.startswith("flattened"):
        pytest.importorskip("accelerate")
    return parse_contender(name, SCALE.contenders, SCALE.batch_size)


def inspect(name: str, workload, device: str = "cpu") -> tuple[int, float]:
    true_gradient = workload.true_gradient(workload.batches(1)[0], device)[0]
    return inspected_pass(contender(name), workload, Settings(device, "32-true", 1, 1), true_gradient)


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ("stock:32", "flattened", "hand-written", "efficient")]
    # accelerate allows one device in a process, so `flattened` meets CUDA only in the benchmark's own processes.
    + [pytest.param(name, "cuda", marks=ON_CUDA) for name in ("stock:32", "hand-written", "efficient")],
)
def test_exact_contenders_give_the_true_gradient(workload, name, device):
    peak, error = inspect(name, workload, device)
    assert error < (1e-5 if device == "cpu" else 1e-4)
    weights = sum(parameter.nbytes for parameter in workload.build_model().parameters())
    assert peak > 4 * weights  # weights, gradients and AdamW's two moments


def test_stock_accumulation_is_off(workload):
    assert inspect("stock:8", workload)[1] > 0.05


def test_attention_across_flattened_rows_would_show_as_an_error(workload, monkeypatch):
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
    assert inspect("flattened", workload)[1] > 0.01


@pytest.mark.parametrize("name", SCALE.contenders)
def test_the_first_step_and_each_round_are_timed(workload, name):
    seconds = []
    timed_pass(contender(name), workload, Settings("cpu", "32-true", rounds=2, steps=2), seconds.append)
    assert len(seconds) == 3


def test_candidates_take_their_turns_before_the_rounds(monkeypatch, tmp_path):
    monkeypatch.setenv("LIT_EFFICIENT_CACHE", str(tmp_path))
    module, events, step = WORKLOADS["mlp"], [], LanguageModel.training_step

    def watched(self, batch, batch_idx):
        events.append("turn" if is_timing(self.trainer) else "step")
        return step(self, batch, batch_idx)

    monkeypatch.setattr(LanguageModel, "training_step", watched)
    settings = Settings("cpu", "32-true", rounds=1, steps=2)
    timed_pass(contender("efficient"), module.load(module.SCALES["tiny"]), settings, lambda _: events.append("report"))
    assert events[-6:] == ["turn", "step", "report", "step", "step", "report"]


def test_batches_are_ragged_and_keep_their_order_however_many_are_asked_for(workload):
    lengths = {len(row) for row in workload.rows}
    assert (min(lengths), max(lengths)) == (16, SCALE.longest_row)
    few_rows = dataclasses.replace(workload, rows=workload.rows[:40])
    assert few_rows.batches(5)[:2] == few_rows.batches(2)
    assert [len(batch) for batch in few_rows.batches(5)] == [SCALE.batch_size] * 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bert", "hand-written"),
        ("bert", "trainer:8"),
        ("vit", "hand-written"),
        ("starved", "stock-tuned:4"),
        ("mlp", "efficient"),
    ],
)
def test_the_other_workloads_have_a_true_gradient_too(name, text):
    scale = WORKLOADS[name].SCALES["tiny"]
    workload = WORKLOADS[name].load(scale)
    gradient, flops = workload.true_gradient(workload.batches(1)[0], "cpu")
    chosen = parse_contender(text, scale.contenders, scale.batch_size)
    assert inspected_pass(chosen, workload, Settings("cpu", "32-true", 1, 1), gradient)[1] < 1e-5
    assert flops > 0
