"""The input of the change network: what the passes and both maps have around nodes along each line."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import logit

from laneweave.association.sampling import STEP_M
from laneweave.fleet.map_samples import SAMPLE_SPACING_M, MapSamples
from laneweave.fleet.prior import profiles
from laneweave.fleet.prior.candidates import Correspondence
from laneweave.fleet.prior.evidence import CONFIRMED_DISTANCE_M, LineEvidence, PassObserver
from laneweave.fleet.prior.profiles import BIN_COUNT, ProfileSource
from laneweave.geometry.complex_plane import to_complex
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID

NODE_STRIDE = 4
"""The number of samples from one node to the next."""
NODES_PER_CHUNK = 4096
CONTEXT_RADIUS_M = 15.0
CONTEXT_NODE_COUNT = 48
CONTEXT_PSEUDO_COUNT = 4
MAX_CONTEXT_RANGE_M = 12.0
"""A prior line this close to a pose shows how well the passes detect the lines around it."""
MAX_RANGE_M = 25.0
END_SCALE_M = 4.0
CURVATURE_SAMPLE_COUNT = 6


class NodeFeatures(NamedTuple):
    """Of N nodes, in order of element. The scales and caps are part of the fit."""

    element_indices: Ints
    profiles: np.ndarray
    """(N, P, BIN_COUNT) histograms of lateral offsets."""
    signed: np.ndarray
    """(N, S) values that change sign with the line's direction."""
    unsigned: np.ndarray
    """(N, U)"""

    def build_inputs(self, *, is_reversed: bool) -> np.ndarray:
        """Return the network's (N, D) input, for the lines as they are or in their opposite direction."""
        sign = -1 if is_reversed else 1
        columns = (self.profiles[:, :, ::sign].reshape(-1, self.profiles[0].size), sign * self.signed, self.unsigned)
        return np.hstack(columns, dtype=np.float32)


