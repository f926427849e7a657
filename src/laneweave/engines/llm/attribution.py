"""Attributing detections to generated lines, which yields their heights, attributes, and frame and drive counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from laneweave.engines.annotation import LineSupport, annotate_element, group_rows
from laneweave.engines.llm.detections import SiteDetections
from laneweave.engines.llm.levels import SAMPLE_SPACING_M, add_heights, is_grade_separated, sample_lines
from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.postprocessing import count_distinct_per_line
from laneweave.geometry.polyline import pad_to_3d
from laneweave.geometry.rings import untangle_ring
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import MapElement
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import CROSSING_ID

SUPPORT_RADIUS_M = 1.5
LINE_SAMPLE_SPACING_M = 0.5


class Attribution(NamedTuple):
    """The result of ``attribute_detections``."""

    elements: list[MapElement]
    """The generated lines that at least one frame supports, in the site frame and by descending score."""
    unused_detection_ids: Ints
    """The indices of the detections that support no line."""
    unsupported_starts_m: Floats
    """(N, 2): the first point of each generated line that no frame supports, in the local frame."""


def attribute_detections(detections: SiteDetections, polylines: Sequence[Polyline]) -> Attribution:
    """Assign detection samples to the nearest of ``polylines`` of their category, which are in the local frame."""
    all_detection_ids = np.arange(len(detections.lines))
    if not polylines:
        return Attribution([], all_detection_ids, np.empty((0, 2)))
    polylines = sorted(polylines, key=lambda polyline: -polyline.score)
    with np.errstate(invalid="ignore"):
        shapes = np.array([shapely.LineString(polyline.points_m) for polyline in polylines])
    stations_m, station_line_ids = sample_lines(shapes, LINE_SAMPLE_SPACING_M)
    station_categories = np.array([polyline.category_id for polyline in polylines])[station_line_ids]
    samples_m, detection_ids, station_ids = _match_samples(detections, stations_m, station_categories)
    line_ids = station_line_ids[station_ids]
    frame_ids = detections.frame_ids[detection_ids]
    frame_counts = count_distinct_per_line(line_ids, frame_ids, len(polylines))
    drive_counts = count_distinct_per_line(line_ids, detections.frames["drive"][frame_ids], len(polylines))
    supports = [
        LineSupport(
            stations_m[stations, :2] + detections.origin_m,
            station_ids[rows] - stations[0],
            detections.source_ids[detection_ids[rows]],
            detections.scores[detection_ids[rows]] ** 2,
            np.ones(len(rows), np.int64),
        )
        for stations, rows in zip(
            group_rows(station_line_ids, len(polylines)), group_rows(line_ids, len(polylines)), strict=True
        )
    ]

    dimension_count = 3 if np.isfinite(samples_m[:, 2]).any() else 2
    polylines = add_heights(polylines, samples_m, detections.category_ids[detection_ids])

    elements: list[MapElement] = []
    unsupported_starts_m = []
    for line_id, polyline in enumerate(polylines):
        if not frame_counts[line_id]:
            unsupported_starts_m.append(polyline.points_m[0, :2])
            continue
        points_m = (polyline.points_m + np.append(detections.origin_m, 0.0))[:, :dimension_count]
        if polyline.category_id == CROSSING_ID:
            ring_m = pad_to_3d(points_m)
            untangle_ring(ring_m)
            points_m = ring_m[:, : points_m.shape[1]]
        element = MapElement(
            detections.categories[polyline.category_id],
            points_m,
            round(polyline.score, 4),
            id=len(elements),
            frames=frame_counts[line_id],
            drives=drive_counts[line_id],
        )
        elements.append(annotate_element(element, supports[line_id], detections.attributes))
    return Attribution(elements, np.delete(all_detection_ids, detection_ids), np.reshape(unsupported_starts_m, (-1, 2)))


def _match_samples(detections: SiteDetections, stations_m: Floats, category_ids: Ints) -> tuple[Floats, Ints, Ints]:
    """Return the (S, 3) detection samples within ``SUPPORT_RADIUS_M`` of a station, their detections and stations."""
    samples_m, detection_ids = sample_lines(detections.lines, SAMPLE_SPACING_M)
    tree = CategoryKDTree(stations_m[:, :2], category_ids)
    sample_ids, station_ids, distances_m = tree.query_radius(
        samples_m[:, :2], detections.category_ids[detection_ids], SUPPORT_RADIUS_M
    )
    pairs = np.flatnonzero(~is_grade_separated(samples_m[sample_ids], stations_m[station_ids]))
    pairs = pairs[np.lexsort((station_ids[pairs], distances_m[pairs]))]
    matched_ids, nearest = np.unique(sample_ids[pairs], return_index=True)
    return samples_m[matched_ids], detection_ids[matched_ids], station_ids[pairs[nearest]]
