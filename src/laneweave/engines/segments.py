"""Splitting of candidate lines into segments, and joining of segments into lines."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.association.candidate_lines import CandidateLines, offset_vertex_index
from laneweave.geometry.chains import match_pairs_greedily, trace_chains
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets


class VertexPaths(NamedTuple):
    """Polylines as sequences of vertex indices: segments, or the lines that are joined from them.

    Path ``i`` is ``vertex_indices[offsets[i]:offsets[i + 1]]``. Its head has the endpoint id ``2i``, and its tail
    ``2i + 1``.
    """

    vertex_indices: Ints
    offsets: Ints
    categories: Ints
    is_closed: Bools

    @property
    def path_count(self) -> int:
        return len(self.is_closed)

    @property
    def vertex_counts(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def average_per_path(self, values: np.ndarray) -> Floats:
        """Average (N, K) per-vertex values over each path."""
        sums = np.add.reduceat(values.take(self.vertex_indices, axis=0), self.offsets[:-1])
        return sums / self.vertex_counts[:, None]

    def map_vertices_to_paths(self, vertex_count: int) -> Ints:
        """Return the path index of each vertex, or -1. A trailing -1 lets callers index with ``UNASSIGNED``."""
        path_indices = np.full(vertex_count + 1, -1)
        path_indices[self.vertex_indices] = np.repeat(np.arange(self.path_count), self.vertex_counts)
        return path_indices


def split_into_segments(candidates: CandidateLines, keep_mask: Bools, split_mask: Bools) -> VertexPaths:
    """Return the runs of two or more vertices in ``keep_mask``, split after each vertex in ``split_mask``."""
    capacity = len(candidates.vertices) + 1
    buffer = VertexPaths(
        vertex_indices=np.empty(capacity, np.int64),
        offsets=np.zeros(capacity, np.int64),
        categories=np.empty(capacity, np.int64),
        is_closed=np.empty(capacity, bool),
    )
    count = _write_segments(candidates.lines, keep_mask, split_mask, buffer)
    return VertexPaths(
        vertex_indices=buffer.vertex_indices[: buffer.offsets[count]],
        offsets=buffer.offsets[: count + 1],
        categories=buffer.categories[:count],
        is_closed=buffer.is_closed[:count],
    )


@compile_kernel
def _write_segments(lines: Records, keep_mask: Bools, split_mask: Bools, segments: VertexPaths) -> int:
    segment_count = 0
    end = 0
    for line in lines:
        # A ring that is split starts after its first split, so that no segment breaks at the ring's seam.
        start = line.first
        is_closed = line.closed != 0
        for i in range(line.first, line.end):
            if is_closed and (split_mask[i] or not keep_mask[i]):
                start = offset_vertex_index(line, i, 1)
                is_closed = False
        vertex_count = line.end - line.first
        for k in range(vertex_count):
            i = offset_vertex_index(line, start, k)
            if keep_mask[i]:
                segments.vertex_indices[end] = i
                end += 1
            if k == vertex_count - 1 or split_mask[i] or not keep_mask[i]:
                if end - segments.offsets[segment_count] < 2:
                    end = segments.offsets[segment_count]
                else:
                    segments.categories[segment_count] = line.category
                    segments.is_closed[segment_count] = is_closed
                    segments.offsets[segment_count + 1] = end
                    segment_count += 1
    return segment_count


def join_segments(
    segments: VertexPaths, endpoint_pairs: Ints, join_scores: Floats, vertices: Records, extensions_m: Floats
) -> VertexPaths:
    """Join segments by greedy matching of their endpoints, and extend the endpoints that stay unmatched.

    Args:
        segments: The paths to join.
        endpoint_pairs: (J, 2) endpoint ids.
        join_scores: (J,). Pairs with a positive score are matched, highest first.
        vertices: Modified in place: the vertex at an unmatched endpoint moves along its tangent.
        extensions_m: (N, 2) the signed distance of that move, if the vertex is a head and if it is a tail.
    """
    order = np.argsort(-join_scores, kind="stable")[: (join_scores > 0).sum()]
    partners = match_pairs_greedily(endpoint_pairs[order])
    is_unmatched = np.repeat(~segments.is_closed, 2)
    is_unmatched[list(partners)] = False
    _extend_endpoints(vertices, segments, is_unmatched, extensions_m)
    if not partners:
        return segments
    paths = []
    categories = []
    is_closed = []
    for entries in trace_chains(segments.path_count, partners):
        is_cycle = entries[0] in partners
        paths.append(_concatenate_chain(segments, entries, is_cycle, vertices))
        categories.append(segments.categories[entries[0] // 2])
        is_closed.append(is_cycle or segments.is_closed[entries[0] // 2])
    offsets = compute_offsets([len(path) for path in paths])
    return VertexPaths(np.concatenate(paths), offsets, np.array(categories), np.array(is_closed))


def _concatenate_chain(segments: VertexPaths, entries: list[int], is_cycle: bool, vertices: Records) -> Ints:
    """Return the vertex indices of a chain that enters its segments by the endpoint ids ``entries``."""
    parts = []
    for entry in entries:
        segment, is_tail = divmod(entry, 2)
        indices = segments.vertex_indices[segments.offsets[segment] : segments.offsets[segment + 1]]
        parts.append(indices[::-1] if is_tail else indices)
    for k in range(0 if is_cycle else 1, len(parts)):
        overlap = _count_overlapping(vertices, np.ascontiguousarray(parts[k - 1]), np.ascontiguousarray(parts[k]))
        parts[k - 1] = parts[k - 1][: len(parts[k - 1]) - (overlap + 1) // 2]
        parts[k] = parts[k][overlap // 2 :]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


@compile_kernel
def _count_overlapping(vertices: Records, before: Ints, after: Ints) -> int:
    """Count the vertices to trim, alternately from ``before`` and ``after``, so that their join does not reverse."""
    count = 0
    while count + 4 < min(len(before), len(after)):
        last = len(before) - 1 - (count + 1) // 2
        a = vertices[before[last - 1]]
        b = vertices[before[last]]
        c = vertices[after[count // 2]]
        d = vertices[after[count // 2 + 1]]
        is_same_direction = (b.x - a.x) * (d.x - c.x) + (b.y - a.y) * (d.y - c.y) > 0
        projection = (c.x - b.x) * (b.x - a.x + d.x - c.x) + (c.y - b.y) * (b.y - a.y + d.y - c.y)
        # The second condition holds if the connecting edge is within about 60° of the mean direction.
        if not is_same_direction or projection > math.hypot(c.x - b.x, c.y - b.y):
            break
        count += 1
    return count


@compile_kernel
def _extend_endpoints(vertices: Records, segments: VertexPaths, is_unmatched: Bools, extensions_m: Floats) -> None:
    for endpoint in range(len(is_unmatched)):
        if is_unmatched[endpoint]:
            is_tail = endpoint % 2
            i = segments.vertex_indices[segments.offsets[(endpoint + 1) // 2] - is_tail]
            vertices[i].x += extensions_m[i, is_tail] * vertices[i].dx
            vertices[i].y += extensions_m[i, is_tail] * vertices[i].dy
