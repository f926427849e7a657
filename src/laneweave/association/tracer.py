"""Tracing of candidate lines through the detections.

A line grows from a seed sample in steps of one metre. It carries an association set with at most one detection from
each frame, and mean shift centres each new vertex on that set. Every member advances along its own polyline, which
preserves U-turns and both sides of a narrow island. Two lines that one frame detected side by side never collapse.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneweave.association.candidate_lines import (
    CANDIDATE_LINE,
    CROSS_SECTION_HALF_DEPTH_M,
    VERTEX,
    CandidateLines,
    compute_support_ratio,
    query_cross_section,
    transform_to_vertex_frame,
)
from laneweave.association.sampling import STEP_M, UNASSIGNED, Observations
from laneweave.association.visibility import VisibilityIndex, measure_visibility
from laneweave.geometry.jit import Record, Records, as_int64, compile_kernel, inline_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash
from laneweave.model.arrays import Bools, Ints
from laneweave.model.categories import BOUNDARY_ID


class TracerParameters(NamedTuple):
    """Lateral tolerances for one category."""

    bandwidth_m: float
    """Of the mean shift kernel."""
    gate_m: float
    """The maximum lateral distance at which a detection is associated."""
    multi_drive_gate_m: float
    """The same if the members are from several drives, which disagree more than the frames of one."""


DIVIDER_PARAMETERS = TracerParameters(bandwidth_m=0.7, gate_m=1.2, multi_drive_gate_m=1.6)
"""Also for categories other than the known ones."""
BOUNDARY_PARAMETERS = TracerParameters(bandwidth_m=1.4, gate_m=2.0, multi_drive_gate_m=2.0)
MIN_SEED_SUPPORT_RATIO = 0.08
MIN_SUPPORT_RATIO = 0.06
"""Low, so that tracing continues through weak evidence and the engine decides where the line ends."""
MIN_TANGENT_COSINE = 0.7
MIN_OVERPASS_TANGENT_COSINE = 0.93
DIRECTION_BANDWIDTH_RAD = 0.33
INITIAL_INLIER_WEIGHT = 0.3
CONFLICT_GATE_M = 0.2
"""A detection that ran beside a member from its own frame is a different line, unless it comes this close."""
OPPOSING_COST_M = 1.0
"""Of two directed detections in one frame, one that opposes the seed counts as this much farther away."""

MEMBER = np.dtype(
    [
        ("sample", "i8"),  # The detection's sample at the current vertex.
        ("direction", "i8"),  # 1 or -1: the step in sample index as the line advances.
        ("frame", "i8"),
        ("inlier_weight", "f8"),  # Exponential moving average of its kernel weight.
        ("lateral_m", "f8"),  # Its offset to the left of the current vertex.
    ]
)
"""A detection in the association set."""


class _TracerState(NamedTuple):
    samples: Records
    detections: Records
    grid: SpatialHash
    visibility: VisibilityIndex
    members: Records
    slot_by_frame: Ints
    """The index in ``members`` of each frame's member, or -1."""
    conflict_ids: Ints
    """Per detection: ``direction * trace_id`` of the last trace in which it lost to a member from its own frame."""
    is_rejected_seed: Bools
    unassigned_categories: NDArray[np.int16]
    """Per sample: its category, or -1 once it is assigned. Unlike ``samples``, this fits in the CPU cache."""
    scratch: Ints
    vertices: Records


def trace_lines(observations: Observations) -> CandidateLines:
    """Trace all categories except crossings, and set the ``vertex`` field of the samples that are assigned."""
    samples = observations.samples
    frame_count = len(observations.visibility.frames)
    seeds = np.flatnonzero(samples["is_seed"])
    seeds = seeds[np.argsort(-samples["weight"][seeds], kind="stable")]
    capacity = 2 * len(samples) + 2  # The pages of an empty array take no memory until they are written.
    state = _TracerState(
        samples=samples,
        detections=observations.detections,
        grid=observations.grid,
        visibility=observations.visibility,
        members=np.empty(frame_count, MEMBER),
        slot_by_frame=np.full(frame_count, -1),
        conflict_ids=np.zeros(len(observations.detections), np.int64),
        is_rejected_seed=np.zeros(len(samples), np.bool_),
        unassigned_categories=samples["category"].astype(np.int16),
        scratch=np.empty(capacity, np.int64),
        vertices=np.empty(capacity, VERTEX),
    )
    lines = np.empty(len(seeds), CANDIDATE_LINE)
    order = np.empty(capacity, np.int64)
    line_count, vertex_count = _trace_from_seeds(state, seeds, DIVIDER_PARAMETERS, BOUNDARY_PARAMETERS, lines, order)
    return CandidateLines(lines[:line_count], state.vertices.take(order[:vertex_count]))


