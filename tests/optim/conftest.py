import pytest

from lit_efficient.optim.recipes import RECIPES


@pytest.fixture(params=RECIPES)
def name(request):
    return request.param
