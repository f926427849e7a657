"""The model that reads surface maps: the lift, the simulated maps, marks, and training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from camera.builders import TINY_SETTINGS, build_shot, build_steps, build_targets, find_changed_weights

import laneweave as lw
from laneweave.camera.checkpoint import load_model
from laneweave.camera.decoders.marks import MarkHead, decode_marks, encode_marks
from laneweave.camera.elements import clip_to_coverage
from laneweave.camera.ground_profile import GroundProfile
from laneweave.camera.segmentation.segmenter import Segmentation
from laneweave.camera.surface_maps import lift_surfaces
from laneweave.model.surface_classes import SurfaceClass
from laneweave.training.camera.presets import PRESETS
from laneweave.training.camera.surface_errors import build_layers, sample_rig, simulate_surface_map

SETTINGS = PRESETS["surfaces"].settings


def get_cell(surface_map, x_m, y_m):
    return surface_map[int((x_m + 30) / 0.2), int((y_m + 15) / 0.2)]


def segment_flat_street(shot, ground_z_m=0.0):
    """Return exact probabilities of a road with a white line from y = 1.6 to 2 m."""
    rows, columns = np.indices((shot.height_px, shot.width_px))
    pixels = np.stack((columns, rows, np.ones_like(rows)), -1)
    rays = pixels @ np.linalg.inv(shot.intrinsics).T @ shot.ego_from_camera[:3, :3].T
    _, y_m, z_m = shot.ego_from_camera[:3, 3]
    is_paint = np.abs(y_m + rays[..., 1] * (z_m - ground_z_m) / np.maximum(-rays[..., 2], 1e-6) - 1.8) < 0.2
    classes = np.where(rays[..., 2] < 0, np.where(is_paint, SurfaceClass.WHITE_PAINT, 0), SurfaceClass.OCCLUDER)
    return torch.eye(len(SurfaceClass))[classes].movedim(2, 0)


class FlatStreetSegmenter:
    """Stands in for a ``SurfaceSegmenter``, and records the shots that it is given."""

    def __init__(self):
        self.images = []

    def segment_shot(self, shot):
        self.images.append(shot.image)
        small = replace(shot, width_px=100, height_px=56, intrinsics=np.diag((0.25, 0.25, 1)) @ shot.intrinsics)
        return Segmentation(segment_flat_street(small).numpy(), small.intrinsics)


@pytest.mark.parametrize("ground_z_m", [0.0, -0.32])
def test_lift_puts_paint_at_its_position_for_tilted_cameras(ground_z_m):
    shots = [build_shot(0, pitch_deg=6, roll_deg=3), build_shot(25, pitch_deg=2)]
    views = [(shot, segment_flat_street(shot, ground_z_m)) for shot in shots]
    surface_map = lift_surfaces(views, ground_z_m, SETTINGS, GroundProfile())
    for x_m in (8, 14):
        paint = [get_cell(surface_map, x_m, y_m)[SurfaceClass.WHITE_PAINT] for y_m in (1.3, 1.7, 1.9, 2.3)]
        assert [value > 200 for value in paint] == [False, True, True, False]
    assert get_cell(surface_map, 10, 0).tolist() == [255, 0, 0, 0, 0, 0]
    assert not surface_map[:150].any()


def test_lift_levels_the_ground_on_the_uphill_side_only():
    shot = build_shot(90, pitch_deg=10, position_m=(0, 0, 1.5))
    row_px = shot.intrinsics[1, 2] + shot.intrinsics[1, 1] * np.tan(np.arctan((1.5 + 0.02 * 8.2) / 10) - np.radians(10))
    probabilities = torch.zeros(len(SurfaceClass), shot.height_px, shot.width_px)
    probabilities[SurfaceClass.KERB, round(row_px)] = 1
    surface_maps = [
        lift_surfaces([(shot, probabilities)], 0, SETTINGS, GroundProfile(slope)) for slope in (0.02, -0.02)
    ]
    positions_m = [surface_map[150, :, SurfaceClass.KERB].argmax() * 0.2 - 14.9 for surface_map in surface_maps]
    assert positions_m == pytest.approx([10, 9], abs=0.2)


def test_simulated_map_is_in_the_ego_frame_and_hides_the_ground_behind_a_tall_obstacle():
    rng = np.random.default_rng(0)
    classes = np.zeros((1000, 1000), np.uint8)
    classes[:, 478:482] = SurfaceClass.WHITE_PAINT  # 2 m left of a vehicle that heads along the rows.
    heights_m = np.zeros((500, 500), np.float32)
    heights_m[300:305, 245:255] = 3
    rig = sample_rig(0, False, SETTINGS, rng)
    pose = np.array([249.5, 249.5, np.pi / 2])
    surface_map = simulate_surface_map(build_layers(classes, 0, rng), heights_m, pose, rig, rng)
    points_m = [(8, 1.9), (8, -1.9), (20, 0), (-20, 0)]
    expected = [SurfaceClass.WHITE_PAINT, SurfaceClass.ROAD, SurfaceClass.OCCLUDER, SurfaceClass.ROAD]
    assert [get_cell(surface_map, *point_m).argmax() for point_m in points_m] == expected
    assert not get_cell(surface_map, 1, 0).any()


def test_lines_end_with_a_forward_cameras_view_and_are_unchanged_with_a_surround_rig():
    line = lw.Element("divider", np.column_stack((np.linspace(-30, 30, 7), np.full(7, 2.0))))
    crossing = lw.Element("ped_crossing", [(-9, -3), (-5, -3), (-5, 3), (-9, 3), (-9, -3)])
    is_covered = np.ones(SETTINGS.grid_shape, bool)
    unchanged = clip_to_coverage([line, crossing], is_covered, SETTINGS)
    assert [element.points.tolist() for element in unchanged] == [line.points.tolist(), crossing.points.tolist()]
    is_covered[:60] = False
    (clipped,) = clip_to_coverage([line, crossing], is_covered, SETTINGS)
    assert clipped.points[:, 0].tolist() == [5.3, 10, 20, 30]
    assert clip_to_coverage([line, crossing], np.zeros_like(is_covered), SETTINGS) == []


def test_marks_round_trip_and_doubtful_ones_are_left_out():
    assert encode_marks({"mark": "double_solid", "color": "yellow"}) == [0, 1]
    assert encode_marks({"mark": "none"}) == [0.5, 0.5]
    assert decode_marks([2.0, -2.0]) == {"mark": "dashed", "color": "white"}
    assert decode_marks([0.1, 3.0]) == {"color": "yellow"}


def test_mark_loss_ignores_lines_without_attributes():
    targets = build_targets([0, 2], torch.rand(2, 6, 2))
    head = MarkHead(8)
    bev = torch.randn(1, 8, 32, 16)
    marks = torch.tensor([encode_marks({"mark": "dashed"}), encode_marks({})])
    expected = torch.nn.functional.softplus(-head(bev, targets.points[None])[0, 0, 0])
    assert head.compute_loss(bev, [targets._replace(marks=marks)]).item() == pytest.approx(expected.item())


def test_training_on_logs_and_towns_segments_each_image_once_and_gives_a_usable_model(logs, model_directory, tmp_path):
    segmenter = FlatStreetSegmenter()
    options = {"preset": "surfaces", "settings": TINY_SETTINGS, "start": model_directory}
    lw.train_camera(
        logs, tmp_path / "a", towns=1, segmenter=segmenter, steps=build_steps(encoder=1, single=1, fusion=2), **options
    )
    assert sorted(segmenter.images) == sorted(
        shot.image for log in logs for frame in log.frames for shot in frame.shots
    )
    options["start"] = tmp_path / "a"
    lw.train_camera(logs[:1], tmp_path / "b", segmenter=segmenter, steps=build_steps(encoder=1), **options)
    changed = find_changed_weights(load_model(tmp_path / "a"), load_model(tmp_path / "b"))
    assert {name.partition(".")[0] for name in changed} == {"encoder", "mark_head"}
    segmenter.images.clear()
    drives = lw.perceive(logs[:2], model=tmp_path / "a", segmenter=segmenter, policy="closest")
    assert (list(map(len, drives)), len(segmenter.images)) == ([2, 2], 24)


def test_segmenter_is_rejected_for_a_model_that_reads_images(logs, model_directory):
    with pytest.raises(lw.InputError, match="does not apply to a model that reads images"):
        lw.perceive(logs, model=model_directory, segmenter=FlatStreetSegmenter())
