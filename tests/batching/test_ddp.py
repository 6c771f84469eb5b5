"""Two real processes on gloo give the gradient of one process with the whole batch."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.batching.ddp_scenarios import SCENARIOS, build
from tests.support.training import assert_same_gradients, error, fit


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ddp")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launch, "-m", "tests.batching.ddp_scenarios", str(folder)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-5000:]
    results = [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]
    return {name: [SimpleNamespace(**each[name]) for each in results] for name in results[0]}


@pytest.mark.parametrize("name", SCENARIOS)
def test_both_ranks_have_the_whole_batchs_gradient(ranks, name):
    scenario = build(name)
    plain = fit(scenario.module, scenario.batches)
    for rank in ranks[name]:
        assert_same_gradients(rank, plain)
        assert error(rank.weights, plain.weights) < 1e-6


def test_ranks_had_different_numbers_of_micro_batches_and_logged_once(ranks):
    first, second = ranks["uneven tokens and micro-batches"]
    assert (first.micro_batches, second.micro_batches) == ([1, 1, 1], [3, 3, 3])
    batches = build("uneven tokens and micro-batches").batches
    assert [(row["rows"], row["first tokens"]) for row in first.logged] == [(8, int(x[:, 0].sum())) for x, _ in batches]


def test_a_step_that_talks_to_other_ranks_stays_whole(ranks):
    first, _ = ranks["a step that gathers"]
    assert first.micro_batches == [1, 1]
    assert "exchanges data with other ranks" in first.messages[0]


def test_gathered_negatives_run_in_slices(ranks):
    assert ranks["gathered negatives in slices"][0].rows == [3]
    assert ranks["gathered negatives under a limit"][0].rows[0] < 256


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_only_the_rank_that_ran_out_of_memory_splits(ranks, where):
    first, second = ranks[f"one rank runs out of memory in {where}"]
    assert first.micro_batches[-1] == 1
    assert second.micro_batches[-1] >= 2


def test_ranks_agree_on_a_scaled_batch_and_one_splits_its_validation(ranks):
    first, second = ranks["scaled"]
    assert first.sizes == second.sizes == [32] * 6 + [8]
    assert torch.equal(first.weights, second.weights)
    assert abs(first.error) < 1e-6


def test_the_one_line_gives_the_total_batch(ranks):
    assert "as one batch of 8 rows" in ranks["the one line"][0].told


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name.startswith(("the one line", "averaged"))])
def test_the_step_is_called_once_a_batch(ranks, name):
    assert all(rank.calls == len(rank.micro_batches) for rank in ranks[name])


def test_the_one_line_raises_for_an_unused_weight_as_ddp_does(ranks):
    assert all("were not used in producing the loss" in rank.error for rank in ranks["unused"])


def test_all_ranks_keep_lightnings_weights_if_one_has_no_mean(ranks):
    assert all(error(rank.efficient, rank.ddp) < 1e-6 for rank in ranks["unlike_losses"])


def test_state_that_cannot_fit_gets_a_zero_config_that_does(ranks):
    for rank in ranks["too_large"]:
        assert rank.config["strategy"]["class_path"] == "lit_efficient.ZeroStrategy"
        assert rank.steps == 1
