"""One location of the nuScenes map expansion, version 1.3."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import shapely

from laneweave.formats.datasets.map_elements import (
    CENTERLINE_SPACING_M,
    build_road_boundaries,
    build_truth_map,
    lookup_indices,
    unite_parallel_crossings,
)
from laneweave.formats.datasets.map_layers import MapLayers
from laneweave.formats.parsing.map_limits import MAX_STEP_M, check_lines, check_total_length
from laneweave.geometry.clipping import to_multipolygon
from laneweave.geometry.complex_plane import to_xy
from laneweave.model import DIVIDER, Lane, MapElement, World
from laneweave.model.arrays import Floats
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError

_CURVATURE_SIGNS = {"L": 1.0, "S": 0.0, "R": -1.0}
_SegmentLength = Annotated[float, msgspec.Meta(ge=-1e-3, le=MAX_STEP_M)]


class _Node(msgspec.Struct):
    token: str
    x: float
    y: float


class _Hole(msgspec.Struct):
    node_tokens: list[str | None]


class _Line(msgspec.Struct):
    node_tokens: list[str]
    token: str


class _Polygon(msgspec.Struct):
    # singapore-queenstown and singapore-hollandvillage each have a polygon whose token and nodes are null.
    token: str | None
    exterior_node_tokens: list[str | None]
    holes: list[_Hole] = []


class _DividerSegment(msgspec.Struct):
    node_token: str
    segment_type: str


class _Divider(msgspec.Struct):
    token: str
    line_token: str
    lane_divider_segments: list[_DividerSegment] = []


class _Area(msgspec.Struct):
    token: str
    polygon_token: str | None
    left_lane_divider_segments: list[_DividerSegment] = []
    right_lane_divider_segments: list[_DividerSegment] = []


class _DubinsPath(msgspec.Struct):
    """Three segments, each straight or a left or right arc of ``radius``, from the x, y and yaw of ``start_pose``."""

    start_pose: tuple[float, float, float]
    shape: Literal["LRL", "LSL", "LSR", "RLR", "RSL", "RSR"]
    radius: Annotated[float, msgspec.Meta(ge=1e-6)]
    segment_length: tuple[_SegmentLength, _SegmentLength, _SegmentLength]


class _Connectivity(msgspec.Struct):
    outgoing: list[str]


class _Expansion(msgspec.Struct):
    node: list[_Node]
    line: list[_Line]
    polygon: list[_Polygon]
    road_segment: list[_Area]
    lane: list[_Area]
    ped_crossing: list[_Area]
    road_divider: list[_Divider]
    lane_divider: list[_Divider]
    arcline_path_3: dict[str, list[_DubinsPath]] = {}
    connectivity: dict[str, _Connectivity] = {}


def parse_map_expansion(text: str, path: Path) -> World:
    """Parse a location, whose site is the stem of ``path``.

    The road is the union of the ``road_segment`` and ``lane`` layers, as in the training data of detectors.
    """
    layers = msgspec.json.decode(text, type=_Expansion)
    markings, roads_m, crossings_m, dropped = _resolve_layers(layers)
    areas = [to_multipolygon(shapely.Polygon(exterior_m)) for exterior_m, *_ in crossings_m]
    # A crossing over a divided road is stored as overlapping pieces. Degenerate ones are passed on to be counted.
    outlines_m = [shapely.get_coordinates(polygon.exterior) for polygon in unite_parallel_crossings(areas)]
    outlines_m += [exterior_m for (exterior_m, *_), area in zip(crossings_m, areas, strict=True) if area.is_empty]
    truth = build_truth_map(markings, build_road_boundaries(roads_m), outlines_m, path.stem, dropped)
    return World(truth, _build_lanes(layers))


def parse_expansion_layers(text: str) -> MapLayers:
    """Parse the records that ``parse_map_expansion`` builds its map from."""
    markings, roads_m, crossings_m, _ = _resolve_layers(msgspec.json.decode(text, type=_Expansion))
    return MapLayers("nuScenes", roads_m, crossings_m, [marking.points for marking in markings])


class _ResolvedLayers(NamedTuple):
    markings: list[MapElement]
    roads_m: list[list[Floats]]
    crossings_m: list[list[Floats]]
    dropped: Counter[str]


def _resolve_layers(layers: _Expansion) -> _ResolvedLayers:
    resolver = _GeometryResolver(layers)
    markings = resolver.build_markings([*layers.road_divider, *layers.lane_divider])
    roads_m = resolver.build_areas([*layers.road_segment, *layers.lane])
    crossings_m = resolver.build_areas(layers.ped_crossing)
    check_lines(
        {f"record {token}": marking.points for token, marking in markings.items()}
        | {
            f"ring {number} of polygon {token}": ring_m
            for token, rings_m in (roads_m | crossings_m).items()
            for number, ring_m in enumerate(rings_m, 1)
        }
    )
    return _ResolvedLayers([*markings.values()], [*roads_m.values()], [*crossings_m.values()], resolver.dropped)


class _GeometryResolver:
    """Resolves the tokens of records to (N, 2) points, and counts the degenerate records."""

    def __init__(self, layers: _Expansion) -> None:
        self.dropped: Counter[str] = Counter()
        self._nodes = {node.token: (node.x, node.y) for node in layers.node}
        self._lines = {line.token: line for line in layers.line}
        self._polygons = {polygon.token: polygon for polygon in layers.polygon if polygon.token}

    def build_markings(self, dividers: Sequence[_Divider]) -> dict[str, MapElement]:
        """Return an element for each divider, by its token."""
        markings = {}
        for divider in dividers:
            node_tokens = _resolve_token(self._lines, divider.line_token, divider.token).node_tokens
            if len(node_tokens) > 1:
                points_m = self._resolve_nodes(node_tokens, divider.token)
                markings[divider.token] = MapElement(DIVIDER, points_m, attributes=_parse_attributes(divider))
            else:
                self.dropped[DropReason.DEGENERATE_DIVIDERS] += 1
        return markings

    def build_areas(self, areas: Sequence[_Area]) -> dict[str, list[Floats]]:
        """Return the exterior and then the holes of each area, by its polygon's token."""
        rings_m = {}
        for area in areas:
            token = area.polygon_token
            polygon = _resolve_token(self._polygons, token, area.token) if token else None
            if token and polygon and len(polygon.exterior_node_tokens) > 2:
                rings = [polygon.exterior_node_tokens, *(hole.node_tokens for hole in polygon.holes)]
                rings_m[token] = [self._resolve_nodes(ring, token) for ring in rings if len(ring) > 2]
            else:
                self.dropped[DropReason.DEGENERATE_POLYGONS] += 1
        return rings_m

    def _resolve_nodes(self, node_tokens: Sequence[str | None], referrer: str) -> Floats:
        return np.array([_resolve_token(self._nodes, token, referrer) for token in node_tokens])


