"""Rendered cameras, checked against the tables on disk with arithmetic of the tests' own."""

import json
import os
from itertools import combinations

import numpy as np
import pytest
import shapely
from PIL import Image
from typer.testing import CliRunner

from laneweave.cli.app import app
from laneweave.formats.cameras import read_camera_logs
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Map, MapElement
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError
from laneweave.simulation.cameras import dataset, simulate_cameras
from laneweave.simulation.cameras.boxes import BOX, HOARDING, build_boxes, compute_box_footprints
from laneweave.simulation.cameras.ground import build_ground
from laneweave.simulation.cameras.lighting import sample_lighting
from laneweave.simulation.cameras.occluders import OccluderSampler
from laneweave.simulation.cameras.occlusion import VISIBLE, find_occluder_ids, sample_lines_m
from laneweave.simulation.cameras.render import render_image
from laneweave.simulation.cameras.rig import RIG
from laneweave.simulation.cameras.routes import plan_drives
from laneweave.simulation.town import generate_town

SKY, ROAD, PAINT, PAVEMENT, TERRAIN, VEHICLE, WALL = (
    SCENE_CLASSES.index(name) for name in ("sky", "road", "paint", "pavement", "terrain", "vehicle", "wall")
)
NO_BOXES = np.zeros(0, BOX)
SMALL = {"passes": 1, "frames": 2}


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    out = tmp_path_factory.mktemp("rendered")
    return out, simulate_cameras(out, towns=1, test_towns=1, passes=4, frames=4)


@pytest.fixture(scope="module")
def logs(rendered):
    return read_camera_logs(rendered[0])


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def build_square(half_m, x_m=0.0, y_m=0.0):
    return np.array([(-1, -1), (-1, 1), (1, 1), (1, -1), (-1, -1)]) * half_m + (x_m, y_m)


def render_yard(elements, camera=RIG[0], pose=(0, 0, 0), boxes=NO_BOXES):
    """Render a wide yard with fresh paint, in even light and without noise."""
    rng = np.random.default_rng(0)
    ground = build_ground(Map([MapElement(BOUNDARY, build_square(45.0)), *elements]), np.zeros(2), 50.0, rng)
    light = sample_lighting(rng)._replace(gain=np.ones(3), shadow=0.0, noise_levels=0.0)
    return render_image(camera, build_planar_poses(*pose), ground._replace(wear=0.0), boxes, light, rng)


def build_wall(x_m, height_m):
    """A wall across the road, 2 m wide and 0.2 m thick."""
    return build_boxes(np.array([[(x_m, 0.0, 0.0)]]), np.array([(0.2, 2.0, height_m)]), np.ones((1, 3)), HOARDING)[0]


@pytest.mark.parametrize("camera", RIG, ids=lambda camera: camera.channel)
def test_paint_projects_to_expected_pixel(camera):
    # The vehicle stands at (3, -2) and faces north. The spot is on the ray of column 260 and row 172.
    focal_px = 200 / np.tan(np.radians(camera.field_of_view_deg / 2))
    (x_m, y_m, z_m) = camera.position_m
    depth_m = focal_px * z_m / 60
    spot = 3 - 2j + 1j * (x_m + 1j * y_m + np.exp(1j * np.radians(camera.yaw_deg)) * depth_m * (1 - 60.5j / focal_px))
    line = MapElement(DIVIDER, [(spot.real - 0.06, spot.imag), (spot.real + 0.06, spot.imag)])
    image = render_yard([line], camera, (3, -2, np.pi / 2))
    assert np.argwhere(image.labels == PAINT).mean(axis=0) == pytest.approx((172, 260), abs=1.0)
    assert image.labels[172, 260] == PAINT
    assert image.depth_m[172, 260] == pytest.approx(depth_m)
    assert image.colours[172, 260].min() > image.colours[172, 290].max() + 60


def test_depth_and_labels_match_ground_truth_in_every_camera(logs):
    paint_pixels = 0
    for log in logs[::3]:
        elements = log.truth().elements
        frame = log.frames[1]
        kerbs = [shapely.Polygon(line.points) for line in elements if line.category == BOUNDARY]
        painted = shapely.union_all(
            [shapely.LineString(line.points).buffer(0.23) for line in elements if line.category == DIVIDER]
            + [shapely.Polygon(line.points).buffer(0.03) for line in elements if line.category == CROSSING]
        )
        for shot in frame.shots:
            depth_m = np.array(Image.open(shot.depth)) / 100
            labels = np.array(Image.open(shot.labels))
            assert ((depth_m == 0) == (labels == SKY)).all()
            rows, columns = np.nonzero(np.isin(labels, (ROAD, PAINT, PAVEMENT, TERRAIN)) & (depth_m < 35))
            u = (columns + 0.5) * 400 / labels.shape[1] - 0.5
            v = (rows + 0.5) * 225 / labels.shape[0] - 0.5
            in_camera_m = np.linalg.solve(shot.intrinsics, [u, v, np.ones_like(u)]) * depth_m[rows, columns]
            x_m, y_m, z_m, _ = frame.site_from_ego @ shot.ego_from_camera @ np.vstack((in_camera_m, np.ones_like(u)))
            assert np.abs(z_m).max(initial=0) < 0.005
            ground_labels = labels[rows, columns]
            on_road = sum(shapely.contains_xy(ring, x_m, y_m) for ring in kerbs) % 2 == 1
            mislabelled = shapely.points(x_m, y_m)[on_road != np.isin(ground_labels, (ROAD, PAINT))]
            assert shapely.dwithin(shapely.union_all(shapely.boundary(kerbs)), mislabelled, 0.06).all()
            assert shapely.contains_xy(painted, x_m[ground_labels == PAINT], y_m[ground_labels == PAINT]).all()
            paint_pixels += (ground_labels == PAINT).sum()
    assert paint_pixels > 1000


