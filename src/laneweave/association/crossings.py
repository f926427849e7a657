"""Fusion of crossings: greedy clustering of the detected outlines by overlap, then one averaged ring per cluster."""

import math

import numpy as np

from laneweave.association.candidate_lines import CANDIDATE_LINE, VERTEX, CandidateLines, offset_vertex_index
from laneweave.association.sampling import STEP_M, UNASSIGNED, Observations
from laneweave.association.visibility import VisibilityIndex, measure_visibility
from laneweave.geometry.jit import Record, Records, as_int64, compile_kernel, inline_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash, query_box
from laneweave.model.arrays import Ints
from laneweave.model.categories import CROSSING_ID

MIN_OVERLAP = 0.45
GATE_M = 4.0
"""The maximum distance along a vertex's normal at which an outline contributes to it."""
BANDWIDTH_M = 1.0
SEARCH_RADIUS_M = 25.0
INTERIOR_POINT_COUNT = 16

OUTLINE = np.dtype(
    [
        *[(name, "i8") for name in ("first", "end")],  # The range of its samples. The last repeats the first.
        ("is_clustered", "i8"),
        *[(name, "f8") for name in ("x", "y", "z")],  # The mean of its samples.
        ("radius_m", "f8"),
        ("area_m2", "f8"),  # Positive if it runs anticlockwise.
        ("weight", "f8"),
        ("quality", "f8"),  # High for a large outline with high weight that lies inside its window.
        ("interior_points_m", "f8", (INTERIOR_POINT_COUNT, 2)),  # For estimating overlap.
    ]
)
"""One detection of a crossing."""

INTERSECTION = np.dtype([("offset_m", "f8"), ("weight", "f8")])
"""The point at which an outline crosses a vertex's normal, as an offset to the left of the vertex."""


def fuse_crossings(observations: Observations, first_vertex: int, first_line: int) -> CandidateLines:
    """Return an anticlockwise ring for each crossing, and set the ``vertex`` field of the samples that are assigned.

    Indices start at ``first_vertex`` and ``first_line``, so that the result can be appended to other candidate lines.
    """
    detections = observations.detections.take(np.flatnonzero(observations.detections["category"] == CROSSING_ID))
    outlines = np.zeros(len(detections), OUTLINE)
    _measure_outlines(detections, observations.samples, outlines)
    grid = build_spatial_hash(outlines["x"], outlines["y"], SEARCH_RADIUS_M)
    vertex_capacity = (outlines["end"] - outlines["first"]).sum()
    rings = CandidateLines(np.empty(len(outlines), CANDIDATE_LINE), np.empty(vertex_capacity, VERTEX))
    order = np.argsort(-outlines["quality"], kind="stable")
    line_count, vertex_count = _fuse_outlines(
        outlines, order, grid, observations.samples, observations.visibility, rings, first_vertex
    )
    lines = rings.lines[:line_count]
    vertices = rings.vertices[:vertex_count]
    lines["first"] += first_vertex
    lines["end"] += first_vertex
    vertices["line"] += first_line
    return CandidateLines(lines, vertices)


