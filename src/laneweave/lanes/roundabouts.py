"""The circulating lane of a roundabout, from its central island."""

from collections.abc import Sequence

import numpy as np
import shapely

from laneweave.geometry.complex_plane import to_xy
from laneweave.geometry.polyline import find_true_runs
from laneweave.lanes.centerlines import (
    LEFT,
    MIN_LANE_VERTICES,
    RIGHT,
    Centerline,
    Vertices,
    build_centerline,
    build_vertex_tree,
    concatenate_centerlines,
    get_points_m,
    reverse_centerline,
    stack_xyz,
)
from laneweave.lanes.curves import MIN_RADIUS_M
from laneweave.lanes.links import Link
from laneweave.lanes.road_surface import RoadSurface

MIN_ISLAND_RADIUS_M = 2.5
MAX_ISLAND_RADIUS_M = 45.0
MIN_ROUNDNESS = 0.9
"""Of the island's outline: 4 pi times its area over its squared perimeter, which is 0.79 for a square."""
MAX_OPEN_FRACTION = 0.25
"""The fraction of the island's perimeter that may be missing from the map."""
MIN_RING_WIDTH_M = 3.0
MAX_RING_WIDTH_M = 14.0
MAX_HALF_WIDTH_M = 2.6
MIN_ENCLOSED_FRACTION = 0.2
SEAM_VERTICES = 2
"""A ring is an open centerline that lacks this many vertices, for the link that closes it."""
RING_CLEARANCE_M = 7.0
"""Other lanes end this far from the ring, so that their connectors can turn into it."""
MAX_BYPASS_LENGTH_M = 25.0
RING_CONFIDENCE = 0.9


def find_rings(surface: RoadSurface, driven_vertices: Vertices, traffic_side: float) -> list[Centerline]:
    """Return a directed lane around each round island that has road all around it."""
    rings = []
    for outline in surface.boundaries.resampled.centerlines:
        ring = _build_ring(outline, surface)
        if ring is None:
            continue
        pairs = build_vertex_tree(ring).sparse_distance_matrix(
            build_vertex_tree(driven_vertices), 2 * MAX_HALF_WIDTH_M, output_type="ndarray"
        )
        cosines = (driven_vertices["direction"][pairs["j"]] / ring["direction"][pairs["i"]]).real
        rings.append(ring if (cosines.sum() if len(cosines) else traffic_side) >= 0 else reverse_centerline(ring))
    return rings


def _build_ring(outline: Centerline, surface: RoadSurface) -> Centerline | None:
    """Return the anticlockwise lane around a boundary, or ``None`` if that is no central island."""
    positions_m = outline["position_m"]
    if not 2 * np.pi * MIN_ISLAND_RADIUS_M < len(outline) < 2 * np.pi * MAX_ISLAND_RADIUS_M:
        return None
    island = shapely.Polygon(to_xy(positions_m))
    is_closed = abs(positions_m[0] - positions_m[-1]) < MAX_OPEN_FRACTION * island.length
    if not is_closed or 4 * np.pi * island.area < MIN_ROUNDNESS * island.length**2:
        return None
    outer_side = RIGHT if island.exterior.is_ccw else LEFT
    hits = surface.lines.find_lateral_lines(outline, outer_side, 1.0, MAX_RING_WIDTH_M)
    widths_m = hits.distances_m[np.isfinite(hits.distances_m)]
    inner_hits = surface.lines.find_lateral_lines(outline, 1 - outer_side, 1.0, island.length / 8)
    is_enclosed = len(widths_m) >= MIN_ENCLOSED_FRACTION * len(outline)
    if not is_enclosed or widths_m.min() < MIN_RING_WIDTH_M or np.isfinite(inner_hits.distances_m).any():
        return None
    half_width_m = max(
        min(np.percentile(widths_m, 20) / 2, MAX_HALF_WIDTH_M), MIN_RADIUS_M - island.length / (2 * np.pi)
    )
    centres_m = shapely.get_coordinates(shapely.orient_polygons(island.convex_hull.buffer(half_width_m)).exterior)
    ring = build_centerline(stack_xyz(centres_m @ [1, 1j], np.zeros(len(centres_m))), smoothing_m=0.5)
    ring["z_m"] = outline["z_m"][np.abs(ring["position_m"][:, None] - positions_m).argmin(axis=1)]
    ring["confidence"] = RING_CONFIDENCE
    # The seam lies where the outer kerb is nearest, which is between two arms.
    seam = np.abs(ring["position_m"] - positions_m[hits.distances_m.argmin()]).argmin()
    return np.roll(ring[:-1], -seam)[SEAM_VERTICES:]


def remove_ring_shortcuts(links: Sequence[Link], rings: Sequence[Centerline]) -> list[Link]:
    """Return the links that keep away from all rings, or that turn from one arm of a ring straight into the next."""
    ring_vertices = concatenate_centerlines(rings)
    tree = build_vertex_tree(ring_vertices)
    lawful_links = []
    for link in links:
        distances_m, rows = tree.query(get_points_m(link.curve), distance_upper_bound=RING_CLEARANCE_M)
        if np.isfinite(distances_m.min()):
            nearest = link.curve[distances_m.argmin()]
            follows_ring = (nearest["direction"] / ring_vertices["direction"][rows[distances_m.argmin()]]).real > 0.5
            length_m = np.abs(np.diff(link.curve["position_m"])).sum()
            if not follows_ring or length_m > MAX_BYPASS_LENGTH_M or distances_m.min() < 1:
                continue
        lawful_links.append(link)
    return lawful_links


def clear_rings(candidates: Sequence[Centerline], rings: Sequence[Centerline]) -> list[Centerline]:
    """Return the parts of ``candidates`` that keep ``RING_CLEARANCE_M`` from all rings."""
    tree = build_vertex_tree(concatenate_centerlines(rings))
    parts = []
    for candidate in candidates:
        is_clear = np.isinf(tree.query(get_points_m(candidate), distance_upper_bound=RING_CLEARANCE_M)[0])
        parts += [candidate[run] for run in find_true_runs(is_clear, MIN_LANE_VERTICES)]
    return parts
