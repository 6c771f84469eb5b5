import gc
import logging
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from lightning.pytorch.core.hooks import DataHooks
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lit_efficient.core import devices

STARTUP = Path(__file__).parent / "support" / "startup"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class FailureLog:
    """pytest explains failures only at its end, which a run that meets a time limit never reaches."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.failed:
            with open(self.path, "a") as file:
                print(f"== {report.nodeid}\n{report.longreprtext}\n", file=file)


def pytest_addoption(parser):
    parser.addoption("--failures", metavar="FILE", help="append each failure to this file as it happens")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # for the workers and their processes, whose idle threads would spin
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        # Page faults are slow in a virtual machine.
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864"
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process compiles the package again
    # Python's own threshold has it collect all through the imports, in this process and in those that tests start.
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ["LIT_EFFICIENT_CACHE"] = ""
    if config.getoption("--failures") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailureLog(config.getoption("--failures")))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _few_objects_to_collect():
    """Recovery and the meters collect garbage, which is slow while every imported library takes part."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _with_details(caplog):
    caplog.set_level(logging.DEBUG, "lit_efficient")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning leaves its seed and ranks there, and a later test's processes would take them for their own."""
    with mock.patch.dict(os.environ):
        yield
    torch.backends.cuda.enable_cudnn_sdp(True)  # benchmarks switch it off for their process


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerator(request):
    """Runs a test on the CPU and, where there is one, on a GPU with all 32 bits."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture
def like_an_accelerator(monkeypatch):
    """Has a CPU take an accelerator's paths."""
    monkeypatch.setattr(devices, "_CPU", devices._ACCELERATOR)
    monkeypatch.setattr(
        DataHooks, "transfer_batch_to_device", lambda self, batch, *_: tree_map_only(Tensor, Tensor.clone, batch)
    )