@compile_kernel
def _trace_from_seeds(
    state: _TracerState,
    seeds: Ints,
    divider_parameters: TracerParameters,
    boundary_parameters: TracerParameters,
    lines: Records,
    order: Ints,
) -> tuple[int, int]:
    """Trace forwards, then backwards from each unassigned seed, and return the numbers of lines and vertices.

    ``order`` receives the permutation of ``state.vertices`` that lists each line from one end to the other.
    """
    line_count = as_int64(0)
    first = as_int64(0)
    for seed in seeds:
        sample = state.samples[seed]
        if sample.vertex != UNASSIGNED or state.is_rejected_seed[seed]:
            continue
        parameters = boundary_parameters if sample.category == BOUNDARY_ID else divider_parameters
        middle, is_closed = _extend_line(state, parameters, sample, first, first, 2 * line_count + 1)
        if middle == first:
            continue
        end = middle if is_closed else _extend_line(state, parameters, sample, first, middle, 2 * line_count + 2)[0]
        for i in range(first, end):
            order[i] = end - 1 - (i - first) if i - first < end - middle else i - (end - middle)
            vertex = state.vertices[i]
            vertex.line = line_count
            if i >= middle:
                vertex.dx = -vertex.dx
                vertex.dy = -vertex.dy
        line = lines[line_count]
        line.first = first
        line.end = end
        line.category = sample.category
        line.closed = is_closed
        line_count += 1
        first = end
    inverse_order = state.scratch
    for i in range(first):
        inverse_order[order[i]] = i
    for sample in state.samples:
        if sample.vertex != UNASSIGNED:
            sample.vertex = inverse_order[sample.vertex]
    return line_count, first


@inline_kernel
def _extend_line(
    state: _TracerState, parameters: TracerParameters, seed: Record, first: int, end: int, trace_id: int
) -> tuple[int, bool]:
    """Append to the vertices ``first:end``: forwards from ``seed`` if there are none, else backwards from the first.

    Return the new ``end``, and whether the line closed into a ring.
    """
    vertices = state.vertices
    start = vertices[first]
    is_backward = end > first
    if is_backward:
        x = start.x - STEP_M * start.dx
        y = start.y - STEP_M * start.dy
        z = start.z
        dx = -start.dx
        dy = -start.dy
    else:
        x = seed.x
        y = seed.y
        z = float(seed.z)
        dx = float(seed.dx)
        dy = float(seed.dy)
    travel_direction = -seed.travel_direction if is_backward else seed.travel_direction
    member_count = as_int64(0)
    is_closed = False
    stalled_steps = 0
    while end < len(vertices) and stalled_steps < 3:
        vertex = vertices[end]
        vertex.x = x
        vertex.y = y
        vertex.z = z
        vertex.dx = dx
        vertex.dy = dy
        gate_m = parameters.multi_drive_gate_m if _has_multiple_drives(state, member_count) else parameters.gate_m
        member_count = _advance_members(state, gate_m, vertex, member_count, end)
        member_count = _associate_detections(
            state, gate_m, vertex, member_count, seed.category, travel_direction, trace_id
        )
        if member_count == 0:
            break
        _center_vertex(state, parameters, vertex, member_count)
        min_support_ratio = MIN_SEED_SUPPORT_RATIO if end == first else MIN_SUPPORT_RATIO
        measure_visibility(state.visibility, vertex, seed.category, vertex.support / min_support_ratio)
        if compute_support_ratio(vertex) <= min_support_ratio:
            break
        stalled_steps = 0 if _assign_samples(state, member_count, end) else stalled_steps + 1
        end += 1
        dx, dy = _estimate_direction(state, parameters, vertex, member_count)
        x = vertex.x + STEP_M * dx
        y = vertex.y + STEP_M * dy
        z = vertex.z
        if not is_backward and end - first > 5 and _is_loop_closure(start, x, y, z, dx, dy):
            is_closed = True
            break
    for slot in range(member_count):
        state.slot_by_frame[state.members[slot].frame] = -1
    if end == first:
        _reject_seeds(state, member_count)
    return end, is_closed


@inline_kernel
def _has_multiple_drives(state: _TracerState, member_count: int) -> bool:
    frames = state.visibility.frames
    slot = 1
    while slot < member_count and frames[state.members[slot].frame].drive == frames[state.members[0].frame].drive:
        slot += 1
    return slot < member_count


@inline_kernel
def _reject_seeds(state: _TracerState, member_count: int) -> None:
    """Exclude the seeds near each member of a weak set. Retrying from each would be quadratic in the drive count."""
    for member in state.members[:member_count]:
        detection = state.detections[state.samples[member.sample].detection]
        for i in range(max(detection.first, member.sample - 2), min(detection.end, member.sample + 3)):
            state.is_rejected_seed[i] = True


