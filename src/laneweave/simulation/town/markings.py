"""Lane markings, medians and splitter islands."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import shapely

from laneweave.geometry.complex_plane import normalize_vectors, to_complex, to_xy
from laneweave.geometry.polyline import find_true_runs
from laneweave.simulation.town.curves import Curve, Ray, build_polygon, connect_rays
from laneweave.simulation.town.junctions import Junction
from laneweave.simulation.town.roads import Marking, RoadSide, Span, TownState

_MIN_LENGTH_M = 3.0


def _subtract_gaps(span: Span, gaps: list[Span]) -> list[Span]:
    """Return the parts of ``span`` outside ``gaps`` that are at least ``_MIN_LENGTH_M`` long."""
    start_m, end_m = span
    parts = []
    for gap_start_m, gap_end_m in sorted(gaps):
        parts.append((start_m, min(gap_start_m, end_m)))
        start_m = max(start_m, gap_end_m)
    parts.append((start_m, end_m))
    return [(start_m, end_m) for start_m, end_m in parts if end_m - start_m >= _MIN_LENGTH_M]


def _list_lane_lines(side: RoadSide) -> list[tuple[float, str]]:
    """Return the offset and mark of each white line that runs along the entire side."""
    lines = [(side.get_lane_offset_m(lane + 0.5), "dashed") for lane in range(side.lane_count - 1)]
    if side.bike_lane_width_m:
        lines.append((side.outer_offset_m, "solid"))
    if side.section.has_edge_line and side.shoulder_width_m > 0.5:
        lines.append((side.outer_offset_m + side.bike_lane_width_m, "solid"))
    return lines


def _has_center_line(side: RoadSide) -> bool:
    return side.section.has_center_line and not side.section.is_one_way and not side.section.median_width_m


def _add_center_line(side: RoadSide, curve: Curve, town: TownState) -> None:
    mark = "double_solid" if sum(side.section.lane_counts) > 2 else "solid" if side.section.is_main else "dashed"
    town.markings.append(Marking(curve, mark, town.style.center_line_color, side.is_bridge))


def add_street_markings(side: RoadSide, town: TownState) -> None:
    """Add the markings of ``side`` and its opposite, and the center line or median between them."""
    if not side.in_overpass and town.sample_bool(0.0012 * side.length_m):
        # Worn or unmapped paint: a gap that no other feature of the map explains.
        start_m = town.sample_uniform(0, side.length_m)
        worn_side = side if town.sample_bool(0.5) else side.opposite
        worn_side.marking_gaps.append((start_m, start_m + town.sample_uniform(3, 25)))
    _add_lane_markings(side, town)
    _add_lane_markings(side.opposite, town)
    gaps = side.center_gaps + [side.mirror_span(gap) for gap in side.opposite.center_gaps]
    if side.section.raised_median_width_m:
        for span in _subtract_gaps((side.median_start_m, side.length_m - side.opposite.median_start_m), gaps):
            _add_raised_median(side, span, town)
        return
    for span in _subtract_gaps(side.get_marking_span(side.inner_offset_m), gaps):
        if side.section.median_width_m:
            edges = _build_median_edges(side, span, town.sample_uniform(8, 25) if town.sample_bool(0.6) else 0.0)
            town.markings += [Marking(edge, "solid", town.style.center_line_color, side.is_bridge) for edge in edges]
        elif _has_center_line(side):
            _add_center_line(side, side.axis.get_points(side.axis.get_stations_m(*span), side.inner_offset_m), town)


def _add_lane_markings(side: RoadSide, town: TownState) -> None:
    lines = [(offset_m, mark, side.get_marking_span(offset_m)[0]) for offset_m, mark in _list_lane_lines(side)]
    if side.pocket:
        pocket_offset_m = side.inner_offset_m if side.pocket.offset_sign < 0 else side.outer_offset_m
        pocket_start_m = side.pocket.start_m + side.pocket.taper_m * town.sample_uniform(0.5, 1.2)
        lines = [(offset_m, mark, start_m) for offset_m, mark, start_m in lines if offset_m != pocket_offset_m]
        lines.append((pocket_offset_m, "solid", pocket_start_m))
    stations_m = [*side.axis.stations_m.tolist(), side.length_m]
    for offset_m, mark, start_m in lines:
        # A line is interrupted where a build-out of the kerb covers it.
        covered_runs = find_true_runs(side.kerb_offsets_m < offset_m + 0.25)
        gaps = side.marking_gaps + [(stations_m[run.start], stations_m[run.stop]) for run in covered_runs]
        _, end_m = side.get_marking_span(offset_m)
        if not side.in_overpass and not side.has_through_markings:
            omitted_fraction = town.sample_uniform(0, 0.5) if town.sample_bool(0.12) else 0.0
            start_m += omitted_fraction * (end_m - start_m) + town.sample_uniform(-0.3, 0.3)
        for span in _subtract_gaps((start_m, end_m), gaps):
            curve = side.axis.get_points(side.axis.get_stations_m(*span), offset_m)
            town.markings.append(Marking(curve, mark, "white", side.is_bridge))


def _build_median_edges(side: RoadSide, span: Span, taper_m: float, taper_at_end: bool = False) -> tuple[Curve, Curve]:
    """Return the median's right and left edge, tapered over ``taper_m`` at the start or the end of ``span``."""
    stations_m = side.axis.get_stations_m(*span)
    right, left = side.get_median_edges(stations_m)
    if not taper_m:
        return right, left
    nose_distances_m = span[1] - stations_m if taper_at_end else stations_m - span[0]
    inset = (left - right) * 0.42 * (1 - np.minimum(nose_distances_m / taper_m, 1.0))
    return right + inset, left - inset


