from functools import partial

import pytest

import laneweave as lw


@pytest.fixture(params=["learned", "geometric"], scope="session")
def engine_name(request):
    return request.param


@pytest.fixture(scope="session")
def merge(engine_name):
    return partial(lw.merge, engine=engine_name)