def test_distant_thin_line_is_antialiased():
    bare = render_yard([]).colours[120:140, 200].sum(dtype=int)
    added = [
        render_yard([MapElement(DIVIDER, [(x_m, -5), (x_m, 5)])]).colours[120:140, 200].sum(dtype=int) - bare
        for x_m in np.linspace(30, 32, 7)
    ]
    assert 15 < min(added) <= max(added) < 1.5 * min(added)


def test_paint_follows_mark_and_color_attributes():
    def render_column(**attributes):
        image = render_yard([MapElement(DIVIDER, [(0, 0), (40, 0)], attributes=attributes)])
        return image.labels[130:, 200] == PAINT, image.colours[200, 200].astype(int)

    solid, white = render_column(mark="solid", color="white")
    assert solid.all()
    assert 0.1 < render_column(mark="dashed")[0].mean() < 0.9
    assert not render_column(mark="double_solid")[0].any()
    assert render_column(mark="solid", color="yellow")[1][2] < white[2] - 100


def test_crossing_ring_leaves_junction_centre_unpainted():
    image = render_yard([MapElement(CROSSING, build_square(8.0, 15.0)), MapElement(CROSSING, build_square(4.0, 15.0))])
    longitudinal_m = image.depth_m[:, 170:230] + 1.7
    painted = image.labels[:, 170:230] == PAINT
    assert 0.3 < painted[(longitudinal_m > 7) & (longitudinal_m < 11)].mean() < 0.7
    assert not painted[(longitudinal_m > 11.1) & (longitudinal_m < 18.9)].any()


def test_low_wall_occludes_interval_from_similar_triangles():
    #  camera, 1.5 m high     wall, 0.75 m high
    #    o------------------------|........................
    #   1.7                  11.5 to 11.7                 21.7
    line = MapElement(DIVIDER, [(5, 0), (30, 0)])
    low = build_wall(11.6, 0.75)
    samples_m = sample_lines_m(Map([line]))
    hidden_m = samples_m[find_occluder_ids(samples_m, np.eye(4), low) != VISIBLE, 0]
    assert (hidden_m.min(), hidden_m.max()) == (11.75, 21.25)
    image = render_yard([line], boxes=low)
    labels = image.labels[:, 200]
    longitudinal_m = image.depth_m[:, 200] + 1.7
    assert longitudinal_m[labels == WALL] == pytest.approx(11.5, abs=0.2)
    assert not ((labels == PAINT) & (longitudinal_m > 11.5) & (longitudinal_m < 21.7)).any()
    assert ((labels == PAINT) & (longitudinal_m > 21.7)).any()


def test_occluders_differ_between_drives_move_and_avoid_ego():
    world = generate_town(1, size_m=300, overpass=False)
    rng = np.random.default_rng(1)
    area = plan_drives(world, rng, passes=3, frames=6)
    occluder_sampler = OccluderSampler(world, area, rng)
    walls = []
    for drive in area.passes:
        boxes, _ = occluder_sampler.sample_occluders(drive, rng)
        ego = build_boxes(drive.xy_yaw[:, None], np.array([(7.0, 2.0, 1.5)]), np.zeros((1, 3)), 0)
        assert not shapely.intersects(compute_box_footprints(ego), compute_box_footprints(boxes)).any()
        assert 0 < (np.ptp(boxes["x_m"], axis=0) > 1).mean() < 1
        walls.append(set(boxes["x_m"][0][boxes["texture"][0] == HOARDING]))
    assert all(first and not first & second for first, second in combinations(walls, 2))


