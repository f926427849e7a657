"""The realistic style: its images agree with their calibration, labels and truth."""

import numpy as np
import pytest
import shapely
from PIL import Image
from typer.testing import CliRunner

from laneweave.cli.app import app
from laneweave.formats.cameras import read_camera_logs
from laneweave.model import BOUNDARY
from laneweave.model.surface_classes import SurfaceClass
from laneweave.runtime.errors import InputError
from laneweave.simulation.cameras import simulate_cameras
from laneweave.simulation.cameras.realistic import render_training_image
from laneweave.simulation.cameras.realistic.meshes import Material, build_quads
from laneweave.simulation.cameras.realistic.rasterizer import rasterize_mesh


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    out = tmp_path_factory.mktemp("realistic")
    options = ["--towns", "1", "--passes", "2", "--frames", "1", "--style", "realistic"]
    result = CliRunner().invoke(app, ["simulate-cameras", "-o", str(out), *options])
    assert result.exit_code == 0, result.output
    return out


def test_rasterizer_keeps_nearest_face_and_clips_behind_camera():
    floor_m = [(-9, 1, -5), (9, 1, -5), (9, 1, 20), (-9, 1, 20)]
    wall_m = [(0.01, -9, 4), (9, -9, 4), (9, 9, 4), (0.01, 9, 4)]
    mesh = build_quads(np.array([floor_m, wall_m]), Material((1, 1, 1)))
    projection = np.array([[10.0, 0, 10, 0], [0, 10, 10, 0], [0, 0, 1, 0]])
    inverse_depths = rasterize_mesh(mesh, projection, 20, 20).inverse_depths
    floor = np.maximum(np.arange(20) - 10, 0) / 10
    assert inverse_depths[:, 8] == pytest.approx(floor)
    assert inverse_depths[:, 12] == pytest.approx(np.maximum(floor, 1 / 4))


def test_labels_project_onto_truth_through_written_calibration(rendered):
    logs = read_camera_logs(rendered)
    rings = [shapely.linestrings(line.points) for line in logs[0].truth().elements if line.category == BOUNDARY]
    kerb_points_m = []
    for (frame,) in (log.frames for log in logs):
        for shot in frame.shots:
            path = rendered / "surfaces" / shot.camera / f"{shot.image.stem}.png"
            rows, columns = np.nonzero(np.asarray(Image.open(path)) == SurfaceClass.KERB)
            depth_m = np.asarray(Image.open(shot.depth))[rows, columns // 5] / 100
            points_m = np.column_stack((columns, rows, np.ones(len(rows)))) @ np.linalg.inv(shot.intrinsics).T
            site_from_camera = frame.site_from_ego @ shot.ego_from_camera
            points_m = points_m * depth_m[:, None] @ site_from_camera[:3, :3].T + site_from_camera[:3, 3]
            kerb_points_m.append(points_m[(columns % 5 == 2) & (depth_m < 25)])
    points_m = np.concatenate(kerb_points_m)
    assert len(points_m) > 500
    assert shapely.distance(shapely.points(points_m[:, :2]), shapely.multilinestrings(rings)).max() < 0.35
    assert -0.02 < points_m[:, 2].min() < points_m[:, 2].max() < 0.2
    first, second = (log.frames[0].shots[0] for log in logs)
    assert not np.allclose(first.ego_from_camera, second.ego_from_camera, atol=0.01)


def test_other_and_unknown_styles_are_rejected(rendered, tmp_path):
    with pytest.raises(InputError, match="in the realistic style"):
        simulate_cameras(rendered, towns=1, passes=2, frames=1)
    with pytest.raises(InputError, match=r"style \(--style\) must be schematic or realistic, got 'photo'"):
        simulate_cameras(tmp_path / "new", towns=1, style="photo")
    assert not (tmp_path / "new").exists()


def test_training_image_depends_only_on_index_and_cropping_keeps_labels():
    first = render_training_image(0)
    other = render_training_image(1)
    assert np.array_equal(render_training_image(0).rgb, first.rgb)
    assert not np.allclose(first.intrinsics, other.intrinsics)
    cropped = render_training_image(0, max_slope=0.05)
    row_count = len(first.labels) - len(cropped.labels)
    assert row_count == pytest.approx(first.intrinsics[1, 2] - cropped.intrinsics[1, 2])
    assert row_count > 50
    assert (first.labels[:row_count] == SurfaceClass.OCCLUDER).all()
    assert np.mean(first.labels[row_count:] == cropped.labels) > 0.999


def test_paint_is_lighter_than_road_and_yellow_paint_is_yellow():
    images = [render_training_image(index, max_slope=0.0) for index in range(6)]
    contrasts = {SurfaceClass.WHITE_PAINT: [], SurfaceClass.YELLOW_PAINT: []}
    for image in images:
        road = np.median(image.rgb[image.labels == SurfaceClass.ROAD], axis=0)
        for paint, values in contrasts.items():
            values.extend(image.rgb[image.labels == paint] / road)
    assert np.median(contrasts[SurfaceClass.WHITE_PAINT], axis=0).min() > 1.2
    red, _, blue = np.median(contrasts[SurfaceClass.YELLOW_PAINT], axis=0)
    assert red > 1.3 * blue
