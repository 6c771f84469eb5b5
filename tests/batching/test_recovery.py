"""Running out of memory costs a retry, and leaves the update as it would have been."""

import json
import subprocess
import sys
import textwrap
import weakref

import pytest
import torch
import torchmetrics as tm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from lit_efficient import MemoryLimitError, MicroBatching
from tests.support.memory import At, Tight, out_of_memory
from tests.support.models import class_loss, gpt, mlp, table_batches, text_batches, token_loss
from tests.support.training import Notes, Task, assert_same_gradients, error, fit


def squeeze(tight, most):
    return lambda: setattr(tight, "most", most)


def sizes(record):
    return [[len(micro_batch[0]) for micro_batch in micro_batches] for micro_batches in record.micro_batches]


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_later_failure_gives_the_undisturbed_update(where, size, accumulate, accelerator):
    tight, batches = Tight(class_loss, 16, where), table_batches(6, rows=16)
    module, options = mlp(tight), {"accumulate_grad_batches": accumulate, "accelerator": accelerator}
    plain = fit(module, batches, **options)
    found = fit(module, batches, MicroBatching(size=size), At({1: squeeze(tight, 3)}), **options)
    assert tight.failures
    assert_same_gradients(found, plain)
    assert found.trainer.global_step == plain.trainer.global_step


def test_logs_metrics_buffers_and_lists_count_each_sample_once():
    def step(task, batch):
        task.log("mean", batch[0].mean(), on_epoch=True)
        task.total.update(batch[1])
        task.kept += batch[1].tolist()
        task.rows += len(batch[1])
        task.counted += len(batch[1])
        return class_loss(task, batch)

    tight, batches = Tight(step, 16, "backward"), table_batches(3, rows=16)
    module = mlp(tight, total=tm.SumMetric(), kept=[], counted=0)
    module.rows = nn.Buffer(torch.zeros(()), persistent=False)
    plain = fit(module, batches)
    found = fit(module, batches, MicroBatching(size=16), At({1: squeeze(tight, 1)}))
    assert found.module.total.compute() == plain.module.total.compute()
    assert (found.module.kept, found.module.rows, found.module.counted) == (plain.module.kept, 48, 48)
    assert found.logged == [pytest.approx(row, abs=1e-6) for row in plain.logged]


def test_the_retry_draws_what_a_run_at_that_size_draws():
    tight, batches = Tight(class_loss, 8, "backward"), table_batches(2, rows=8)
    module = mlp(tight, nn.Dropout(0.5))
    by_hand = fit(module, batches, MicroBatching(size=4))
    found = fit(module, batches, MicroBatching(size=8), At({0: squeeze(tight, 4)}))
    assert tight.failures
    assert torch.equal(found.weights, by_hand.weights)


def test_a_step_that_changes_its_batch_is_retried_on_the_original():
    def step(task, batch):
        batch[0].mul_(2)
        return class_loss(task, batch)

    tight, batches = Tight(step, 10), table_batches(3)
    module = mlp(tight)
    plain = fit(module, batches)
    assert_same_gradients(fit(module, batches, MicroBatching(), At({1: squeeze(tight, 4)})), plain)


def test_only_one_row_fits_and_one_fails_midway():
    calls = Notes()

    def step(task, batch):
        calls.append(task.trainer.global_step)
        if len(batch[0]) == 1 and calls.count(1) == 7 and tight.most == 1:
            raise out_of_memory()
        task.ids += batch[2].tolist()
        return class_loss(task, batch[:2])

    batches = [(*batch, torch.arange(16)) for batch in table_batches(2, rows=16)]
    tight = Tight(step, 16)
    module = mlp(tight, ids=[])
    plain = fit(module, batches)
    tight.most, calls[:] = 1, []
    with pytest.raises(MemoryLimitError, match="two rows do not fit in memory together"):
        fit(module, batches, MicroBatching())
    calls.clear()
    found = fit(module, batches, MicroBatching(size=16))
    assert calls.count(1) > 16
    assert found.module.ids == list(range(16)) * 2
    assert_same_gradients(found, plain)


