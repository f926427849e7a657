"""Sampling of the points of each detection, with endpoint errors, rounded corners and lateral errors.

L is the number of detections and P the total number of their points. ``line_ids`` maps each point to its detection.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from laneweave.geometry.complex_plane import Complexes, normalize_vectors
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets
from laneweave.model.categories import CROSSING_ID
from laneweave.simulation.detector.hypothesis_graph import NODE_SPACING_M, HypothesisGraph, select_by_category
from laneweave.simulation.detector.scoring import Detections
from laneweave.simulation.detector.tracing import Chains
from laneweave.simulation.detector.views import Views

_MIN_LENGTH_M = 0.5


def sample_points(
    graph: HypothesisGraph, views: Views, chains: Chains, detections: Detections, rng: np.random.Generator
) -> tuple[Floats, Ints]:
    """Return the (P, 3) ego-frame points of the detections, and the (L,) point count of each."""
    if not len(detections.chain_ids):
        return np.empty((0, 3)), np.empty(0, np.int64)
    detector = views.detector
    is_ring = detections.is_ring
    steps_m = np.diff(chains.ego_m)
    arc_m = np.append(0, (np.sqrt(steps_m.real**2 + steps_m.imag**2) + 1e-9).cumsum())
    chain_starts_m = arc_m[chains.offsets[detections.chain_ids]]
    chain_lengths_m = arc_m[chains.offsets[detections.chain_ids + 1] - 1] - chain_starts_m
    extensions_m = _sample_extensions_m(graph, views, chains, detections, rng)
    lengths_m = np.maximum(chain_lengths_m + extensions_m.sum(axis=1), _MIN_LENGTH_M)

    sizes = np.full(len(lengths_m), detector.points_per_line)
    if detector.point_spacing_m:
        sizes = np.maximum(lengths_m // max(detector.point_spacing_m, 0.1) + 2, 2 + 6 * is_ring).astype(np.int64)
    line_ids = np.repeat(np.arange(len(sizes)), sizes)
    fractions = (np.arange(len(line_ids)) - compute_offsets(sizes)[line_ids]) / (sizes[line_ids] - 1)
    # Each line has a random direction, and each ring a random first point.
    fractions = np.where((rng.random(len(sizes)) < 0.5)[line_ids], fractions, 1 - fractions)
    first_stations_m = np.where(is_ring, rng.random(len(sizes)) * chain_lengths_m, -extensions_m[:, 0])
    stations_m = first_stations_m[line_ids] + fractions * lengths_m[line_ids]

    paths = _ChainPaths(chains.ego_m, arc_m, chain_starts_m[line_ids], chain_lengths_m[line_ids], is_ring[line_ids])
    indices = np.searchsorted(arc_m, paths.to_arc_lengths_m(stations_m) - 1e-10)
    scales = _compute_range_factors(chains.ego_m[indices], views) * detections.error_scales[line_ids]
    rounding_factors = select_by_category(detections.category_ids, 2.0, 1.3, 0.8)[line_ids]
    ego_m = paths.interpolate_smoothed(stations_m, detector.rounding_m * np.sqrt(scales) * rounding_factors)
    positions_m = graph.positions_m[chains.nodes[indices]]
    deflections_m = _sample_end_deflections_m(views, detections, line_ids, ego_m, fractions, lengths_m)
    ego_m += deflections_m + _sample_displacements_m(views, detections, line_ids, ego_m, positions_m, scales, rng)

    z_m = chains.heights_m[indices] + 0.3 * detector.line_error_m * scales * rng.normal(size=len(sizes))[line_ids]
    x_m = np.clip(ego_m.real, detector.window.x_min_m, detector.window.x_max_m)
    y_m = np.clip(ego_m.imag, detector.window.y_min_m, detector.window.y_max_m)
    return np.column_stack((x_m, y_m, z_m)), sizes


@dataclass(frozen=True, eq=False)
class _ChainPaths:
    """All chains as one polyline, and for each of P points the interval of it that is that point's chain.

    A station is a distance from the start of the point's chain.
    """

    ego_m: Complexes
    arc_m: Floats
    starts_m: Floats
    lengths_m: Floats
    is_ring: Bools

    def to_arc_lengths_m(self, stations_m: Floats) -> Floats:
        """Return distances along the concatenated polyline. Rings wrap around, and open chains clamp."""
        wrapped_m = stations_m - self.lengths_m * np.floor(stations_m / self.lengths_m)
        return self.starts_m + np.where(self.is_ring, wrapped_m, np.clip(stations_m, 0, self.lengths_m))

    def interpolate_points(self, stations_m: Floats) -> Complexes:
        return np.interp(self.to_arc_lengths_m(stations_m), self.arc_m, self.ego_m)

    def interpolate_smoothed(self, stations_m: Floats, rounding_m: Floats) -> Complexes:
        """Return points on the box-filtered chain. Its endpoints are preserved and extrapolated linearly."""
        max_radii_m = np.where(self.is_ring, self.lengths_m / 8, np.minimum(stations_m, self.lengths_m - stations_m))
        radii_m = np.clip(1.4 * rounding_m, 0, np.maximum(max_radii_m, 0))
        points_m = sum(self.interpolate_points(stations_m + tap * radii_m) for tap in (-1, -0.33, 0.33, 1)) / 4
        interior_m = self.interpolate_points(np.where(stations_m < 0, 3.0, self.lengths_m - 3.0))
        return points_m + normalize_vectors(points_m - interior_m) * np.maximum(-max_radii_m, 0)


def _compute_range_factors(ego_m: Complexes, views: Views) -> Floats:
    """Return the factor by which errors grow with range. It is 1 at the reference range."""
    normalized_ranges = views.normalize_ranges(views.compute_ranges_m(ego_m))
    return np.maximum(0.15, 1 + views.detector.range_growth * normalized_ranges / 1.5)


def _sample_extensions_m(
    graph: HypothesisGraph, views: Views, chains: Chains, detections: Detections, rng: np.random.Generator
) -> Floats:
    """Return the (L, 2) signed distances by which lines extend past their chains. Nearby endpoints are correlated."""
    detector = views.detector
    endpoints = np.column_stack((chains.offsets[detections.chain_ids], chains.offsets[detections.chain_ids + 1] - 1))
    nodes = chains.nodes[endpoints]
    ego_m = chains.ego_m[endpoints]
    positions = graph.positions_m[nodes] / 10
    view_ids = detections.view_ids[:, None]
    error_scales = detections.error_scales[:, None]
    persistent = 0.8 * graph.noise.sample_real("end", 0, positions) + 0.6 * graph.noise.sample_real("tip", nodes // 16)
    transient = 0.7 * views.sample_drift("end", view_ids, 0, positions).real
    transient += 0.7 * views.sample_drift("tip", view_ids, detections.polyline_ids[:, None], positions).real
    transient *= _compute_range_factors(ego_m, views) * error_scales
    interior_errors_m = detector.end_error_m * (np.sinh(persistent) * 0.85 + transient)

    # A network that regresses an endpoint towards the window's edge stops slightly short of it.
    edge_errors_m = -0.25 * detector.end_error_m * error_scales * rng.lognormal(0, 0.8, endpoints.shape)
    margins_m = views.compute_margins_m(ego_m)
    snap_probabilities = detector.edge_pull * np.exp(-np.maximum(margins_m, 0) / 7)
    snaps_to_edge = ndtr(-0.7 * persistent - 0.7 * transient) < snap_probabilities
    extensions_m = np.where(snaps_to_edge, margins_m + edge_errors_m, interior_errors_m)
    extensions_m = np.where(margins_m < NODE_SPACING_M, edge_errors_m, extensions_m)

    lengths_m = NODE_SPACING_M * (endpoints[:, 1:] - endpoints[:, :1])
    is_truncated = (views.query_ranks[view_ids] > 0) & (rng.random(endpoints.shape) < 0.4)
    extensions_m -= is_truncated * lengths_m * rng.uniform(0, 0.6, endpoints.shape)
    extensions_m = np.clip(extensions_m, -0.4 * lengths_m, np.minimum(15, 1 + lengths_m))
    return np.where(detections.is_ring[:, None], 0, extensions_m)


def _sample_end_deflections_m(
    views: Views, detections: Detections, line_ids: Ints, ego_m: Complexes, fractions: Floats, lengths_m: Floats
) -> Complexes:
    """Return (P,) offsets that bend the ends of open lines laterally, as when a side road's direction is uncertain."""
    offsets = compute_offsets(np.bincount(line_ids))
    endpoints = np.column_stack((offsets[:-1], offsets[1:] - 1))
    endpoints = np.where(fractions[endpoints[:, :1]] == 0, endpoints, endpoints[:, ::-1])
    outward = normalize_vectors(ego_m[endpoints] - ego_m[endpoints + np.where(endpoints == offsets[:-1, None], 1, -1)])
    keys = 2 * detections.polyline_ids[:, None] + (0, 1)
    noise = 0.45 * views.noise.sample_complex("swing", keys)
    noise += 0.89 * views.sample_drift("swing", detections.view_ids[:, None], keys)
    extents_m = np.minimum(lengths_m[:, None], 11 * np.exp(0.5 * noise.imag))
    range_factors = _compute_range_factors(ego_m[endpoints], views)
    scales_m = views.detector.swing_m * range_factors * (0.3 + outward.imag**2) * extents_m / 11
    category_factors = select_by_category(detections.category_ids, 0.5, 1.0, 0.5)
    scales_m *= (detections.error_scales * category_factors * ~detections.is_ring)[:, None]
    lateral_m = 1j * outward * np.clip(scales_m * np.sinh(1.4 * noise.real) / 1.4, -0.6 * extents_m, 0.6 * extents_m)
    end_distances_m = lengths_m[line_ids, None] * np.column_stack((fractions, 1 - fractions))
    return (lateral_m[line_ids] * np.maximum(1 - end_distances_m / extents_m[line_ids], 0) ** 2).sum(axis=1)


