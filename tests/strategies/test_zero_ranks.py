"""Two real processes on gloo, under every stage of both engines, train as one process does."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import lit_efficient
from lit_efficient.core.technique import Technique
from tests.strategies.zero_on_two_ranks import (
    FITTED_TWICE,
    LIKE_DDP,
    LIKE_ONE_PROCESS,
    LOW_PRECISION,
    REFUSED,
    RESUMED,
    fit_twice,
    pairs,
)
from tests.strategies.zero_scenarios import CLIPPED, ENGINES, build, weights
from tests.support.training import EXACT, error

ACTIVATIONS = 0.17


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("zero")


@pytest.fixture(scope="module")
def ranks(folder, pytestconfig):
    for package in ("deepspeed", "peft", "torchao"):
        if find_spec(package) is None:  # not imported here: DeepSpeed would choose its device for good
            pytest.skip(f"needs {package}")
    for name in RESUMED:
        build(name).plainly().trainer.save_checkpoint(folder / f"{name}.ckpt")
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", *launch, "-m", "tests.strategies.zero_on_two_ranks", str(folder)]
    own = {"TORCH_EXTENSIONS_DIR": str(folder / "built"), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=os.environ | own, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-8000:]
    results = [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]
    return {key: [SimpleNamespace(**each[key]) for each in results] for key in results[0]}


@cache
def plain(name, epochs=1):
    return weights(build(name).plainly(max_epochs=epochs).module)


@pytest.mark.parametrize(("name", "engine"), pairs(LIKE_ONE_PROCESS))
def test_the_weights_move_as_in_one_process(ranks, name, engine):
    first, second = ranks["trains", name, engine]
    assert torch.equal(first.weights, second.weights)
    assert build(name).error_of_movement(first.weights, plain(name)) < EXACT


@pytest.mark.parametrize(("name", "engine"), pairs(LIKE_DDP))
def test_what_depends_on_a_ranks_rows_moves_them_as_under_ddp(ranks, name, engine):
    (found, _), (expected, _) = (ranks["trains", name, each] for each in (engine, "ddp"))
    assert build(name).error_of_movement(found.weights, expected.weights) < EXACT
    reported = {"balanced experts": "equal experts give", "float8": "2 of 4 in", "auto precision": "this CPU"}
    assert reported[name] in found.table


def test_every_technique_has_a_scenario():
    public = [getattr(lit_efficient, name) for name in lit_efficient.__all__]
    tried = {type(each) for name in LIKE_ONE_PROCESS for each in (*build(name).exact, *build(name).changing)}
    apart = {lit_efficient.BatchScaling, lit_efficient.Offloading}  # they have tests of their own
    assert {each for each in public if issubclass(each, Technique)} == tried | apart


def test_deepspeed_needs_no_compiler(ranks, folder):
    assert not (folder / "built").exists()


# In multiples of the weights. DDP holds weights 1, gradients 1 and Adam's state 2; DeepSpeed updates a copy of its
# share of the weights, and FSDP2 at stage 2 keeps its share beside the gathered weights until backward.
@pytest.mark.parametrize(
    ("engine", "after_forward", "before_update"),
    [
        ("torch 1", 3, 3),
        ("torch 2", 2.5, 2),
        ("torch 3", 1.5, 2),
        ("deepspeed 1", 2.5, 3.5),
        ("deepspeed 2", 2.5, 3),
        ("deepspeed 3", 2.1, 2),  # it has fetched the last blocks for backward
    ],
)
def test_each_rank_holds_only_its_share(ranks, engine, after_forward, before_update):
    assert ranks["holds", "", "ddp"][0].before_update >= 4
    for rank in ranks["holds", "", engine]:
        assert (rank.after_forward, rank.before_update) == pytest.approx(
            (after_forward + ACTIVATIONS, before_update), abs=0.1
        )


@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_had_different_numbers_of_micro_batches_and_logged_once(ranks, engine):
    first, second = ranks["trains", "uneven rows and micro-batches", engine]
    # In lockstep, the first rank adds passes that count for nothing.
    assert (first.passes, second.passes) == ([1, 1] if engine == "torch 1" else [3, 3], [3, 3])
    batches = build("uneven rows and micro-batches").batches
    assert [(row["rows"], row["first tokens"]) for row in first.logged] == [(8, int(x[:, 0].sum())) for x, _ in batches]
    assert "shared out over 2 rank(s)" in first.table


@pytest.mark.parametrize("engine", LIKE_ONE_PROCESS["fused"])
def test_the_fused_kernel_does_the_update(ranks, engine):
    assert ranks["trains", "fused", engine][0].fused
    assert not ranks["trains", "odd weights", engine][0].fused


@pytest.mark.parametrize("name", ["8 bits", "adafactor"])
def test_a_lean_optimizers_state_is_shared_out(ranks, name):
    first, second = ranks["trains", name, "torch 1"]
    assert first.states + second.states == len(list(build(name).module.parameters()))


@pytest.mark.parametrize("engine", LIKE_ONE_PROCESS["experts"])
def test_the_table_counts_whole_experts(ranks, engine):
    table = ranks["trains", "experts", engine][0].table
    total = sum(weight.numel() for weight in build("experts").plainly(limit_train_batches=0).module.parameters())
    assert all(part in table for part in ("of 3 experts", f"{total:,}", "equal experts give"))


@pytest.mark.parametrize("engine", LIKE_ONE_PROCESS["watched and preloaded"])
def test_the_monitor_reports_and_says_what_it_cannot_see(ranks, engine):
    first, _ = ranks["trains", "watched and preloaded", engine]
    assert first.logged[-1]["efficiency/samples_per_second"] > 0
    assert ("leaves out the buffers" in first.warned) == (engine != "torch 1")


@pytest.mark.parametrize(("name", "engine"), pairs(RESUMED))
def test_checkpoints_resume_on_another_number_of_processes(ranks, folder, name, engine):
    resumed = [ranks["saves_and_resumes", name, engine][0].weights]
    for file in ("running.ckpt", "final.ckpt"):
        resumed.append(weights(build(name).plainly(ckpt_path=folder / f"{name} {engine}" / file, max_epochs=2).module))
    assert max(build(name).error_of_movement(each, plain(name, 2)) for each in resumed) < EXACT


@pytest.mark.parametrize(("name", "engine"), pairs({name: RESUMED[name] for name in ("tied", "int8 adapters")}))
def test_a_checkpoint_is_one_file_that_the_plain_module_loads_strictly(ranks, folder, name, engine):
    module = build(name).module
    module.load_state_dict(torch.load(folder / f"{name} {engine}" / "running.ckpt", weights_only=True)["state_dict"])
    assert build(name).error_of_movement(weights(module), plain(name)) < EXACT


@pytest.mark.parametrize("engine", FITTED_TWICE)
def test_it_validates_and_leaves_a_plain_module_that_fits_again(ranks, engine):
    (found, _), expected = ranks["validates_and_fits_again", "", engine], fit_twice(build("tied"), dict)
    assert not found.traces
    assert torch.equal(found.at_end, found.weights)
    assert build("tied").error_of_movement(found.weights, expected["weights"]) < EXACT
    assert (found.validated, found.tested) == pytest.approx((expected["validated"], expected["tested"]), rel=EXACT)


@pytest.mark.parametrize(("precision", "engine"), pairs(LOW_PRECISION))
def test_low_precision_stays_near_and_resumes_to_the_bit(ranks, precision, engine):
    found, _ = ranks["in_low_precision", precision, engine]
    scenario = build("alone", module=build("offloaded").module, options=CLIPPED)
    assert scenario.error_of_movement(found.weights, weights(scenario.plainly().module)) < 0.15
    assert torch.equal(found.resumed, found.unbroken)


def test_batch_scaling_works_on_whole_tensors(ranks):
    (first, second), (expected, _) = (ranks["scales_the_batch", "", engine] for engine in ("torch 1", "ddp"))
    assert error(first.weights, expected.weights) < 1e-6
    assert first.states + second.states == expected.states


@pytest.mark.parametrize(("name", "engine", "message"), REFUSED)
def test_what_an_engine_cannot_do_is_refused_on_every_rank(ranks, name, engine, message):
    assert all(message in rank.refusal for rank in ranks["is_refused", name, engine])
