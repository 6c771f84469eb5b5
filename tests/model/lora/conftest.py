from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True, scope="session")
def _with_packages():
    for package in ("peft", "bitsandbytes", "transformers"):
        if find_spec(package) is None:
            pytest.skip(f"needs {package}")