@inline_kernel
def _is_loop_closure(start: Record, x: float, y: float, z: float, dx: float, dy: float) -> bool:
    longitudinal_m, lateral_m = transform_to_vertex_frame(start, x, y)
    is_compatible = dx * start.dx + dy * start.dy > 0.3 and not abs(z - start.z) > GRADE_SEPARATION_M
    return is_compatible and -0.6 * STEP_M < longitudinal_m < STEP_M and abs(lateral_m) < 0.8


@inline_kernel
def _compute_lateral_offset_m(vertex: Record, sample: Record, direction: int) -> float:
    """Return the distance at which the sample's tangent line passes to the left of ``vertex``."""
    return direction * ((sample.y - vertex.y) * sample.dx - (sample.x - vertex.x) * sample.dy)


@inline_kernel
def _advance_members(state: _TracerState, gate_m: float, vertex: Record, member_count: int, vertex_index: int) -> int:
    """Move each member to its sample nearest ``vertex``, remove those that end or diverge, and return the new count."""
    samples = state.samples
    new_count = 0
    for slot in range(member_count):
        member = state.members[slot]
        detection = state.detections[samples[member.sample].detection]
        direction = member.direction
        last = detection.end - 1 if direction > 0 else detection.first
        nearest = member.sample
        min_distance_m2 = math.inf
        for k in range(min(3, abs(last - member.sample)) + 1):
            sample = samples[member.sample + k * direction]
            if k and sample.vertex != UNASSIGNED:
                break
            distance_m2 = (sample.x - vertex.x) ** 2 + (sample.y - vertex.y) ** 2
            if distance_m2 < min_distance_m2:
                nearest = member.sample + k * direction
                min_distance_m2 = distance_m2
        sample = samples[nearest]
        overshoot_m = direction * ((vertex.x - sample.x) * sample.dx + (vertex.y - sample.y) * sample.dy)
        lateral_m = _compute_lateral_offset_m(vertex, sample, direction)
        has_turned = direction * (sample.dx * vertex.dx + sample.dy * vertex.dy) < 0.0
        state.slot_by_frame[member.frame] = -1
        has_ended = overshoot_m > (0.5 if nearest == last else 0.9) * STEP_M
        if has_ended or has_turned or abs(lateral_m) > gate_m or abs(sample.z - vertex.z) > GRADE_SEPARATION_M:
            continue
        for skipped in range(member.sample + direction, nearest, direction):
            samples[skipped].vertex = vertex_index - 1
            state.unassigned_categories[skipped] = -1
        advanced = state.members[new_count]
        advanced.sample = nearest
        advanced.direction = direction
        advanced.frame = member.frame
        advanced.lateral_m = lateral_m
        advanced.inlier_weight = member.inlier_weight
        state.slot_by_frame[member.frame] = new_count
        new_count += 1
    return new_count


@inline_kernel
def _associate_detections(
    state: _TracerState,
    gate_m: float,
    vertex: Record,
    member_count: int,
    category: int,
    travel_direction: int,
    trace_id: int,
) -> int:
    """From each frame without a member, add the nearest unassigned parallel detection. Return the new count."""
    old_count = member_count
    for k in range(query_cross_section(state.grid, vertex, gate_m, state.scratch)):
        i = state.scratch[k]
        if state.unassigned_categories[i] != category:
            continue
        sample = state.samples[i]
        longitudinal_m, lateral_m = transform_to_vertex_frame(vertex, sample.x, sample.y)
        if (
            abs(longitudinal_m) > CROSS_SECTION_HALF_DEPTH_M
            or abs(lateral_m) > gate_m
            or abs(sample.z - vertex.z) > GRADE_SEPARATION_M
        ):
            continue
        cosine = sample.dx * vertex.dx + sample.dy * vertex.dy
        if abs(cosine) < MIN_TANGENT_COSINE:
            continue
        if abs(cosine) < MIN_OVERPASS_TANGENT_COSINE and state.visibility.frames[sample.frame].is_near_overpass:
            continue
        direction = 1 if cosine > 0 else -1
        offset_m = _compute_lateral_offset_m(vertex, sample, direction)
        slot = state.slot_by_frame[sample.frame]
        if state.conflict_ids[sample.detection] == direction * trace_id and abs(offset_m) > CONFLICT_GATE_M:
            continue
        if slot < 0:
            slot = member_count
            member_count += 1
        else:
            # The frame has a member. A nearer sample replaces it only if it was added in this step.
            member = state.members[slot]
            current = state.samples[member.sample]
            is_opposing = sample.travel_direction * direction * travel_direction < 0
            is_current_opposing = current.travel_direction * member.direction * travel_direction < 0
            cost_m = abs(offset_m) + OPPOSING_COST_M * is_opposing
            if current.detection == sample.detection and member.direction == direction:
                if slot < old_count:
                    continue
                if abs(longitudinal_m) >= abs(transform_to_vertex_frame(vertex, current.x, current.y)[0]):
                    continue
            elif slot < old_count or cost_m >= abs(member.lateral_m) + OPPOSING_COST_M * is_current_opposing:
                state.conflict_ids[sample.detection] = direction * trace_id
                continue
            else:
                state.conflict_ids[current.detection] = member.direction * trace_id
        member = state.members[slot]
        member.sample = i
        member.direction = direction
        member.frame = sample.frame
        member.lateral_m = offset_m
        member.inlier_weight = INITIAL_INLIER_WEIGHT
        state.slot_by_frame[sample.frame] = slot
    return member_count