@compile_kernel
def _measure_outlines(detections: Records, samples: Records, outlines: Records) -> None:
    for index in range(len(outlines)):
        outline = outlines[index]
        detection = detections[index]
        outline.first = detection.first
        outline.end = detection.end
        sample_count = outline.end - outline.first - 1
        unclipped_fraction = 0.0
        for i in range(outline.first, outline.end - 1):
            a = samples[i]
            outline.x += a.x / sample_count
            outline.y += a.y / sample_count
            outline.z += a.z / sample_count
            outline.weight += a.weight / sample_count
            unclipped_fraction += (a.margin_m > 0.7) / sample_count
        for i in range(outline.first, outline.end - 1):
            a = samples[i]
            b = samples[i + 1]
            outline.area_m2 += 0.5 * ((a.x - outline.x) * (b.y - a.y) - (a.y - outline.y) * (b.x - a.x))
            outline.radius_m = max(outline.radius_m, math.sqrt((a.x - outline.x) ** 2 + (a.y - outline.y) ** 2))
        outline.quality = outline.weight * (0.01 + unclipped_fraction**4) * math.sqrt(abs(outline.area_m2))
        # Area over perimeter is about half the width of an elongated shape.
        inset_m = 0.9 * outline.area_m2 / detection.length_m
        for k in range(INTERIOR_POINT_COUNT):
            a = samples[outline.first + k * sample_count // INTERIOR_POINT_COUNT]
            outline.interior_points_m[k, 0] = a.x - inset_m * a.dy
            outline.interior_points_m[k, 1] = a.y + inset_m * a.dx


@inline_kernel
def _estimate_overlap(query: Record, outline: Record, samples: Records) -> float:
    """Return the fraction of the interior points of ``query`` that lie in ``outline``, by the even-odd rule."""
    inside_count = 0
    for k in range(INTERIOR_POINT_COUNT):
        x = query.interior_points_m[k, 0]
        y = query.interior_points_m[k, 1]
        is_inside = False
        for i in range(outline.first, outline.end - 1):
            a = samples[i]
            b = samples[i + 1]
            if (a.y > y) != (b.y > y) and x < a.x + (y - a.y) * (b.x - a.x) / (b.y - a.y):
                is_inside = not is_inside
        inside_count += is_inside
    return inside_count / INTERIOR_POINT_COUNT


@inline_kernel
def _is_same_crossing(seed: Record, other: Record, samples: Records) -> bool:
    distance_m = math.sqrt((seed.x - other.x) ** 2 + (seed.y - other.y) ** 2)
    if distance_m > max(seed.radius_m, other.radius_m) or abs(seed.z - other.z) > GRADE_SEPARATION_M:
        return False
    if distance_m < 0.5:
        return True
    return (
        _estimate_overlap(other, seed, samples) > MIN_OVERLAP or _estimate_overlap(seed, other, samples) > MIN_OVERLAP
    )


@compile_kernel
def _fuse_outlines(
    outlines: Records,
    order: Ints,
    grid: SpatialHash,
    samples: Records,
    visibility: VisibilityIndex,
    rings: CandidateLines,
    first_vertex: int,
) -> tuple[int, int]:
    """Cluster around each unclustered outline in ``order``, and fit a copy of that outline to its cluster.

    Return the numbers of lines and vertices written to ``rings``.
    """
    members = np.empty(len(outlines), np.int64)
    intersections = np.empty(len(outlines), INTERSECTION)
    vertices = rings.vertices
    line_count = as_int64(0)
    first = as_int64(0)
    for index in order:
        seed = outlines[index]
        if seed.is_clustered or abs(seed.area_m2) < 0.2:
            continue
        member_count = as_int64(0)
        for k in range(query_box(grid, seed.x, seed.y, SEARCH_RADIUS_M, SEARCH_RADIUS_M, members)):
            other = outlines[members[k]]
            if not other.is_clustered and _is_same_crossing(seed, other, samples):
                other.is_clustered = True
                members[member_count] = members[k]
                member_count += 1
        line = rings.lines[line_count]
        line.first = first
        line.end = first + seed.end - seed.first - 1
        line.category = CROSSING_ID
        line.closed = True
        for k in range(line.end - first):
            sample = samples[seed.first + k if seed.area_m2 > 0 else seed.end - 1 - k]
            vertex = vertices[first + k]
            vertex.x = sample.x
            vertex.y = sample.y
            vertex.z = sample.z
            vertex.line = line_count
        for iteration in range(2):
            _update_tangents(line, vertices)
            for i in range(first, line.end):
                assigned_index = first_vertex + i if iteration else UNASSIGNED
                _fit_vertex(vertices[i], assigned_index, outlines, members[:member_count], samples, intersections)
            _equalize_spacing(line, vertices)
        _update_tangents(line, vertices)
        for vertex in vertices[first : line.end]:
            measure_visibility(visibility, vertex, line.category, math.inf)
        line_count += 1
        first = line.end
    return line_count, first


@inline_kernel
def _update_tangents(line: Record, vertices: Records) -> None:
    for i in range(line.first, line.end):
        before = vertices[offset_vertex_index(line, i, -1)]
        after = vertices[offset_vertex_index(line, i, 1)]
        dx = after.x - before.x + 1e-9
        dy = after.y - before.y
        norm = math.sqrt(dx * dx + dy * dy)
        vertices[i].dx = dx / norm
        vertices[i].dy = dy / norm


@inline_kernel
def _equalize_spacing(line: Record, vertices: Records) -> None:
    """Apply one step of tangential Laplacian smoothing. Vertices that move inwards accumulate at the corners."""
    for i in range(line.first, line.end):
        vertex = vertices[i]
        before = vertices[offset_vertex_index(line, i, -1)]
        after = vertices[offset_vertex_index(line, i, 1)]
        shift_m = ((before.x + after.x) / 2 - vertex.x) * vertex.dx + ((before.y + after.y) / 2 - vertex.y) * vertex.dy
        vertex.x += 0.5 * shift_m * vertex.dx
        vertex.y += 0.5 * shift_m * vertex.dy


@inline_kernel
def _fit_vertex(
    vertex: Record, assigned_index: int, outlines: Records, members: Ints, samples: Records, intersections: Records
) -> None:
    """Move ``vertex`` along its normal to a robust mean of the members' intersections with that normal.

    Also set its height and support statistics, and write ``assigned_index`` to the sample at each intersection.
    """
    count = 0
    support = 1e-30
    squared_weight_sum = 1e-60
    detected_weight = height_sum_m = height_weight = 0.0
    for member in members:
        outline = outlines[member]
        orientation = 1.0 if outline.area_m2 > 0 else -1.0
        nearest = -1
        nearest_offset_m = GATE_M
        for i in range(outline.first, outline.end - 1):
            a = samples[i]
            b = samples[i + 1]
            a_longitudinal_m = orientation * ((a.x - vertex.x) * vertex.dx + (a.y - vertex.y) * vertex.dy)
            b_longitudinal_m = orientation * ((b.x - vertex.x) * vertex.dx + (b.y - vertex.y) * vertex.dy)
            if a_longitudinal_m <= 1e-6 and b_longitudinal_m > 1e-6:
                t = a_longitudinal_m / (a_longitudinal_m - b_longitudinal_m)
                x = a.x + t * (b.x - a.x)
                y = a.y + t * (b.y - a.y)
                offset_m = (y - vertex.y) * vertex.dx - (x - vertex.x) * vertex.dy
                if abs(offset_m) < abs(nearest_offset_m):
                    nearest = i
                    nearest_offset_m = offset_m
        if nearest >= 0:
            sample = samples[nearest]
            sample.vertex = assigned_index
            weight = float(sample.weight)
            support += weight
            detected_weight += sample.observation_weight
            squared_weight_sum += weight * weight
            if not math.isnan(sample.z):
                height_sum_m += weight * sample.z
                height_weight += weight
            # An edge along the window's border comes from clipping, and is not an edge of the crossing.
            unclipped = min(1.0, max(0.0, sample.margin_m / STEP_M - 0.3))
            # Rounded corners and occlusion only shrink an outline, so outer intersections get more weight.
            intersections[count].offset_m = nearest_offset_m
            intersections[count].weight = (
                weight * math.exp(-0.3 * nearest_offset_m) * (unclipped + 0.01 * math.exp(-nearest_offset_m))
            )
            count += 1
    # Iteratively reweighted least squares with Cauchy weights, starting from the plain weighted mean.
    shift_m = squared_residual_sum_m2 = 0.0
    weight_sum = 1.0
    for iteration in range(3):
        weight_sum = 1e-30
        offset_sum_m = squared_residual_sum_m2 = 0.0
        for k in range(count):
            residual_m = intersections[k].offset_m - shift_m
            robust_weight = intersections[k].weight / (1 + (residual_m / BANDWIDTH_M) ** 2) ** min(iteration, 1)
            weight_sum += robust_weight
            offset_sum_m += robust_weight * intersections[k].offset_m
            squared_residual_sum_m2 += robust_weight * residual_m * residual_m
        shift_m = offset_sum_m / weight_sum
    vertex.x -= shift_m * vertex.dy
    vertex.y += shift_m * vertex.dx
    vertex.support = support
    vertex.detected_weight = detected_weight
    vertex.effective_sample_size = support * support / squared_weight_sum
    vertex.lateral_std_m = math.sqrt(squared_residual_sum_m2 / weight_sum)
    vertex.z = height_sum_m / height_weight  # NaN if no member has a height.
