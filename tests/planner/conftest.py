import pytest

from tests.planner.planning import Clock


@pytest.fixture(autouse=True)
def _on_the_tests_clock(monkeypatch):
    monkeypatch.setattr("lit_efficient.planner.plan.time", Clock)
    monkeypatch.setattr("lit_efficient.planner.speed_up.time", Clock)
