"""Argoverse 2 map archives, with the ego trajectory of the sensor log or forecasting scenario that they belong to."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from scipy.spatial import cKDTree

from laneweave.formats.datasets.argoverse2.logs import build_log_poses, find_pose_files, parse_city_code, read_pose_rows
from laneweave.formats.datasets.map_elements import (
    build_outline,
    build_road_boundaries,
    build_truth_map,
    compute_centerline,
    lookup_indices,
)
from laneweave.formats.datasets.map_layers import LaneSegment, LaneSide, MapLayers
from laneweave.formats.parsing.map_limits import check_lines
from laneweave.model import DIVIDER, Lane, MapElement, World
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses, check_poses
from laneweave.runtime.errors import InputError

RASTER_TRANSFORM_INFIX = "___img_Sim2_city"
"""In the name of the JSON file beside a sensor log's archive that holds the transform of the height raster."""

_ARCHIVE_STEM = re.compile(r"log_map_archive_(?P<log>.+?)(?:____.*)?")
_TRAJECTORY_PERIOD_NS = 100_000_000
_TRACK_COLUMNS = ("track_id", "timestep", "position_x", "position_y", "heading")
_UNPAINTED_MARK_TYPES = ("NONE", "UNKNOWN")
_MARK_BY_PATTERN = {
    "SOLID": "solid",
    "DASHED": "dashed",
    "DOUBLE_SOLID": "double_solid",
    "DOUBLE_DASH": "double_dashed",
    "DASH_SOLID": "solid_dashed",
    "SOLID_DASH": "solid_dashed",
}


class _Point(msgspec.Struct):
    x: float
    y: float
    z: float


class _LaneSegment(msgspec.Struct):
    id: int
    is_intersection: bool
    lane_type: str
    left_lane_boundary: list[_Point]
    right_lane_boundary: list[_Point]
    left_lane_mark_type: str
    right_lane_mark_type: str
    successors: list[int]
    predecessors: list[int] = []
    left_neighbor_id: int | None = None
    right_neighbor_id: int | None = None


class _Crossing(msgspec.Struct):
    edge1: list[_Point]
    edge2: list[_Point]


class _DrivableArea(msgspec.Struct):
    area_boundary: Annotated[list[_Point], msgspec.Meta(min_length=3)]


class _Archive(msgspec.Struct):
    lane_segments: dict[str, _LaneSegment]
    drivable_areas: dict[str, _DrivableArea]
    pedestrian_crossings: dict[str, _Crossing] = {}


def parse_log_id(path: Path) -> str:
    """Return the log or scenario id in an archive's file name, or the stem of any other file."""
    match = _ARCHIVE_STEM.fullmatch(path.stem)
    return match["log"] if match else path.stem


def parse_map_archive(text: str, path: Path) -> World:
    """Parse the archive at ``path``, in the city frame. Bicycle lanes contribute markings, but no lanes."""
    archive = msgspec.json.decode(text, type=_Archive)
    segments = list(archive.lane_segments.values())
    layers = _build_layers(archive)
    sides_m = {key: (sides.left.points_m, sides.right.points_m) for key, sides in layers.lane_segments.items()}
    markings = [
        MapElement(DIVIDER, side_m, attributes=_parse_mark_type(mark_type))
        for segment in segments
        for side_m, mark_type in zip(
            sides_m[segment.id], (segment.left_lane_mark_type, segment.right_lane_mark_type), strict=True
        )
        if mark_type not in _UNPAINTED_MARK_TYPES
    ]
    crossings_m = [outline_m for (outline_m,) in layers.crossing_areas_m]
    lanes = _build_lanes([segment for segment in segments if segment.lane_type != "BIKE"], sides_m)
    truth = build_truth_map(
        markings, build_road_boundaries(layers.road_areas_m), crossings_m, parse_city_code(path.name), Counter()
    )
    return World(truth, lanes, _read_trajectories(path, lanes))


def parse_archive_layers(text: str) -> MapLayers:
    """Parse the records that ``parse_map_archive`` builds its map from."""
    return _build_layers(msgspec.json.decode(text, type=_Archive))


