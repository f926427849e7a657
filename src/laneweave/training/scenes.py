"""Training scenes: drives with their ground truth, either simulated or recorded by the user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from laneweave.association.visibility import estimate_window
from laneweave.evaluation.pairing import MapSource, find_drive_truth, load_truth_maps
from laneweave.model import Drive, Map, Window, World
from laneweave.model.arrays import Ints
from laneweave.runtime.errors import InputError
from laneweave.simulation.fleet import simulate
from laneweave.simulation.ground_truth import GroundTruthIndex
from laneweave.simulation.town import generate_town

SCENES_PER_BATCH = 8
"""Scenes are generated in batches, so that several can share one town."""
MAX_RECORDED_FRAMES = 300
PAPER_PRESET_PROBABILITIES = {"mixed": 0.15, "realistic": 0.0, "paper": 1.0}
"""By training preset, the probability that a scene uses the simulator's ``paper`` preset in place of ``realistic``."""


class TrainingScene(NamedTuple):
    """Drives to merge into one map, and the ground truth clipped to their windows."""

    drives: Sequence[Drive]
    truth: Map
    true_ids: Sequence[Ints] = ()
    """As in ``Simulation``, or empty if unknown."""


class SceneSource(Protocol):
    """A picklable sampler of scenes."""

    def sample_batch(self, rng: np.random.Generator) -> Iterator[TrainingScene]:
        """Yield ``SCENES_PER_BATCH`` scenes that depend on ``rng`` alone."""
        ...


@dataclass(frozen=True)
class SimulatedScenes:
    """A ``SceneSource`` with a new town, or one of ``worlds``, per batch and a new random detector per scene."""

    preset: str
    worlds: Sequence[World] = ()

    def sample_batch(self, rng: np.random.Generator) -> Iterator[TrainingScene]:
        seed = int(rng.integers(2**32, 2**62))
        world = self.worlds[seed % len(self.worlds)] if self.worlds else generate_town(seed, size_m=350.0)
        for _ in range(SCENES_PER_BATCH):
            scenario = rng.choice(("drive", "short_drive", "fleet"), p=(0.86, 0.07, 0.07))
            simulation = simulate(
                world,
                preset="paper" if rng.random() < PAPER_PRESET_PROBABILITIES[self.preset] else "realistic",
                drives=int(rng.integers(3, 9)) if scenario == "fleet" else 1,
                seed=int(rng.integers(2**32, 2**62)),
                duration_s=rng.uniform(0.5, 3) if scenario == "short_drive" else rng.uniform(12, 25),
                pose_error_m=rng.uniform(0, 0.3) if scenario == "fleet" else 0.0,
            )
            yield TrainingScene(simulation.drives, simulation.truth, simulation.true_ids)


class RecordedScenes:
    """A ``SceneSource`` that augments recorded drives by random cropping in time, frame subsampling and mirroring."""

    def __init__(self, drives: Sequence[Drive], truth: MapSource) -> None:
        """Pair each drive with the truth map named after it or after its site, or with the only one."""
        truth_indices = {name: GroundTruthIndex(map_) for name, map_ in load_truth_maps(truth).items()}
        self._scenes: list[tuple[Drive, Window, Map]] = []
        for drive in drives:
            truth_index = find_drive_truth(drive, truth_indices)
            if truth_index is None:
                raise InputError(f"no truth map is named after the drive {drive.name!r} or after its site")
            window = estimate_window(drive)
            visible_truth = truth_index.clip_to_windows(window, drive.site_from_ego)
            if not visible_truth.elements:
                raise InputError(
                    f"truth (--truth) has no line in the windows of the drive {drive.name!r}: "
                    "check that both use the same site frame"
                )
            self._scenes.append((drive, window, visible_truth))

    def sample_batch(self, rng: np.random.Generator) -> Iterator[TrainingScene]:
        for index in rng.integers(len(self._scenes), size=SCENES_PER_BATCH):
            drive, window, truth = self._scenes[index]
            frame_count = min(MAX_RECORDED_FRAMES, int(np.ceil(len(drive) * rng.uniform(0.5, 1.0))))
            first_frame = rng.integers(len(drive) - frame_count + 1)
            stride = rng.choice((1, 2, 4), p=(0.7, 0.2, 0.1))
            drive = drive.take(np.arange(first_frame, first_frame + frame_count, stride))
            truth = GroundTruthIndex(truth).clip_to_windows(window, drive.site_from_ego)
            yield _mirror_scene(drive, truth) if rng.random() < 0.5 else TrainingScene([drive], truth)


def _mirror_scene(drive: Drive, truth: Map) -> TrainingScene:
    """Negate y in both the site frame and the ego frame."""
    signs = np.array([1.0, -1.0, 1.0, 1.0])
    lines = replace(drive.lines, points_m=drive.lines.points_m * signs[: drive.lines.points_m.shape[1]])
    mirrored_drive = replace(drive, site_from_ego=drive.site_from_ego * np.outer(signs, signs), lines=lines)
    elements = [
        replace(element, points=element.points * signs[: element.points.shape[1]]) for element in truth.elements
    ]
    return TrainingScene([mirrored_drive], Map(elements))
