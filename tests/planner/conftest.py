import pytest

from lit_efficient.planner import allowance
from lit_efficient.trials import timer
from tests.planner.planning import Clock


@pytest.fixture(autouse=True)
def _on_the_tests_clock(monkeypatch):
    for user in (timer, allowance):
        monkeypatch.setattr(user, "time", Clock)