def _add_raised_median(side: RoadSide, span: Span, town: TownState) -> None:
    """Add a median island with square or round noses."""
    taper_m = town.sample_uniform(6, 40) if side.section.median_width_m > 1.2 and town.sample_bool(0.3) else 0.0
    right, left = _build_median_edges(side, span, taper_m, taper_at_end=town.sample_bool(0.5))
    if town.sample_bool(0.15) or len(right) < 8:
        island = build_polygon(right, left[::-1])
    else:
        start_trim, end_trim = (min(round(abs(right[end] - left[end]) / 2), len(right) // 3) for end in (0, -1))
        right, left = (edge[start_trim : len(edge) - end_trim] for edge in (right, left))
        backward = normalize_vectors(right[0] + left[0] - right[1] - left[1])
        forward = normalize_vectors(right[-1] + left[-1] - right[-2] - left[-2])
        end_nose = connect_rays(Ray(right[-1], forward), Ray(left[-1], -forward), 9)
        start_nose = connect_rays(Ray(left[0], backward), Ray(right[0], -backward), 9)
        island = build_polygon(right, end_nose[1:-1], left[::-1], start_nose[1:-1])
    (town.bridge_islands if side.is_bridge else town.islands).append(island)


def add_splitter_islands(junction: Junction, town: TownState) -> None:
    """Add a short island at the start of some undivided arms, and of most arms of a roundabout."""
    for arm in junction.arms:
        if arm.section.median_width_m or arm.section.is_one_way or arm.in_overpass:
            continue
        length_m = town.sample_uniform(5, 16)
        half_width_m = town.sample_uniform(0.45, 0.8)
        is_feasible = arm.marking_start_m + length_m < 0.48 * arm.length_m and arm.section.lane_width_m > 3.2
        probability = 0.7 if junction.roundabout_radius_m else 0.1 * town.style.median_probability
        if is_feasible and town.sample_bool(probability):
            stations_m = arm.marking_start_m + np.array([0.0, 0.02, 0.1, 0.6, 0.98, 1.0]) * length_m
            half_widths_m = half_width_m * np.array([0.3, 0.8, 1, 0.9, 0.5, 0.2])
            right = arm.axis.get_points(stations_m, arm.inner_offset_m + half_widths_m)
            left = arm.axis.get_points(stations_m, arm.inner_offset_m - half_widths_m)
            town.islands.append(build_polygon(right, left[::-1]))
            arm.center_gaps.append((0.0, stations_m[-1] + town.sample_uniform(0.3, 2.0)))


def add_through_markings(junction: Junction, town: TownState) -> None:
    """Randomly continue the markings of the through street across a T junction, as some maps do."""
    if len(junction.arms) != 3 or junction.roundabout_radius_m:
        return
    for (first, second), corner in zip(junction.adjacent_arms, junction.corners, strict=True):
        incoming = first.opposite
        is_unobstructed = all(
            arm.frontage_start_m == arm.surface_start_m and not (arm.center_gaps or arm.marking_skew or arm.in_overpass)
            for arm in (first, second)
        )
        if not (corner.is_straight and is_unobstructed and incoming.section == second.section):
            continue
        if not town.sample_bool(town.style.through_junction_probability):
            continue
        first.has_through_markings = second.has_through_markings = True
        for offset_m, mark in _list_lane_lines(second):
            if mark == "dashed":
                town.markings.append(Marking(_connect_markings(incoming, second, offset_m), mark, "white"))
        if _has_center_line(second):
            _add_center_line(second, _connect_markings(incoming, second, second.inner_offset_m), town)


def _connect_markings(incoming: RoadSide, outgoing: RoadSide, offset_m: float) -> Curve:
    start = incoming.axis.get_ray(incoming.opposite.length_m - incoming.opposite.marking_start_m, offset_m)
    return connect_rays(start, outgoing.axis.get_ray(outgoing.marking_start_m, offset_m))


def clip_markings(markings: list[Marking], kerbs: shapely.Geometry) -> list[Marking]:
    """Reduce each marking that intersects a kerb, at the corner of a skew junction, to its longest clear part."""
    clipped = []
    for marking in markings:
        line = shapely.linestrings(to_xy(marking.curve))
        if marking.on_bridge or not kerbs.intersects(line):
            clipped.append(marking)
            continue
        obstacles = shapely.clip_by_rect(kerbs, *line.buffer(1.0).bounds).buffer(0.25)
        longest = max(shapely.get_parts(line.difference(obstacles)), key=shapely.length)
        if longest.length >= _MIN_LENGTH_M:
            clipped.append(replace(marking, curve=to_complex(shapely.get_coordinates(longest))))
    return clipped


def merge_markings(markings: list[Marking]) -> list[Marking]:
    """Concatenate markings that have the same attributes and meet end to end."""
    groups = defaultdict(list)
    for marking in markings:
        groups[marking.mark, marking.color, marking.on_bridge].append(marking)
    merged = []
    for group in groups.values():
        lines = shapely.multilinestrings([shapely.linestrings(to_xy(marking.curve).round(3)) for marking in group])
        for line in shapely.get_parts(shapely.line_merge(lines)):
            merged.append(replace(group[0], curve=to_complex(shapely.get_coordinates(line))))
    return merged
