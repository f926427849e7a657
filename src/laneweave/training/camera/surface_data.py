"""The frames that a surface model trains on. Their surface maps are computed once, and stored for a resumed run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.camera.settings import CameraSettings
from laneweave.camera.surface_maps import create_surface_source
from laneweave.model.cameras import CameraLog
from laneweave.runtime.progress import Progress
from laneweave.training.array_files import write_array
from laneweave.training.camera.surface_errors import exaggerate_thin_classes
from laneweave.training.camera.surface_towns import load_or_simulate_town

MAX_TOWN_COUNT = 10_000


@dataclass
class SurfaceData:
    """Logs, and the file and row of each of their frames' surface maps."""

    logs: list[CameraLog]
    locations: list[tuple[Path, int]]
    segmented_frame_count: int = 0

    def read_surface_map(self, frame_id: int) -> np.ndarray:
        path, row = self.locations[frame_id]
        surface_map = np.array(np.load(path, "r")[row])
        if frame_id >= self.segmented_frame_count:
            return exaggerate_thin_classes(surface_map, np.random.default_rng(frame_id))
        return surface_map

    def add_camera_logs(
        self,
        logs: Sequence[CameraLog],
        directory: Path,
        settings: CameraSettings,
        segmenter: SurfaceSegmenter,
        progress: Progress,
    ) -> None:
        """Segment the images of ``logs``."""
        compute_surface_map = create_surface_source(logs, segmenter, settings)
        frame_count = sum(len(log.frames) for log in logs)
        for frame_id in progress(range(frame_count), "Segmenting", frame_count):
            path = directory / f"frame-{frame_id}.npy"
            if not path.exists():
                write_array(path, compute_surface_map(frame_id)[None])
            self.locations.append((path, 0))
        self.logs.extend(logs)
        self.segmented_frame_count = frame_count

    def add_towns(self, count: int, directory: Path, settings: CameraSettings, seed: int, progress: Progress) -> None:
        """Simulate the surface maps of ``count`` generated towns."""
        for index in progress(range(count), "Simulating towns", count):
            logs, path = load_or_simulate_town(directory, index, seed, settings)
            self.logs.extend(logs)
            self.locations.extend((path, row) for row in range(sum(len(log.frames) for log in logs)))
