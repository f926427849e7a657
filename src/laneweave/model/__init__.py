"""The data model: frozen records in float64 metres, validated on construction."""

from laneweave.model.categories import BOUNDARY, CROSSING, DIVIDER
from laneweave.model.drive import Drive, Frame, Trajectory
from laneweave.model.element import Element
from laneweave.model.lane import Lane, MapLane, Side
from laneweave.model.lines import Lines
from laneweave.model.map import Map, MapElement, World
from laneweave.model.pose import Pose
from laneweave.model.reference import Reference
from laneweave.model.spans import AttributeSpan
from laneweave.model.window import Window

__all__ = [
    "BOUNDARY",
    "CROSSING",
    "DIVIDER",
    "AttributeSpan",
    "Drive",
    "Element",
    "Frame",
    "Lane",
    "Lines",
    "Map",
    "MapElement",
    "MapLane",
    "Pose",
    "Reference",
    "Side",
    "Trajectory",
    "Window",
    "World",
]
