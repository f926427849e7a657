"""Conversion of scored lines to map elements: final geometry, supporting frames and drives, and attributes."""

from typing import NamedTuple

import numpy as np

from laneweave.association.sampling import Observations
from laneweave.engines.annotation import LineSupport, annotate_element, group_rows
from laneweave.engines.base import MergeResult
from laneweave.engines.segments import VertexPaths
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.geometry.quadrilateral import fit_quadrilateral
from laneweave.geometry.rings import untangle_ring
from laneweave.geometry.simplify import simplify_douglas_peucker, smooth_savitzky_golay
from laneweave.model import MapElement
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID, is_directed_category
from laneweave.model.drop_reasons import DropReason

SIMPLIFICATION_TOLERANCE_M = 0.03


class ScoredLines(NamedTuple):
    """An engine's lines. Each array has one entry per path."""

    paths: VertexPaths
    scores: Floats
    keep_mask: Bools
    """Whether the line goes into the map."""
    uncertainties_m: Floats


def build_merge_result(observations: Observations, vertices: Records, lines: ScoredLines) -> MergeResult:
    """Convert the lines in ``keep_mask`` to map elements, and report the detections that support none of them."""
    paths = lines.paths
    frames = observations.visibility.frames
    polylines_m = build_polylines(observations, vertices, paths)
    line_ids, detection_ids = _find_supporting_detections(
        observations.samples, paths.map_vertices_to_paths(len(vertices))
    )
    frame_ids = observations.detections["frame"][detection_ids]
    frame_counts = count_distinct_per_line(line_ids, frame_ids, paths.path_count)
    drive_counts = count_distinct_per_line(line_ids, frames["drive"][frame_ids], paths.path_count)
    needs_vote = observations.attributes or any(map(is_directed_category, observations.categories))
    supports = _build_line_supports(observations, vertices, paths) if needs_vote else None
    elements: list[MapElement] = []
    order = np.argsort(-lines.scores, kind="stable")
    for i in order[lines.keep_mask[order]].tolist():
        if frame_counts[i]:
            element = MapElement(
                observations.categories[paths.categories[i]],
                polylines_m[i],
                round(float(lines.scores[i]), 4),
                id=len(elements),
                frames=frame_counts[i],
                drives=drive_counts[i],
                uncertainty_m=round(float(lines.uncertainties_m[i]), 3),
            )
            elements.append(annotate_element(element, supports[i], observations.attributes) if supports else element)
    dropped_frame_ids = np.delete(observations.detections["frame"], detection_ids[lines.keep_mask[line_ids]])
    dropped_positions_m = frames["site_from_ego"][dropped_frame_ids, :2, 3] + observations.origin_m
    return MergeResult(elements, {DropReason.UNCONFIRMED_LINES: dropped_positions_m})


def _build_line_supports(observations: Observations, vertices: Records, paths: VertexPaths) -> list[LineSupport]:
    """Return the support of each path, whose stations are its vertices."""
    stations_m = np.column_stack((vertices["x"], vertices["y"]))[paths.vertex_indices] + observations.origin_m
    station_by_vertex = np.zeros(len(vertices), np.int64)
    station_by_vertex[paths.vertex_indices] = np.arange(len(stations_m))
    vertex_ids, detection_ids, weights, travel_directions = (
        observations.samples[name].copy() for name in ("vertex", "detection", "weight", "travel_direction")
    )
    rows_by_path = group_rows(paths.map_vertices_to_paths(len(vertices))[vertex_ids], paths.path_count)
    return [
        LineSupport(
            stations_m[first:end],
            station_by_vertex[vertex_ids[rows]] - first,
            detection_ids[rows],
            weights[rows],
            travel_directions[rows],
        )
        for first, end, rows in zip(paths.offsets, paths.offsets[1:], rows_by_path, strict=False)
    ]


def build_polylines(observations: Observations, vertices: Records, paths: VertexPaths) -> list[Floats]:
    """Return each path's smoothed, simplified points in the site frame, with z if any drive has heights."""
    points_m = np.zeros((len(paths.vertex_indices) + paths.path_count, 3))
    point_counts = np.empty(paths.path_count, np.int64)
    _write_polylines(vertices, paths, points_m, point_counts)
    points_m[:, :2] += observations.origin_m
    dimensions = 2 if np.isnan(observations.visibility.frames["z"]).all() else 3
    starts = paths.offsets[:-1] + np.arange(paths.path_count)
    ranges = zip(starts.tolist(), (starts + point_counts).tolist(), strict=True)
    return [points_m[start:end, :dimensions] for start, end in ranges]


@compile_kernel
def _write_polylines(vertices: Records, paths: VertexPaths, points_m: Floats, point_counts: Ints) -> None:
    """Write path ``i`` from row ``offsets[i] + i``, which leaves one extra row to repeat a ring's first point."""
    for i in range(len(point_counts)):
        first = paths.offsets[i]
        count = paths.offsets[i + 1] - first
        polyline_m = points_m[first + i : first + i + count + 1]
        # Heights that no drive supplied are filled forwards, and leading ones take the first known height.
        z = 0.0
        for k in range(count - 1, -1, -1):
            vertex = vertices[paths.vertex_indices[first + k]]
            z = z if np.isnan(vertex.z) else vertex.z
        for k in range(count):
            vertex = vertices[paths.vertex_indices[first + k]]
            z = z if np.isnan(vertex.z) else vertex.z
            polyline_m[k, 0] = vertex.x
            polyline_m[k, 1] = vertex.y
            polyline_m[k, 2] = z
        if paths.categories[i] == CROSSING_ID:
            count = fit_quadrilateral(polyline_m[:count])
        else:
            smooth_savitzky_golay(polyline_m[:count], paths.is_closed[i])
        for axis in range(3):
            polyline_m[count, axis] = polyline_m[0, axis]
        point_counts[i] = simplify_douglas_peucker(polyline_m[: count + paths.is_closed[i]], SIMPLIFICATION_TOLERANCE_M)
        if paths.categories[i] == CROSSING_ID:
            untangle_ring(polyline_m[: point_counts[i]])


def _find_supporting_detections(samples: Records, line_by_vertex: Ints) -> tuple[Ints, Ints]:
    """Return the line id and detection id of each run of samples that is assigned to one line."""
    line_ids = np.empty(len(samples), np.int64)
    detection_ids = np.empty(len(samples), np.int64)
    count = _write_sample_runs(samples, line_by_vertex, line_ids, detection_ids)
    return line_ids[:count], detection_ids[:count]


@compile_kernel
def _write_sample_runs(samples: Records, line_by_vertex: Ints, line_ids: Ints, detection_ids: Ints) -> int:
    count = 0
    for sample in samples:
        line = line_by_vertex[sample.vertex]
        if line >= 0 and (count == 0 or line != line_ids[count - 1] or sample.detection != detection_ids[count - 1]):
            line_ids[count] = line
            detection_ids[count] = sample.detection
            count += 1
    return count


def count_distinct_per_line(line_ids: Ints, values: Ints, line_count: int) -> list[int]:
    """Count for each line the distinct non-negative ``values``, such as frame ids, that are paired with its id."""
    keys = np.sort(np.concatenate(([-1], values * line_count + line_ids)))
    distinct_keys = keys[1:][keys[1:] > keys[:-1]]
    return np.bincount(distinct_keys % max(line_count, 1), minlength=line_count).tolist()
