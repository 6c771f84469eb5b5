import pytest

from lit_efficient.core.attention import choice, sdpa
from tests.support.flash_doubles import HOPPER, Card


@pytest.fixture
def card(monkeypatch):
    """``card(*versions)`` makes the CPU pass for a GPU that has doubles of these versions of flash-attn."""

    def install(*versions, capability=HOPPER, exact=True):
        return Card(capability, exact).install(monkeypatch, *versions)

    return install


@pytest.fixture
def everything_is_long(monkeypatch):
    """Short rows take the ways that SDPA keeps for long ones."""
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(choice._SCORES_WORTH_A_PLAN, device, 0)
        monkeypatch.setitem(choice._SHORTEST_MEAN_SEQUENCE, device, 0)
        monkeypatch.setitem(sdpa._TILE_QUERIES, device, 5)
