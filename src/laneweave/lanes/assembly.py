"""Build a map's lanes from candidates and links."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet

from laneweave.geometry.polyline import is_same_elevation
from laneweave.geometry.simplify import simplify_douglas_peucker
from laneweave.lanes.bridging import MAX_UNBOUNDED_GAP_M
from laneweave.lanes.centerlines import LEFT, NO_LINE, RIGHT, STEP_M, Centerline, build_centerline
from laneweave.lanes.cross_sections import CrossSections
from laneweave.lanes.lane_segments import LaneSegment, build_segments
from laneweave.lanes.links import Link
from laneweave.lanes.map_matching import MatchedSegment
from laneweave.lanes.road_surface import RoadSurface
from laneweave.lanes.trajectories import NO_DRIVE
from laneweave.model import MapElement, MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.model.lane import MIN_TURN_RAD

SIMPLIFY_TOLERANCE_M = 0.02
MAX_UNBOUNDED_FRACTION = 0.25
MAX_LINK_GAP_M = 0.3
"""Two links whose sides stay this close share one side."""
SINGLE_DRIVE_DOUBT = 0.03
"""The probability that one drive does not follow a lawful lane."""

type _SideKey = tuple[int, int]
"""The index of a segment, and one of its sides."""


def assemble_lanes(
    candidates: Sequence[Centerline],
    links: Sequence[Link],
    matches: Sequence[MatchedSegment],
    surface: RoadSurface,
    dimensions: int,
) -> list[MapLane]:
    """Return the segments of the candidates, and the links, as lanes with ``dimensions`` coordinates."""
    sections = CrossSections(candidates, surface.lines.is_boundary)
    segments = build_segments(sections, links, matches)
    outgoing = defaultdict(list)
    for index, segment in enumerate(segments):
        outgoing[segment.start].append(index)
    sides = _build_sides(segments, _pair_sides(segments, sections), surface.lines.elements, dimensions)
    junction_ids = _assign_junction_ids(segments, sections, surface)
    lanes = []
    for index, segment in enumerate(segments):
        drive_indices = segment.drive_indices - {NO_DRIVE}
        successors = outgoing[segment.end]
        driven_doubt = SINGLE_DRIVE_DOUBT ** len(segment.drive_indices)
        lanes.append(
            MapLane(
                _simplify_points(segment.sides_m.mean(axis=0), dimensions),
                tuple(successors),
                in_junction=index in junction_ids,
                left=sides[index, LEFT],
                right=sides[index, RIGHT],
                drives=len(drive_indices),
                confidence=round(max(segment.confidence, 1 - driven_doubt), 3),
                driven_successors=tuple(i for i in successors if drive_indices & segments[i].drive_indices),
                junction_id=junction_ids.get(index),
            )
        )
    return lanes


def _simplify_points(points_m: Floats, dimensions: int) -> Floats:
    points_m = points_m.copy()
    return points_m[: simplify_douglas_peucker(points_m, SIMPLIFY_TOLERANCE_M), :dimensions].round(3)


def _pair_sides(segments: Sequence[LaneSegment], sections: CrossSections) -> dict[_SideKey, _SideKey]:
    """Return for each side the side of another segment that has the same two corners and the same course."""
    indices = {(segment.start, segment.end, segment.is_link): index for index, segment in enumerate(segments)}
    partners = {}
    for index, segment in enumerate(segments):
        for side in (LEFT, RIGHT):
            first = sections.shared_corners.get((segment.start, side))
            last = sections.shared_corners.get((segment.end, side))
            if first is None or last is None or first[1] != last[1]:
                continue
            step = -1 if first[1] == side else 1
            start, end = (first[0], last[0])[::step]
            other = indices.get((start, end, segment.is_link))
            if other is None or (
                segment.is_link
                and np.abs(segments[other].sides_m[first[1], ::step] - segment.sides_m[side]).max() > MAX_LINK_GAP_M
            ):
                continue
            partners[index, side] = (other, first[1])
    return partners


def _build_sides(
    segments: Sequence[LaneSegment], partners: dict[_SideKey, _SideKey], elements: Sequence[MapElement], dimensions: int
) -> dict[_SideKey, Side]:
    """Return all sides. Of two that are shared, the one that follows a line gives both their points."""
    sides = {}
    for index in range(len(segments)):
        for side in (LEFT, RIGHT):
            partner = partners.get((index, side))
            owner, owner_side = max(
                (index, side), partner or (index, side), key=lambda key: (segments[key[0]].side_lines[key[1]], key)
            )
            is_opposed = partner is not None and partner[1] == side
            points_m = _simplify_points(segments[owner].sides_m[owner_side], dimensions)
            points_m = points_m[::-1] if is_opposed and owner != index else points_m
            beyond = partner[0] if partner and not is_opposed else None
            opposite = partner[0] if partner and is_opposed else None
            line = segments[owner].side_lines[owner_side]
            if line == NO_LINE:
                sides[index, side] = Side(points_m, beyond=beyond, opposite=opposite)
            else:
                element = elements[line]
                mark, color = (
                    None if key not in element.attributes else str(element.attributes[key]) for key in ("mark", "color")
                )
                sides[index, side] = Side(points_m, element.category, mark, beyond, color, opposite, element.id)
    return sides


def _assign_junction_ids(
    segments: Sequence[LaneSegment], sections: CrossSections, surface: RoadSurface
) -> dict[int, int]:
    """Number the groups of links that cross each other or share a cross section, and return each link's number."""
    indices = [index for index, segment in enumerate(segments) if segment.is_link]
    centerlines_m = [segments[index].sides_m.mean(axis=0) for index in indices]
    shapes = np.array([shapely.linestrings(points_m) for points_m in centerlines_m], dtype=object)
    junctions = DisjointSet(range(len(indices)))
    for first, second in shapely.STRtree(shapes).query(shapes, "intersects").T.tolist():
        if first < second and is_same_elevation(centerlines_m[first], centerlines_m[second]):
            junctions.merge(first, second)
    link_by_split = {
        split: row for row, index in enumerate(indices) for split in (segments[index].start, segments[index].end)
    }
    for (split, _), (adjacent, _) in sections.shared_corners.items():
        if split in link_by_split and adjacent in link_by_split:
            junctions.merge(link_by_split[split], link_by_split[adjacent])
    groups = sorted(sorted(indices[row] for row in rows) for rows in junctions.subsets())
    groups = [group for group in groups if not all(_is_part_of_road(segments[index], surface) for index in group)]
    return {index: junction_id for junction_id, group in enumerate(groups) for index in group}


def _is_part_of_road(link: LaneSegment, surface: RoadSurface) -> bool:
    """Whether a link runs along a road with lines on both sides, as into a turn pocket, and not through a junction."""
    centerline = build_centerline(link.sides_m.mean(axis=0), smoothing_m=0.5)
    if abs(np.angle(centerline["direction"][-1] / centerline["direction"][0])) >= MIN_TURN_RAD:
        return False
    unbounded_m = int(np.count_nonzero(~surface.has_lines_on_both_sides(centerline))) * STEP_M
    return unbounded_m <= max(MAX_UNBOUNDED_GAP_M, MAX_UNBOUNDED_FRACTION * len(centerline) * STEP_M)
