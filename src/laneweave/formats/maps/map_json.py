"""laneweave's native map format: one JSON object."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from laneweave.formats.parsing.file_errors import prefix_errors, translate_read_errors
from laneweave.formats.parsing.map_limits import MAX_SUCCESSORS, check_lines, check_map_limits
from laneweave.model import AttributeSpan, Lane, Map, MapElement, MapLane, Reference, Side, World
from laneweave.model.arrays import Floats, freeze_floats
from laneweave.model.map import ChangeKind, History, Revision
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, replace_atomically

FORMAT_VERSION = 1

_Position = Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)]
_Attributes = dict[str, str | int | float | bool]


class ElementRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The serialized form of a ``MapElement``."""

    id: int | str | None = None
    category: str
    score: float | None = None
    frames: int | None = None
    drives: int | None = None
    uncertainty_m: float | None = None
    heading_rad: float | None = None
    attributes: _Attributes | None = None
    spans: Sequence[AttributeSpan] | None = None
    points: list[list[float]]


class _SideRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: str
    mark: str | None = None
    color: str | None = None
    beyond: int | None = None
    opposite: int | None = None
    element_id: int | str | None = None
    lane_change: bool | None = None
    attributes: _Attributes = {}
    points: list[list[float]]


class _LaneRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: int | str | None = None
    successors: list[int]
    driven_successors: list[int] | None = None
    in_junction: bool
    junction_id: int | None = None
    drives: int
    confidence: float | None = None
    speed_limit_kmh: float | None = None
    stop_line_ids: list[int | str] = []
    traffic_light_ids: list[int | str] = []
    traffic_sign_ids: list[int | str] = []
    arrow_ids: list[int | str] = []
    attributes: _Attributes = {}
    centerline: list[list[float]]
    left: _SideRecord
    right: _SideRecord


# The fields that a record and its model class have in common.
_SIDE_FIELDS = tuple(name for name in _SideRecord.__struct_fields__ if name != "points")
_LANE_FIELDS = tuple(name for name in _LaneRecord.__struct_fields__ if name not in ("centerline", "left", "right"))


class _RevisionRecord(msgspec.Struct, omit_defaults=True):
    category: str
    since_ns: int
    positions_m: Sequence[_Position] = msgspec.field(name="places")
    kind: ChangeKind | None = None
    doubt: str | None = None


class _HistoryRecord(msgspec.Struct, omit_defaults=True):
    first_ns: int
    last_ns: int
    revisions: list[_RevisionRecord]
    suspected_changes: list[_RevisionRecord] = []


class _FormatProbe(msgspec.Struct):
    """The keys that identify a newer format version or another format. They are decoded before the rest."""

    format_version: int = FORMAT_VERSION
    type: Any = None
    elements: msgspec.Raw = msgspec.Raw()
    node: msgspec.Raw = msgspec.Raw()
    lane_segments: msgspec.Raw = msgspec.Raw()


class _MapRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    format_version: int | None = None
    site: str | None = None
    reference: Reference | None = None
    export_id: str | None = None
    region: str | None = None
    elements: list[ElementRecord]
    lanes: list[_LaneRecord] = []
    history: _HistoryRecord | None = None


class _CenterlineRecord(msgspec.Struct):
    centerline: list[Annotated[list[float], msgspec.Meta(min_length=2, max_length=3)]]
    successors: list[int] = []
    in_junction: bool = False


class _LaneGraphRecord(msgspec.Struct):
    lanes: list[_CenterlineRecord]
    site: str | None = None
    reference: Reference | None = None
    region: str | None = None


def write_map(map_: Map, path: PathLike) -> None:
    """Write a map as JSON, atomically, with points rounded to the millimetre."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(encode_map(map_))


def encode_map(map_: Map) -> Iterator[bytes]:
    """Yield the content of a map's file in chunks."""
    record = _MapRecord(
        format_version=FORMAT_VERSION,
        site=map_.site,
        reference=map_.reference,
        export_id=map_.export_id,
        region=map_.region_wkt,
        elements=[],
        lanes=[_encode_lane(lane) for lane in map_.lanes],
        history=_encode_history(map_.history) if map_.history else None,
    )
    # Quotes inside a JSON string are escaped, so only the key itself matches.
    prefix, suffix = msgspec.json.encode(record).split(b'"elements":[]')
    yield prefix + b'"elements":['
    # Elements are encoded one at a time, because nested lists take ten times the memory of an array.
    for index, element in enumerate(map_.elements):
        yield (b"," if index else b"") + msgspec.json.encode(_encode_element(element))
    yield b"]" + suffix + b"\n"


def _encode_element(element: MapElement) -> ElementRecord:
    return ElementRecord(
        id=element.id,
        category=element.category,
        score=element.score,
        frames=element.frames,
        drives=element.drives,
        uncertainty_m=element.uncertainty_m,
        heading_rad=element.heading_rad,
        attributes=dict(element.attributes) or None,
        spans=element.spans or None,
        points=_encode_points(element.points),
    )


