"""The layers that show the differences between two maps on a page or an image."""

from collections.abc import Sequence

from laneweave.fleet.map_diff import Difference
from laneweave.model import MapElement
from laneweave.model.arrays import Floats
from laneweave.visualization.scene import COLORS_BY_CHANGE, OLD_POSITION_COLOR, Overlay


def build_change_overlays(differences: Sequence[Difference]) -> list[Overlay]:
    """Return a layer for each kind of change that occurs, over one with the old position of each moved line."""
    old_elements = [
        _to_element(difference, difference.old_points, difference.old_id)
        for difference in differences
        if difference.kind == "moved" and difference.old_points is not None
    ]
    overlays = [Overlay("Old position", OLD_POSITION_COLOR, old_elements)]
    for kind, color in COLORS_BY_CHANGE.items():
        elements = [
            _to_element(change, change.points, change.old_id if change.new_id is None else change.new_id)
            for change in differences
            if change.kind == kind
        ]
        overlays.append(Overlay(kind.title(), color, elements))
    return [overlay for overlay in overlays if overlay.elements]


def _to_element(difference: Difference, points_m: Floats, element_id: int | str | None) -> MapElement:
    attributes = {"shift": f"{difference.shift_m:.2f} m"} if difference.shift_m else {}
    if difference.old_points is not None:
        x_m, y_m = difference.old_points[len(difference.old_points) // 2, :2]
        attributes["old position"] = f"{x_m:.1f}, {y_m:.1f}"
    return MapElement(difference.category, points_m, difference.score, attributes, element_id)
