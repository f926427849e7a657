from dataclasses import replace

import numpy as np
import pytest
from exports.scenes import build_junction
from lanes.roads import build_intersection

import laneweave as lw
from laneweave.georeferencing.maps import transform_map
from laneweave.model.lane import ELEMENT_ID_FIELDS


@pytest.fixture(scope="session")
def special_name():
    """A name with markup, quotes and non-Latin characters."""
    return "<b>\"q\" 'q' &amp; ]]> --> 路 شارع"


@pytest.fixture(scope="session")
def town(junction, special_name):
    """An intersection with lanes and one custom category, 3 km from Pittsburgh's origin."""
    attributes = {special_name: special_name, "n": 2}
    custom = lw.MapElement(
        special_name, [[-13, -7], [-13, 0]], 0.5, attributes, frames=12, drives=3, uncertainty_m=0.07
    )
    elements = [*build_intersection(mark="dashed", color="white"), custom]
    elements = [replace(element, id=index) for index, element in enumerate(elements)]
    no_signals = dict.fromkeys(ELEMENT_ID_FIELDS, ())
    lanes = [replace(lane, id=index, **no_signals) for index, lane in enumerate(junction.lanes)]
    map_ = transform_map(lw.Map(elements, lanes=lanes), lambda points_m: points_m + np.array([2500.0, 1500.0]))
    return replace(map_, site=special_name, reference=lw.Map([], "PIT").reference)


@pytest.fixture(scope="session")
def junction():
    return build_junction()


@pytest.fixture(scope="session")
def simulated_map():
    simulation = lw.simulate(lw.generate_town(3, size_m=200), drives=8, seed=3, detector=lw.Detector())
    return replace(lw.add_lanes(lw.merge(simulation.drives), simulation.drives), site="PIT")