def test_micro_batches_grow_back_after_an_outlier_and_stay_small_in_a_lasting_shortage():
    tight, batches = Tight(class_loss, 16), table_batches(40, rows=16)
    record = fit(mlp(tight), batches, MicroBatching(size=16), At({2: squeeze(tight, 4), 3: squeeze(tight, 16)}))
    assert sizes(record)[2] == [4] * 4
    assert sizes(record)[8:] == [[16]] * 32

    tight = Tight(class_loss, 16)
    fit(mlp(tight), batches, MicroBatching(size=16), At({2: squeeze(tight, 4)}))
    assert tight.failures <= 6


def test_the_failed_micro_batches_activations_are_freed_before_the_retry():
    held, alive = Notes(), Notes()

    def step(task, batch):
        alive.append(sum(each() is not None for each in held))
        hidden = task.net(batch[0])
        if len(hidden) > 5 and task.trainer.global_step:
            held.append(weakref.ref(hidden))
            raise out_of_memory()
        return nn.functional.cross_entropy(hidden, batch[1])

    fit(mlp(step), table_batches(2), MicroBatching())
    assert held
    assert not any(alive)


@pytest.mark.parametrize(
    "failure",
    [
        out_of_memory(),
        MemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory: you tried to"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED."),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("HIP out of memory."),
        RuntimeError("MPS backend out of memory (MPS allocated: 5 GB)"),
        RuntimeError("std::bad_alloc"),
    ],
    ids=lambda failure: str(failure)[:30],
)
def test_every_wording(failure):
    tight = Tight(class_loss, 10, error=lambda: failure)
    record = fit(mlp(tight), table_batches(2), MicroBatching(), At({1: squeeze(tight, 5)}))
    assert sizes(record)[1] == [4, 4, 2]


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("failure", [RuntimeError("mat1 and mat2 shapes cannot be multiplied"), KeyError("memory")])
def test_other_errors_surface(failure, step):
    tight = Tight(class_loss, 10, error=lambda: failure)
    with pytest.raises(type(failure)) as raised:
        fit(mlp(tight), table_batches(2), MicroBatching(), At({step: squeeze(tight, 5)}))
    assert raised.value is failure


def test_a_cudnn_error_that_no_size_cures_is_not_put_down_to_memory():
    tight = Tight(class_loss, 0, error=lambda: RuntimeError("CUDNN_STATUS_NOT_SUPPORTED. Non-contiguous input?"))
    with pytest.raises(RuntimeError, match=r"Non-contiguous input.*also of inputs that it cannot take"):
        fit(mlp(tight), table_batches(), MicroBatching())


def test_a_row_that_never_fits_ends_with_the_need():
    tight = Tight(class_loss, 10)
    with pytest.raises(MemoryLimitError, match=r"1 row\(s\).*ran out of memory.*weights"):
        fit(mlp(tight), table_batches(2), MicroBatching(size=10), At({1: squeeze(tight, 0)}))


def test_an_inexact_loss_stays_whole_through_a_passing_shortage():
    def passing():
        tight.most = 16
        return out_of_memory()

    tight, batches = Tight(class_loss, 16, error=passing), table_batches(4, rows=16)
    module = mlp(tight, nn.BatchNorm1d(12))
    record = fit(module, batches, MicroBatching(), At({1: squeeze(tight, 8)}))
    assert tight.failures == 1
    assert sizes(record) == [[16]] * 4
    assert all(map(torch.equal, record.module.state_dict().values(), fit(module, batches).module.state_dict().values()))


