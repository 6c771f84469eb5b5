import pytest

from lit_efficient.techniques.optim.recipes import RECIPES


@pytest.fixture(params=RECIPES)
def name(request):
    return request.param
