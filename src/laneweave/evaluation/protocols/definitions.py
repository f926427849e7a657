"""The protocols by name: each one's ground truth for a frame, and its rules for matching."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import shapely

from laneweave.evaluation.protocols.maptrv2 import build_maptrv2_truth
from laneweave.evaluation.protocols.patch import LayerIndex, Patch, get_points_m
from laneweave.evaluation.protocols.streammapnet import build_streammapnet_truth
from laneweave.model import MapElement, Window
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

LONG_RANGE_WINDOW = Window.parse("100x50")


class MatchingRules(NamedTuple):
    """How detections are compared with the ground truth. The defaults are laneweave's."""

    thresholds_m: tuple[float, float, float] = (0.5, 1.0, 1.5)
    samples_per_line: int = 100
    dimensions: int = 2
    buffer_m: float | None = None
    """If set, two lines match only if their flat-capped buffers of this half width touch."""


@dataclass(frozen=True)
class Protocol:
    """A project's way of scoring frames."""

    build_truth: Callable[[Patch], dict[str, list[shapely.LineString]]]
    rules: MatchingRules
    long_range_thresholds_m: tuple[float, float, float] | None = None
    """If set, they replace ``rules.thresholds_m`` in ``LONG_RANGE_WINDOW``."""
    centers_on_lidar: bool = False
    """Whether the window on nuScenes is centred on the lidar, as opposed to the ego origin."""

    def get_rules(self, window: Window) -> MatchingRules:
        """Return the rules that the project uses with ``window``."""
        if self.long_range_thresholds_m and window == LONG_RANGE_WINDOW:
            return self.rules._replace(thresholds_m=self.long_range_thresholds_m)
        return self.rules

    def cut_frame_truth(self, index: LayerIndex, window: Window, site_from_ego: Floats) -> list[MapElement]:
        """Return the ground truth in ``window`` at a (4, 4) pose, in the ego frame."""
        lines_by_category = self.build_truth(Patch(index, window, site_from_ego))
        return [MapElement(name, get_points_m(line)) for name, lines in lines_by_category.items() for line in lines]


PROTOCOLS = {
    "maptrv2": Protocol(build_maptrv2_truth, MatchingRules(buffer_m=2.0), centers_on_lidar=True),
    "streammapnet": Protocol(build_streammapnet_truth, MatchingRules(samples_per_line=200), (1.0, 1.5, 2.0)),
}


def get_protocol(name: str) -> Protocol:
    """Return ``PROTOCOLS[name]``, or raise an ``InputError`` that lists the protocols."""
    if name not in PROTOCOLS:
        raise InputError(f"protocol (--protocol) must be {' or '.join(PROTOCOLS)}, got {name!r}")
    return PROTOCOLS[name]
