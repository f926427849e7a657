import json
from dataclasses import astuple

import numpy as np
import pytest

from laneweave.evaluation import evaluate, evaluate_frames
from laneweave.formats.detections.drives import write_drives
from laneweave.formats.maps.map_json import write_map
from laneweave.model import Drive, Element, Frame, Map, MapElement, Pose, Window
from laneweave.runtime.errors import InputError

# A street runs north for 1 km with a divider at x = 98. The vehicle drives along x = 100, so it is 2 m to the left.
STREET = Map([MapElement("divider", [[98, 0], [98, 1000]])], "town")
# The part of the street inside the windows of the first two frames.
OBSERVED = Map([MapElement("divider", [[98, 70], [98, 150]])])
WINDOW = Window.parse("60x30")


def build_drive(*offsets_m, name="a", site="town", rear_range_m=30):
    """Return a frame every 20 m for each lateral detection error in ``offsets_m``, with decreasing scores."""
    frames = [
        Frame(
            Pose.from_xy_yaw(100, 100 + 20 * i, np.pi / 2),
            [Element("divider", [[-rear_range_m, y], [30, y]], 1 - i / 10)],
        )
        for i, y in enumerate(np.add(offsets_m, 2))
    ]
    return Drive.from_frames(frames, name=name, site=site)


def test_evaluate_frames_pools_frames_and_ranks_by_score():
    # At 0.5 m the ranking is false, true and false positive: recall is 1/3 at a precision of 1/2.
    row = evaluate_frames(build_drive(0.8, 0, -1.2), STREET, window=WINDOW)["divider"]
    assert astuple(row) == pytest.approx([3, 3, 100 / 6, 200 / 3, 100, 550 / 9])


def test_default_window_gives_short_range_detector_the_full_truth():
    front_drive = build_drive(0, 0, rear_range_m=-5)
    report = evaluate_frames(front_drive, STREET)
    assert report.categories == evaluate_frames(front_drive, STREET, window=WINDOW).categories
    assert report["divider"].ap == 0
    assert "Drives that detect little of the default window of 60x30: 1" in report.notes[0]
    assert evaluate_frames(front_drive, STREET, window="5,30,-15,15")["divider"].ap == 100
    assert evaluate(OBSERVED, STREET, drives=front_drive)["divider"].two_way_f1 == 100


def test_default_window_clips_long_range_detector_and_its_map():
    long_drive = build_drive(0, 0, rear_range_m=70)
    report = evaluate_frames(long_drive, STREET)
    assert astuple(report["divider"]) == (2, 2, 100, 100, 100, 100)
    assert "beyond the default window of 60x30, clipped to it: 1" in report.notes[0]
    long_map = Map([MapElement("divider", [[98, 30], [98, 150]])])
    assert evaluate({"a": long_map}, STREET, drives=long_drive)["divider"].two_way_f1 == 100


def test_three_dimensions_count_height_errors():
    raised_street = Map([MapElement("divider", [[98, 0, 0.7], [98, 1000, 0.7]])])
    pose = Pose.from_xy_yaw(100, 100, np.pi / 2)
    frames = [Frame(pose, [Element("divider", [[-30, 2, 0], [30, 2, 0]])])]
    assert evaluate_frames(frames, raised_street)["divider"].ap == 100
    assert astuple(evaluate_frames(frames, raised_street, dimensions=3)["divider"])[2:5] == (0, 100, 100)
    with pytest.raises(InputError, match="no heights in the truth"):
        evaluate_frames(frames, STREET, dimensions=3)
    with pytest.raises(InputError, match="no heights in the detections"):
        evaluate_frames(build_drive(0), raised_street, dimensions=3)


def test_evaluate_frames_clips_truth_to_field_of_view():
    wedge = Window(-30, 30, -15, 15, 2 * np.degrees(np.arctan2(2, 10)))
    assert evaluate_frames(build_drive(0, rear_range_m=-10), STREET, window=wedge)["divider"].ap_0_5 == 100


def test_evaluate_frames_counts_truth_of_empty_frame_as_missed():
    frames = [*build_drive(0).frames(), Frame(Pose.from_xy_yaw(100, 500, 0), [])]
    assert evaluate_frames(Drive.from_frames(frames), STREET, window=WINDOW)["divider"].ap == 50


def test_evaluate_accepts_paths_frames_and_window_strings(tmp_path):
    drive = build_drive(0, 0.7)
    (path,) = write_drives([drive], tmp_path)
    window = f"{WINDOW.x_min_m},{WINDOW.x_max_m},{WINDOW.y_min_m},{WINDOW.y_max_m}"
    expected_frames = evaluate_frames(drive, STREET, window=WINDOW)
    expected_map = evaluate(STREET, STREET, drives=drive, window=WINDOW)
    for source in (path, str(tmp_path), [tmp_path / "*.jsonl"], list(drive.frames())):
        assert evaluate_frames(source, STREET, window=window) == expected_frames
        assert evaluate(STREET, STREET, drives=source, window=window) == expected_map
    with pytest.raises(InputError, match="all paths, all Drive or all Frame"):
        evaluate_frames([path, drive], STREET)
    with pytest.raises(InputError, match="must be LENGTHxWIDTH"):
        evaluate_frames(path, STREET, window="wide")


def test_evaluate_frames_reports_drives_and_frames_without_truth():
    truth = Map(STREET.elements, "town", "POLYGON ((0 0, 200 0, 200 135, 0 135, 0 0))")
    report = evaluate_frames(
        [build_drive(*[0] * 6), build_drive(0, name="b", site="far")], {"town": truth, "other": truth}
    )
    assert report.notes == (
        "Drives with no truth, not scored: 1 (b)",
        "Frames outside the truth's region, not scored: 2",
    )
    assert report["divider"].predicted == 4


def test_evaluate_frames_rejects_truth_in_other_coordinate_frame():
    with pytest.raises(InputError, match="share one coordinate frame"):
        evaluate_frames(build_drive(0), Map([MapElement("divider", [[5000, 0], [5000, 50]])]))


@pytest.mark.parametrize("maps", [OBSERVED, {"a": OBSERVED}, {"town": OBSERVED}], ids=["single", "by drive", "by site"])
def test_evaluate_clips_truth_to_drive_coverage(maps):
    assert evaluate(OBSERVED, STREET)["divider"].line_recall == 0
    assert evaluate(maps, STREET, drives=[build_drive(0, 0)])["divider"].two_way_f1 == 100


def test_evaluate_command_supports_frames_and_drives(run, tmp_path):
    (log,) = write_drives([build_drive(0.8, 0.8)], tmp_path)
    truth = tmp_path / "truth.json"
    write_map(STREET, truth)
    status, text, _ = run("evaluate", log, truth, "--frames", "--window", "60x30", "--json")
    assert (status, json.loads(text)["overall"]["ap"]) == (0, pytest.approx(200 / 3))
    write_map(OBSERVED, tmp_path / "a.json")
    _, text, _ = run("evaluate", tmp_path / "a.json", truth, "--drives", log, "--json")
    assert json.loads(text)["overall"]["two_way_f1"] == 100


def test_evaluate_frames_is_independent_of_batch_size(monkeypatch):
    drive = build_drive(0.8, 0, -1.2, 0.3, 2)
    expected = evaluate_frames(drive, STREET, window=WINDOW)
    monkeypatch.setattr("laneweave.evaluation.frame_metrics._FRAMES_PER_BATCH", 2)
    assert evaluate_frames(drive, STREET, window=WINDOW) == expected
