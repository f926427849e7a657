"""laneweave's JSON map format. The files in stored/ were written by format version 1, and must stay readable."""

from pathlib import Path

import pytest

from laneweave.formats.maps.map_json import read_map, write_map
from laneweave.model import Map, MapElement
from laneweave.runtime.errors import InputError

STORED_MAP = Path(__file__).parent / "stored/map-v1.json"
STORED_LANE_MAP = Path(__file__).parent / "stored/lanes-v1.json"


def test_read_map_reads_version_1_elements():
    map_ = read_map(STORED_MAP)
    divider, crossing = map_.elements
    assert map_.site == "depot"
    assert (divider.id, divider.score, divider.frames, divider.drives, divider.uncertainty_m) == (1, 0.9, 12, 2, 0.04)
    assert divider.attributes == {"mark": "dashed"}
    assert divider.points.tolist() == [[500000.125, 4000000.0], [500010.0, 4000000.5]]
    assert (crossing.category, crossing.points.shape, crossing.frames) == ("ped_crossing", (4, 3), None)


def test_read_map_reads_version_1_lanes_and_reference():
    map_ = read_map(STORED_LANE_MAP)
    assert map_.reference.offset_m == (690_000, 5_330_000)
    assert [(lane.successors, lane.neighbours, lane.inferred) for lane in map_.lanes] == [
        ((), (1,), False),
        ((0,), (0,), True),
    ]


@pytest.mark.parametrize("path", [STORED_MAP, STORED_LANE_MAP], ids=lambda path: path.stem)
def test_round_trip_is_byte_identical(tmp_path, path):
    write_map(read_map(path), tmp_path / "map.json")
    assert (tmp_path / "map.json").read_bytes() == path.read_bytes()


def test_read_map_accepts_a_byte_order_mark_crlf_and_integers_as_floats(tmp_path):
    text = STORED_MAP.read_text().replace('"frames":12', '"frames":12.0').replace(",", ",\r\n")
    (tmp_path / "edited.json").write_bytes(text.encode("utf-8-sig"))
    write_map(read_map(tmp_path / "edited.json"), tmp_path / "map.json")
    assert (tmp_path / "map.json").read_bytes() == STORED_MAP.read_bytes()


def test_write_map_rounds_to_millimetres_without_negative_zero(tmp_path):
    write_map(Map([MapElement("divider", [[-0.0001, 1.23456], [2, 3]])]), tmp_path / "map.json")
    assert '"points":[[0.0,1.235],[2.0,3.0]]' in (tmp_path / "map.json").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "invalid or truncated laneweave map"),
        (STORED_MAP.read_text()[:100], "invalid or truncated laneweave map"),
        ('{"type": "FeatureCollection", "features": []}', r"suffix to \.geojson"),
        ('{"format_version": 2, "elements": "another layout"}', "got 2: upgrade laneweave"),
        ('{"elements": [{"category": "divider", "points": [[0, 0]]}]}', "element 1: a line must have from 2 "),
        ('{"elements": [{"category": "divider", "points": [[0, 0], [1]]}]}', "element 1: points"),
        (STORED_LANE_MAP.read_text().replace('"beyond":1', '"beyond":7'), "lane 0 is linked to lane 7"),
    ],
    ids=["empty", "truncated", "geojson", "newer_version", "single_point", "ragged_points", "dangling_link"],
)
def test_read_map_names_the_file_and_the_cause_of_an_error(tmp_path, text, message):
    (tmp_path / "map.json").write_text(text)
    with pytest.raises(InputError, match=rf"map\.json: .*{message}"):
        read_map(tmp_path / "map.json")
