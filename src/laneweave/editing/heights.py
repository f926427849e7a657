"""Heights for the points that were drawn in a planar editor."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from laneweave.editing.lane_geometry import list_lines_m, match_dimensions, replace_lines
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import Map
from laneweave.model.arrays import Floats


class HeightField:
    """The heights of an exported map's vertices."""

    def __init__(self, map_: Map) -> None:
        lines_m = [element.points for element in map_.elements]
        lines_m += [line_m for lane in map_.lanes for line_m in list_lines_m(lane)]
        self._points_m = np.vstack([np.empty((0, 3)), *(line_m for line_m in lines_m if line_m.shape[1] == 3)])

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._points_m[:, :2])

    def restore_heights(self, edited: Map) -> Map:
        """Give the height of the nearest exported vertex to each point that has none, or the 0 of an editor.

        If the export is planar, a line whose heights are all 0 becomes planar, and so does every lane.
        """
        elements = [replace(element, points=self._restore_line(element.points)) for element in edited.elements]
        lanes = [
            replace_lines(lane, *map(self._restore_line, list_lines_m(lane)))
            if len(self._points_m)
            else match_dimensions(lane, 2)
            for lane in edited.lanes
        ]
        return replace(edited, elements=elements, lanes=lanes)

    def _restore_line(self, line_m: Floats) -> Floats:
        points_m = pad_to_3d(line_m).copy()
        is_missing = points_m[:, 2] == 0
        if not len(self._points_m):
            return line_m[:, :2] if is_missing.all() else line_m
        if is_missing.any():
            points_m[is_missing, 2] = self._points_m[self._tree.query(points_m[is_missing, :2])[1], 2]
        return points_m
