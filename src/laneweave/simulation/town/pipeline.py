"""The stages of town generation, in order."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import shapely

from laneweave.geometry.complex_plane import to_xy
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Lane, Map, MapElement, World
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError
from laneweave.simulation.town.boundaries import (
    SIMPLIFY_TOLERANCE_M,
    Bridge,
    densify_line,
    extract_boundaries_m,
    prepare_ground_kerbs,
)
from laneweave.simulation.town.crossings import add_junction_crossings, add_mid_block_crossing, extract_crossing_rings_m
from laneweave.simulation.town.frontage import OccupancyIndex, add_frontage
from laneweave.simulation.town.junctions import build_junctions
from laneweave.simulation.town.lanes import LaneNode, build_lane_graph, remove_blocked_turns
from laneweave.simulation.town.markings import (
    add_splitter_islands,
    add_street_markings,
    add_through_markings,
    clip_markings,
    merge_markings,
)
from laneweave.simulation.town.network import Street, generate_streets
from laneweave.simulation.town.roads import Marking, TownState, build_road_sides
from laneweave.simulation.town.style import sample_style

MIN_SIZE_M = 100.0
MAX_SIZE_M = 5000.0


def generate_town(
    seed: int, *, size_m: float = 400.0, overpass: bool | None = None, left_hand_traffic: bool | None = None
) -> World:
    """Generate a town centered on the origin. The same arguments give the same town.

    Args:
        seed: A non-negative integer, which determines both the style and the layout.
        size_m: The approximate side of the square that the streets fill, from 100 to 5000.
        overpass: Whether one street bridges another. By default the probability is 0.1.
        left_hand_traffic: By default the probability is 0.4. The two choices are mirror images.

    Returns:
        The site ``town-<seed>``. Points are 3D if it has an overpass and 2D otherwise. Boundaries and crossings are
        rings, and the road lies to the right of a boundary.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed (--seed) must be a non-negative integer, got {seed!r}")
    if not isinstance(size_m, Real) or not MIN_SIZE_M <= size_m <= MAX_SIZE_M:
        raise InputError(f"size_m must be from {MIN_SIZE_M:.0f} to {MAX_SIZE_M:.0f} m, got {size_m!r}")
    rng = np.random.default_rng(int(seed))
    default_overpass, default_left_hand = rng.random(2) < (0.1, 0.4)
    town = TownState(sample_style(rng), rng)
    streets = generate_streets(town.style, rng, float(size_m), default_overpass if overpass is None else overpass)
    lanes, bridge = _build_roads(streets, town)
    boundaries_m = extract_boundaries_m(town, bridge)
    kerbs = prepare_ground_kerbs(boundaries_m)
    markings = clip_markings(merge_markings(town.markings), kerbs)
    transform = _SiteTransform(bridge, default_left_hand if left_hand_traffic is None else left_hand_traffic)
    elements = _build_elements(markings, boundaries_m, extract_crossing_rings_m(town), transform)
    return World(Map(elements, f"town-{seed}"), _build_lanes(remove_blocked_turns(lanes, kerbs), transform))


def _build_roads(streets: list[Street], town: TownState) -> tuple[list[LaneNode], Bridge | None]:
    """Add all surfaces, islands, crossings and markings to ``town``. Return the lanes, and the bridge if any."""
    roads = [build_road_sides(street, town) for street in streets]
    sides = [side for road in roads for side in (road, road.opposite)]
    junctions = build_junctions(sides, town)
    for junction in junctions:
        add_junction_crossings(junction, town)
        add_splitter_islands(junction, town)
        add_through_markings(junction, town)
    for road in roads:
        add_mid_block_crossing(road, town)
    occupancy = OccupancyIndex(town.surfaces + [road.build_surface() for road in roads])
    for side in sides:
        add_frontage(side, occupancy, town)
    for road in roads:
        add_street_markings(road, town)
    town.surfaces += [road.build_surface() for road in roads if not road.is_bridge]
    upper = next((road for road in roads if road.is_bridge), None)
    lower = next((road for road in roads if road.in_overpass and not road.is_bridge), None)
    return build_lane_graph(sides, junctions, town.bypasses), Bridge(upper, lower) if upper and lower else None


@dataclass(frozen=True)
class _SiteTransform:
    """Converts points to the site frame: adds heights if there is a bridge, and mirrors y for left-hand traffic."""

    bridge: Bridge | None
    is_mirrored: bool

    def __call__(self, points_m: Floats, on_bridge: bool = False) -> Floats:
        if self.bridge and points_m.shape[1] == 2:
            points_m = self.bridge.add_heights(densify_line(points_m)) if on_bridge else pad_to_3d(points_m)
        return points_m * (1.0, -1.0, 1.0)[: points_m.shape[1]] if self.is_mirrored else points_m


def _build_elements(
    markings: list[Marking], boundaries_m: list[Floats], crossings_m: list[Floats], transform: _SiteTransform
) -> list[MapElement]:
    elements: list[MapElement] = []
    for marking in markings:
        line = shapely.linestrings(to_xy(marking.curve))
        points_m = shapely.get_coordinates(shapely.simplify(line, SIMPLIFY_TOLERANCE_M, preserve_topology=False))
        points_m = transform(points_m, marking.on_bridge)
        attributes = {"mark": marking.mark, "color": marking.color}
        elements.append(MapElement(DIVIDER, points_m, attributes=attributes, id=len(elements)))
    direction = -1 if transform.is_mirrored else 1  # The road stays on the right of a mirrored boundary.
    for ring_m in boundaries_m:
        elements.append(MapElement(BOUNDARY, transform(ring_m)[::direction], id=len(elements)))
    for ring_m in crossings_m:
        elements.append(MapElement(CROSSING, transform(ring_m), id=len(elements)))
    return elements


def _build_lanes(nodes: list[LaneNode], transform: _SiteTransform) -> tuple[Lane, ...]:
    indices = {node: index for index, node in enumerate(nodes)}
    return tuple(
        Lane(
            transform(to_xy(node.curve), node.on_bridge),
            tuple(indices[other] for other in node.successors),
            tuple(indices[other] for other in node.neighbors),
            node.in_junction,
        )
        for node in nodes
    )
