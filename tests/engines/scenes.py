"""Small scenes with known maps, and a detector whose only error is Gaussian noise."""

import numpy as np
import shapely

import laneweave as lw
from laneweave.geometry.polyline import resample_by_count

DEFAULT_WINDOW = shapely.box(-30, -15, 30, 15)


def build_line(*points, category="divider", **fields):
    return lw.Element(category, np.array(points, float), **fields)


def build_arc(x, y, radius, start_deg=0, end_deg=360):
    """Return (60, 2) points on a circle around (x, y)."""
    angles_rad = np.radians(np.linspace(start_deg, end_deg, 60))
    return np.column_stack((x + radius * np.cos(angles_rad), y + radius * np.sin(angles_rad))).round(9)


def build_crossing(x0, y0, x1, y1):
    return build_line((x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0), category="ped_crossing")


def build_poses_along_x(start, end, step=4.0):
    """Return (x, y, yaw) poses on the x axis, including ``end``."""
    return [(x, 0.0, 0.0) for x in np.arange(start, end + 1e-6, step)]


def observe_scene(truth, poses, *, window=DEFAULT_WINDOW, noise_m=0.03, seed=0, points=20):
    """Return a frame per pose, with ``truth`` clipped to ``window``, resampled to ``points`` and randomly reversed.

    ``noise_m`` is the standard deviation of both a per-point and a per-line error.
    """
    rng = np.random.default_rng(seed)
    frames = []
    for x, y, yaw in poses:
        rotation = np.array([[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]])
        detections = []
        for element in truth:
            ego_points_m = element.points.copy()
            ego_points_m[:, :2] = (ego_points_m[:, :2] - (x, y)) @ rotation
            for part in _clip_to_window(ego_points_m, element.category, window):
                points_m = resample_by_count(shapely.get_coordinates(part, include_z=part.has_z), points)
                points_m = points_m + rng.normal(0, noise_m, points_m.shape) + rng.normal(0, noise_m, points_m.shape[1])
                points_m = points_m[:: rng.choice((1, -1))]
                detections.append(lw.Element(element.category, points_m, element.score, element.attributes))
        frames.append(lw.Frame(lw.Pose.from_xy_yaw(x, y, yaw), detections))
    return frames


def _clip_to_window(points_m, category, window):
    if category == "ped_crossing":
        parts = [(shapely.Polygon(points_m) & window).boundary]
    else:
        parts = shapely.get_parts(shapely.line_merge(shapely.LineString(points_m) & window))
    return [part for part in parts if part is not None and part.length > 1]


def _compute_hausdorff_m(a, b):
    return shapely.hausdorff_distance(*(shapely.segmentize(shapely.LineString(e.points), 0.25) for e in (a, b)))


def _is_ring(element):
    return np.array_equal(element.points[0], element.points[-1])


def assert_map_matches(map_, truth, *, max_hausdorff_m=1.0, max_mean_error_m=0.15):
    """Assert a one-to-one match between the elements of ``map_`` and the list ``truth``."""
    assert sorted(element.category for element in map_.elements) == sorted(element.category for element in truth)
    matched_ids = set()
    for expected in truth:
        candidates = [element for element in map_.elements if element.category == expected.category]
        actual = min(candidates, key=lambda element: _compute_hausdorff_m(element, expected))
        matched_ids.add(actual.id)
        assert _compute_hausdorff_m(actual, expected) < max_hausdorff_m
        points = shapely.points(resample_by_count(actual.points, 100))
        assert shapely.distance(points, shapely.LineString(expected.points)).mean() < max_mean_error_m
        assert _is_ring(actual) == _is_ring(expected)
    assert len(matched_ids) == len(truth)


STREET = [
    build_line((0, 1.75), (120, 1.75)),
    build_line((0, -1.75), (50, -1.75)),
    build_line((70, -1.75), (120, -1.75)),
    build_line((0, 6), (120, 6), category="boundary"),
    build_line((0, -6), (120, -6), category="boundary"),
    build_crossing(58, -5.5, 62, 1),
]
