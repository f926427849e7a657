"""Clipping the elements of overlapping merges at a border, and stitching the pieces together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laneweave.geometry.chains import Chain, build_chains
from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import (
    GRADE_SEPARATION_M,
    compute_arc_lengths_m,
    find_true_runs,
    interpolate_polyline,
    pad_to_3d,
)
from laneweave.geometry.simplify import simplify_douglas_peucker
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import CROSSING, MapElement
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.attributes import SPAN_ATTRIBUTES
from laneweave.model.spans import build_spans, project_to_arc_lengths_m

CLIP_RESOLUTION_M = 0.25
MIN_PIECE_LENGTH_M = 1.0
MAX_JOIN_DISTANCE_M = 6.0
MAX_LATERAL_OFFSET_M = 1.5
SIMPLIFY_TOLERANCE_M = 0.005

ENDPOINT_DTYPE = np.dtype(
    [("xy_m", "f8", 2), ("z_m", "f8"), ("direction", "f8", 2), ("is_clipped", "?"), ("polarity", "i1")]
)
"""An endpoint of a piece. ``z_m`` is NaN for a 2D line, and ``direction`` is the outward unit tangent.

Two endpoints can be joined only if their ``polarity`` sums to 0. It is -1 and 1 for the head and the tail of a directed
line, 0 for another line, and ``POINT_POLARITY`` for a point.
"""
POINT_POLARITY = 2


class ElementPiece(NamedTuple):
    """A part of an element, with the score and evidence of the whole element."""

    element: MapElement
    is_clipped: tuple[bool, bool]
    """For the head and the tail, whether clipping created that endpoint."""

    def compute_endpoints(self) -> Records:
        """Return the head and the tail as ``ENDPOINT_DTYPE`` records."""
        points_m = self.element.points
        ends_m = points_m[[0, -1]]
        outward_m = ends_m[:, :2] - interpolate_polyline(points_m[:, :2], np.array([1.0, self.element.length_m - 1.0]))
        endpoints = np.empty(2, ENDPOINT_DTYPE)
        endpoints["xy_m"] = ends_m[:, :2]
        endpoints["z_m"] = ends_m[:, 2] if points_m.shape[1] == 3 else np.nan
        endpoints["direction"] = outward_m / (np.hypot(*outward_m.T)[:, None] + 1e-9)
        endpoints["is_clipped"] = self.is_clipped
        endpoints["polarity"] = POINT_POLARITY if self.element.is_point else (-1, 1) if self.element.is_directed else 0
        return endpoints


def clip_element(element: MapElement, is_inside: Callable[[Floats], Bools]) -> list[ElementPiece]:
    """Return the pieces of ``element`` in a region, which ``is_inside`` tests (N, 2) points against.

    A crossing is never split: it belongs to the region that contains the centre of its bounding box.
    """
    points_m = element.points
    unclipped = ElementPiece(element, (False, False))
    if element.category == CROSSING:
        center_m = (points_m[:, :2].min(axis=0) + points_m[:, :2].max(axis=0)) / 2
        return [unclipped] if is_inside(center_m[None])[0] else []
    vertex_arcs_m = compute_arc_lengths_m(points_m)
    sample_arcs_m = np.union1d(vertex_arcs_m, np.arange(0, vertex_arcs_m[-1], CLIP_RESOLUTION_M))
    samples_m = interpolate_polyline(points_m, sample_arcs_m)
    inside_mask = is_inside(samples_m[:, :2])
    if inside_mask.all():
        return [unclipped]
    is_ring = bool((points_m[0] == points_m[-1]).all())
    is_vertex = np.isin(sample_arcs_m, vertex_arcs_m)
    runs = [np.arange(run.start, run.stop) for run in find_true_runs(inside_mask)]
    if is_ring and inside_mask[0] and inside_mask[-1]:
        runs = [np.concatenate((runs[-1], runs[0][1:])), *runs[1:-1]]
    pieces = []
    for run in runs:
        clipped = element.replace_points(samples_m[run[is_vertex[run] | (run == run[0]) | (run == run[-1])]])
        if clipped.length_m >= MIN_PIECE_LENGTH_M:
            is_head_clipped = is_ring or bool(run[0] > 0)
            is_tail_clipped = is_ring or bool(run[-1] < len(samples_m) - 1)
            pieces.append(ElementPiece(clipped, (is_head_clipped, is_tail_clipped)))
    return pieces


def stitch_pieces(pieces: Sequence[ElementPiece], source_ids: Sequence[int]) -> list[MapElement]:
    """Join ``pieces`` that continue each other into elements. See ``find_chains`` for ``source_ids``."""
    _, category_ids = np.unique([piece.element.category for piece in pieces], return_inverse=True)
    endpoints = np.concatenate([np.empty(0, ENDPOINT_DTYPE), *(piece.compute_endpoints() for piece in pieces)])
    return [
        concatenate_chain(chain, [pieces[index].element for index in chain.piece_indices])
        for chain in find_chains(endpoints, category_ids, np.array(source_ids))
    ]


def find_chains(endpoints: Records, category_ids: Ints, source_ids: Ints) -> list[Chain]:
    """Match each clipped endpoint to one that continues it, and return the resulting chains of pieces.

    Args:
        endpoints: (2N,) ``ElementPiece.compute_endpoints`` of N pieces.
        category_ids: (N,) the category of each piece.
        source_ids: (N,) the merge that produced each piece.
    """
    positions_m = endpoints["xy_m"]
    is_clipped = endpoints["is_clipped"]
    endpoint_categories = np.repeat(category_ids, 2)
    clipped = np.flatnonzero(is_clipped)
    tree = CategoryKDTree(positions_m, endpoint_categories, category_spacing_m=2 * MAX_JOIN_DISTANCE_M)
    queries, second, distances_m = tree.query_radius(
        positions_m[clipped], endpoint_categories[clipped], MAX_JOIN_DISTANCE_M
    )
    first = clipped[queries]

    join_directions = endpoints["direction"][first] - endpoints["direction"][second]
    facing = np.hypot(*join_directions.T) / 2  # 1 for endpoints with opposite directions, 0 for equal ones.
    displacements_m = positions_m[second] - positions_m[first]
    lateral_m = np.abs((join_directions * displacements_m[:, ::-1]) @ (1, -1)) / (2 * facing + 1e-9)
    is_valid = (first != second) & ((facing > 0.7) | (distances_m < 0.6)) & (lateral_m < MAX_LATERAL_OFFSET_M)
    is_valid &= ~(np.abs(endpoints["z_m"][first] - endpoints["z_m"][second]) > GRADE_SEPARATION_M)
    is_valid &= endpoints["polarity"][first] + endpoints["polarity"][second] == 0
    # A pair of clipped endpoints is listed twice. An unclipped endpoint must be very close and from another source.
    is_other_source = source_ids[first // 2] != source_ids[second // 2]
    is_valid &= np.where(is_clipped[second], first < second, is_other_source & (distances_m < 2 * MIN_PIECE_LENGTH_M))
    # The endpoints of a short piece have opposite directions too. Close a ring only if they point towards each other.
    is_valid &= (first // 2 != second // 2) | ((join_directions * displacements_m).sum(axis=1) > 0)
    costs = distances_m + 3 * lateral_m + 3 * (1 - facing) + MAX_JOIN_DISTANCE_M * ~is_clipped[second]
    return build_chains(len(category_ids), np.column_stack((first, second))[is_valid], costs[is_valid])


def concatenate_chain(chain: Chain, pieces: Sequence[MapElement]) -> MapElement:
    """Join the ``pieces`` of ``chain.piece_indices`` into one element.

    Its score and uncertainty are length-weighted means, its frame and drive counts are maxima, and the other fields
    are those of the longest piece. Attributes stay on the piece that has them, and a directed line keeps its direction.
    """
    if len(pieces) == 1 and not chain.is_closed:
        return pieces[0]
    points_m = chain.concatenate_polylines([pad_to_3d(piece.points) for piece in pieces], "midpoint")
    point_count = simplify_douglas_peucker(points_m, SIMPLIFY_TOLERANCE_M)
    axis_count = max(piece.points.shape[1] for piece in pieces)
    lengths_m = [piece.length_m for piece in pieces]
    uncertainties_m = [piece.uncertainty_m for piece in pieces]
    uncertainty_m = None
    if None not in uncertainties_m:
        uncertainty_m = round(float(np.average(np.array(uncertainties_m), weights=lengths_m)), 3)
    element = replace(
        max(pieces, key=lambda piece: piece.length_m),
        points=points_m[:point_count, :axis_count],
        score=round(float(np.average([piece.score for piece in pieces], weights=lengths_m)), 4),
        frames=max(piece.frames or 0 for piece in pieces),
        drives=max(piece.drives or 0 for piece in pieces),
        uncertainty_m=uncertainty_m,
        spans=(),
    )
    if any(piece.spans or piece.attributes != element.attributes for piece in pieces):
        element = _concatenate_attributes(element, chain, pieces)
    is_reversed = element.is_directed and chain.entries[0] % 2
    return element.replace_points(element.points[::-1]) if is_reversed else element


def _concatenate_attributes(element: MapElement, chain: Chain, pieces: Sequence[MapElement]) -> MapElement:
    """Give the concatenated ``element`` the ``SPAN_ATTRIBUTES`` of its ``pieces``, each at its position."""
    starts_m = []
    labels = []
    for piece, entry in zip(pieces, chain.entries, strict=True):
        oriented = piece.replace_points(piece.points[::-1]) if entry % 2 else piece
        for span in oriented.resolve_spans():
            starts_m.append(interpolate_polyline(oriented.points[:, :2], np.array([span.start_m])))
            label = {name: value for name, value in span.attributes.items() if name in SPAN_ATTRIBUTES}
            labels.append({**span.attributes, **element.attributes, **label})
    arcs_m = np.append(0.0, project_to_arc_lengths_m(element.points, np.vstack(starts_m)[1:]))
    return element.replace_spans(build_spans(np.maximum.accumulate(arcs_m), labels, element.length_m))
