import numpy as np
import pytest

import laneweave as lw


def build_map(*lines_m):
    return lw.Map([lw.MapElement("divider", np.array(points_m, float)) for points_m in lines_m])


EMPTY = build_map()
ONE_LINE = build_map([(0, 0, 0), (100, 0, 0)])
TWO_HALVES = build_map([(100, 0.1, 0), (50, 0, 0)], [(0, 0, 0), (49.5, 0, 0)])
OVERPASS = build_map([(0, 0, 6), (100, 0, 6)])


@pytest.mark.parametrize(
    ("old", "new", "expected_kinds"),
    [
        pytest.param(ONE_LINE, TWO_HALVES, [], id="split"),
        pytest.param(TWO_HALVES, ONE_LINE, [], id="joined"),
        pytest.param(EMPTY, EMPTY, [], id="empty"),
        pytest.param(ONE_LINE, OVERPASS, ["added", "removed"], id="other elevation"),
        pytest.param(EMPTY, ONE_LINE, ["added"], id="new line"),
    ],
)
def test_diff_compares_only_geometry(old, new, expected_kinds):
    assert sorted(difference.kind for difference in lw.diff(old, new)) == expected_kinds


def build_crossing_map(y_m, frame_count, drive_count):
    points_m = np.array([(0, 0), (12, 0), (12, 4), (0, 4), (0, 0)], float) + np.array([0, y_m])
    return lw.Map([lw.MapElement("ped_crossing", points_m, frames=frame_count, drives=drive_count)])


@pytest.mark.parametrize(
    ("old_frame_count", "old_drive_count", "expected_kinds"),
    [
        pytest.param(5, 5, ["added", "removed"], id="false detection"),
        pytest.param(300, 20, ["moved"], id="many drives"),
        pytest.param(15, 1, ["moved"], id="one drive"),
        pytest.param(None, None, ["moved"], id="no counts"),
    ],
)
def test_crossing_is_moved_only_from_a_steadily_detected_one(old_frame_count, old_drive_count, expected_kinds):
    differences = lw.diff(build_crossing_map(0, old_frame_count, old_drive_count), build_crossing_map(1.5, 60, 3))
    assert sorted(difference.kind for difference in differences) == expected_kinds


def test_diff_command_does_not_overwrite_an_input(run, tmp_path):
    lw.write_map(EMPTY, tmp_path / "old.json")
    lw.write_map(ONE_LINE, tmp_path / "new.json")
    status, _, stderr = run("diff", tmp_path / "old.json", tmp_path / "new.json", "-o", tmp_path / "new.json")
    assert status == 1
    assert "would be overwritten" in stderr
