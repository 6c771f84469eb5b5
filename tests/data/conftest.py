import os
from unittest import mock

import pytest

from lit_efficient.measure import limits


@pytest.fixture(autouse=True)
def _four_cpus(request, monkeypatch):
    """So that the number of workers does not depend on the machine."""
    if "real_cpus" not in request.node.name:
        monkeypatch.setattr(limits, "usable_cpus", lambda: 4)
    with mock.patch.dict(os.environ):  # seeding leaves PL_GLOBAL_SEED behind
        yield
