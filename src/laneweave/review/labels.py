"""Per-frame labels: a map clipped to each frame's window, in the vehicle's frame."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import shapely
from scipy.spatial import KDTree

from laneweave.geometry.clipping import MapClipper
from laneweave.geometry.footprints import compute_footprints
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.model import Element, Map, MapElement, Window
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.review import DOUBTFUL_ATTRIBUTE, ELEMENT_ID_ATTRIBUTE, get_feature_id
from laneweave.review.doubt import compute_element_doubts
from laneweave.review.element_checks import SUSPECTED_CHANGE_SEVERITY
from laneweave.review.samples import LineSamples

MAX_UNMAPPED_DISTANCE_M = 25.0
"""A position on the vehicle's axis that is further than this from every element is outside the map."""
AXIS_FRACTIONS = (0.05, 0.5, 0.95)
CHANGE_RADIUS_M = 1.5
MAX_RELATIVE_SLOPE = 0.05
"""A road may rise by this much per metre relative to the vehicle's plane, and still be on its level."""
FRAMES_PER_BATCH = 256


class LabelCutter:
    """Cuts labels from one map. A label's score is 1 minus the doubt of its element, and ignores any detections."""

    def __init__(self, map_: Map, window: Window, max_doubt: float) -> None:
        map_.check_length("the map to cut labels from")
        self.map = map_
        self.window = window
        self._max_doubt = max_doubt
        self._elements = tuple(map_.elements)
        self._clipper = MapClipper(Map(self._elements, region_wkt=map_.region_wkt))
        self._samples = LineSamples.from_lines([element.points for element in self._elements])
        self._doubts = compute_element_doubts(self._elements, self._samples).doubts

    def flag_mapped_frames(self, site_from_ego: Floats) -> Bools:
        """Return at which of (F, 4, 4) poses the map covers the rear, the middle and the front of the window."""
        x_m = np.interp(AXIS_FRACTIONS, (0, 1), (self.window.x_min_m, self.window.x_max_m))
        points_m = site_from_ego[:, None, :2, 3] + x_m[:, None] * site_from_ego[:, None, :2, 0]
        if self._clipper.map_region is not None:
            return shapely.intersects(self._clipper.map_region, shapely.points(points_m)).all(axis=1)
        return (self._samples.tree.query(points_m)[0] <= MAX_UNMAPPED_DISTANCE_M).all(axis=1)

    def flag_outdated_frames(self, site_from_ego: Floats, calendar_times_ns: Ints) -> Bools:
        """Return which frames saw a road before a change that the map follows. A negative time is unknown."""
        is_outdated = np.zeros(len(site_from_ego), bool)
        if self.map.history and self.map.history.revisions:
            tree, since_ns = self._revision_index
            frames, positions = tree.query(compute_footprints(self.window, site_from_ego), predicate="contains")
            times_ns = calendar_times_ns[frames]
            is_outdated[frames[(times_ns >= 0) & (times_ns < since_ns[positions])]] = True
        return is_outdated

    def cut_labels(self, site_from_ego: Floats, *, has_heights: bool) -> Iterator[list[Element]]:
        """Yield the labels at each of (F, 4, 4) poses. They are 3D if the poses have heights and the map has too."""
        for start in range(0, len(site_from_ego), FRAMES_PER_BATCH):
            poses = site_from_ego[start : start + FRAMES_PER_BATCH]
            labels: list[list[Element]] = [[] for _ in poses]
            for frame, index, points_m in self._iterate_pieces(compute_footprints(self.window, poses)):
                ego_points_m = _transform_to_ego(points_m if has_heights else points_m[:, :2], poses[frame])
                if not _is_on_other_level(ego_points_m):
                    labels[frame].append(self._build_label(index, points_m, ego_points_m))
            yield from labels

    def _iterate_pieces(self, footprints: np.ndarray) -> Iterator[tuple[int, int, Floats]]:
        """Yield the footprint's index, the element's index and the site points of each piece."""
        for frame, index, line in zip(*self._clipper.clip_batch(list(footprints)), strict=True):
            element = self._elements[index]
            points_m = shapely.get_coordinates(line, include_z=element.points.shape[1] == 3)
            yield frame, index, points_m
        tree, element_indices = self._point_index
        for frame, row in tree.query(footprints, predicate="contains").T:
            yield frame, element_indices[row], self._elements[element_indices[row]].points

    def _build_label(self, index: int, points_m: Floats, ego_points_m: Floats) -> Element:
        element = self._elements[index]
        doubt = float(self._doubts[index])
        if self._is_near_suspected_change(element, points_m):
            doubt = max(doubt, SUSPECTED_CHANGE_SEVERITY)
        # A mark that varies along the element takes the value that is longest in this piece.
        attributes = dict(element.replace_points(points_m).attributes if element.spans else element.attributes)
        attributes[ELEMENT_ID_ATTRIBUTE] = get_feature_id(element, int(index))
        if doubt > self._max_doubt:
            attributes[DOUBTFUL_ATTRIBUTE] = True
        return Element(element.category, ego_points_m.round(3), round(1 - doubt, 4), attributes)

    def _is_near_suspected_change(self, element: MapElement, points_m: Floats) -> bool:
        tree = self._suspected_change_trees.get(element.category)
        if tree is None:
            return False
        return bool(tree.query(LineSamples.from_lines([points_m]).points_m)[0].min() <= CHANGE_RADIUS_M)

    @cached_property
    def _point_index(self) -> tuple[shapely.STRtree, list[int]]:
        indices = [index for index, element in enumerate(self._elements) if element.is_point]
        return shapely.STRtree([shapely.Point(self._elements[index].points[0]) for index in indices]), indices

    @cached_property
    def _revision_index(self) -> tuple[shapely.STRtree, Ints]:
        """The positions of all confirmed changes, and the time of each position's change."""
        revisions = self.map.history.revisions if self.map.history else ()
        points = shapely.points(np.concatenate([revision.positions_m for revision in revisions]))
        since_ns = np.repeat([each.since_ns for each in revisions], [len(each.positions_m) for each in revisions])
        return shapely.STRtree(points), since_ns

    @cached_property
    def _suspected_change_trees(self) -> dict[str, KDTree]:
        changes = self.map.history.suspected_changes if self.map.history else ()
        return {
            category: KDTree(np.concatenate([change.positions_m for change in changes if change.category == category]))
            for category in {change.category for change in changes}
        }


def _transform_to_ego(points_m: Floats, site_from_ego: Floats) -> Floats:
    """Invert the pose for (N, 3) points. (N, 2) points are taken to lie in the plane z = 0 of the ego frame."""
    dimensions = points_m.shape[1]
    return (points_m - site_from_ego[:dimensions, 3]) @ np.linalg.pinv(site_from_ego[:dimensions, :dimensions]).T


def _is_on_other_level(ego_points_m: Floats) -> bool:
    """Return whether all of a line is above or below the vehicle's road. A sign or a light may hang at any height."""
    if ego_points_m.shape[1] < 3 or len(ego_points_m) == 1:
        return False
    samples = LineSamples.from_lines([ego_points_m])
    max_heights_m = GRADE_SEPARATION_M + MAX_RELATIVE_SLOPE * np.hypot(*samples.points_m.T)
    return bool((np.abs(samples.heights_m) > max_heights_m).all())