def _resolve_token[T](records: Mapping[str, T], token: str | None, referrer: str) -> T:
    if token is None or token not in records:
        raise InputError(f"record {referrer} refers to {token}, which is not in the file")
    return records[token]


def _parse_attributes(divider: _Divider) -> dict[str, str]:
    """Parse the most frequent segment type, such as ``DOUBLE_DASHED_WHITE``. Road dividers and ``NIL`` give nothing."""
    type_counts = Counter(segment.segment_type.lower() for segment in divider.lane_divider_segments)
    mark, _, color = max(type_counts, key=type_counts.__getitem__, default="").removeprefix("single_").rpartition("_")
    return {"mark": mark, "color": color} if mark else {}


def _build_lanes(layers: _Expansion) -> list[Lane]:
    """Return the lanes and lane connectors. Only the former are in the ``lane`` layer."""
    paths_by_token = {token: paths for token, paths in layers.arcline_path_3.items() if paths}
    lengths_m = [length_m for paths in paths_by_token.values() for path in paths for length_m in path.segment_length]
    check_total_length(sum(lengths_m), len(lengths_m))
    centerlines_m = {token: _sample_dubins_paths(paths) for token, paths in paths_by_token.items()}
    check_lines({f"the path of lane {token}": centerline_m for token, centerline_m in centerlines_m.items()})
    index_by_token = {token: index for index, token in enumerate(centerlines_m)}
    lane_tokens = {lane.token for lane in layers.lane}
    neighbors = _find_neighbors(layers.lane)
    return [
        Lane(
            centerline_m,
            lookup_indices(layers.connectivity[token].outgoing if token in layers.connectivity else (), index_by_token),
            lookup_indices(sorted(neighbors[token]), index_by_token),
            in_junction=token not in lane_tokens,
        )
        for token, centerline_m in centerlines_m.items()
    ]


def _find_neighbors(lanes: Sequence[_Area]) -> defaultdict[str, set[str]]:
    """Map each lane's token to the lanes with which it shares at least two divider nodes that are not double solid."""
    lanes_by_left_node = defaultdict(set)
    for lane in lanes:
        for segment in lane.left_lane_divider_segments:
            lanes_by_left_node[segment.node_token].add(lane.token)
    neighbors = defaultdict(set)
    for lane in lanes:
        right_nodes = {
            segment.node_token
            for segment in lane.right_lane_divider_segments
            if "DOUBLE_SOLID" not in segment.segment_type
        }
        for other, node_count in Counter(other for node in right_nodes for other in lanes_by_left_node[node]).items():
            if node_count > 1:
                neighbors[lane.token].add(other)
                neighbors[other].add(lane.token)
    return neighbors


def _sample_dubins_paths(paths: Sequence[_DubinsPath]) -> Floats:
    """Return at least two (N, 2) points along consecutive ``paths``, computed in the complex plane."""
    sections_m = [np.array([complex(*paths[0].start_pose[:2])])]
    for path in paths:
        x_m, y_m, yaw_rad = path.start_pose
        position_m = complex(x_m, y_m)
        for letter, length_m in zip(path.shape, path.segment_length, strict=True):
            if length_m > 1e-6:
                arc_lengths_m = np.linspace(0, length_m, 2 + int(length_m / CENTERLINE_SPACING_M))[1:]
                turns_rad = _CURVATURE_SIGNS[letter] * arc_lengths_m / path.radius
                # The chord of an arc is rotated by half the turn, and is shorter than the arc by a sinc factor.
                chords_m = arc_lengths_m * np.sinc(turns_rad / (2 * np.pi)) * np.exp(1j * (yaw_rad + turns_rad / 2))
                sections_m.append(position_m + chords_m)
                position_m = sections_m[-1][-1]
                yaw_rad += turns_rad[-1]
    return to_xy(np.concatenate(sections_m if len(sections_m) > 1 else sections_m * 2))
