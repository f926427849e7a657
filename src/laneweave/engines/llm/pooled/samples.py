"""Parsing a compact-layout prompt into frames, and into samples of its detections.

Points and vectors are complex numbers in metres, in the tile's frame. Checkpoints depend on every formula here, so
none is shared with the other engines.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneweave.engines.llm.serialization import ANGLE_SCALE_M
from laneweave.engines.llm.token_features import (
    CATEGORY_TOKENS,
    FRAME_TOKEN,
    IS_FIRST_POINT_FEATURE,
    LINE_LABEL,
    SCORE_FEATURE,
    TYPE_LABEL,
    Y_TYPE,
    Float32s,
)
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets
from laneweave.model.categories import CROSSING_ID

Complexes = NDArray[np.complex128]
HEADER_POINT_COUNT = 4
CORRELATION_RADIUS_M = 4.0
"""Frames that are closer than this share their weight."""
FALLOFF_RANGE_FRACTION = 0.6

SAMPLE = np.dtype(
    [
        *[(name, "c16") for name in ("position", "tangent")],
        *[(name, "i8") for name in ("category", "frame", "detection")],
        ("group", "i8"),  # Only samples of one group are pooled: those of a category of lines, or of one crossing.
        *[(name, "i8") for name in ("previous", "next")],  # Indices in the same detection. An endpoint has its own.
        *[(name, "f8") for name in ("score", "range_weight", "weight", "margin_m", "length_m")],
        *[(name, "f8") for name in ("left_gap_m", "right_gap_m")],  # To a parallel line of the same frame.
    ]
)
"""A point of a detection. They are about 1 m apart. ``margin_m`` is the distance to the border of the window."""


class PromptFrames(NamedTuple):
    """The poses and windows of F frames."""

    positions_m: Complexes
    headings: Complexes
    bounds_m: Floats
    """(F, 4): the minimum and maximum x, then y, in the ego frame."""
    half_views_rad: Floats
    weights: Floats

    def observe_points(self, points_m: Complexes, frame_ids: Ints) -> tuple[Floats, Floats]:
        """Return the weight for the range of each point from its frame, and its signed distance into the window."""
        ego_m = (points_m - self.positions_m[frame_ids]) * self.headings[frame_ids].conj()
        x_m = ego_m.real
        y_m = ego_m.imag
        x_min_m, x_max_m, y_min_m, y_max_m = self.bounds_m.T[:, frame_ids]
        margins_m = np.minimum(np.minimum(x_m - x_min_m, x_max_m - x_m), np.minimum(y_m - y_min_m, y_max_m - y_m))
        half_views_rad = self.half_views_rad[frame_ids]
        wedge_margins_m = x_m * np.sin(half_views_rad) - np.abs(y_m) * np.cos(half_views_rad)
        margins_m = np.where(half_views_rad < 3, np.minimum(margins_m, wedge_margins_m), margins_m)
        falloff_ranges_m = FALLOFF_RANGE_FRACTION * np.abs(self.bounds_m).max(axis=1, initial=1.0)[frame_ids]
        return 1 / (1 + (x_m**2 + 2 * y_m**2) / falloff_ranges_m**2) ** 2, margins_m


class ParsedPrompt(NamedTuple):
    """The result of ``parse_prompt``."""

    frames: PromptFrames
    samples: Records
    """Of dtype ``SAMPLE``, in prompt order. The groups and gaps are not filled."""
    token_indices: Ints
    """For each vertex of a detection, the token that completes it."""
    sample_indices: Ints
    """For each vertex, the nearest sample along its detection."""


def parse_prompt(labels: Ints, positions_m: Complexes, features: Float32s) -> ParsedPrompt:
    """Parse one row of the result of ``extract_token_features``, which must contain a detection."""
    is_point = labels[:, TYPE_LABEL] == Y_TYPE
    frames = _parse_frames(positions_m[is_point & (labels[:, LINE_LABEL] == FRAME_TOKEN)])
    token_indices = np.flatnonzero(is_point & np.isin(labels[:, LINE_LABEL], CATEGORY_TOKENS))
    is_first = features[token_indices, IS_FIRST_POINT_FEATURE] > 0
    token_indices, is_first = _close_crossings(token_indices, is_first, labels, positions_m)
    samples, sample_indices = _sample_detections(positions_m[token_indices], is_first)
    first_tokens = token_indices[is_first][samples["detection"]]
    samples["category"] = labels[first_tokens, LINE_LABEL] - CATEGORY_TOKENS[0]
    _orient_crossings(samples)
    samples["frame"] = (labels[:, TYPE_LABEL] == FRAME_TOKEN).cumsum()[first_tokens] - 1
    samples["score"] = (features[first_tokens, SCORE_FEATURE] + 2) / 3
    samples["range_weight"], samples["margin_m"] = frames.observe_points(samples["position"], samples["frame"])
    # The window cuts a crossing along its border, where the real outline has no edge.
    is_cut_edge = (samples["category"] == CROSSING_ID) & (samples["margin_m"] < 0.7)
    weights = frames.weights[samples["frame"]] * samples["range_weight"] * samples["score"] ** 2
    samples["weight"] = np.where(is_cut_edge, 0.3, 1.0) * weights + 1e-9
    return ParsedPrompt(frames, samples, token_indices, sample_indices)


def normalize_vectors(vectors: Complexes) -> Complexes:
    """Return unit vectors. A zero vector becomes the x axis."""
    vectors = np.where(vectors == 0, 1, vectors)
    return vectors / np.abs(vectors)


def _close_crossings(token_indices: Ints, is_first: Bools, labels: Ints, positions_m: Complexes) -> tuple[Ints, Bools]:
    """Repeat the first vertex of each crossing that does not end at it. Many detectors leave outlines open."""
    firsts = np.flatnonzero(is_first)
    ends = np.append(firsts[1:], len(is_first))
    first_tokens = token_indices[firsts]
    is_crossing = labels[first_tokens, LINE_LABEL] == CATEGORY_TOKENS[CROSSING_ID]
    is_open = is_crossing & (positions_m[first_tokens] != positions_m[token_indices[ends - 1]])
    return np.insert(token_indices, ends[is_open], first_tokens[is_open]), np.insert(is_first, ends[is_open], False)


def _orient_crossings(samples: Records) -> None:
    """Reverse the crossings that run clockwise."""
    positions_m = samples["position"]
    signed_areas_m2 = np.bincount(samples["detection"], (positions_m.conj() * positions_m[samples["next"]]).imag)
    mask = (samples["category"] == CROSSING_ID) & (signed_areas_m2[samples["detection"]] < 0)
    samples["tangent"][mask] *= -1
    samples["previous"][mask], samples["next"][mask] = samples["next"][mask], samples["previous"][mask]


def _parse_frames(header_points_m: Complexes) -> PromptFrames:
    positions_m, fronts_m, minima_m, others_m = header_points_m.reshape(-1, HEADER_POINT_COUNT).T
    axes_m = fronts_m - positions_m
    bounds_m = np.column_stack((minima_m.real, np.abs(axes_m), minima_m.imag, others_m.imag))
    densities = np.maximum(0, 1 - np.abs(positions_m[:, None] - positions_m) / CORRELATION_RADIUS_M).sum(axis=1)
    return PromptFrames(positions_m, normalize_vectors(axes_m), bounds_m, others_m.real / ANGLE_SCALE_M, 1 / densities)


def _sample_detections(vertices_m: Complexes, is_first: Bools) -> tuple[Records, Ints]:
    """Return samples with their geometric fields, and the nearest sample of each vertex. A ring has no duplicate."""
    arcs_m = np.where(is_first, 1.0, np.abs(np.diff(vertices_m, prepend=0))).cumsum()
    firsts = np.flatnonzero(is_first)
    lasts = np.append(firsts[1:], len(vertices_m)) - 1
    lengths_m = arcs_m[lasts] - arcs_m[firsts]
    is_ring = (vertices_m[firsts] == vertices_m[lasts]) & (lengths_m > 2)
    step_counts = np.maximum(1, np.rint(lengths_m)).astype(np.int64)
    counts = step_counts + ~is_ring
    offsets = compute_offsets(counts)
    detection_ids = np.repeat(np.arange(len(firsts)), counts)
    ranks = np.arange(offsets[-1]) - offsets[detection_ids]
    steps_m = np.maximum(lengths_m, 1e-6) / step_counts

    samples = np.zeros(offsets[-1], SAMPLE)
    samples["detection"] = detection_ids
    samples["length_m"] = lengths_m[detection_ids]
    positions_m = np.interp(arcs_m[firsts][detection_ids] + ranks * steps_m[detection_ids], arcs_m, vertices_m)
    samples["position"] = positions_m
    sample_counts = counts[detection_ids]
    for name, step in (("previous", -1), ("next", 1)):
        neighbors = np.where(is_ring[detection_ids], (ranks + step) % sample_counts, ranks + step)
        samples[name] = offsets[detection_ids] + neighbors.clip(0, sample_counts - 1)
    samples["tangent"] = normalize_vectors(positions_m[samples["next"]] - positions_m[samples["previous"]])
    vertex_ids = is_first.cumsum() - 1
    vertex_ranks = np.rint((arcs_m - arcs_m[firsts][vertex_ids]) / steps_m[vertex_ids]).astype(np.int64)
    return samples, offsets[vertex_ids] + vertex_ranks % counts[vertex_ids]
