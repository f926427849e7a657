import json

import numpy as np
import pytest
import shapely
from PIL import Image

from laneweave.formats.detections.drives import read_drives
from laneweave.formats.maps.map_json import read_map, write_map
from laneweave.model import Window
from laneweave.runtime.errors import InputError
from laneweave.simulation.detector.config import Detector
from laneweave.simulation.fleet import simulate, write_simulation
from laneweave.simulation.town import generate_town


@pytest.fixture(scope="module")
def town():
    return generate_town(1, size_m=200)


@pytest.mark.parametrize("preset", ["realistic", "paper"])
def test_simulate_is_determined_by_seed(town, preset):
    first, repeated, other = (simulate(town, preset=preset, drives=2, seed=seed).drives[1] for seed in (1, 1, 2))
    assert np.array_equal(first.lines.points_m, repeated.lines.points_m)
    assert not np.array_equal(first.lines.points_m, other.lines.points_m)


def test_simulate_clips_truth_to_windows(town):
    simulation = simulate(town, drives=3, window=Window(0, 40, -10, 10, 90), rate_hz=1, duration_s=10)
    regions = [shapely.from_wkt(truth.region_wkt) for truth in simulation.drive_truths]
    assert shapely.from_wkt(simulation.truth.region_wkt).area == pytest.approx(shapely.union_all(regions).area)
    for drive, truth, region in zip(simulation.drives, simulation.drive_truths, regions, strict=True):
        assert len(drive) == 10
        assert truth.site == drive.site
        assert truth.elements
        assert shapely.contains_xy(region, *(drive.site_from_ego @ [20, 5, 0, 1])[:, :2].T).all()
        for element in truth.elements:
            assert region.buffer(0.001).contains(shapely.LineString(element.points))
            assert town.truth.elements[element.id].category == element.category


def test_simulated_lines_lie_near_their_true_elements(town):
    simulation = simulate(town, drives=1, detector=Detector())
    (drive,) = simulation.drives
    lines_m = np.split(drive.site_points_m(), drive.lines.offsets[1:-1])
    distances_m = [
        np.median(shapely.distance(shapely.points(line_m), shapely.LineString(town.truth.elements[true_id].points)))
        for line_m, true_id in zip(lines_m, simulation.true_ids[0], strict=True)
        if true_id >= 0
    ]
    assert 0.1 < np.median(distances_m) < 0.8


def test_pose_error_changes_only_poses(town):
    exact, noisy = (simulate(town, drives=12, duration_s=2, pose_error_m=error_m) for error_m in (0, 1))
    assert np.array_equal(exact.drives[5].lines.points_m, noisy.drives[5].lines.points_m)
    assert exact.truth.region_wkt == noisy.truth.region_wkt
    differences = [a.site_from_ego - b.site_from_ego for a, b in zip(exact.drives, noisy.drives, strict=True)]
    assert 0.5 < np.concatenate(differences)[:, :2, 3].std() < 1.6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preset": "other"}, "preset .* realistic or paper, got 'other'"),
        ({"drives": 0}, "drives .* from 1 to 10,000, got 0"),
        ({"seed": -1}, "seed .* got -1"),
        ({"duration_s": float("nan")}, "duration_s .* got nan"),
        ({"drives": 9000, "duration_s": 9000}, "frames, got .* several runs"),
        ({"rate_hz": 0}, "rate_hz .* from 0.01 to 50, got 0"),
        ({"pose_error_m": -1}, "pose_error_m .* got -1"),
        ({"window": Window(-400, 400, -9, 9)}, "within 150 m"),
        ({"window": Window(-40, -10, -9, 9, 60)}, "outside its field of view"),
        ({"preset": "paper", "detector": Detector()}, "detector must be None"),
    ],
)
def test_simulate_rejects_invalid_arguments(town, arguments, message):
    with pytest.raises(InputError, match=message):
        simulate(town, **arguments)


def test_write_simulation_aligns_true_ids_with_drives(town, tmp_path):
    simulation = simulate(town, drives=2, duration_s=5)
    write_simulation(simulation, tmp_path)
    drives = read_drives(tmp_path / "drives")
    for drive, expected, expected_ids in zip(drives, simulation.drives, simulation.true_ids, strict=True):
        ids_by_frame = json.loads((tmp_path / "true-ids" / f"{drive.name}.json").read_text())
        assert list(map(len, ids_by_frame)) == [len(frame.elements) for frame in drive.frames()]
        assert np.concatenate(ids_by_frame).tolist() == expected_ids.tolist()
        assert np.allclose(drive.site_points_m(), expected.site_points_m(), atol=0.01)


@pytest.mark.parametrize("options", [[], ["--preset", "paper"], ["--random-detector", "--pose-error", 0.3]])
def test_simulate_command_writes_truth_that_evaluate_accepts(run, town, tmp_path, options):
    write_map(town.truth, tmp_path / "town.json")
    assert run("simulate", "--map", tmp_path / "town.json", "-o", tmp_path / "out", "--drives", 2, *options)[0] == 0
    status, table, _ = run("evaluate", tmp_path / "out/fleet-truth.json", tmp_path / "out/fleet-truth.json")
    assert status == 0
    assert "100.0" in table
    assert [drive.site for drive in read_drives(tmp_path / "out/drives")] == [town.truth.site] * 2
    assert read_map(tmp_path / "out/truth/drive-0001.json").region_wkt


def test_simulate_command_rejects_directory_with_other_drives(run, tmp_path):
    assert run("simulate", "-o", tmp_path, "--drives", 2, "--duration", 1)[0] == 0
    status, _, message = run("simulate", "-o", tmp_path, "--drives", 1, "--duration", 1, "--seed", 5)
    assert status == 1
    assert "drive-0001.jsonl is not part of this simulation" in message


def test_demo_command_writes_map_scores_page_and_image(run, tmp_path):
    status, table, _ = run("demo", "-o", tmp_path)
    assert status == 0
    assert float(table.split()[-1]) > 75  # Length F1 over all categories.
    assert len(read_map(tmp_path / "map.json").elements) > 20
    assert "<canvas" in (tmp_path / "map.html").read_text()
    with Image.open(tmp_path / "before-after.png") as image:
        assert np.asarray(image.convert("L")).std() > 10
