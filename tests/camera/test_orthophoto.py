"""Orthophotos and lens distortion, checked against the known positions of a street's paint."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio
from camera.street_images import HEIGHT_M, INTRINSICS, PIXELS_PX, build_extrinsics, render_street, write_shot
from PIL import Image
from pyproj import Transformer

import laneweave as lw
from laneweave.camera import orthophoto
from laneweave.camera.image_transform import get_image_transform
from laneweave.camera.images import distort_points, read_annotation, read_rgb_image, read_unoccluded_mask
from laneweave.camera.orthophoto import write_orthophoto
from laneweave.camera.settings import CameraSettings
from laneweave.georeferencing.projection import to_degrees
from laneweave.model.cameras import CameraFrame, CameraLog, Distortion
from laneweave.model.reference import KNOWN_SITES

EXTRINSICS = build_extrinsics()
# Inside and outside each side of the red square, then on and beside the line.
PROBES_M = [
    (24.4, 0),
    (25.5, 0),
    (25, 0.8),
    (25, -0.8),
    (23.5, 0),
    (26.6, 0),
    (25, 1.25),
    (25, -1.25),
    (22, 1.8),
    (22, 2.2),
]
EXPECTED_COLORS = ["red"] * 4 + ["grey"] * 4 + ["white", "grey"]
DISTORTIONS = [Distortion((-0.3, 0.08, 0.004, -0.003, 0.01)), Distortion((0.05, -0.02, 0.01, 0.0), "fisheye")]


def build_log(directory, site="street", site_from_street=None, x_positions_m=range(4, 22, 2), vehicle_x_m=()):
    """In the frames at ``vehicle_x_m``, a white vehicle hides the whole road."""
    frames = []
    for index, x_m in enumerate(x_positions_m):
        pixels = render_street(x_m, EXTRINSICS)
        pixels[120:] |= 255 * (x_m in vehicle_x_m)
        pose = (site_from_street or lw.Pose.from_xy_yaw(0, 0, 0)).site_from_ego @ lw.Pose.from_xy_yaw(
            x_m, 0, 0
        ).site_from_ego
        frames.append(
            CameraFrame(str(index), index, pose, (write_shot(directory / f"{index}.bmp", pixels, EXTRINSICS),))
        )
    return CameraLog("drive", site, tuple(frames))


def read_colors(path, points_m):
    with rasterio.open(path) as dataset:
        pixels = np.array(list(dataset.sample(points_m)), int)
    return [
        "none" if not alpha else "red" if red - green > 100 else "white" if green > 150 else "grey"
        for red, green, _, alpha in pixels
    ]


def render_distorted_street(x_m, distortion):
    """Use OpenCV's inverse of the distortion, which is independent of the code under test."""
    undistort = cv2.fisheye.undistortPoints if distortion.model == "fisheye" else cv2.undistortPoints
    pixels_px = undistort(PIXELS_PX.reshape(-1, 1, 2), INTRINSICS, np.array(distortion.coefficients), P=INTRINSICS)
    return render_street(x_m, EXTRINSICS, pixels_px=pixels_px.reshape(PIXELS_PX.shape))


def test_paint_is_in_position_and_passing_vehicle_is_removed(tmp_path):
    # The square lies on the corner of four tiles.
    site_from_street = lw.Pose.from_xy_yaw(-25 * np.cos(2), -25 * np.sin(2), 2)
    write_orthophoto([build_log(tmp_path, "street", site_from_street, vehicle_x_m=[16])], tmp_path / "a.tif")
    matrix = site_from_street.site_from_ego
    points_m = np.array([*PROBES_M, (0, 0), (45, 0)]) @ matrix[:2, :2].T + matrix[:2, 3]
    assert read_colors(tmp_path / "a.tif", points_m) == [*EXPECTED_COLORS, "none", "none"]
    with rasterio.open(tmp_path / "a.tif") as dataset:
        assert (dataset.crs, dataset.res) == (None, (0.1, 0.1))


def test_repeated_frames_at_standstill_count_once(tmp_path):
    log = build_log(tmp_path, x_positions_m=[8, 10, 12, *[14] * 8, 16, 18], vehicle_x_m=[14])
    write_orthophoto([log], tmp_path / "a.tif")
    assert read_colors(tmp_path / "a.tif", [(25, 0)]) == ["red"]


@pytest.mark.parametrize("field", ["mask", "occluders"])
def test_masked_pixels_are_not_used(tmp_path, field):
    log = build_log(tmp_path, x_positions_m=[15])
    Image.fromarray(np.array([[field == "mask", field != "mask"]])).save(tmp_path / "mask.png")
    (frame,) = log.frames
    frame = replace(frame, shots=(replace(frame.shots[0], **{field: tmp_path / "mask.png"}),))
    write_orthophoto([replace(log, frames=(frame,))], tmp_path / "a.tif")
    assert read_colors(tmp_path / "a.tif", [(25, 0.5), (25, -0.5)]) == ["red", "none"]


