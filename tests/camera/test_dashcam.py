"""Videos: decoding, synchronization with a track, calibration from motion, and ``perceive VIDEO``."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import rasterio
from camera.street_images import FOV_DEG, HEIGHT_M, HOOD_ROWS, build_extrinsics, render_street, write_video
from pyproj import Geod, Transformer

import laneweave as lw
from laneweave.camera.dashcam import reader
from laneweave.camera.dashcam.hood import estimate_hood_mask
from laneweave.camera.dashcam.motion import MOTION_DTYPE
from laneweave.camera.dashcam.orientation import estimate_orientation
from laneweave.camera.dashcam.reader import read_video_logs
from laneweave.camera.images import read_unoccluded_mask
from laneweave.formats.cameras.video import decode_video_frames, read_video_index
from laneweave.formats.cameras.video_poses import select_by_distance, select_posed_frames
from laneweave.model.pose import build_planar_poses
from laneweave.workflows import dashcam

SPEED_M_S = 10.5
# The frame rate doubles after 3 s.
TIMES_MS = np.concatenate((np.arange(0, 3000, 200), np.arange(3000, 5001, 100)))
YAW_DEG = -3.0
START = datetime(2024, 5, 31, 14, tzinfo=UTC)


def compute_pitch_deg(time_s):
    return 4 + 0.8 * np.sin(2 * np.pi * time_s / 1.3)


def compute_position_deg(x_m, y_m=0.0):
    """The street runs east from latitude 48, longitude 11."""
    return Geod(ellps="WGS84").fwd(11, 48, 90 - np.degrees(np.arctan2(y_m, x_m)), np.hypot(x_m, y_m))[:2]


def write_csv_track(path, times_s=range(6), speed_m_s=SPEED_M_S):
    rows = "".join(f"{round((100 + time_s) * 1e9)},{speed_m_s * time_s},0,0,0.4\n" for time_s in times_s)
    path.write_text(f"timestamp_ns,x,y,yaw,accuracy_m\n{rows}")
    return path


def write_gpx_track(path):
    """The track starts 3 s before the video."""
    points = []
    for time_s in range(-3, 9):
        longitude, latitude = compute_position_deg(SPEED_M_S * time_s)
        time = (START + timedelta(seconds=time_s)).isoformat()
        points.append(f'<trkpt lat="{latitude:.9f}" lon="{longitude:.9f}"><time>{time}</time></trkpt>')
    path.write_text(f'<gpx version="1.1"><trk><trkseg>{"".join(points)}</trkseg></trk></gpx>')
    return path


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    images = [
        render_street(SPEED_M_S * time_s, build_extrinsics(compute_pitch_deg(time_s), YAW_DEG), has_hood=True)
        for time_s in TIMES_MS / 1000
    ]
    return write_video(tmp_path_factory.mktemp("video") / "street.mp4", images, TIMES_MS, rotation_deg=180)


def read_log(video, tmp_path, **options):
    defaults = {"poses": write_csv_track(tmp_path / "default.csv"), "fov_deg": FOV_DEG, "camera_height_m": HEIGHT_M}
    (log,) = read_video_logs(video, cache_directory=tmp_path / "cache", **defaults | options)
    return log


def build_noise_images(count):
    """Return smooth images that all differ, and have no symmetry."""
    return list(
        np.random.default_rng(0).integers(0, 255, (count, 2, 3, 1), np.uint8).repeat(16, 1).repeat(16, 2).repeat(3, 3)
    )


def test_calibration_recovers_yaw_changing_pitch_and_hood(video, tmp_path):
    log = read_log(video, tmp_path)
    times_s = np.array([frame.timestamp_ns for frame in log.frames]) / 1e9 - 100
    assert times_s == pytest.approx(np.arange(26) * 0.2)
    assert [frame.site_from_ego[0, 3] for frame in log.frames] == pytest.approx(SPEED_M_S * times_s)
    assert (log.name, log.site, log.frames[0].accuracy_m) == ("street", "street", 0.4)
    for frame, time_s in zip(log.frames, times_s, strict=True):
        expected = build_extrinsics(compute_pitch_deg(time_s), YAW_DEG)
        assert frame.shots[0].ego_from_camera == pytest.approx(expected, abs=np.radians(0.2))
    margins_px = HOOD_ROWS - read_unoccluded_mask(log.frames[0].shots[0]).sum(axis=0)
    assert margins_px.min() >= 0
    assert margins_px.max() < 20


def test_lane_line_is_not_masked_as_hood():
    images = [render_street(2.0 * index, build_extrinsics())[..., 1] for index in range(20)]
    assert estimate_hood_mask(images, np.array([199.5, 119.5]), 148)[:230].all()


@pytest.mark.parametrize(
    ("rotation_deg", "is_mirrored"), [(0, False), (90, False), (180, False), (270, False), (90, True)]
)
def test_display_matrix_is_applied(tmp_path, rotation_deg, is_mirrored):
    images = build_noise_images(2)
    path = write_video(tmp_path / "a.mp4", images, [0, 100], rotation_deg=rotation_deg, is_mirrored=is_mirrored)
    (decoded,) = decode_video_frames(read_video_index(path), [1])
    assert np.abs(decoded.astype(int) - images[1]).mean() < 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_frames_of_variable_rate_are_decoded_by_index(tmp_path, suffix):
    images = build_noise_images(len(TIMES_MS))
    index = read_video_index(write_video(tmp_path / f"a{suffix}", images, TIMES_MS))
    assert index.offsets_ns.tolist() == (TIMES_MS * 10**6).tolist()
    decoded = np.array(list(decode_video_frames(index, [15, 16, 35])), int)
    assert np.abs(decoded - np.array(images)[[15, 16, 35]]).mean() < 3


def test_avi_with_reordered_frames_is_decoded_in_presentation_order(tmp_path):
    images = build_noise_images(30)
    index = read_video_index(write_video(tmp_path / "a.avi", images, np.arange(30) * 100))
    assert np.abs(np.array(list(decode_video_frames(index, range(5, 30))), int) - images[5:]).mean() < 3


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.7])
def test_truncated_video_is_rejected(tmp_path, suffix, fraction):
    path = write_video(tmp_path / f"a{suffix}", build_noise_images(100), np.arange(100) * 100)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(lw.InputError, match=f"a{suffix}: .*truncated"):
        read_video_index(path)


@pytest.mark.parametrize(
    ("track", "options", "message"),
    [
        (
            {"times_s": [0, 1, 2]},
            {},
            r"does not cover the video. It spans 100.0 to 102.0 s, and the video 100.0 to 105",
        ),
        ({}, {"start_time": 90}, "does not cover the video.*--start-time"),
        ({"times_s": [0, 0.1, 0.2, 4.8, 4.9, 5]}, {}, "does not cover the video: only 5 of 36 frames"),
        ({"speed_m_s": 0}, {}, "moves about 0 m"),
        ({"speed_m_s": -SPEED_M_S}, {}, "must face forwards"),
        ({}, {"start_time": "noon"}, "--start-time.*got 'noon'"),
        ({}, {"start_time": "nan"}, "--start-time.*got 'nan'"),
        ({}, {"fov_deg": 1.2}, "--fov.*20 to 170 degrees, got 1.2"),
        ({}, {"camera_height_m": 140}, "--camera-height.*got 140"),
        ({}, {"distortion": [-2, 0, 0, 0]}, "not monotonic"),
    ],
)
def test_invalid_track_or_option_is_rejected(video, tmp_path, track, options, message):
    with pytest.raises(lw.InputError, match=message):
        read_log(video, tmp_path, poses=write_csv_track(tmp_path / "track.csv", **track), **options)


def test_video_without_texture_is_rejected(tmp_path):
    path = write_video(tmp_path / "dark.mp4", np.zeros((26, 48, 64, 3), np.uint8), np.arange(26) * 200)
    with pytest.raises(lw.InputError, match=r"dark\.mp4: cannot estimate the camera's pitch and yaw"):
        read_log(path, tmp_path)


def test_frames_in_a_short_track_gap_are_counted(tmp_path):
    track = write_csv_track(tmp_path / "track.csv", [*np.arange(0, 2.01, 0.25), *np.arange(4, 5.01, 0.25)])
    posed = select_posed_frames(tmp_path / "a.mp4", np.arange(11) * 500_000_000, track, "100", None)
    assert posed.frame_indices == [0, 1, 2, 3, 4, 8, 9, 10]
    assert posed.dropped == {"frames with no pose": 3}


def test_position_noise_at_standstill_selects_no_frame():
    assert select_by_distance(np.random.default_rng(0).normal(0, 0.2, (1000, 2)), 2.0) == [0]


def test_turn_gives_level_orientation_unless_camera_does_not_rotate():
    yaws_rad = np.arange(50) * 0.05
    poses = build_planar_poses(40 * np.sin(yaws_rad), -40 * np.cos(yaws_rad), yaws_rad)
    motions = np.zeros(49, MOTION_DTYPE)
    motions[:] = ((0, -0.05, 0), (-np.sin(0.025), 0, np.cos(0.025)))
    motions[20] = (np.nan, np.nan)
    orientation = estimate_orientation(motions, poses)
    assert [orientation.yaw_rad, *orientation.pitches_rad] == pytest.approx(np.zeros(51), abs=1e-9)
    motions[:] = ((0, 0, 0), (0, 0, 1))
    with pytest.raises(lw.InputError, match=r"in the track's turns.*--start-time"):
        estimate_orientation(motions, poses)


def test_command_writes_georeferenced_drive_log_and_orthophoto(run, video, tmp_path):
    options = ["--poses", write_gpx_track(tmp_path / "track.gpx"), "--fov", FOV_DEG, "--camera-height", HEIGHT_M]
    options += ["--model", "rendered-only"]
    out = tmp_path / "drives"
    status, _, stderr = run(
        "perceive", video, *options, "--start-time", "2024-05-31T16:00:00+02:00", "-o", out, "--orthophoto"
    )
    assert status == 0, stderr
    assert sorted(path.name for path in out.iterdir()) == ["street.jsonl", "street.tif"]
    (drive,) = lw.read_drives(out)
    assert (len(drive), drive.site, drive.reference.crs) == (26, None, "EPSG:32632")
    assert drive.timestamps_ns[0] == START.timestamp() * 10**9
    with rasterio.open(out / "street.tif") as dataset:
        to_file = Transformer.from_crs("EPSG:4326", dataset.crs.to_wkt(), always_xy=True).transform
        points_m = [(25, 0), (25.6, 0.7), (26.6, 0), (35, 1.8), (35, 1.4), (35, 2.2)]
        pixels = np.array(list(dataset.sample([to_file(*compute_position_deg(*point)) for point in points_m])), int)
    assert (pixels[:, 3] == 255).all()
    assert (pixels[:, 0] - pixels[:, 1] > 100).tolist() == [True, True, False, False, False, False]
    assert (pixels[:, 1] > 170).tolist() == [False, False, False, True, False, False]


def test_interrupted_run_resumes_without_repeating_work(video, tmp_path, monkeypatch):
    monkeypatch.setattr(dashcam, "SEGMENT_FRAMES", 4)
    monkeypatch.setattr(dashcam, "_CONTEXT_FRAMES", 1)
    track = write_csv_track(tmp_path / "track.csv", [0, 1, 2, 3, 3.25])
    options = {"poses": track, "fov_deg": FOV_DEG, "camera_height_m": HEIGHT_M, "k": 0, "model": "rendered-only"}
    segment_sizes = []

    def perceive_until_interrupt(logs, **options):
        segment_sizes.append(len(logs[0].frames))
        if len(segment_sizes) == 3:
            raise KeyboardInterrupt
        return lw.perceive(logs, **options)

    monkeypatch.setattr(dashcam, "perceive", perceive_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        dashcam.perceive_video(video, tmp_path / "out", **options)
    assert not (tmp_path / "out/street.jsonl").exists()
    monkeypatch.delattr(reader, "estimate_motion")
    monkeypatch.setattr(reader, "decode_video_frames", lambda _, indices: [pytest.fail("decoded") for _ in indices])
    summary = dashcam.perceive_video(video, tmp_path / "out", **options)
    assert segment_sizes == [5, 6, 6, 6, 6, 2]
    (drive,) = lw.read_drives(summary.drive_log)
    assert drive.timestamps_ns / 1e9 == pytest.approx(100 + 0.2 * np.arange(17))
    assert summary.yaw_deg == pytest.approx(YAW_DEG, abs=0.2)
    assert summary.dropped == {"frames with no pose": 18}


@pytest.mark.parametrize("name", ["street.jsonl", "street.tif"])
def test_foreign_output_file_is_refused_before_any_work(video, tmp_path, name):
    (tmp_path / name).write_text("notes")
    options = {"poses": write_csv_track(tmp_path / "track.csv"), "fov_deg": FOV_DEG, "camera_height_m": HEIGHT_M}
    with pytest.raises(lw.InputError, match="would be overwritten"):
        dashcam.perceive_video(video, tmp_path, orthophoto=True, **options)
    assert {path.name for path in tmp_path.iterdir()} == {name, "track.csv"}
    assert (tmp_path / name).read_text() == "notes"


@pytest.mark.parametrize(
    ("is_video", "options", "message"),
    [
        (True, ["--fov", 70], "A video needs --poses, --camera-height"),
        (True, ["--split", "val"], "--split does not apply to a video"),
        (False, ["--fov", 70], "--fov does not apply to a directory"),
        (False, ["--crs", "EPSG:32632"], "--crs does not apply without --orthophoto"),
    ],
)
def test_command_rejects_options_that_do_not_apply(run, video, tmp_path, is_video, options, message):
    status, _, stderr = run("perceive", video if is_video else tmp_path, "-o", tmp_path / "out", *options)
    assert status != 0
    assert message in " ".join(stderr.split())
