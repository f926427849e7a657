"""Sampling of recurring topology errors: false connections, gaps, detours and false lines."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import shapely
from scipy.spatial import cKDTree

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, sample_hermite_curve, to_complex, to_xy
from laneweave.model import MapElement
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID
from laneweave.simulation.detector.config import MAX_HEIGHT_DIFFERENCE_M, Detector
from laneweave.simulation.detector.hypothesis_graph import (
    NO_ID,
    NODE_SPACING_M,
    GraphBuilder,
    HypothesisGraph,
    select_by_category,
)
from laneweave.simulation.noise import Noise

_MAX_BRIDGE_M = 35.0
_MAX_CROSSING_PERIMETER_M = 1000


def sample_hypothesis_graph(
    elements: Sequence[MapElement], route_points_m: Floats, detector: Detector, rng: np.random.Generator
) -> HypothesisGraph:
    """Add perturbations, false lines and the persistent position error to ground-truth elements.

    Args:
        elements: The ground truth in the site frame, with integer ids.
        route_points_m: (F, 2) positions of the vehicles in all frames.
    """
    noise = Noise.from_rng(rng)
    builder = GraphBuilder(elements)
    if elements:
        _ErrorSampler(builder, route_points_m, detector, rng, noise).add_errors()
    graph = builder.build_graph(noise)
    positions_m = graph.positions_m
    shifts = 0.6 * noise.sample_complex("ground", 0, positions_m / 40)
    shifts += 0.8 * noise.sample_complex("line", graph.get_noise_keys(graph.polyline_ids), positions_m / 20)
    scales_m = detector.ground_error_m * np.exp(detector.unevenness * noise.sample_real("size", 0, positions_m / 25))
    scales_m *= select_by_category(graph.category_ids, 0.75, 1.05, 0.9)[graph.polyline_ids]
    return replace(graph, positions_m=positions_m + scales_m * shifts)


def _build_connector(start_m: complex, start_tangent: complex, end_m: complex, end_tangent: complex) -> Complexes:
    """Return the interior nodes of a cubic Hermite curve."""
    count = max(4, int(abs(end_m - start_m) / NODE_SPACING_M))
    return sample_hermite_curve(start_m, start_tangent, end_m, end_tangent, count)[1:-1]


def _resample_ring(corners_m: Complexes) -> Complexes:
    """Return evenly spaced nodes on a polygon's perimeter."""
    closed_m = np.append(corners_m, corners_m[0])
    arc_m = np.append(0, np.abs(np.diff(closed_m)).cumsum())
    stations_m = np.linspace(0, arc_m[-1], max(4, int(arc_m[-1] / NODE_SPACING_M)), endpoint=False)
    return np.asarray(np.interp(stations_m, arc_m, closed_m), complex)


def _fit_rectangle(positions_m: Complexes) -> Complexes:
    """Return the nodes of the minimum-area bounding rectangle."""
    rectangle = shapely.oriented_envelope(shapely.linestrings(to_xy(positions_m)))
    return _resample_ring(to_complex(shapely.get_coordinates(rectangle)))


def _truncate_at_first(nodes: Ints, stop_mask: Bools) -> Ints:
    return nodes[: stop_mask.argmax()] if stop_mask.any() else nodes


