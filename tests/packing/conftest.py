import pytest

from lit_efficient.techniques.packing import attention


@pytest.fixture(params=["one call", "row by row"])
def either_attention(request, monkeypatch):
    """Tiny heads attend in one padded call. Larger ones, on a CPU, a row at a time."""
    if request.param == "row by row":
        monkeypatch.setattr(attention, "_WORK_WORTH_A_CALL", 0)
