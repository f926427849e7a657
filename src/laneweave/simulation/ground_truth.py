"""The ground truth that the detection windows of simulated drives cover."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import shapely

from laneweave.geometry.clipping import MapClipper, clip_map, parse_region
from laneweave.geometry.footprints import compute_footprints
from laneweave.model import Map, Window, World
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

_FRAMES_PER_HULL = 40


def compute_route_region(window: Window, routes: Sequence[Floats], margin_m: float) -> shapely.Geometry:
    """Return a buffered union of convex hulls that contains ``window`` at all poses of the (F, 4, 4) ``routes``."""
    sections = [
        poses[start : start + _FRAMES_PER_HULL] for poses in routes for start in range(0, len(poses), _FRAMES_PER_HULL)
    ]
    footprints = [shapely.GeometryCollection(list(compute_footprints(window, poses))) for poses in sections]
    return shapely.union_all(shapely.buffer(shapely.convex_hull(footprints), margin_m, quad_segs=1))


class GroundTruthIndex(MapClipper):
    """A clipper for a validated ground truth map, in which each element's id is its index."""

    def __init__(self, map_: Map) -> None:
        for number, element in enumerate(map_.elements, 1):
            if not np.isfinite(element.points).all():
                raise InputError(f"element {number} of the truth contains NaN or infinity")
        map_.check_length("the truth")
        self.site = map_.site
        self.elements = [replace(element, id=index) for index, element in enumerate(map_.elements)]
        super().__init__(Map(self.elements, map_.site))
        # Parsed eagerly, so that an invalid region is rejected before any drive is simulated.
        self.map_region = parse_region(map_)

    def clip_to_windows(self, window: Window, site_from_ego: Floats) -> Map:
        """Return the ground truth inside the union of ``window`` at the (F, 4, 4) poses."""
        return clip_map(self, shapely.union_all(compute_footprints(window, site_from_ego)), wkt_decimals=6)


_INDEX_CACHE: WeakKeyDictionary[World, GroundTruthIndex] = WeakKeyDictionary()


def get_truth_index(world: World) -> GroundTruthIndex:
    """Return the index of ``world.truth``, which is cached for the lifetime of ``world``."""
    if world not in _INDEX_CACHE:
        _INDEX_CACHE[world] = GroundTruthIndex(world.truth)
    return _INDEX_CACHE[world]
