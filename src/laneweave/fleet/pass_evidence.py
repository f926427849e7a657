"""What each dated pass observed at query points along the candidate lines. It is the input of change detection."""

from collections.abc import Sequence

import numpy as np

from laneweave.association.candidate_lines import (
    CROSS_SECTION_HALF_DEPTH_M,
    query_cross_section,
    transform_to_vertex_frame,
)
from laneweave.association.drive_subset import NO_CALENDAR_TIME, DriveSubset
from laneweave.association.sampling import Observations
from laneweave.association.visibility import (
    VisibilityIndex,
    can_contradict,
    compute_observation_weight,
    compute_window_margin_m,
    is_on_other_level,
    transform_to_ego,
)
from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, get_neighbor_bucket
from laneweave.model.arrays import Ints, concatenate_records

SEARCH_RADIUS_M = 1.8
MIN_VISIBLE_WEIGHT = 0.4
"""A pass takes part in the test at a query point only if its observation weights there sum to this."""
MAX_CHUNK_SIZE = 2**18
"""The number of pairs of a query point and a drive that are accumulated at a time."""

PASS_EVIDENCE = np.dtype(
    [
        *[(name, "i4") for name in ("query", "drive")],
        ("first_ns", "i8"),  # The time of the first frame that could see the query point.
        ("visible_weight", "f8"),
        ("ratio", "f8"),  # The pass's detected weight divided by its visible weight, at most 1.
        ("lateral_m", "f8"),  # The mean offset of its detections to the left.
    ]
)
"""One pass at one query point."""

_SUMS = np.dtype(
    [("visible_weight", "f8"), ("detected_weight", "f8"), ("weighted_lateral_m", "f8"), ("first_ns", "i8")]
)