@pytest.mark.parametrize("site", ["boston-seaport", "PIT"])
def test_known_site_is_georeferenced(tmp_path, site):
    log = build_log(tmp_path, site, lw.Pose.from_xy_yaw(1000, 2000, 0), [16, 18])
    write_orthophoto([log], tmp_path / "a.tif")
    degrees = to_degrees(np.add(PROBES_M[:8], (1000.0, 2000.0)), KNOWN_SITES[site])
    with rasterio.open(tmp_path / "a.tif") as dataset:
        to_file = Transformer.from_crs("EPSG:4326", dataset.crs.to_wkt(), always_xy=True)
    assert read_colors(tmp_path / "a.tif", np.column_stack(to_file.transform(*degrees.T))) == EXPECTED_COLORS[:8]


def test_cached_tiles_are_reused_and_only_orthophotos_are_replaced(tmp_path, monkeypatch):
    log = build_log(tmp_path, x_positions_m=[16])
    path = tmp_path / "a.tif"
    write_orthophoto([log], path, cache_directory=tmp_path / "cache")
    content = path.read_bytes()
    monkeypatch.delattr(orthophoto, "_render_tile")
    write_orthophoto([log], path, cache_directory=tmp_path / "cache")
    assert path.read_bytes() == content
    Image.new("RGB", (4, 4)).save(path)
    with pytest.raises(lw.InputError, match="is not an orthophoto"):
        write_orthophoto([log], path)
    with pytest.raises(lw.InputError, match="exactly one site, got 2"):
        write_orthophoto([log, replace(log, site="other")], tmp_path / "b.tif")


@pytest.mark.parametrize("distortion", DISTORTIONS, ids=lambda distortion: distortion.model)
def test_rig_distortion_is_removed_from_images_labels_and_orthophoto(run, tmp_path, distortion):
    camera = {"name": "front", "width_px": 400, "height_px": 240, "intrinsics": INTRINSICS.tolist()}
    camera |= {"translation": [0, 0, HEIGHT_M], "rotation": [0.5, -0.5, 0.5, -0.5]}
    camera |= {"distortion": distortion.coefficients, "distortion_model": distortion.model}
    drive = tmp_path / "rig/monday"
    pixels = render_distorted_street(20, distortion)
    write_shot(drive / "images/front/0.png", pixels, EXTRINSICS)
    (drive / "labels/front").mkdir(parents=True)
    Image.fromarray((pixels[..., 1] == 230).astype(np.uint8)).save(drive / "labels/front/0.png")
    (drive / "poses.csv").write_text("timestamp_ns,x,y,yaw\n0,20,0,0\n")
    (drive / "rig.json").write_text(json.dumps({"cameras": [camera]}))
    (shot,) = lw.read_camera_logs(drive)[0].frames[0].shots
    expected = render_street(20, EXTRINSICS).astype(int)
    assert np.abs(read_rgb_image(shot) - expected).mean() < 0.25 * np.abs(pixels - expected).mean()
    assert (read_annotation(shot, shot.labels, 255)[150:] == 1)[expected[150:, :, 1] == 230].mean() > 0.9
    options = ["--orthophoto", "--crs", "EPSG:32632", "--model", "rendered-only"]
    status, _, stderr = run("perceive", drive, "-o", tmp_path / "out", *options)
    assert status == 0, stderr
    points_m = [(24.2, 0), (23.8, 0), (24, 1.75), (24, 1.55), (24, 2.05)]
    assert read_colors(tmp_path / "out/monday.tif", points_m) == ["red", "grey", "white", "grey", "grey"]


def test_rational_distortion_matches_opencv():
    coefficients = (-0.2, 0.05, 0.01, -0.02, 0.01, 0.1, 0.02, 0.003)
    points = np.random.default_rng(0).uniform(-1, 1, (20, 2))
    rays = np.column_stack((points, np.ones(20)))
    expected, _ = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), np.eye(3), np.array(coefficients))
    assert distort_points(points, Distortion(coefficients)) == pytest.approx(expected.reshape(-1, 2))


@pytest.mark.parametrize("k1", [0.5, -1.5], ids=["pincushion", "not monotonic"])
def test_pixels_outside_the_lens_are_masked(tmp_path, k1):
    distortion = Distortion((k1, 0, 0, 0))
    shot = write_shot(tmp_path / "a.bmp", render_street(0, EXTRINSICS), EXTRINSICS, distortion=distortion)
    assert read_unoccluded_mask(shot)[120, [0, 200, 399]].tolist() == [False, True, False]


def test_hood_is_excluded_from_network_features(tmp_path):
    Image.fromarray(np.array([[True], [True], [False]])).save(tmp_path / "mask.png")
    shot = write_shot(tmp_path / "a.bmp", render_street(0, EXTRINSICS), EXTRINSICS)
    unmasked = get_image_transform(shot, CameraSettings()).valid_mask
    masked = get_image_transform(replace(shot, mask=tmp_path / "mask.png"), CameraSettings()).valid_mask
    assert masked[0].all()
    assert 0 < masked.sum() < unmasked.sum()
