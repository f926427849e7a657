"""Camera logs from nuScenes, Argoverse 2 or a custom rig, with the layout detected from the files."""

from laneweave.formats.cameras.reader import count_dropped, read_camera_logs
from laneweave.formats.cameras.validation import checked_log

__all__ = ["checked_log", "count_dropped", "read_camera_logs"]
