"""Edit a Lanelet2 document in place. Records that are not edited keep their ids, attributes, tags and order."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from scipy.spatial import KDTree

from laneweave.formats.datasets.lanelet2.coordinates import project_nodes
from laneweave.formats.datasets.lanelet2.primitives import parse_osm
from laneweave.formats.maps.header import DEGREE_DECIMALS, METADATA_KEY
from laneweave.formats.maps.lanelet2_builder import OsmBuilder, Tags
from laneweave.formats.maps.xml_builder import add_child, serialize_xml
from laneweave.georeferencing.projection import to_degrees
from laneweave.model import Reference
from laneweave.model.arrays import Floats

RECORD_KINDS = ("node", "way", "relation")
MAX_SEQUENTIAL_ID = 2**53
"""New ids follow the largest id below this. Some maps have random 63-bit ids."""
NEAR_DISTANCE_M = 5.0
"""It exceeds any move, so the index of the ways stays valid."""
SHARED_NODE_DISTANCE_M = 0.02


class OsmEditor:
    """A document whose ``records`` are indexed by kind and id."""

    def __init__(self, content: bytes) -> None:
        # The reader has rejected a DOCTYPE, so no entity expands.
        parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True), encoding="utf-8")
        self.root = ElementTree.fromstring(content, parser)
        self.records = {
            kind: {record.attrib["id"]: record for record in self.root.iter(kind) if record.get("action") != "delete"}
            for kind in RECORD_KINDS
        }
        ids = (record.get("id", "") for record in self.root)
        numbers = (int(id_) for id_ in ids if id_.isascii() and id_.isdigit() and len(id_) < 20)
        self.next_id = 1 + max((number for number in numbers if number < MAX_SEQUENTIAL_ID), default=0)
        self._removed: set[Element] = set()
        self._content = content
        self._reference: Reference | None = None
        self._has_local_tags = self.root.find("node/tag[@k='local_x']") is not None
        self._has_height_tags = False
        self._bounds: tuple[list[str], shapely.STRtree] | None = None
        self.dimensions = 2
        self.position_by_node: dict[str, Floats] = {}
        """In the map's frame. It is empty until ``load_positions``."""

    def get_tags(self, record: Element) -> dict[str, str]:
        return {tag.attrib["k"]: tag.attrib["v"] for tag in record.findall("tag")}

    def set_tags(self, record: Element, tags: Tags) -> None:
        """Set or remove ``tags``, and leave the record's others."""
        existing = {tag.attrib["k"]: tag for tag in record.findall("tag")}
        for key, value in tags.items():
            if value is None and key in existing:
                record.remove(existing[key])
            elif value is not None:
                (existing[key] if key in existing else add_child(record, "tag", k=key)).set("v", str(value))

    def add_record(self, kind: str, tags: Tags, record_id: int | None = None) -> Element:
        """Add a record, by default with the next id."""
        record_id = record_id or self.next_id
        self.next_id = max(self.next_id, record_id + 1)
        record = add_child(self.root, kind, id=record_id, version=1)
        self.records[kind][str(record_id)] = record
        self.set_tags(record, tags)
        return record

    def get_node_ids(self, way: Element) -> list[str]:
        return [node.attrib["ref"] for node in way.findall("nd")]

    def set_node_ids(self, way: Element, node_ids: Sequence[str]) -> None:
        way[:] = [*(Element("nd", ref=node_id) for node_id in node_ids), *(child for child in way if child.tag != "nd")]

    def find_parents(self, kind: str, record_id: str) -> list[Element]:
        """Return the relations that have the record as a member."""
        return [
            relation
            for relation in self.records["relation"].values()
            if any(
                (member.get("type"), member.get("ref")) == (kind, record_id) for member in relation.findall("member")
            )
        ]

    def remove_record(self, kind: str, record_id: str) -> None:
        """Remove a way or relation, the references to it, and the untyped records that only it used."""
        record = self.records[kind].pop(record_id)
        self._removed.add(record)
        for parent in self.find_parents(kind, record_id):
            parent[:] = [child for child in parent if (child.get("type"), child.get("ref")) != (kind, record_id)]
        for member in record.findall("member"):
            way_id = member.attrib["ref"]
            if member.get("type") == "way" and way_id in self.records["way"] and not self.find_parents("way", way_id):
                self.remove_record("way", way_id)
        self.remove_unused_nodes(self.get_node_ids(record))

    def remove_unused_nodes(self, node_ids: Sequence[str]) -> None:
        """Remove those of ``node_ids`` that no way or relation refers to, except the one with laneweave's header."""
        unused_ids = set(node_ids).intersection(self.records["node"])
        for kind in ("way", "relation") if unused_ids else ():
            for record in self.records[kind].values():
                unused_ids.difference_update(child.get("ref") for child in record)
        for node_id in unused_ids:
            if METADATA_KEY not in self.get_tags(self.records["node"][node_id]):
                self._removed.add(self.records["node"].pop(node_id))

    def serialize_document(self) -> bytes:
        """Return the XML, with nodes before ways before relations, and with laneweave as its generator."""
        children = [child for child in self.root if child not in self._removed]
        rank_by_kind = {kind: rank for rank, kind in enumerate(RECORD_KINDS)}
        self.root[:] = sorted(children, key=lambda child: rank_by_kind.get(child.tag, -1))
        others = {key: value for key, value in self.root.attrib.items() if key not in ("version", "generator")}
        self.root.attrib = {"version": "0.6", "generator": METADATA_KEY, **others}
        return serialize_xml(self.root)

    def load_positions(self, reference: Reference | None, dimensions: int) -> None:
        """Project the nodes to the frame in which the reader found ``reference``, with 2 or 3 ``dimensions``."""
        osm = parse_osm(self._content.decode())
        self._reference = reference
        self._has_height_tags = dimensions == 3 or all("ele" in node.tags for node in osm.nodes.values())
        self.dimensions = dimensions
        points_m, _ = project_nodes(osm, None if self._has_local_tags else reference, reference)
        self.position_by_node = dict(zip(osm.nodes, points_m[:, :dimensions], strict=True))

    def set_reference(self, reference: Reference) -> None:
        """Give every node the latitude and longitude that its position has in ``reference``."""
        self._reference = reference
        degrees = to_degrees(np.array(list(self.position_by_node.values()))[:, :2], reference)
        for node_id, point_deg in zip(self.position_by_node, degrees, strict=True):
            self._set_degrees(self.records["node"][node_id], point_deg)

    def _set_degrees(self, node: Element, point_deg: Floats) -> None:
        node.attrib |= {"lat": f"{point_deg[1]:.{DEGREE_DECIMALS}f}", "lon": f"{point_deg[0]:.{DEGREE_DECIMALS}f}"}
        self.set_tags(node, {"mgrs_code": None})  # It would be stale.

    def find_ways_near(self, points_m: Floats) -> dict[str, Element]:
        """Return the complete ways whose bounding box comes within ``NEAR_DISTANCE_M`` of that of ``points_m``."""
        if self._bounds is None:
            lines_m = {way_id: self.get_way_points_m(way)[:, :2] for way_id, way in self.records["way"].items()}
            lines_m = {way_id: line_m for way_id, line_m in lines_m.items() if len(line_m) > 1}
            boxes = [shapely.box(*line_m.min(axis=0), *line_m.max(axis=0)) for line_m in lines_m.values()]
            self._bounds = (list(lines_m), shapely.STRtree(boxes))
        way_ids, tree = self._bounds
        indices = sorted(tree.query(shapely.multipoints(points_m[:, :2]).envelope.buffer(NEAR_DISTANCE_M)))
        return {
            way_ids[index]: self.records["way"][way_ids[index]]
            for index in indices
            if way_ids[index] in self.records["way"]
        }

    def get_way_points_m(self, way: Element) -> Floats:
        """Return the points of ``way``, or none if a node is missing."""
        node_ids = self.get_node_ids(way)
        is_complete = all(node_id in self.position_by_node for node_id in node_ids)
        return np.reshape(
            [self.position_by_node[node_id] for node_id in node_ids if is_complete], (-1, self.dimensions)
        )

    def move_node(self, node_id: str, point_m: Floats) -> None:
        """Set a node's horizontal position."""
        node = self.records["node"][node_id]
        self.position_by_node[node_id] = point_m
        if self._has_local_tags:
            self.set_tags(node, {"local_x": f"{point_m[0]:.4f}", "local_y": f"{point_m[1]:.4f}"})
        if self._reference is not None:
            self._set_degrees(node, to_degrees(point_m[None, :2], self._reference)[0])

    def add_node(self, point_m: Floats, node_id: int | None = None) -> str:
        """Add a node at a point with the map's dimensions, and return its id."""
        height_m = round(float(point_m[2]), 3) if self.dimensions == 3 else 0.0
        node = self.add_record("node", {"ele": height_m if self._has_height_tags else None}, node_id)
        node.attrib |= {"lat": "", "lon": ""}
        self.move_node(node.attrib["id"], point_m)
        return node.attrib["id"]

    def add_nodes(self, points_m: Floats) -> list[str]:
        """Add a node for each point. A ring ends at its first node."""
        is_ring = len(points_m) > 2 and bool((points_m[0] == points_m[-1]).all())
        node_ids = [self.add_node(point_m) for point_m in points_m[: len(points_m) - is_ring]]
        return node_ids + node_ids[:is_ring]

    def import_records(self, builder: OsmBuilder, shared_node_ids: Sequence[str], tags: Tags) -> None:
        """Add the records of a builder that started at ``next_id``, with ``tags`` on its ways and relations.

        A node at the position of one of ``shared_node_ids`` is replaced with that one.
        """
        shared_ids = [node_id for node_id in shared_node_ids if node_id in self.position_by_node]
        tree = KDTree(np.reshape([self.position_by_node[node_id] for node_id in shared_ids], (-1, self.dimensions)))
        id_by_builder_id = {}
        for node in builder.nodes:
            point_m = np.array(node.point_m[: self.dimensions])
            distance_m, nearest = tree.query(point_m)
            id_by_builder_id[node.id] = (
                shared_ids[nearest] if distance_m < SHARED_NODE_DISTANCE_M else self.add_node(point_m, node.id)
            )
            self.set_tags(self.records["node"][id_by_builder_id[node.id]], builder.node_tags.get(node.id, {}))
        for way in builder.ways:
            record = self.add_record("way", {**way.tags, **tags}, way.id)
            self.set_node_ids(record, [id_by_builder_id[node_id] for node_id in way.node_ids])
        for relation in builder.relations:
            record = self.add_record("relation", {**relation.tags, **tags}, relation.id)
            record[:0] = [Element("member", type=kind, ref=str(ref), role=role) for kind, ref, role in relation.members]
