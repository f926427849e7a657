"""Road boundaries, as the rings of the union of all road surfaces, and the elevation of an overpass."""

import numpy as np
import shapely

from laneweave.geometry.complex_plane import to_complex, to_xy
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model.arrays import Floats
from laneweave.simulation.town.curves import compute_smoothstep
from laneweave.simulation.town.roads import RoadSide, Span, TownState

SIMPLIFY_TOLERANCE_M = 0.02
_MIN_ISLAND_AREA_M2 = 1.5
_BRIDGE_HEIGHT_M = 6.0
_BRIDGE_STEP_M = 3.0


class Bridge:
    """A street that rises over another. Its deck is a separate surface, and its ramps are part of the ground's."""

    def __init__(self, road: RoadSide, underpass: RoadSide) -> None:
        self._road = road
        clearance_region = underpass.build_surface().buffer(road.section.width_m / 2 + 3.0)
        deck_stations_m = road.axis.stations_m[shapely.contains_xy(clearance_region, *to_xy(road.axis.curve).T)]
        self._deck_span: Span = (float(deck_stations_m[0]), float(deck_stations_m[-1]))
        start_m, end_m = road.surface_span
        deck_start_m, deck_end_m = self._deck_span
        self.ramps = [road.build_surface((start_m, deck_start_m)), road.build_surface((deck_end_m, end_m))]
        self._ramp_region = shapely.union_all(self.ramps).buffer(0.3)
        self._deck_joints = shapely.multilinestrings(
            [to_xy([road.get_kerb_points(joint_m), road.get_left_kerb_points(joint_m)]) for joint_m in self._deck_span]
        )

    def add_heights(self, points_m: Floats) -> Floats:
        """Return (N, 2) points on the bridge as (N, 3)."""
        stations_m = self._road.axis.project_points(to_complex(points_m))
        start_m = self._road.frontage_start_m + 1
        end_m = self._road.length_m - self._road.opposite.frontage_start_m - 1
        deck_start_m, deck_end_m = self._deck_span
        ascent = compute_smoothstep(stations_m, start_m, deck_start_m + 8 - start_m)
        descent = compute_smoothstep(-stations_m, -end_m, end_m + 8 - deck_end_m)
        return np.column_stack((points_m, _BRIDGE_HEIGHT_M * np.minimum(ascent, descent)))

    def stitch_boundaries(self, ground_rings_m: list[Floats], deck_islands: list[shapely.Geometry]) -> list[Floats]:
        """Return 3D rings in which the ground's boundaries continue over the deck."""
        deck_rings_m = _extract_rings_m([self._road.build_surface(self._deck_span)], deck_islands)
        segments_m = [self._extract_segments_m(ring_m, on_deck=False) for ring_m in ground_rings_m]
        segments_m += [self._extract_segments_m(ring_m, on_deck=True) for ring_m in deck_rings_m]
        lines = shapely.line_merge(shapely.multilinestrings(np.concatenate(segments_m)), directed=True)
        return [shapely.get_coordinates(line, include_z=True) for line in shapely.get_parts(lines)]

    def _extract_segments_m(self, ring_m: Floats, *, on_deck: bool) -> Floats:
        """Return the (S, 2, 3) segments of a 2D ring, except those on the joints between the deck and the ramps."""
        if on_deck or self._ramp_region.intersects(shapely.linestrings(ring_m)):
            ring_m = densify_line(ring_m)
        points_m = pad_to_3d(ring_m)
        is_elevated = on_deck | shapely.contains_xy(self._ramp_region, *ring_m.T)
        points_m[is_elevated] = self.add_heights(ring_m[is_elevated])
        segments_m = np.stack((points_m[:-1], points_m[1:]), axis=1).round(3)
        return segments_m[~shapely.dwithin(self._deck_joints, shapely.points(segments_m.mean(axis=1)), 0.005)]


def densify_line(points_m: Floats) -> Floats:
    """Subdivide the long segments of a 2D line, so that it can follow a ramp."""
    return shapely.get_coordinates(shapely.segmentize(shapely.linestrings(points_m), _BRIDGE_STEP_M))


def extract_boundaries_m(town: TownState, bridge: Bridge | None) -> list[Floats]:
    """Return closed boundaries with the road on their right. They are 3D if there is a bridge."""
    if bridge is None:
        return _extract_rings_m(town.surfaces, town.islands)
    ramps = shapely.difference(bridge.ramps, shapely.union_all(town.bridge_islands))
    return bridge.stitch_boundaries(_extract_rings_m([*town.surfaces, *ramps], town.islands), town.bridge_islands)


def prepare_ground_kerbs(boundaries_m: list[Floats]) -> shapely.Geometry:
    """Return the parts of the boundaries that are not overhead, as a prepared 2D geometry for intersection tests."""
    lines = []
    for ring_m in boundaries_m:
        overhead_indices = np.flatnonzero(ring_m[:, 2:] > _BRIDGE_HEIGHT_M / 2)
        runs_m = np.split(ring_m[:, :2], np.union1d(overhead_indices, overhead_indices + 1))
        lines += [shapely.linestrings(run_m) for run_m in runs_m if len(run_m) > 1]
    kerbs = shapely.multilinestrings(lines)
    shapely.prepare(kerbs)
    return kerbs


def _extract_rings_m(surfaces: list[shapely.Geometry], islands: list[shapely.Geometry]) -> list[Floats]:
    """Return the rings of the union of ``surfaces`` minus ``islands``, simplified with Douglas-Peucker."""
    road = shapely.union_all(surfaces).difference(shapely.union_all(islands))
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(road, exterior_cw=True)))
    areas_m2 = shapely.area(shapely.polygons(rings))
    # Surfaces that nearly touch leave sliver polygons, which a real map would not contain.
    rings = rings[(areas_m2 > _MIN_ISLAND_AREA_M2) & (areas_m2 > 0.08 * shapely.length(rings))]
    lines = [shapely.linestrings(shapely.get_coordinates(ring)) for ring in rings]
    simplified = shapely.simplify(lines, SIMPLIFY_TOLERANCE_M, preserve_topology=False)
    return [shapely.get_coordinates(line) for line in simplified]