def test_hidden_fraction_is_in_range_and_matches_label_images(rendered, logs):
    hidden = []
    for log in logs:
        samples_m = sample_lines_m(log.truth())
        for frame in log.frames:
            in_ego_m = np.linalg.solve(frame.site_from_ego, np.c_[samples_m, np.tile((0, 1), (len(samples_m), 1))].T)
            in_ego_m = in_ego_m[:, (np.abs(in_ego_m[0]) <= 30) & (np.abs(in_ego_m[1]) <= 15)]
            is_in_view, is_visible = np.zeros((2, in_ego_m.shape[1]), bool)
            for shot in frame.shots:
                labels = np.array(Image.open(shot.labels))
                u, v, z = shot.intrinsics @ np.linalg.solve(shot.ego_from_camera, in_ego_m)[:3]
                rows = np.rint(v / z).astype(int)
                columns = np.floor((u / z + 0.5) / 5).astype(int)
                inside = (z > 0) & (rows < 225) & (columns >= 0) & (columns < 80)
                is_in_view |= inside
                is_visible[inside] |= ~np.isin(labels[rows[inside], columns[inside]], (VEHICLE, WALL))
            hidden.append((is_in_view & ~is_visible).mean())
    assert 0.2 < rendered[1].hidden_share < 0.4
    assert rendered[1].hidden_share == pytest.approx(np.mean(hidden), abs=0.02)
    assert rendered[1].hidden_share_spread == pytest.approx(np.std(hidden), abs=0.02)


def test_logs_are_hours_apart_and_share_one_area(rendered, logs):
    assert [(log.site, log.split) for log in logs] == [("train-0000", "train")] * 4 + [("val-0000", "val")] * 4
    assert sum(len(log.frames) for log in logs) == rendered[1].frames == 32
    assert logs[0].truth().length_m != logs[4].truth().length_m
    assert {Image.open(shot.image).size for shot in logs[0].frames[0].shots} == {(400, 225)}
    for town in (logs[:4], logs[4:]):
        positions_m = np.array([[frame.site_from_ego[:2, 3] for frame in log.frames] for log in town])
        steps_m = np.linalg.norm(np.diff(positions_m, axis=1), axis=2)
        assert 6 < steps_m.min() < steps_m.max() <= 10
        assert np.ptp(positions_m.mean(axis=1), axis=0).max() < 50
        assert np.diff([log.frames[0].timestamp_ns for log in town]).min() > 3600e9
        headings = np.array([log.frames[0].site_from_ego[:2, 0] for log in town])
        assert (headings @ headings.T).min() < 0.5


def test_output_depends_on_seed_and_not_on_interruptions(tmp_path, monkeypatch):
    def interrupt_after_first(items, description, total):
        yield next(iter(items))
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    simulate_cameras(tmp_path / "whole", towns=3, test_towns=1, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        simulate_cameras(tmp_path / "pieces", towns=2, progress=interrupt_after_first, **SMALL)
    assert not (tmp_path / "pieces/v1.0-simulated").exists()
    rendered_towns = []
    render_town = dataset.render_town
    monkeypatch.setattr(
        dataset, "render_town", lambda *arguments: rendered_towns.append(arguments[2:]) or render_town(*arguments)
    )
    simulate_cameras(tmp_path / "pieces", towns=1, test_towns=1, **SMALL)
    simulate_cameras(tmp_path / "pieces", towns=3, test_towns=1, **SMALL)
    assert rendered_towns == [("val", 0), ("train", 1), ("train", 2)]
    assert read_files(tmp_path / "pieces") == read_files(tmp_path / "whole")
    simulate_cameras(tmp_path / "other", towns=1, seed=1, **SMALL)
    assert (
        read_files(tmp_path / "other/truth")["train-0000.json"]
        != read_files(tmp_path / "whole/truth")["train-0000.json"]
    )


def test_directory_with_other_data_or_settings_is_rejected(rendered, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="holds other data"):
            simulate_cameras(out, towns=1)
    assert list(read_files(tmp_path)) == ["notes.txt"]
    with pytest.raises(InputError, match="seed 0, 4 passes and 4 frames"):
        simulate_cameras(rendered[0], towns=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"towns": 0}, "nothing to render"),
        ({"towns": 1.5}, r"^towns \(--towns\) must"),
        ({"test_towns": -1}, "test_towns .* must"),
        ({"passes": 0}, "passes .* must"),
        ({"frames": 25}, "frames .* must"),
        ({"seed": -1}, "seed .* must"),
        ({"towns": 10_000}, "480,000 frames"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        simulate_cameras(tmp_path / "out", **{"towns": 1, **arguments})
    assert not (tmp_path / "out").exists()


def test_command_writes_requested_split(tmp_path):
    options = ["--towns", "0", "--test-towns", "1", "--passes", "1", "--frames", "1", "--seed", "3"]
    result = CliRunner().invoke(app, ["simulate-cameras", "-o", str(tmp_path), *options])
    assert result.exit_code == 0
    assert "Wrote 1 frame of 1 town" in result.output
    assert json.loads((tmp_path / "v1.0-simulated/splits.json").read_text()) == {
        "train": [],
        "val": ["val-0000-pass-00"],
    }