@inline_kernel
def _compute_kernel_weight(distance: float) -> float:
    """Rational quadratic kernel of a distance in bandwidths: cheaper than a Gaussian, and with heavier tails."""
    return 1 / (1 + 0.25 * distance * distance) ** 2


@inline_kernel
def _center_vertex(state: _TracerState, parameters: TracerParameters, vertex: Record, member_count: int) -> None:
    """Move ``vertex`` laterally by two mean shift iterations, and set its height and support statistics."""
    shift_m = 0.0
    for _ in range(2):
        weight_sum = 1e-30
        lateral_sum_m = 0.0
        for member in state.members[:member_count]:
            member_weight = state.samples[member.sample].weight * member.inlier_weight
            member_weight *= _compute_kernel_weight((member.lateral_m - shift_m) / parameters.bandwidth_m)
            weight_sum += member_weight
            lateral_sum_m += member_weight * member.lateral_m
        shift_m = lateral_sum_m / weight_sum
    vertex.x -= shift_m * vertex.dy
    vertex.y += shift_m * vertex.dx
    support = 1e-30
    squared_weight_sum = 1e-60
    detected_weight = squared_lateral_sum_m2 = height_sum_m = height_weight = 0.0
    for member in state.members[:member_count]:
        sample = state.samples[member.sample]
        member.lateral_m -= shift_m
        kernel_weight = _compute_kernel_weight(member.lateral_m / parameters.bandwidth_m)
        member.inlier_weight += 0.2 * (kernel_weight - member.inlier_weight)
        weight = float(sample.weight)
        support += weight
        detected_weight += sample.observation_weight
        squared_weight_sum += weight * weight
        squared_lateral_sum_m2 += weight * member.lateral_m * member.lateral_m
        if not math.isnan(sample.z):
            height_sum_m += weight * sample.z
            height_weight += weight
    vertex.support = support
    vertex.detected_weight = detected_weight
    vertex.effective_sample_size = support * support / squared_weight_sum
    vertex.lateral_std_m = math.sqrt(squared_lateral_sum_m2 / support)
    vertex.z = height_sum_m / height_weight  # NaN if no member has a height.


@inline_kernel
def _assign_samples(state: _TracerState, member_count: int, vertex_index: int) -> bool:
    """Assign the members' unassigned samples to a vertex, and return whether there were any."""
    has_new_sample = False
    for member in state.members[:member_count]:
        sample = state.samples[member.sample]
        if sample.vertex == UNASSIGNED:
            sample.vertex = vertex_index
            state.unassigned_categories[member.sample] = -1
            has_new_sample = True
    return has_new_sample


@inline_kernel
def _estimate_direction(
    state: _TracerState, parameters: TracerParameters, vertex: Record, member_count: int
) -> tuple[float, float]:
    """Set the vertex's tangent and return the unit direction of the next step, by mean shift over the members."""
    dx = vertex.dx
    dy = vertex.dy
    for _ in range(2):
        step_x = tangent_x = 1e-20 * dx
        step_y = tangent_y = 1e-20 * dy
        for member in state.members[:member_count]:
            sample = state.samples[member.sample]
            direction = member.direction
            detection = state.detections[sample.detection]
            next_sample = state.samples[min(max(member.sample + direction, detection.first), detection.end - 1)]
            member_dx = 0.5 * direction * (sample.dx + next_sample.dx)
            member_dy = 0.5 * direction * (sample.dy + next_sample.dy)
            weight = sample.weight * member.inlier_weight
            weight *= _compute_kernel_weight(member.lateral_m / parameters.bandwidth_m)
            weight *= _compute_kernel_weight((member_dx * dy - member_dy * dx) / DIRECTION_BANDWIDTH_RAD)
            step_x += weight * member_dx
            step_y += weight * member_dy
            tangent_x += weight * direction * sample.dx
            tangent_y += weight * direction * sample.dy
        norm = math.sqrt(step_x * step_x + step_y * step_y)
        dx = step_x / norm
        dy = step_y / norm
    norm = math.sqrt(tangent_x * tangent_x + tangent_y * tangent_y)
    vertex.dx = tangent_x / norm
    vertex.dy = tangent_y / norm
    return dx, dy