@settings(max_examples=15, phases=[Phase.generate])
@given(
    failing_calls=st.sets(st.integers(0, 40), min_size=1, max_size=6),
    where=st.sampled_from(["forward", "backward"]),
    size=st.sampled_from(["auto", 2, 5]),
    accumulate=st.integers(1, 2),
)
def test_failures_at_random_points_leave_the_final_weights(failing_calls, where, size, accumulate):
    class Flaky(Tight):
        __slots__ = ()

        def check(self, size):
            # A row that fails a third time rightly ends the run.
            if len(self.seen) - 1 in failing_calls and (size > 1 or self.failures < 2):
                self.failures += size == 1
                raise out_of_memory()

    torch.manual_seed(0)
    module, batches = gpt(), text_batches(4)
    plain = fit(module, batches, MicroBatching(size=8), accumulate_grad_batches=accumulate)
    module.step = Flaky(token_loss, 1, where)
    found = fit(module, batches, MicroBatching(size=size), accumulate_grad_batches=accumulate)
    assert error(found.weights, plain.weights) < 1e-6


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mmap only on Linux")
def test_a_real_allocation_failure_is_survived(pytestconfig):
    script = """
        import json, resource, psutil, torch
        from torch import nn
        from lit_efficient import MicroBatching
        from tests.support.memory import At
        from tests.support.models import class_loss, table_batches
        from tests.support.training import Task, error, fit

        def restrict():
            room = psutil.Process().memory_info().data + 150 * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (room, resource.RLIM_INFINITY))

        torch.set_num_threads(1)
        module = Task(nn.Sequential(nn.Linear(6, 8192), nn.Tanh(), nn.Linear(8192, 4)), class_loss)
        batches = table_batches(3, rows=4096)
        plain = fit(module, batches)
        found = fit(module, batches, MicroBatching(size=4096), At({1: restrict}))
        try:
            fit(module, batches)
        except RuntimeError as failure:
            errors = [error(*pair) for pair in zip(found.gradients, plain.gradients)]
            print(json.dumps([str(failure), errors, [len(each) for each in found.micro_batches]]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    plain_failure, errors, micro_batches = json.loads(done.stdout)
    assert "can't allocate memory" in plain_failure
    assert micro_batches[0] == 1 < micro_batches[1]
    assert max(errors) < 1e-5


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("listed", [False, True])
def test_one_shortage_leaves_no_trace_in_a_step_that_keeps_state(listed, where):
    def passing():
        tight.most = 10
        return out_of_memory()

    def step(task, batch):
        task.n += 1
        task.seen.append(len(batch[0]))
        task.total.update(batch[1])
        task.log("mean", batch[0].mean(), on_epoch=True, reduce_fx="sum")
        return class_loss(task, batch)

    tight, batches = Tight(step, 10, where, error=passing), table_batches(4)
    state = {"n": 0, "seen": [], "total": tm.SumMetric()}
    module = mlp(tight, nn.BatchNorm1d(12), **state)
    callbacks, strategy = ([MicroBatching()], "auto") if listed else ([], "efficient")
    plain, found = fit(module, batches), fit(module, batches, *callbacks, At({2: squeeze(tight, 0)}), strategy=strategy)
    assert tight.failures == 1
    torch.testing.assert_close(found.module.state_dict(), plain.module.state_dict())
    assert (found.module.n, found.module.seen) == (4, plain.module.seen)
    assert found.module.total.compute() == plain.module.total.compute()
    assert found.logged == plain.logged


def test_lazy_layers_survive_a_shortage_in_the_first_step():
    tight = Tight(class_loss, 5)
    record = fit(Task(nn.LazyLinear(4), tight), table_batches(3), MicroBatching())
    assert tight.failures
    assert record.trainer.global_step == 3


def test_a_step_that_has_written_to_a_weight_is_not_started_again():
    def step(task, batch):
        with torch.no_grad():
            task.teacher.weight.lerp_(task.net[0].weight, 0.1)
        return class_loss(task, batch)

    module = mlp(Tight(step, 5), teacher=nn.Linear(6, 12).requires_grad_(False))
    with pytest.raises(MemoryLimitError, match="has written to a weight"):
        fit(module, table_batches(), MicroBatching())
