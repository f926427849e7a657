"""Valid polygons for crossings, since GIS tools refuse to intersect or buffer a ring that crosses itself."""

import numpy as np
import shapely

from laneweave.model.arrays import Floats

MIN_RETAINED_FRACTION = 0.9


def build_valid_polygon(ring_m: Floats) -> shapely.Geometry:
    """Return a valid polygon for a ring of (N, 2) or (N, 3) points, or a line string if it encloses no area.

    A ring that crosses itself loses its small loops. If the loops are large, as when two corners of a quadrilateral
    are swapped, its vertices are ordered by their angle around the centre instead.
    """
    polygon = shapely.polygons(ring_m)
    if polygon.is_valid:
        return polygon
    parts = _split_valid_parts(polygon)
    if not parts or parts[0].area < MIN_RETAINED_FRACTION * sum(part.area for part in parts):
        offsets_m = ring_m[:, :2] - ring_m[:-1, :2].mean(axis=0)
        order = np.lexsort((np.hypot(*offsets_m.T), np.arctan2(offsets_m[:, 1], offsets_m[:, 0])))
        parts = _split_valid_parts(shapely.polygons(ring_m[order]))
    return shapely.Polygon(parts[0].exterior) if parts else shapely.linestrings(ring_m)


def _split_valid_parts(polygon: shapely.Polygon) -> list[shapely.Polygon]:
    """Return the polygons that ``polygon`` encloses, the largest first."""
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    return sorted((part for part in parts if part.area > 0), key=lambda part: -part.area)
