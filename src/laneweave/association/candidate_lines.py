"""Candidate lines: sequences of vertices about a metre apart, each with the evidence for it."""

from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import Record, Records, inline_kernel
from laneweave.geometry.spatial_hash import SpatialHash, query_box
from laneweave.model.arrays import Ints

CROSS_SECTION_HALF_DEPTH_M = 0.7
"""A vertex's cross-section is a strip across its line. At over half a step, consecutive strips leave no gaps."""

VERTEX = np.dtype(
    [
        *[(name, "f8") for name in ("x", "y", "z")],  # z is NaN if no associated detection has heights.
        *[(name, "f8") for name in ("dx", "dy")],  # Unit tangent.
        ("support", "f8"),  # Sum of the associated samples' weights.
        ("detected_weight", "f8"),  # Sum of their observation weights, which ignore the scores.
        ("visible_weight", "f8"),  # Sum of the observation weights of all frames whose window contains the vertex.
        ("effective_frame_count", "f8"),  # The number of those frames, where a standstill counts as one.
        ("margin_m", "f8"),  # The largest distance to the border of one of those windows.
        ("effective_sample_size", "f8"),  # Kish's, of the associated samples.
        ("lateral_std_m", "f8"),  # Their weighted lateral standard deviation.
        ("line", "i8"),
    ]
)

CANDIDATE_LINE = np.dtype([(name, "i8") for name in ("first", "end", "category", "closed")])
"""Its vertices are ``first:end``. A closed line does not repeat its first vertex."""


class CandidateLines(NamedTuple):
    """Arrays of dtype ``CANDIDATE_LINE`` and ``VERTEX``."""

    lines: Records
    vertices: Records

    @property
    def vertex_categories(self) -> Ints:
        """(N,) the category id of each vertex."""
        return self.lines["category"][self.vertices["line"]]


@inline_kernel
def get_max_support(vertex: Record) -> float:
    """Return the support that ``vertex`` would have if every frame that observes it detected it with confidence 1."""
    return max(max(vertex.visible_weight, vertex.detected_weight), 1e-12)


@inline_kernel
def compute_support_ratio(vertex: Record) -> float:
    """Return the weighted fraction of the frames observing ``vertex`` that detected it."""
    return vertex.support / get_max_support(vertex)


@inline_kernel
def is_closed_detection(detection: Record, samples: Records) -> bool:
    """Return whether a detection is a ring. Detectors do not close rings exactly, so its ends may be 1 m apart."""
    first = samples[detection.first]
    last = samples[detection.end - 1]
    return detection.length_m > 4 and (first.x - last.x) ** 2 + (first.y - last.y) ** 2 < 1


@inline_kernel
def transform_to_vertex_frame(vertex: Record, x_m: float, y_m: float) -> tuple[float, float]:
    """Return a position's (longitudinal, lateral) offset from ``vertex``: along its tangent, and to its left."""
    dx = x_m - vertex.x
    dy = y_m - vertex.y
    return dx * vertex.dx + dy * vertex.dy, dy * vertex.dx - dx * vertex.dy


@inline_kernel
def query_cross_section(grid: SpatialHash, vertex: Record, half_width_m: float, out_indices: Ints) -> int:
    """Call ``query_box`` for the bounding box of the vertex's cross-section. The caller must check the offsets."""
    dx = abs(vertex.dx)
    dy = abs(vertex.dy)
    half_extent_x_m = CROSS_SECTION_HALF_DEPTH_M * dx + half_width_m * dy
    half_extent_y_m = CROSS_SECTION_HALF_DEPTH_M * dy + half_width_m * dx
    return query_box(grid, vertex.x, vertex.y, half_extent_x_m, half_extent_y_m, out_indices)


@inline_kernel
def offset_vertex_index(line: Record, vertex_index: int, steps: int) -> int:
    """Return ``vertex_index + steps``, wrapped around a closed line or clamped to the ends of an open one."""
    if line.closed:
        return line.first + (vertex_index + steps - line.first) % (line.end - line.first)
    return min(max(vertex_index + steps, line.first), line.end - 1)
