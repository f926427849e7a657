"""Parallel generation of training examples for the three networks."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from laneweave.association.drive_subset import build_drive_subsets
from laneweave.association.pipeline import Evidence, build_evidence
from laneweave.engines.learned.engine import apply_join_network, apply_vertex_network
from laneweave.engines.learned.features import build_vertex_inputs
from laneweave.engines.learned.weights import JOIN_NETWORK, NETWORK_NAMES, VERTEX_NETWORK, MergerWeights
from laneweave.engines.postprocessing import build_polylines
from laneweave.model import Map
from laneweave.model.arrays import Ints
from laneweave.model.categories import CROSSING_ID
from laneweave.runtime.progress import Progress
from laneweave.runtime.workers import WorkerPool
from laneweave.training.merger.labels import (
    compute_join_targets,
    compute_line_targets,
    compute_vertex_targets,
    match_vertices,
)
from laneweave.training.scenes import SCENES_PER_BATCH, SceneSource, TrainingScene

MAX_CHUNKS = 128
"""Recorded drives are pickled and sent to a worker once per chunk of work."""

Example = dict[str, np.ndarray]
"""One scene's network inputs by name, and ``targets``. The first axis indexes vertices, endpoint pairs or lines."""


@dataclass(frozen=True)
class ExampleJob:
    """Everything that determines the examples for one network."""

    network_name: str
    scenes: SceneSource
    weights: MergerWeights
    """The networks that run before this one."""
    seed: int


def generate_examples(job: ExampleJob, scene_count: int, progress: Progress) -> list[Example]:
    """Return the examples of ``scene_count`` scenes, rounded up to full batches, whatever the core count."""
    batch_count = -(-scene_count // SCENES_PER_BATCH)
    chunks = np.array_split(np.arange(batch_count), min(batch_count, MAX_CHUNKS))
    with WorkerPool() as pool:
        results = pool.map_jobs(partial(_generate_chunk, job), chunks, len(chunks))
        tracked_results = progress(results, f"Making examples for {job.network_name}", len(chunks))
        return [example for examples in tracked_results for example in examples]


def _generate_chunk(job: ExampleJob, batch_indices: Ints) -> list[Example]:
    examples = []
    for batch_index in batch_indices:
        rng = np.random.default_rng([job.seed, NETWORK_NAMES.index(job.network_name), batch_index])
        for scene in job.scenes.sample_batch(rng):
            example = build_example(job.network_name, scene, job.weights)
            if example is not None and len(example["targets"]):
                examples.append(example)
    return examples


def build_example(network_name: str, scene: TrainingScene, weights: MergerWeights) -> Example | None:
    """Run the engine up to a network, and return its inputs and targets, or None if there is no candidate line."""
    evidence = build_evidence(build_drive_subsets(scene.drives))
    if not len(evidence.candidates.vertices):
        return None
    if network_name == VERTEX_NETWORK:
        return _build_vertex_example(evidence, scene.truth)
    if network_name == JOIN_NETWORK:
        return _build_join_example(evidence, scene.truth, weights)
    return _build_line_example(evidence, scene.truth, weights)


def _build_vertex_example(evidence: Evidence, truth: Map) -> Example:
    """Indices are relative to their own row, which lets them use narrow dtypes and survive concatenation."""
    matches = match_vertices(evidence, truth)
    features, along, beside = build_vertex_inputs(evidence)
    rows = np.arange(len(features))
    return {
        "features": features.astype(np.float16),
        "along": (along.transpose(1, 0, 2) - rows[:, None, None]).astype(np.int16),
        "beside": (beside - 2 * rows[:, None]).astype(np.int32),
        "targets": compute_vertex_targets(evidence.candidates, matches).astype(np.float16),
    }


def _build_join_example(evidence: Evidence, truth: Map, weights: MergerWeights) -> Example:
    matches = match_vertices(evidence, truth)  # Before the vertex network moves the vertices.
    predictions = apply_vertex_network(evidence, weights)
    targets = compute_join_targets(predictions.segments, predictions.endpoint_pairs, matches)
    return {"features": predictions.build_join_features(), "targets": targets}


def _build_line_example(evidence: Evidence, truth: Map, weights: MergerWeights) -> Example:
    vertices = evidence.candidates.vertices
    predictions = apply_vertex_network(evidence, weights)
    paths = apply_join_network(vertices, predictions, weights)
    targets = compute_line_targets(build_polylines(evidence.observations, vertices, paths), paths.categories, truth)
    is_known_category = paths.categories <= CROSSING_ID
    features = predictions.build_line_features(paths)
    return {"features": features[is_known_category], "targets": targets[is_known_category]}
