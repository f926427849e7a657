"""An edit, and its serialized form."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import msgspec

from laneweave.editing.tags import ATTRIBUTE_PREFIX, find_tag_changes
from laneweave.formats.maps.map_json import encode_map, parse_map
from laneweave.geometry.polyline import resample_by_count
from laneweave.model import Map, MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.review import EDITED_ATTRIBUTE

EditKind = Literal["deleted", "moved", "reversed", "added", "retagged"]
EditTarget = Literal["element", "lane", "link"]
type Feature = MapElement | MapLane

IDS_PER_EDIT = 1000
"""What edit N adds to a map has ids from ``-N * IDS_PER_EDIT`` downwards, which no merge uses."""


@dataclass(frozen=True, eq=False)
class Edit:
    """One change that a person made. It is anchored by geometry, so it applies to a map that was built again."""

    kind: EditKind
    target: EditTarget
    before: tuple[Feature, ...] = ()
    """The element or lane as it was exported, or a deleted link's two lanes. Lanes have no links here."""
    after: tuple[Feature, ...] = ()
    """The element or lane as it was edited, or an added link's two lanes."""
    _: KW_ONLY
    neighbors_m: tuple[Floats, ...] = ()
    """The nearby lines or centerlines that the person left alone, and that the edit must not be applied to."""
    context: tuple[MapElement, ...] = ()
    """Samples of the exported lines around the edit, which show whether the map has shifted since."""
    id: int = 0
    site: str = ""
    export_id: str = ""
    source: str = ""
    """The name of the edited file."""
    recorded_at: str = ""
    """In ISO 8601, UTC."""
    pass_count: int = 0
    """The number of drives that had passed the position when the edit was recorded."""

    @property
    def features(self) -> tuple[Feature, ...]:
        """``after``, or ``before`` for a deletion."""
        return self.after or self.before

    @property
    def position_m(self) -> Floats:
        """(2,) in the site frame: the middle of the element or lane, or the start of the link."""
        return resample_by_count(get_line_m(self.features[0])[:, :2], 3)[2 if self.target == "link" else 1]

    @property
    def description(self) -> str:
        """Such as ``retagged divider 12 (mark=solid)``, with the ids of the edited file."""
        first = self.features[0]
        ids = ["new" if feature.id is None else str(feature.id) for feature in self.features]
        if self.target == "link":
            return f"{self.kind} link from lane {ids[0]} to lane {ids[1]}"
        text = f"{self.kind} {first.category if isinstance(first, MapElement) else 'lane'}"
        if self.kind == "retagged":
            changes = find_tag_changes(self.before[0], first)
            values = [
                f"{name.replace(ATTRIBUTE_PREFIX, '', 1)}={'' if value is None else value}"
                for name, value in changes.items()
            ]
            return f"{text} {ids[0]} ({', '.join(values)})"
        return text if self.kind == "added" else f"{text} {ids[0]}"


class _EditRecord(msgspec.Struct):
    kind: EditKind
    target: EditTarget
    before: msgspec.Raw
    """In the map format, as are the next three fields."""
    after: msgspec.Raw
    neighbors: msgspec.Raw
    context: msgspec.Raw
    export_id: str
    source: str
    recorded_at: str
    pass_count: int


def get_line_m(feature: Feature) -> Floats:
    """Return an element's points, or a lane's centerline."""
    return feature.points if isinstance(feature, MapElement) else feature.centerline_m


def flag_as_edited[F: (MapElement, MapLane)](feature: F) -> F:
    """Return ``feature`` with the attribute that tells ``validate`` and ``label`` to trust it."""
    return replace(feature, attributes={**feature.attributes, EDITED_ATTRIBUTE: True})


def encode_edit(edit: Edit) -> bytes:
    """Return ``edit`` as JSON, without its id and site."""
    neighbors = tuple(MapElement("neighbor", line_m) for line_m in edit.neighbors_m)
    before, after, neighbors_json, context = (
        msgspec.Raw(encode_features(features)) for features in (edit.before, edit.after, neighbors, edit.context)
    )
    fields = (edit.export_id, edit.source, edit.recorded_at, edit.pass_count)
    return msgspec.json.encode(_EditRecord(edit.kind, edit.target, before, after, neighbors_json, context, *fields))


def decode_edit(edit_id: int, site: str, content: bytes) -> Edit:
    """The inverse of ``encode_edit``."""
    record = msgspec.json.decode(content, type=_EditRecord)
    return Edit(
        record.kind,
        record.target,
        _decode_features(record.before),
        _decode_features(record.after),
        neighbors_m=tuple(map(get_line_m, _decode_features(record.neighbors))),
        context=tuple(parse_map(bytes(record.context).decode()).elements),
        id=edit_id,
        site=site,
        export_id=record.export_id,
        source=record.source,
        recorded_at=record.recorded_at,
        pass_count=record.pass_count,
    )


def encode_features(features: tuple[Feature, ...]) -> bytes:
    """Return elements, or lanes without links, in the map format."""
    elements = [feature for feature in features if isinstance(feature, MapElement)]
    lanes = [feature for feature in features if isinstance(feature, MapLane)]
    return b"".join(encode_map(Map(elements, lanes=lanes)))


def _decode_features(content: msgspec.Raw) -> tuple[Feature, ...]:
    map_ = parse_map(bytes(content).decode())
    return (*map_.elements, *map_.lanes)
