"""The conventions that a drive may follow by mistake, each with the motion that it implies."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laneweave.fleet.screening.motion import PlanarPoses, Transforms
from laneweave.geometry.complex_plane import Complexes

FOOT_M = 0.3048
FLIPPED_Y_CAUSE = "y is flipped (it points right): negate the y of every point"


class AxesHypothesis(NamedTuple):
    """The ego position of a point x + iy is ``factor`` times it, or times its conjugate if ``is_mirrored``."""

    cause: str
    factor: complex
    is_mirrored: bool = False

    def convert_transforms(self, transforms: Transforms) -> Transforms:
        """Express transforms between ego frames in the axes and the unit of the points."""
        translations = transforms.translations_m / self.factor
        if self.is_mirrored:
            return Transforms(transforms.rotations.conj(), translations.conj())
        return Transforms(transforms.rotations, translations)


class PoseHypothesis(NamedTuple):
    """The true poses, if ``cause`` applies."""

    cause: str
    poses: PlanarPoses


# Within each sequence, the more common mistake comes first and wins a tie.
LONGITUDINAL_AXES = (
    AxesHypothesis(FLIPPED_Y_CAUSE, 1, is_mirrored=True),
    AxesHypothesis("x points backwards and y right: negate the x and y of every point", -1),
    AxesHypothesis("x is flipped (it points backwards): negate the x of every point", -1, is_mirrored=True),
)
"""Mistakes that leave lines along the road consistent, so that a good score does not exclude them."""
TRANSVERSE_AXES = (
    AxesHypothesis(
        "the axes are x right and y forward, as in lidar or camera axes: replace each [x, y] with [y, -x], "
        "or for a result file set producer (--producer) to maptr-nuscenes, vad or sparsedrive",
        -1j,
    ),
    AxesHypothesis("the axes x and y are swapped: replace each [x, y] with [y, x]", 1j, is_mirrored=True),
    AxesHypothesis(
        "the axes are x left and y backward: replace each [x, y] with [-y, x], "
        "or for a result file set producer (--producer) to maptr-av2, streammapnet or maptracker",
        1j,
    ),
    AxesHypothesis(
        "the axes are x right and y backward, as in an image: replace each [x, y] with [-y, -x]", -1j, is_mirrored=True
    ),
)
POINT_UNITS = (
    AxesHypothesis("the points are in feet: multiply them by 0.3048", FOOT_M),
    AxesHypothesis("the points are in decimetres, or in pixels of 0.1 m: convert them to metres", 0.1),
)
POSITION_UNITS_M = {"centimetres": 0.01, "millimetres": 0.001, "feet": FOOT_M}
UNKNOWN_HEADING_CAUSE = (
    "the yaw is in degrees, is missing, or belongs to a rotated sensor: "
    "give the heading of the vehicle's x axis in radians, anticlockwise from the site's x axis"
)


def iterate_heading_hypotheses(poses: PlanarPoses) -> Iterator[PoseHypothesis]:
    """Yield the mistakes that turn the heading away from the direction of travel."""
    positions_m, headings = poses
    headings_by_cause: dict[str, Complexes] = {
        "the yaw is a compass heading (clockwise from north): replace it with pi/2 - yaw": 1j * headings.conj(),
        "the yaw is negated (clockwise): replace it with -yaw": headings.conj(),
        "the yaw is measured from the y axis, or is that of a sensor facing right: add pi/2 to it": 1j * headings,
        "the yaw is that of a sensor facing left: subtract pi/2 from it": -1j * headings,
        "the yaw points backwards: add pi to it": -headings,
    }
    for cause, true_headings in headings_by_cause.items():
        yield PoseHypothesis(cause, PlanarPoses(positions_m, true_headings))
    yield PoseHypothesis(
        "the poses are inverse (from the site's frame to the vehicle's): invert each pose",
        PlanarPoses(-positions_m * headings.conj(), headings.conj()),
    )
    yield PoseHypothesis(
        "the x and y of the positions are swapped (north before east): swap them",
        PlanarPoses(1j * positions_m.conj(), headings),
    )
    yield PoseHypothesis(
        "the y of the positions is flipped (a left-handed frame): negate it", PlanarPoses(positions_m.conj(), headings)
    )


def build_course_hypothesis(poses: PlanarPoses) -> PoseHypothesis:
    """Return the poses with the direction of travel as their heading, which stands in for any other yaw fault."""
    return PoseHypothesis(
        UNKNOWN_HEADING_CAUSE, PlanarPoses(poses.positions_m, np.exp(1j * np.angle(np.gradient(poses.positions_m))))
    )
