import pytest

from lit_efficient.planner import time_budget
from lit_efficient.core import timer
from tests.planner.planning import Clock


@pytest.fixture(autouse=True)
def _on_the_tests_clock(monkeypatch):
    for user in (timer, time_budget):
        monkeypatch.setattr(user, "time", Clock)
