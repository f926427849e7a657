"""Training on the ground truth and window of a paper's protocol, cut from a dataset's own records."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from laneweave.evaluation.protocols.definitions import get_protocol
from laneweave.evaluation.protocols.patch import LayerIndex
from laneweave.formats.detections.producers import NOMINAL_EGO_FROM_LIDAR
from laneweave.formats.ground_truth import LazyTruthMap, read_map_layers
from laneweave.model import MapElement, Window
from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraLog
from laneweave.runtime.errors import InputError


class ProtocolTruth:
    """The ground truth of the protocol ``name``. Each map is read once."""

    def __init__(self, name: str) -> None:
        self._protocol = get_protocol(name)
        self._load_index = cache(lambda path: LayerIndex(read_map_layers(path)))

    def find_origin_x_m(self, logs: Sequence[CameraLog]) -> float:
        """Return how far ahead of the ego origin the protocol centres its window in ``logs``, which are not empty."""
        first_path, *_ = map(_get_truth_path, logs)
        is_nuscenes = self._load_index(first_path).layers.dataset == "nuScenes"
        return float(NOMINAL_EGO_FROM_LIDAR[0, 3]) if is_nuscenes and self._protocol.centers_on_lidar else 0.0

    def cut_frame_truth(self, log: CameraLog, window: Window, site_from_ego: Floats) -> list[MapElement]:
        """Return the elements in ``window`` at a (4, 4) pose of ``log``, in the ego frame."""
        return self._protocol.cut_frame_truth(self._load_index(_get_truth_path(log)), window, site_from_ego)


def _get_truth_path(log: CameraLog) -> Path:
    if not isinstance(log.truth, LazyTruthMap):
        raise InputError(
            f"protocol (--protocol) needs logs from read_camera_logs with nuScenes or Argoverse 2 maps, but the log "
            f"{log.name!r} has no map file"
        )
    return log.truth.path
