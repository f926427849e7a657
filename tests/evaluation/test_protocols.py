"""The papers' protocols, on a street from x = 0 to 40 m that is 8 m wide, with a crossing from x = 30 to 33 m."""

import json
from dataclasses import astuple

import numpy as np
import pytest
import shapely
from formats.dataset_maps import add_nuscenes_crossing, build_argoverse2_archive, build_nuscenes_expansion

from laneweave.evaluation import evaluate_frames
from laneweave.evaluation.protocols.definitions import PROTOCOLS
from laneweave.evaluation.protocols.patch import LayerIndex
from laneweave.formats.detections.drives import write_drives
from laneweave.formats.ground_truth import read_map_layers
from laneweave.formats.maps.map_json import write_map
from laneweave.model import Drive, Element, Frame, Map, Pose, Window
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError


@pytest.fixture
def write_truth(tmp_path):
    def write_truth(content):
        path = tmp_path / "street.json"
        path.write_text(json.dumps(content))
        return path

    return write_truth


@pytest.fixture
def cut_lengths_m(write_truth):
    def cut_lengths_m(content, protocol, x_m):
        """Return each category's sorted line lengths, for a vehicle at ``x_m`` that faces west."""
        index = LayerIndex(read_map_layers(write_truth(content)))
        pose = build_planar_poses(x_m, -2, np.pi)
        lengths_m = {"divider": [], "boundary": [], "ped_crossing": []}
        for element in PROTOCOLS[protocol].cut_frame_truth(index, Window.parse("60x30"), pose):
            lengths_m[element.category].append(round(shapely.LineString(element.points).length, 2))
        return {category: sorted(values) for category, values in lengths_m.items()}

    return cut_lengths_m


@pytest.mark.parametrize(
    ("build_map", "protocol", "dividers_m", "crossings_m"),
    [
        (build_nuscenes_expansion, "maptrv2", [12, 20], [20]),
        (build_nuscenes_expansion, "streammapnet", [12, 20], [20]),
        (build_argoverse2_archive, "maptrv2", [32], [11.6]),
        (build_argoverse2_archive, "streammapnet", [32], [20]),
    ],
)
def test_protocol_clips_street_at_window_edge(cut_lengths_m, build_map, protocol, dividers_m, crossings_m):
    """The window ends at x = 32 m. Only MapTRv2 on Argoverse 2 leaves a clipped crossing open."""
    expected = {"divider": dividers_m, "boundary": [2 * 31.8 + 8], "ped_crossing": crossings_m}
    assert cut_lengths_m(build_map(), protocol, 2) == expected


@pytest.mark.parametrize(("protocol", "expected_m"), [("maptrv2", [42]), ("streammapnet", [22, 28])])
def test_only_maptrv2_unites_perpendicular_nuscenes_crossings(cut_lengths_m, protocol, expected_m):
    expansion = build_nuscenes_expansion()
    add_nuscenes_crossing(expansion, 20, 0, 30, 4)
    assert cut_lengths_m(expansion, protocol, 20)["ped_crossing"] == expected_m


@pytest.mark.parametrize(("protocol", "expected_m"), [("maptrv2", [40]), ("streammapnet", [])])
def test_only_maptrv2_counts_unpainted_line_between_lanes(cut_lengths_m, protocol, expected_m):
    archive = build_argoverse2_archive()
    for segment in archive["lane_segments"].values():
        segment.update(left_lane_mark_type="NONE", right_lane_mark_type="NONE")
    assert cut_lengths_m(archive, protocol, 20)["divider"] == expected_m


def test_maptrv2_rejects_lane_graph_with_too_many_paths(cut_lengths_m, monkeypatch):
    monkeypatch.setattr("laneweave.evaluation.protocols.maptrv2.MAX_PATH_COUNT", 0)
    with pytest.raises(InputError, match="form over 0 paths"):
        cut_lengths_m(build_argoverse2_archive(), "maptrv2", 20)


def build_frames(points_m, x_m=20, z_m=0):
    return [Frame(Pose(build_planar_poses(x_m, 0, 0, z_m)), [Element("divider", points_m)])]


def test_streammapnet_uses_wider_thresholds_only_at_long_range(write_truth):
    truth = write_truth(build_argoverse2_archive())
    frames = build_frames([(-20, 1.8), (20, 1.8)])
    long_row = evaluate_frames(frames, truth, protocol="streammapnet", window="100x50")["divider"]
    assert (long_row.ap_1_0, long_row.ap_1_5, long_row.ap_2_0) == (0, 0, 100)
    assert evaluate_frames(frames, truth, protocol="streammapnet")["divider"].ap == 0


@pytest.mark.parametrize(("protocol", "expected_ap"), [("maptrv2", 0), ("streammapnet", 100)])
def test_only_maptrv2_rejects_near_line_whose_buffer_does_not_touch(write_truth, protocol, expected_ap):
    """The window holds the divider's first 0.5 m, and the detection ends 0.1 m before it."""
    frames = build_frames([(28.9, 0), (29.4, 0)], x_m=-29.5)
    report = evaluate_frames(frames, write_truth(build_nuscenes_expansion()), protocol=protocol)
    assert report["divider"].ap_0_5 == expected_ap


def test_evaluate_command_scores_argoverse_in_three_dimensions(write_truth, run, tmp_path):
    """The road is at z = 7 m, and the detection is 1.2 m above it."""
    (log,) = write_drives([Drive.from_frames(build_frames([(-20, 0, 1.2), (20, 0, 1.2)], z_m=7), name="a")], tmp_path)
    truth = write_truth(build_argoverse2_archive())
    assert astuple(evaluate_frames(log, truth, protocol="maptrv2")["divider"]) == (1, 1, 100, 100, 100, 100)
    _, text, _ = run("evaluate", log, truth, "--frames", "--protocol", "maptrv2", "--dimensions", "3", "--json")
    assert list(json.loads(text)["categories"]["divider"].values())[2:5] == [0, 0, 100]


def test_protocol_rejects_other_truth_and_unknown_names(tmp_path):
    frames = build_frames([(0, 0), (9, 0)])
    write_map(Map([]), tmp_path / "map.json")
    with pytest.raises(InputError, match=r"map\.json: protocol \(--protocol\) needs a nuScenes"):
        evaluate_frames(frames, tmp_path / "map.json", protocol="maptrv2")
    with pytest.raises(InputError, match="must be the path of nuScenes or Argoverse 2 maps, got Map"):
        evaluate_frames(frames, Map([]), protocol="maptrv2")
    with pytest.raises(InputError, match="must be maptrv2 or streammapnet, got 'maptr'"):
        evaluate_frames(frames, Map([]), protocol="maptr")
