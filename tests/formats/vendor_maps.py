"""A Lanelet2 map as another tool writes it, of the street in ``fleet.streets``.

y =  7  ===========101===========o===========102===========   curbstone
                  201            |            202
y =  2  - - - - - -111 - - - - - o - - - - - 112 - - - - -    line_thin, dashed
                  211       130 ||            212   |#| 220   stop_line, with the light 131 and the rule 300
y = -2  -----------121-----------o . . . . . 122 . . . . . .  line_thin, solid, then virtual
                  221            |            222
y = -7  ===========141===========o===========142===========   curbstone
        0                        80                144     160 m
"""

from xml.etree import ElementTree

import numpy as np

import laneweave as lw
from laneweave.georeferencing.projection import to_degrees

REFERENCE = lw.Reference("EPSG:32632", (500_000.0, 5_500_000.0))
"""The MGRS square 32UNA."""
ROWS = {100: 7, 110: 2, 120: -2, 140: -7}


def format_tags(tags):
    return "".join(f'<tag k="{key}" v="{value}"/>' for key, value in tags.items())


def format_node(node_id, x_m, y_m, *, has_degrees=True, has_local=True, reference=REFERENCE):
    longitude, latitude = to_degrees(np.array([[x_m, y_m]], float), reference)[0]
    degrees = f'lat="{latitude:.11f}" lon="{longitude:.11f}"' if has_degrees else 'lat="" lon=""'
    return f'<node id="{node_id}" {degrees}>{format_tags({"local_x": x_m, "local_y": y_m} if has_local else {})}</node>'


def format_way(way_id, node_ids, **tags):
    references = "".join(f'<nd ref="{node_id}"/>' for node_id in node_ids)
    return f'<way id="{way_id}">{references}{format_tags(tags)}</way>'


def format_relation(relation_id, members, **tags):
    """``members`` holds (role, id) pairs."""
    kinds = {"regulatory_element": "relation"}
    text = "".join(f'<member type="{kinds.get(role, "way")}" role="{role}" ref="{ref}"/>' for role, ref in members)
    return f'<relation id="{relation_id}">{text}{format_tags(tags)}</relation>'


def build_vendor_records(select_node_options=lambda node_id: {}):
    """Return the XML of each record, by id."""
    positions_m = {1000 + row + column: (80 * column, y_m) for row, y_m in ROWS.items() for column in range(3)}
    positions_m |= {
        1: (144, -6),
        2: (144, 6),
        3: (148, -6),
        4: (148, 6),
        5: (81, 8),
        6: (81, 9),
        7: (0, 30),
        8: (9, 30),
    }
    records = {id_: format_node(id_, *xy_m, **select_node_options(id_)) for id_, xy_m in positions_m.items()}
    way_tags = {id_: {"type": "curbstone", "subtype": "high"} for id_ in (101, 102, 141, 142)}
    way_tags |= {id_: {"type": "line_thin", "subtype": "dashed", "width": "0.15"} for id_ in (111, 112)}
    way_tags |= {121: {"type": "line_thin", "subtype": "solid"}, 122: {"type": "virtual"}}
    records |= {id_: format_way(id_, (999 + id_, 1000 + id_), **tags) for id_, tags in way_tags.items()}
    records[130] = format_way(130, (1111, 1121), type="stop_line")
    records[131] = format_way(131, (5, 6), type="traffic_light", subtype="red_yellow_green")
    records[132] = format_way(132, (7, 8), type="wall")
    records |= {150 + id_: format_way(150 + id_, (id_, id_ + 1), type="pedestrian_marking") for id_ in (1, 3)}
    for lanelet_id, left_id, right_id in ((201, 101, 111), (211, 111, 121), (221, 121, 141)):
        for step in (0, 1):
            members = [("left", left_id + step), ("right", right_id + step)]
            members += [("regulatory_element", 300)] * (lanelet_id + step == 211)
            tags = {"type": "lanelet", "subtype": "road", "speed_limit": "30 mph", "region": "de"}
            records[lanelet_id + step] = format_relation(lanelet_id + step, members, **tags)
    records[220] = format_relation(220, [("left", 151), ("right", 153)], type="lanelet", subtype="crosswalk")
    rule_members = [("refers", 131), ("ref_line", 130)]
    records[300] = format_relation(300, rule_members, type="regulatory_element", subtype="traffic_light")
    return records


def write_vendor_map(directory, records=None, name="town.osm"):
    path = directory / name
    lines = ["<?xml version='1.0'?>", '<osm generator="VMB">', *(records or build_vendor_records()).values(), "</osm>"]
    path.write_text("\n".join(lines))
    return path


def read_records(path):
    """Return the attributes and children of each record of an OSM file, by kind and id."""
    return {
        (record.tag, int(record.get("id"))): (record.attrib, [(child.tag, child.attrib) for child in record])
        for record in ElementTree.parse(path).getroot()
        if record.get("id")
    }
