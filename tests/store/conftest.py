import pytest

import laneweave as lw


@pytest.fixture(scope="session")
def drives():
    town = lw.generate_town(5, size_m=300, overpass=True)
    return lw.simulate(town, drives=14, seed=5, detector=lw.Detector(), pose_error_m=0.6).drives