def _encode_lane(lane: MapLane) -> _LaneRecord:
    left, right = (
        _SideRecord(**_copy_fields(side, _SIDE_FIELDS), points=_encode_points(side.points_m))
        for side in (lane.left, lane.right)
    )
    centerline = _encode_points(lane.centerline_m)
    return _LaneRecord(**_copy_fields(lane, _LANE_FIELDS), centerline=centerline, left=left, right=right)


def _copy_fields(record: object, names: Sequence[str]) -> dict[str, Any]:
    """Return the fields ``names`` of ``record`` as built-in types, with tuples as lists."""
    fields = {name: getattr(record, name) for name in names}
    fields["attributes"] = dict(fields["attributes"])
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def _encode_history(history: History) -> _HistoryRecord:
    revisions = [_encode_revision(revision) for revision in history.revisions]
    suspected_changes = [_encode_revision(revision) for revision in history.suspected_changes]
    return _HistoryRecord(history.first_ns, history.last_ns, revisions, suspected_changes)


def _encode_revision(revision: Revision) -> _RevisionRecord:
    positions_m = _encode_points(revision.positions_m)
    return _RevisionRecord(revision.category, revision.since_ns, positions_m, revision.kind, revision.doubt)


def _encode_points(points_m: Floats) -> list[list[float]]:
    return (points_m.round(3) + 0.0).tolist()  # Adding zero turns -0.0 into 0.0.


def read_map(path: PathLike) -> Map:
    """Read a merged or ground truth map. Only ``elements``, each with ``category`` and ``points``, is required."""
    with translate_read_errors(Path(path), "laneweave map"):
        return parse_map(Path(path).read_text(encoding="utf-8-sig"))


def parse_map(text: str) -> Map:
    """Parse the text of a map file, and check it against the map limits."""
    probe = msgspec.json.decode(text, type=_FormatProbe, strict=False)
    if probe.format_version > FORMAT_VERSION:
        raise InputError(
            f"format_version must be at most {FORMAT_VERSION}, got {probe.format_version}: upgrade laneweave"
        )
    if probe.type == "FeatureCollection":
        raise InputError("the content is GeoJSON: change the file's suffix to .geojson")
    if not probe.elements and (probe.node or probe.lane_segments):
        actual = "a nuScenes map expansion" if probe.node else "an Argoverse 2 map"
        raise InputError(
            f"expected a laneweave map, got {actual}, which is read only as ground truth (evaluate, simulate, "
            "view --truth). To export its lines, call write_map(read_world(path).truth, out) in Python"
        )
    record = msgspec.json.decode(text, type=_MapRecord, strict=False)  # pandas writes 12 as 12.0.
    elements = []
    for number, element in enumerate(record.elements, 1):
        with prefix_errors(f"element {number}"):
            elements.append(build_element(**msgspec.structs.asdict(element)))
    lanes = []
    for index, lane in enumerate(record.lanes):
        with prefix_errors(f"lane {index}"):
            lanes.append(_decode_lane(lane))
    history = _decode_history(record.history) if record.history else None
    map_ = Map(elements, record.site, record.region, lanes=lanes, reference=record.reference, history=history)
    check_map_limits(map_)
    return replace(map_, export_id=record.export_id)


def parse_lane_graph(text: str) -> World:
    """Parse a ground truth of lanes only, each with a ``centerline``, and optionally its links and ``in_junction``."""
    record = msgspec.json.decode(text, type=_LaneGraphRecord, strict=False)
    lanes = []
    for index, lane in enumerate(record.lanes):
        with prefix_errors(f"lane {index}"):
            if len(lane.successors) > MAX_SUCCESSORS or not all(0 <= i < len(record.lanes) for i in lane.successors):
                raise InputError(
                    f"successors must be at most {MAX_SUCCESSORS} indices from 0 to {len(record.lanes) - 1}, "
                    f"got {lane.successors[:10]}"
                )
            lanes.append(
                Lane(freeze_floats(lane.centerline, "centerline"), tuple(lane.successors), (), lane.in_junction)
            )
    check_lines({f"lane {index}": lane.centerline_m for index, lane in enumerate(lanes)})
    map_ = Map([], record.site, record.region, reference=record.reference)
    check_map_limits(map_)
    return World(map_, lanes)


def build_element(**fields: Any) -> MapElement:
    """Build an element from a file's field values. A value of ``None`` selects the field's default."""
    return MapElement(**{name: value for name, value in fields.items() if value is not None})


def _decode_lane(record: _LaneRecord) -> MapLane:
    left, right = (
        Side(freeze_floats(side.points, "points"), **_copy_fields(side, _SIDE_FIELDS))
        for side in (record.left, record.right)
    )
    centerline_m = freeze_floats(record.centerline, "points")
    return MapLane(centerline_m, left=left, right=right, **_copy_fields(record, _LANE_FIELDS))


def _decode_history(record: _HistoryRecord) -> History:
    revisions = [_decode_revision(revision) for revision in record.revisions]
    suspected_changes = [_decode_revision(revision) for revision in record.suspected_changes]
    return History(record.first_ns, record.last_ns, revisions, suspected_changes)


def _decode_revision(record: _RevisionRecord) -> Revision:
    positions_m = np.reshape(record.positions_m, (-1, 2))
    return Revision(record.category, record.since_ns, positions_m, record.kind, record.doubt)