def _build_layers(archive: _Archive) -> MapLayers:
    named_lines_m: dict[str, Floats] = {}

    def register_line(points: Sequence[_Point], name: str) -> Floats:
        return named_lines_m.setdefault(name, np.array([(point.x, point.y, point.z) for point in points]))

    segments = {}
    for segment in archive.lane_segments.values():
        left_m = register_line(segment.left_lane_boundary, f"the left side of lane segment {segment.id}")
        right_m = register_line(segment.right_lane_boundary, f"the right side of lane segment {segment.id}")
        left = LaneSide(left_m, segment.left_lane_mark_type not in _UNPAINTED_MARK_TYPES, segment.left_neighbor_id)
        right = LaneSide(right_m, segment.right_lane_mark_type not in _UNPAINTED_MARK_TYPES, segment.right_neighbor_id)
        segments[segment.id] = LaneSegment(
            left, right, segment.predecessors, segment.successors, segment.is_intersection
        )
    areas_m = [
        [register_line(area.area_boundary, f"drivable area {key}")] for key, area in archive.drivable_areas.items()
    ]
    crossing_edges_m = [
        (
            register_line(crossing.edge1, f"edge 1 of crossing {key}"),
            register_line(crossing.edge2, f"edge 2 of crossing {key}"),
        )
        for key, crossing in archive.pedestrian_crossings.items()
    ]
    check_lines(named_lines_m)
    crossings_m = [[build_outline(*edges_m)] for edges_m in crossing_edges_m]
    return MapLayers("Argoverse 2", areas_m, crossings_m, lane_segments=segments)


def _parse_mark_type(mark_type: str) -> dict[str, str]:
    """Return the element attributes for a type such as ``DOUBLE_SOLID_YELLOW``."""
    pattern, _, color = mark_type.rpartition("_")
    return {"mark": _MARK_BY_PATTERN[pattern], "color": color.lower()} if pattern in _MARK_BY_PATTERN else {}


def _build_lanes(segments: Sequence[_LaneSegment], sides_m: Mapping[int, tuple[Floats, Floats]]) -> list[Lane]:
    index_by_id: dict[int | None, int] = {segment.id: index for index, segment in enumerate(segments)}
    centerlines_m = [compute_centerline(*sides_m[segment.id]) for segment in segments]
    chords_m = [centerline_m[-1, :2] - centerline_m[0, :2] for centerline_m in centerlines_m]
    lanes = []
    for segment, centerline_m, chord_m in zip(segments, centerlines_m, chords_m, strict=True):
        adjacent = (
            (segment.left_neighbor_id, segment.left_lane_mark_type),
            (segment.right_neighbor_id, segment.right_lane_mark_type),
        )
        reachable_ids = [other_id for other_id, mark_type in adjacent if not mark_type.startswith("DOUBLE_SOLID")]
        # An archive also lists oncoming lanes as neighbors.
        neighbors = tuple(
            other for other in lookup_indices(reachable_ids, index_by_id) if np.dot(chord_m, chords_m[other]) > 0
        )
        lanes.append(
            Lane(centerline_m, lookup_indices(segment.successors, index_by_id), neighbors, segment.is_intersection)
        )
    return lanes


def _read_trajectories(archive_path: Path, lanes: Sequence[Lane]) -> list[Floats]:
    """Return a list with the (F, 4, 4) ego poses at 10 Hz, or an empty list if the archive has none beside it."""
    directory = archive_path.absolute().parent
    if directory.name == "map":
        return _read_log_trajectory(directory.parent)
    scenario_path = directory / f"scenario_{parse_log_id(archive_path)}.parquet"
    return _read_scenario_trajectory(scenario_path, lanes) if scenario_path.is_file() else []


def _read_log_trajectory(log_directory: Path) -> list[Floats]:
    """Downsample a sensor log's poses to the first one in each ``_TRAJECTORY_PERIOD_NS``."""
    path = next((path for path in find_pose_files(log_directory) if path.parent.name == log_directory.name), None)
    if path is None:
        return []
    times_ns, rows = read_pose_rows(path)
    site_from_ego = build_log_poses(path, rows)
    is_valid = np.isfinite(site_from_ego).all(axis=(1, 2))
    if not is_valid.any():
        return []
    times_ns = times_ns[is_valid]
    order = np.argsort(times_ns, kind="stable")
    first_indices = np.unique((times_ns[order] - times_ns.min()) // _TRAJECTORY_PERIOD_NS, return_index=True)[1]
    return [site_from_ego[is_valid][order[first_indices]]]


def _read_scenario_trajectory(path: Path, lanes: Sequence[Lane]) -> list[Floats]:
    """Read a scenario's ``AV`` track. It has no heights, so each pose takes that of the nearest centerline point."""
    from pyarrow import ArrowException

    from laneweave.formats.parsing.parquet_columns import read_parquet_columns

    try:
        table = read_parquet_columns(path, _TRACK_COLUMNS.__contains__).sort_by("timestep")
        track = table.filter(table["track_id"].to_numpy() == "AV")
        site_from_ego = build_planar_poses(track["position_x"], track["position_y"], track["heading"])
        check_poses(site_from_ego)
    except (ArrowException, OSError, KeyError, ValueError) as error:
        raise InputError(f"cannot read the track in {path.name}: {error}") from None
    if lanes:
        lane_points_m = np.concatenate([lane.centerline_m for lane in lanes])
        nearest = cKDTree(lane_points_m[:, :2]).query(site_from_ego[:, :2, 3])[1]
        site_from_ego[:, 2, 3] = lane_points_m[nearest, 2]
    return [site_from_ego] if len(site_from_ego) else []