def measure_passes(
    subsets: Sequence[DriveSubset],
    observations: Observations,
    queries: Records,
    category_ids: Ints,
    visibility_queries: Records | None = None,
) -> Records:
    """Return ``PASS_EVIDENCE`` for the dated and aligned passes that see each query vertex: by query, newest first.

    Whether a pass's detector reports the category is left to the caller.

    Args:
        visibility_queries: ``queries`` with the directions that decide which frames near an overpass are on their
            level. By default, ``queries`` itself.
    """
    visibility_queries = queries if visibility_queries is None else visibility_queries
    times_ns = np.concatenate([get_usable_times_ns(subset) for subset in subsets])
    neighbors = np.empty(len(observations.samples), np.int64)
    chunk_size = max(1, MAX_CHUNK_SIZE // len(subsets))
    chunks = [np.empty(0, PASS_EVIDENCE)]
    for first in range(0, len(queries), chunk_size):
        rows = slice(first, first + chunk_size)
        sums = np.zeros((len(queries[rows]), len(subsets)), _SUMS)
        _accumulate_sums(
            queries[rows],
            visibility_queries[rows],
            category_ids[rows],
            observations.visibility,
            observations.samples,
            observations.grid,
            times_ns,
            neighbors,
            sums,
        )
        chunks.append(_to_evidence(sums, first))
    return concatenate_records(chunks)


def get_usable_times_ns(subset: DriveSubset) -> Ints:
    """Return the (F,) calendar times, with ``NO_CALENDAR_TIME`` also for the frames that are not aligned."""
    times_ns = subset.calendar_times_ns
    return times_ns if subset.misfit_mask is None else np.where(subset.misfit_mask, NO_CALENDAR_TIME, times_ns)


def _to_evidence(sums: Records, first_query: int) -> Records:
    query_indices, drive_indices = np.nonzero(sums["visible_weight"] >= MIN_VISIBLE_WEIGHT)
    sums = sums[query_indices, drive_indices]
    passes = np.empty(len(sums), PASS_EVIDENCE)
    passes["query"] = first_query + query_indices
    passes["drive"] = drive_indices
    passes["first_ns"] = sums["first_ns"]
    passes["visible_weight"] = sums["visible_weight"]
    passes["ratio"] = np.minimum(1.0, sums["detected_weight"] / sums["visible_weight"])
    passes["lateral_m"] = sums["weighted_lateral_m"] / (sums["detected_weight"] + 1e-12)
    return passes.take(np.lexsort((-passes["first_ns"], passes["query"])))


@compile_kernel
def _accumulate_sums(
    queries: Records,
    visibility_queries: Records,
    category_ids: Ints,
    visibility: VisibilityIndex,
    samples: Records,
    sample_grid: SpatialHash,
    times_ns: Ints,
    neighbors: Ints,
    sums: Records,
) -> None:
    """Fill the zeroed ``sums[query, drive]``. ``neighbors`` is scratch space."""
    nearest_by_frame = np.empty(len(times_ns), np.int64)
    nearest_by_frame[:] = -1
    for i in range(len(queries)):
        query = queries[i]
        _accumulate_visibility(visibility_queries[i], visibility, times_ns, sums[i])
        neighbor_count = query_cross_section(sample_grid, query, SEARCH_RADIUS_M, neighbors)
        _accumulate_detections(
            query, category_ids[i], visibility.frames, samples, neighbors[:neighbor_count], nearest_by_frame, sums[i]
        )


@inline_kernel
def _accumulate_visibility(query: Record, visibility: VisibilityIndex, times_ns: Ints, passes: Records) -> None:
    """Sum the observation weights of the dated frames that can see ``query``."""
    grid = visibility.grid
    for neighbor_cell in range(9):
        bucket = get_neighbor_bucket(grid, query.x, query.y, neighbor_cell)
        for frame_id in grid.point_indices[grid.bucket_offsets[bucket] : grid.bucket_offsets[bucket + 1]]:
            frame = visibility.frames[frame_id]
            time_ns = times_ns[frame_id]
            ego_x_m, ego_y_m = transform_to_ego(frame, query.x, query.y)
            if time_ns == NO_CALENDAR_TIME or compute_window_margin_m(frame, ego_x_m, ego_y_m) <= 1:
                continue
            if can_contradict(frame, query, ego_x_m, ego_y_m) and not is_on_other_level(frame, query, ego_x_m, ego_y_m):
                pass_ = passes[frame.drive]
                pass_.first_ns = min(pass_.first_ns, time_ns) if pass_.visible_weight else time_ns
                pass_.visible_weight += compute_observation_weight(frame, ego_x_m, ego_y_m)


@inline_kernel
def _accumulate_detections(
    query: Record,
    category_id: int,
    frames: Records,
    samples: Records,
    neighbors: Ints,
    nearest_by_frame: Ints,
    passes: Records,
) -> None:
    """Add each frame's laterally nearest parallel sample to its pass. ``nearest_by_frame`` is -1 before and after."""
    for i in neighbors:
        sample = samples[i]
        longitudinal_m, lateral_m = transform_to_vertex_frame(query, sample.x, sample.y)
        if sample.category != category_id or abs(sample.z - query.z) > GRADE_SEPARATION_M:
            continue
        if abs(longitudinal_m) > CROSS_SECTION_HALF_DEPTH_M or abs(lateral_m) > SEARCH_RADIUS_M:
            continue
        if abs(sample.dx * query.dx + sample.dy * query.dy) > 0.7:
            nearest = nearest_by_frame[sample.frame]
            if nearest < 0 or abs(lateral_m) < abs(_compute_lateral_offset_m(query, samples[nearest])):
                nearest_by_frame[sample.frame] = i
    for i in neighbors:
        sample = samples[i]
        if nearest_by_frame[sample.frame] == i:
            nearest_by_frame[sample.frame] = -1
            pass_ = passes[frames[sample.frame].drive]
            pass_.detected_weight += sample.weight
            pass_.weighted_lateral_m += sample.weight * _compute_lateral_offset_m(query, sample)


@inline_kernel
def _compute_lateral_offset_m(query: Record, sample: Record) -> float:
    return transform_to_vertex_frame(query, sample.x, sample.y)[1]
