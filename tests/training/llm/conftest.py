import pytest
from engines.llm.conftest import backbone_factory as backbone_factory

import laneweave as lw


@pytest.fixture(scope="session")
def simulation():
    return lw.simulate(lw.generate_town(3, size_m=350.0), drives=2, seed=3, duration_s=8, detector=lw.Detector())
