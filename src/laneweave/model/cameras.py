"""Camera logs: image paths with their calibration and vehicle poses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from laneweave.model.arrays import Floats
from laneweave.model.map import Map
from laneweave.model.reference import Reference

SCENE_CLASSES = ("other", "sky", "road", "paint", "pavement", "terrain", "vehicle", "wall")
"""Class names of a rendered label image, indexed by pixel value."""


class Distortion(NamedTuple):
    """A lens distortion in OpenCV's conventions."""

    coefficients: tuple[float, ...]
    """For ``radial-tangential``, k1, k2, p1, p2[, k3[, k4, k5, k6]]. For ``fisheye``, k1, k2, k3, k4."""
    model: str = "radial-tangential"


@dataclass(frozen=True, eq=False)
class Shot:
    """One image and its calibration. The camera frame is x right, y down, z forward."""

    camera: str
    image: Path
    width_px: int
    height_px: int
    intrinsics: Floats
    """(3, 3). The centre of the top left pixel is at 0, 0."""
    ego_from_camera: Floats
    """(4, 4), into the ego frame at the timestamp of the ``CameraFrame``."""
    depth: Path | None = None
    """A 16-bit PNG of centimetres along the optical axis, 0 where unknown. It spans the image, at any resolution."""
    labels: Path | None = None
    """An 8-bit PNG of class ids. It spans the image, at any resolution."""
    distortion: Distortion | None = None
    """Applies to all of the shot's files. ``camera.images`` removes it, and leaves ``intrinsics`` unchanged."""
    mask: Path | None = None
    """An image that is 0 where the camera sees its own vehicle. It spans the image, at any resolution."""
    occluders: Path | None = None
    """An image that is not 0 where an object hides the ground. It spans the image, at any resolution."""


@dataclass(frozen=True, eq=False)
class CameraFrame:
    """The images of all cameras at one timestamp."""

    token: str
    timestamp_ns: int
    site_from_ego: Floats
    """(4, 4). The ego frame is x forward, y left, z up."""
    shots: tuple[Shot, ...]
    lidar: Callable[[], Floats] | None = None
    """Reads the (N, 3) lidar points in the ego frame."""
    accuracy_m: float | None = None
    """The standard deviation of the position on each axis, if the pose source reports it."""


@dataclass(frozen=True, eq=False)
class CameraLog:
    """One drive, with its frames in chronological order."""

    name: str
    site: str
    frames: tuple[CameraFrame, ...]
    split: str | None = None
    """``train``, ``val`` or ``test``, if the dataset defines splits."""
    calendar_time: bool = True
    """Whether timestamps are comparable between logs."""
    truth: Callable[[], Map] | None = None
    """Reads the ground truth in the site frame. Logs of one map share one callable, which caches its result."""
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Counts of dropped input by reason. The first log of a list also counts the logs that were dropped entirely."""
    reference: Reference | None = None
    """The site frame, if the poses were projected from GNSS fixes. They must then be planar."""
    ground_z_m: float = 0.0
    """The height of the road surface in the ego frame."""
