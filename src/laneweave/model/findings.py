"""The result of checking one drive on its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DriveFinding:
    """A drive that was refused, or whose time offset was corrected.

    Attributes:
        fault: The evidence, likely cause and remedy if the drive was refused. The drive is then not in the map.
        time_offset_s: By how much the poses were ahead of the detections. Each frame got the pose that was recorded
            this much earlier. It is 0 if the poses were not changed.
    """

    drive: str
    site: str | None
    fault: str | None = None
    time_offset_s: float = 0.0