def select_nodes(samples: MapSamples, element_indices: Iterable[int]) -> Ints:
    """Return every ``NODE_STRIDE``-th sample of some elements, centered on each."""
    element_rows = map(samples.get_rows, element_indices)
    nodes = (rows[(len(rows) - 1) % NODE_STRIDE // 2 :: NODE_STRIDE] for rows in element_rows)
    return np.concatenate([np.empty(0, np.int64), *nodes])


class FeatureExtractor:
    """Measures the lines of either map of ``correspondence``."""

    def __init__(self, correspondence: Correspondence, observer: PassObserver) -> None:
        self._correspondence = correspondence
        self._observer = observer
        prior = correspondence.prior
        observations = observer.observations
        self._frames = observations.visibility.frames
        self._detections = ProfileSource(observations.samples, self._frames["drive"], self._frames["weight"], STEP_M)
        self._prior_lines = ProfileSource.from_map(prior, observer.get_category_ids(prior), observations.origin_m)
        self._pose_tree = KDTree(np.column_stack((self._frames["x"], self._frames["y"])) + observations.origin_m)
        nodes = select_nodes(prior, range(len(prior.elements)))
        self._context_rows = nodes[self._pose_tree.query(prior.points_m[nodes, :2])[0] < MAX_CONTEXT_RANGE_M]
        self._context_tree = KDTree(prior.points_m[self._context_rows, :2])
        self._end_tree = KDTree(prior.points_m[np.append(prior.offsets[:-1], prior.offsets[1:] - 1), :2])
        residuals_m = np.abs(correspondence.shifts_m[self._context_rows])
        residuals_m = residuals_m[~np.isnan(residuals_m)]
        weight_sums = [observations.samples[name].sum() + 1e-9 for name in ("weight", "observation_weight")]
        self._fleet_values = {
            "fleet_confidence": weight_sums[0] / weight_sums[1],
            "fleet_residual": 4 * np.median(residuals_m).clip(0.05, 0.5) if len(residuals_m) else 1.0,
        }

    def extract_features(self, samples: MapSamples, rows: Ints, evidence: LineEvidence) -> NodeFeatures:
        """Return the features of the nodes ``rows`` of ``samples``. Each has at least one pass in ``evidence``."""
        chunks = [
            self._extract_chunk(samples, rows[start : start + NODES_PER_CHUNK], evidence)
            for start in range(0, len(rows), NODES_PER_CHUNK)
        ]
        return NodeFeatures._make(map(np.concatenate, zip(*chunks, strict=True)))

    def _extract_chunk(self, samples: MapSamples, rows: Ints, evidence: LineEvidence) -> NodeFeatures:
        passes, offsets = evidence.select_samples(rows)
        groups = (
            _summarize_passes(passes, offsets),
            _describe_shape(samples, rows),
            self._describe_match(samples, rows),
            self._describe_viewpoint(samples, rows),
            self._describe_context(samples, rows),
            self._fleet_values,
        )
        values = {name: np.broadcast_to(value, len(rows)) for group in groups for name, value in group.items()}
        signed = [values.pop(name) for name in list(values) if name.startswith("signed_")]
        return NodeFeatures(
            samples.get_element_indices(rows),
            self._measure_profiles(samples, rows, passes, offsets),
            np.stack(signed, axis=1, dtype=np.float32),
            np.stack(list(values.values()), axis=1, dtype=np.float32),
        )

    def _measure_profiles(self, samples: MapSamples, rows: Ints, passes: np.ndarray, offsets: Ints) -> np.ndarray:
        """Square roots and logarithms keep visible the few frames that contradict an error."""
        queries, category_ids = self._observer.build_queries(samples, rows)
        starts = offsets[:-1]
        sums = self._detections.measure_profiles(queries, category_ids, offsets, passes["drive"])
        ratios = sums / passes["visible_weight"][:, None, None]
        means = np.add.reduceat(ratios, starts) / np.diff(offsets)[:, None, None]
        lines = self._prior_lines.measure_profiles(queries, category_ids, np.arange(len(rows) + 1), 0 * rows)
        channels = (
            means[:, profiles.WEIGHT],
            means[:, profiles.OBSERVATION_WEIGHT],
            means[:, profiles.OTHER_CATEGORY_WEIGHT],
            np.maximum.reduceat(ratios[:, profiles.WEIGHT], starts),
            np.minimum.reduceat(ratios[:, profiles.WEIGHT], starts),
            lines[:, profiles.WEIGHT],
            lines[:, profiles.OTHER_CATEGORY_WEIGHT],
        )
        frame_counts = np.add.reduceat(sums[:, profiles.FRAME_WEIGHT], starts)
        scaled = [*(np.sqrt(channel.clip(0, 1.5)) for channel in channels), np.log1p(frame_counts.clip(0, 60)) / 3]
        return np.stack(scaled, axis=1, dtype=np.float32).reshape(len(rows), -1, BIN_COUNT)

    def _describe_match(self, samples: MapSamples, rows: Ints) -> dict[str, Floats]:
        """Describe the line that the new merge has at each node."""
        prior, observed, shifts_m, matches, is_new = self._correspondence
        is_prior = samples is prior
        shifts_m = shifts_m[rows] if is_prior else np.where(is_new[rows], np.nan, 0.0)
        is_matched = ~np.isnan(shifts_m)
        is_merged = is_matched | (not is_prior)
        merged_rows = (matches[rows] if is_prior else rows)[is_merged]
        scores = np.array([element.score for element in observed.elements])[observed.get_element_indices(merged_rows)]
        score_logits, end_proximities = np.zeros((2, len(rows)))
        score_logits[is_merged] = logit(scores.clip(0.02, 0.98)) / 3
        end_proximities[is_merged] = _compute_end_proximities(observed, merged_rows)
        return {
            "is_prior": np.full(len(rows), is_prior),
            "is_matched": is_matched,
            "signed_shift": np.nan_to_num(shifts_m),
            "shift": np.abs(np.nan_to_num(shifts_m)),
            "score_logit": score_logits,
            "merged_end_proximity": end_proximities,
            "prior_end_proximity": np.exp(-self._end_tree.query(samples.points_m[rows, :2])[0] / END_SCALE_M),
        }

    def _describe_viewpoint(self, samples: MapSamples, rows: Ints) -> dict[str, Floats]:
        """Describe the nearest pose."""
        ranges_m, nearest = self._pose_tree.query(samples.points_m[rows, :2])
        inverse_directions = samples.directions[rows].conj()
        local_m = to_complex(self._pose_tree.data[nearest] - samples.points_m[rows, :2]) * inverse_directions
        headings = self._frames["cos"][nearest] + 1j * self._frames["sin"][nearest]
        return {
            "range": np.minimum(ranges_m, MAX_RANGE_M) / 8,
            "pose_proximity": np.exp(-np.abs(local_m.imag) / 1.5),
            "signed_pose_offset": np.tanh(local_m.imag / 3),
            "heading_cosine": np.abs((headings * inverse_directions).real),
        }

    def _describe_context(self, samples: MapSamples, rows: Ints) -> dict[str, Floats]:
        """Describe the prior's other lines nearby. An error of the poses or the ground plane shifts them too."""
        prior, _, shifts_m, _, _ = self._correspondence
        distances_m, nearest = self._context_tree.query(
            samples.points_m[rows, :2], CONTEXT_NODE_COUNT, distance_upper_bound=CONTEXT_RADIUS_M
        )
        context = np.append(self._context_rows, -1)[nearest]
        weights = np.maximum(1 - distances_m / CONTEXT_RADIUS_M, 0)
        if samples is prior:
            weights *= prior.get_element_indices(context) != prior.get_element_indices(rows)[:, None]
        cosines = (np.append(prior.directions, 0)[context] * samples.directions[rows, None].conj()).real
        offsets_m = np.sign(cosines) * np.append(shifts_m, np.nan)[context]
        shift_weights = weights * (np.abs(cosines) > 0.8) * ~np.isnan(offsets_m)

        def compute_mean(values: np.ndarray, value_weights: Floats) -> Floats:
            return np.asarray((values * value_weights).sum(axis=1) / (value_weights.sum(axis=1) + CONTEXT_PSEUDO_COUNT))

        return {
            "context_weight": np.log1p(weights.sum(axis=1)) / 2,
            "context_missing": 2 * compute_mean(np.isnan(offsets_m), weights),
            "context_displaced": 2 * compute_mean(np.abs(offsets_m) > CONFIRMED_DISTANCE_M, weights),
            "signed_context_shift": 4 * compute_mean(np.nan_to_num(offsets_m).clip(-1, 1), shift_weights),
        }


def _summarize_passes(passes: np.ndarray, offsets: Ints) -> dict[str, Floats]:
    starts = offsets[:-1]
    counts = np.diff(offsets)
    ratios = passes["ratio"]
    ratio_sums = np.add.reduceat(ratios, starts)
    means_m, squares_m2 = (
        np.add.reduceat(ratios * passes["lateral_m"] ** power, starts) / (ratio_sums + 1e-9) for power in (1, 2)
    )
    return {
        "log_pass_count": np.log(np.minimum(counts, 10) / 4),
        "log_visible_weight": np.log(np.minimum(np.add.reduceat(passes["visible_weight"], starts) / counts, 8) / 2),
        "mean_ratio": ratio_sums / counts,
        "min_ratio": np.minimum.reduceat(ratios, starts),
        "log_max_ratio": np.log(np.maximum.reduceat(ratios, starts) + 0.01) / 3,
        "signed_lateral": means_m,
        "lateral_std": 4 * np.sqrt(np.maximum(squares_m2 - means_m**2, 0)),
    }


def _describe_shape(samples: MapSamples, rows: Ints) -> dict[str, Floats]:
    indices = samples.get_element_indices(rows)
    first_rows = samples.offsets[indices]
    stop_rows = samples.offsets[indices + 1]
    directions_before = samples.directions[np.maximum(rows - CURVATURE_SAMPLE_COUNT, first_rows)]
    directions_after = samples.directions[np.minimum(rows + CURVATURE_SAMPLE_COUNT, stop_rows - 1)]
    turns_rad = np.angle(directions_after * directions_before.conj())
    return {
        "is_boundary": samples.category_ids[rows] == BOUNDARY_ID,
        "is_crossing": samples.category_ids[rows] == CROSSING_ID,
        "log_length": np.log(np.minimum((stop_rows - first_rows) * SAMPLE_SPACING_M, 100) / 30),
        "end_proximity": _compute_end_proximities(samples, rows),
        "signed_turn": np.tanh(2 * turns_rad),
        "turn": np.abs(turns_rad),
    }


def _compute_end_proximities(samples: MapSamples, rows: Ints) -> Floats:
    """Return 1 for a sample at an end of its element, and less further from it."""
    indices = samples.get_element_indices(rows)
    sample_counts = np.minimum(rows - samples.offsets[indices], samples.offsets[indices + 1] - 1 - rows)
    return np.asarray(np.exp(-sample_counts * SAMPLE_SPACING_M / END_SCALE_M))