def _sample_displacements_m(
    views: Views,
    detections: Detections,
    line_ids: Ints,
    ego_m: Complexes,
    positions_m: Complexes,
    error_scales: Floats,
    rng: np.random.Generator,
) -> Complexes:
    """Return (P,) offsets: smooth noise along each line, a random similarity transform of each crossing, and jitter."""
    detector = views.detector
    view_ids = detections.view_ids
    polyline_ids = detections.polyline_ids
    ego_from_site = views.site_from_ego[view_ids, 0, 0] - 1j * views.site_from_ego[view_ids, 1, 0]
    line_noise = (
        views.sample_drift("line", view_ids[line_ids], polyline_ids[line_ids], positions_m / 22)
        * ego_from_site[line_ids]
    )
    line_noise += (0.45 * views.noise.sample_complex("offset", polyline_ids) * ego_from_site)[line_ids]
    line_scales_m = detector.line_error_m * select_by_category(detections.category_ids, 0.9, 1.05, 0.6)

    sizes = np.bincount(line_ids)
    centroids_m = np.add.reduceat(ego_m, compute_offsets(sizes)[:-1]) / sizes
    centered_m = ego_m - centroids_m[line_ids]
    translations, deformations = (
        0.4 * views.noise.sample_complex(name, polyline_ids) + 0.9 * views.sample_drift(name, view_ids, polyline_ids)
        for name in ("shift", "swell")
    )
    scaled_rotations = 0.15 * deformations.real + 0.08j * deformations.imag - 0.05
    crossing_noise = (translations * ego_from_site)[line_ids] + centered_m * scaled_rotations[line_ids]

    is_crossing = (detections.category_ids == CROSSING_ID)[line_ids]
    white_noise = rng.normal(size=(len(line_ids), 2)).view(complex)[:, 0]
    jitter_m = detector.jitter_m * np.where(is_crossing, 3.0, 1.0) * white_noise
    smooth_m = line_scales_m[line_ids] * line_noise + detector.crossing_error_m * is_crossing * crossing_noise
    return error_scales * smooth_m + np.minimum(error_scales, 2) * jitter_m