class _ErrorSampler:
    """Adds each kind of error to a graph. An error that does not fit at its sampled node is skipped."""

    def __init__(
        self, graph: GraphBuilder, route_points_m: Floats, detector: Detector, rng: np.random.Generator, noise: Noise
    ) -> None:
        self.graph = graph
        self.detector = detector
        self.rng = rng
        self.noise = noise
        self.positions_m = graph.positions_m
        self.tangents = graph.tangents
        self.route_tree = cKDTree(route_points_m)
        self.node_tree = cKDTree(to_xy(self.positions_m), balanced_tree=False, compact_nodes=False)

    def add_errors(self) -> None:
        perturbations_per_km = self.detector.slips_per_km
        false_lines_per_km = self.detector.phantoms_per_km
        self._penalize_crowded_dividers()
        self._add_bridges()
        error_kinds: tuple[tuple[Callable[[int], None], int, float], ...] = (
            (self._add_gap, DIVIDER_ID, 0.4 * perturbations_per_km),
            (self._add_detour, DIVIDER_ID, 0.3 * perturbations_per_km),
            (self._add_gap, BOUNDARY_ID, 0.2 * perturbations_per_km),
            (self._add_detour, BOUNDARY_ID, 1.0 * perturbations_per_km),
            (self._add_side_road, BOUNDARY_ID, 0.25 * perturbations_per_km),
            (self._add_median_opening, BOUNDARY_ID, 0.45 * perturbations_per_km),
            (self._split_crossing, CROSSING_ID, 0.25 * perturbations_per_km),
            (self._join_crossings, CROSSING_ID, 0.5 * perturbations_per_km),
            (self._add_parallel_divider, DIVIDER_ID, 0.4 * false_lines_per_km),
            (self._add_parallel_divider, BOUNDARY_ID, 0.45 * false_lines_per_km),
            (self._add_outer_boundary, BOUNDARY_ID, 0.12 * false_lines_per_km),
            (self._add_island, DIVIDER_ID, 0.06 * false_lines_per_km),
            (self._add_crossing_from_boundary, BOUNDARY_ID, 0.2 * false_lines_per_km),
        )
        for add_error, category_id, per_km in error_kinds:
            nodes = np.flatnonzero(self.graph.category_ids == category_id)
            for node in nodes[self.rng.random(len(nodes)) < per_km * NODE_SPACING_M / 1000].tolist():
                add_error(node)

    def _add_perturbation(self, removed_nodes: Ints) -> int:
        midpoint_m = self.positions_m[removed_nodes[len(removed_nodes) // 2]]
        return self.graph.add_perturbation(midpoint_m, self.rng.normal(-0.9, 1.2), removed_nodes)

    def _sample_false_salience(self) -> float:
        return self.rng.normal(-self.detector.phantom_loss, 1.4)

    def _sample_length_m(self, median_m: float) -> float:
        return median_m * self.rng.lognormal(0, 0.6)

    def _sample_unreserved_run(self, node: int, length_m: float) -> Ints | None:
        nodes = self.graph.get_run(node, length_m, 1 if self.rng.random() < 0.5 else -1)
        return None if len(nodes) < 4 or self.graph.is_reserved[nodes].any() else nodes

    def _compute_route_offset_m(self, node: int) -> float:
        """Return the lateral offset of the nearest vehicle position from ``node``, positive to the left."""
        position_m = self.positions_m[node]
        nearest_m = complex(*self.route_tree.data[self.route_tree.query((position_m.real, position_m.imag))[1]])
        return float(((nearest_m - position_m) * self.tangents[node].conjugate()).imag)

    def _compute_tangent_cosines(self, nodes: Ints | int, reference_node: int) -> Floats:
        return (self.tangents[nodes] * self.tangents[reference_node].conjugate()).real

    def _find_nodes_near(self, position_m: complex, radius_m: float) -> Ints:
        return np.array(self.node_tree.query_ball_point((position_m.real, position_m.imag), radius_m), int)

    def _penalize_crowded_dividers(self) -> None:
        """Lower the salience of dividers close to another line, since a detector tends to report only one of them."""
        graph = self.graph
        midpoints = (graph.offsets[:-1] + graph.offsets[1:]) // 2
        midpoints = midpoints[graph.category_ids[midpoints] == DIVIDER_ID]
        distances_m, nearest = self.node_tree.query(to_xy(self.positions_m[midpoints]), 12, distance_upper_bound=2.2)
        is_other_line = graph.polyline_ids.take(nearest, mode="clip") != graph.polyline_ids[midpoints, None]
        for polyline_id in graph.polyline_ids[midpoints[(is_other_line & np.isfinite(distances_m)).any(axis=1)]]:
            graph.saliences[polyline_id] -= self.rng.exponential(self.detector.salience_spread)

    def _find_bridge_anchors(self) -> tuple[Ints, Ints]:
        """Return the nodes past which a line ends or turns away, and the direction (1 or -1) in which it does."""
        graph = self.graph
        nodes = np.flatnonzero(graph.category_ids <= BOUNDARY_ID)
        anchors = []
        for direction in (1, -1):
            later_nodes = graph.advance_nodes(np.arange(len(self.tangents)), 6 * direction)
            cosines = (self.tangents[later_nodes] * self.tangents.conj()).real
            is_turning = (cosines < np.cos(0.2)) & (graph.category_ids == BOUNDARY_ID)
            is_endpoint = graph.advance_nodes(nodes, direction) == nodes
            starts_turn = is_turning[nodes] & ~is_turning[graph.advance_nodes(nodes, -direction)]
            anchors.append(nodes[is_endpoint | starts_turn])
        return np.concatenate(anchors), np.repeat((1, -1), [len(part) for part in anchors])

    def _sample_bridge_candidates(self, nodes: Ints, headings: Complexes) -> tuple[Ints, Complexes, Floats, Floats]:
        """Return the (B, 2) index pairs of ``nodes`` that face each other, and their midpoints, lengths and biases."""
        positions_m = self.positions_m[nodes]
        category_ids = self.graph.category_ids[nodes]
        heights_m = self.graph.heights_m[nodes]
        pairs = cKDTree(to_xy(positions_m)).query_pairs(_MAX_BRIDGE_M, output_type="ndarray")
        a, b = pairs.T
        chords_m = positions_m[b] - positions_m[a]
        lengths_m = np.abs(chords_m)
        skews_rad = np.maximum(
            np.abs(np.angle(chords_m * headings[a].conj())), np.abs(np.angle(-chords_m * headings[b].conj()))
        )
        is_valid = (skews_rad < 0.5) & (skews_rad * lengths_m < 5) & (category_ids[a] == category_ids[b])
        is_valid &= ~(np.abs(heights_m[a] - heights_m[b]) > MAX_HEIGHT_DIFFERENCE_M) & (lengths_m > 0)
        midpoints_m = (positions_m[a] + chords_m / 2)[is_valid]
        lengths_m = lengths_m[is_valid]
        category_ids = category_ids[a[is_valid]]
        blocks_route = (category_ids == BOUNDARY_ID) & (self.route_tree.query(to_xy(midpoints_m))[0] < 3)
        biases = self.detector.bridging + (15 - lengths_m) / 12 - 0.4 * skews_rad[is_valid] * lengths_m
        biases -= 2 * blocks_route
        biases -= 0.3 * (category_ids == DIVIDER_ID)
        # Parallel lines tend to be bridged together, so part of the bias is spatially correlated.
        biases += self.noise.sample_real("bridge", 0, midpoints_m / 12) + self.rng.normal(0, 0.7, len(biases))
        return pairs[is_valid], midpoints_m, lengths_m, biases

    def _add_bridges(self) -> None:
        """Connect collinear lines across side roads, bays, openings and junctions, greedily by descending bias."""
        graph = self.graph
        nodes, directions = self._find_bridge_anchors()
        headings = self.tangents[nodes] * directions
        pairs, midpoints_m, lengths_m, biases = self._sample_bridge_candidates(nodes, headings)
        for i in np.argsort(-biases)[: (biases > -4).sum()]:
            a, b = pairs[i]
            start = int(nodes[a])
            end = int(nodes[b])
            if graph.is_reserved[start] or graph.is_reserved[end]:
                continue
            graph.is_reserved[[start, end]] = True
            bypassed = [self._find_bypassed_nodes(start, directions[a]), self._find_bypassed_nodes(end, directions[b])]
            perturbation = graph.add_perturbation(midpoints_m[i], biases[i], np.concatenate(bypassed))
            bridge_m = _build_connector(self.positions_m[start], headings[a], self.positions_m[end], -headings[b])
            graph.add_polyline(bridge_m, start, salience=-1.5, added_by=perturbation, anchors=(start, end))
            if graph.category_ids[start] == BOUNDARY_ID and lengths_m[i] > 8:
                self._add_side_road_markings(start, end)

    def _find_bypassed_nodes(self, node: int, direction: int) -> Ints:
        """Return the nodes that a bridge from ``node`` removes: along a side road, or around an island's nose."""
        nodes = self.graph.get_run(node, 30, direction)[1:]
        is_reversed = self._compute_tangent_cosines(nodes, node) < -0.8
        return _truncate_at_first(nodes, self.graph.is_reserved[nodes] | is_reversed)

    def _add_gap(self, node: int) -> None:
        nodes = self._sample_unreserved_run(node, self._sample_length_m(float(self.rng.choice((3, 10, 20)))))
        if nodes is not None:
            self._add_perturbation(nodes)

    def _add_detour(self, node: int) -> None:
        """Offset part of a line laterally, as if it followed parked cars, a pavement's far edge or a road seam."""
        nodes = self._sample_unreserved_run(node, self._sample_length_m(25))
        if nodes is None:
            return
        profile = np.minimum(1, 1.6 * np.sin(np.linspace(0, np.pi, len(nodes))) ** 2)
        offset_m = self.rng.choice((-1, 1)) * min(self.rng.uniform(0.8, 3), len(nodes) * NODE_SPACING_M / 5)
        positions_m = (self.positions_m[nodes] + 1j * self.tangents[nodes] * offset_m * profile)[1:-1]
        perturbation = self._add_perturbation(nodes[1:-1])
        true_id = self.graph.true_ids[node]
        self.graph.add_polyline(
            positions_m, node, true_id=true_id, salience=-1, added_by=perturbation, anchors=(nodes[0], nodes[-1])
        )

    def _add_side_road(self, node: int) -> None:
        """Open a boundary into a false side road that leads away from the vehicles' routes."""
        nodes = self._sample_unreserved_run(node, self.rng.uniform(10, 24))
        if nodes is None or len(nodes) < 20:
            return
        outward = -1j * self.tangents[node] * np.copysign(1, self._compute_route_offset_m(node))
        outward *= np.exp(1j * self.rng.normal(0, 0.3))
        perturbation = self._add_perturbation(nodes[1:-1])
        depth_m = self.rng.uniform(2, 14)
        for anchor, opposite in ((nodes[0], nodes[-1]), (nodes[-1], nodes[0])):
            chord_m = self.positions_m[opposite] - self.positions_m[anchor]
            corner_m = self.positions_m[anchor] + 0.28 * (chord_m + abs(chord_m) * outward)
            turn_m = _build_connector(self.positions_m[anchor], complex(normalize_vectors(chord_m)), corner_m, outward)
            positions_m = np.append(turn_m, corner_m + outward * np.arange(0, depth_m, NODE_SPACING_M))
            self.graph.add_polyline(positions_m, node, salience=-2, added_by=perturbation, anchors=(anchor, NO_ID))

    def _find_opposite_node(self, node: int) -> int | None:
        """Return the nearest boundary node on the other side of a narrow island, if there is one."""
        nearby = self._find_nodes_near(self.positions_m[node], 5.0)
        relative_m = (self.positions_m[nearby] - self.positions_m[node]) * self.tangents[node].conjugate()
        is_opposite = (np.abs(relative_m.real) < NODE_SPACING_M) & (np.abs(relative_m.imag) > 0.3)
        is_opposite &= self.graph.category_ids[nearby] == BOUNDARY_ID
        return int(nearby[is_opposite][np.abs(relative_m[is_opposite]).argmin()]) if is_opposite.any() else None

    def _add_median_opening(self, node: int) -> None:
        """Split a median in two, and close both new ends."""
        graph = self.graph
        length_m = self._sample_length_m(10) + 2
        opposite = self._find_opposite_node(node)
        if opposite is None:
            return
        near_run = graph.get_run(node, length_m)
        far_run = graph.get_run(opposite, length_m, 1 if self._compute_tangent_cosines(opposite, node) > 0 else -1)
        nodes = np.concatenate((near_run, far_run))
        runs_overlap = len(np.unique(nodes)) < len(nodes)
        if min(len(near_run), len(far_run)) < 4 or graph.is_reserved[nodes].any() or runs_overlap:
            return
        if abs(self.positions_m[near_run[-1]] - self.positions_m[far_run[-1]]) < 6:
            perturbation = self._add_perturbation(np.concatenate((near_run[1:-1], far_run[1:-1])))
            noses = ((node, opposite, self.tangents[node]), (near_run[-1], far_run[-1], -self.tangents[near_run[-1]]))
            for start, end, heading in noses:
                nose_m = _build_connector(self.positions_m[start], heading, self.positions_m[end], -heading)
                graph.add_polyline(nose_m, node, added_by=perturbation, anchors=(start, end))

    def _split_crossing(self, node: int) -> None:
        """Replace a crossing with two, or with a part of it, by a cut across its principal axis."""
        nodes = self.graph.get_run(node, _MAX_CROSSING_PERIMETER_M)
        centered_m = self.positions_m[nodes] - self.positions_m[nodes].mean()
        stations_m = (centered_m * np.exp(-0.5j * np.angle((centered_m**2).sum()))).real
        if self.graph.is_reserved[nodes].any() or np.ptp(stations_m) < 8:
            return
        cut_m = self.rng.uniform(-0.25, 0.25) * np.ptp(stations_m)
        half_gap_m = self.rng.uniform(0, 1.5)
        perturbation = self._add_perturbation(nodes)
        true_id = self.graph.true_ids[node]
        for part_mask in (stations_m < cut_m - half_gap_m, stations_m > cut_m + half_gap_m):
            if part_mask.sum() > 8:
                ring_m = _fit_rectangle(self.positions_m[nodes[part_mask]])
                salience = self.rng.normal(-1.5, 1.5)
                self.graph.add_polyline(
                    ring_m, node, true_id=true_id, salience=salience, added_by=perturbation, is_ring=True
                )

    def _join_crossings(self, node: int) -> None:
        """Replace two crossings that lie end to end with one."""
        graph = self.graph
        nodes = graph.get_run(node, _MAX_CROSSING_PERIMETER_M)
        nearby = self._find_nodes_near(self.positions_m[nodes].mean(), len(nodes) * NODE_SPACING_M / 4 + 4)
        is_other_line = graph.polyline_ids[nearby] != graph.polyline_ids[node]
        nearby = nearby[(graph.category_ids[nearby] == CROSSING_ID) & is_other_line]
        if not len(nearby):
            return
        nodes = np.concatenate((nodes, graph.get_run(int(self.rng.choice(nearby)), _MAX_CROSSING_PERIMETER_M)))
        ring_m = _fit_rectangle(self.positions_m[nodes])
        width_m = 2 * np.abs(ring_m - ring_m.mean()).min()
        if width_m < 7 and not graph.is_reserved[nodes].any():
            perturbation = self._add_perturbation(nodes)
            true_id = graph.true_ids[node]
            graph.add_polyline(ring_m, node, true_id=true_id, salience=-1, added_by=perturbation, is_ring=True)

    def _sample_parallel_line(self, node: int, length_m: float, left_offset_m: float) -> Complexes:
        """Return a line roughly parallel to a true one, from ``node`` up to the next corner."""
        runs = (self.graph.get_run(node, length_m, direction) for direction in self.rng.permutation((1, -1)))
        nodes = max(runs, key=len)
        nodes = _truncate_at_first(nodes, self._compute_tangent_cosines(nodes, node) < 0.85)
        drift_m = np.linspace(0, self.rng.normal(0, 0.02) * len(nodes) * NODE_SPACING_M, len(nodes))
        return self.positions_m[nodes] + 1j * self.tangents[node] * (left_offset_m + drift_m)

    def _add_parallel_divider(self, node: int) -> None:
        """Add a false lane line, parking line or edge line."""
        is_divider = self.graph.category_ids[node] == DIVIDER_ID
        side = self.rng.choice((-1, 1)) if is_divider else np.copysign(1, self._compute_route_offset_m(node))
        min_offset_m = 1.5 if is_divider else 0.2
        offset_m = self.rng.uniform(min_offset_m, 2.6) if self.rng.random() < 0.5 else self.rng.normal(3.3, 0.4)
        if is_divider and self.rng.random() < 0.5:  # A false lane tends to start where the true ones do.
            node = int(self.graph.advance_nodes(node, int(self.rng.choice((-100, 100)))))
        positions_m = self._sample_parallel_line(node, self._sample_length_m(25), side * offset_m)
        self._add_false_divider(positions_m, node, self._sample_false_salience())

    def _add_false_divider(self, positions_m: Complexes, node: int, salience: float) -> None:
        """Add a divider, unless it is very short or mostly coincides with a true one."""
        if len(positions_m) > 3:
            distances_m, nearest = self.node_tree.query(to_xy(positions_m[::4]))
            if ((distances_m < 1) & (self.graph.category_ids[nearest] == DIVIDER_ID)).mean() < 0.5:
                self.graph.add_polyline(positions_m, node, category_id=DIVIDER_ID, salience=salience)

    def _add_outer_boundary(self, node: int) -> None:
        """Add a false boundary off the road, as caused by a wall, a hedge or a car park's edge."""
        left_offset_m = -np.copysign(self.rng.uniform(2, 9), self._compute_route_offset_m(node))
        positions_m = self._sample_parallel_line(node, self._sample_length_m(20), left_offset_m)
        if len(positions_m) > 3:
            self.graph.add_polyline(positions_m, node, salience=self._sample_false_salience())

    def _add_island(self, node: int) -> None:
        """Add a false narrow median around a divider."""
        nodes = self.graph.get_run(node, self._sample_length_m(18))
        if len(nodes) > 6 and abs(self._compute_route_offset_m(node)) > 1.5:
            offsets_m = 1j * self.tangents[nodes] * self.rng.uniform(0.3, 0.9)
            ring_m = np.append(self.positions_m[nodes] + offsets_m, (self.positions_m[nodes] - offsets_m)[::-1])
            salience = self._sample_false_salience()
            self.graph.add_polyline(ring_m, node, category_id=BOUNDARY_ID, salience=salience, is_ring=True)

    def _add_side_road_markings(self, start: int, end: int) -> None:
        """Randomly add a false crossing and a false center line to the side road between two nodes."""
        chord_m = self.positions_m[end] - self.positions_m[start]
        outward = -1j * self.tangents[start] * np.copysign(1, self._compute_route_offset_m(start))
        near_m, far_m = self.rng.uniform(0, 2) + np.array([0, self.rng.uniform(2.2, 4)])
        corners_m = chord_m * np.array([0.2, 0.8, 0.8, 0.2]) + outward * np.array([near_m, near_m, far_m, far_m])
        if self.rng.random() < self.detector.phantoms_per_km / 120:
            self._add_false_crossing(self.positions_m[start] + corners_m, start)
        if self.rng.random() < self.detector.phantoms_per_km / 25:
            origin_m = self.positions_m[start] + chord_m * self.rng.normal(0.5, 0.07) + outward * self.rng.uniform(2, 7)
            positions_m = origin_m + outward * np.arange(0, 15, NODE_SPACING_M)
            self._add_false_divider(positions_m, start, self._sample_false_salience() + 3.5)

    def _add_false_crossing(self, corners_m: Complexes, node: int) -> None:
        """Add a crossing, unless a true one is near its center."""
        if not (self.graph.category_ids[self._find_nodes_near(corners_m.mean(), 2.5)] == CROSSING_ID).any():
            ring_m = _resample_ring(corners_m)
            salience = self._sample_false_salience()
            self.graph.add_polyline(ring_m, node, category_id=CROSSING_ID, salience=salience, is_ring=True)

    def _add_crossing_from_boundary(self, node: int) -> None:
        """Add a false crossing perpendicular to a boundary, usually next to a corner."""
        nodes = self.graph.get_run(node, 40)
        has_turned = self._compute_tangent_cosines(nodes, node) < 0.9
        if not has_turned.any() and self.rng.random() < 0.8:
            return
        node = int(nodes[max(0, int(has_turned.argmax()) - 4)])
        span_m = 1j * np.copysign(self.rng.uniform(5, 14), self._compute_route_offset_m(node))
        width_m = self.rng.uniform(2.2, 4.5)
        corners_m = self.positions_m[node] + self.tangents[node] * np.array([0, span_m, span_m + width_m, width_m])
        self._add_false_crossing(corners_m, node)
