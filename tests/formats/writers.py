"""Writers of one drive in the format of each detector and dataset, following the conventions in their source code.

Nothing here uses laneweave's readers or pose arithmetic, so an error in those cannot cancel out.
"""

import hashlib
import json
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow
from pyarrow import feather
from scipy.spatial.transform import Rotation

LOG_ID = "0a1b2c3d-0000-3000-8000-123456789abc"
STREAMMAPNET_LABELS = {"ped_crossing": 0, "divider": 1, "boundary": 2}
MAPTR_LABELS = {"divider": 0, "ped_crossing": 1, "boundary": 2}


class Extrinsics(NamedTuple):
    translation: list
    rotation: list


class SceneLine(NamedTuple):
    category: str
    score: float
    points_m: np.ndarray


NUSCENES_LIDAR = Extrinsics([0.943713, 0.0, 1.84023], [0.707796, -0.006492, 0.010646, -0.706307])


def build_pose(translation_m, wxyz):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat(np.roll(wxyz, -1)).as_matrix()
    pose[:3, 3] = translation_m
    return pose


def compute_wxyz(pose):
    return np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1).tolist()


def project_to_se2(pose, yaw_offset_rad=0.0):
    yaw_rad = np.arctan2(pose[1, 0], pose[0, 0]) + yaw_offset_rad
    return build_pose([*pose[:2, 3], 0], [np.cos(yaw_rad / 2), 0, 0, np.sin(yaw_rad / 2)])


@dataclass
class SceneFrame:
    """One frame, whose lines have (N, 3) points in the site's frame."""

    timestamp_ns: int
    token: str
    site_from_ego: np.ndarray
    lines: list[SceneLine]
    lidar: Extrinsics = NUSCENES_LIDAR

    @property
    def site_from_lidar(self):
        return self.site_from_ego @ build_pose(*self.lidar)

    def transform_lines(self, site_from_window, dimension=2):
        rotation = site_from_window[:3, :3]
        translation_m = site_from_window[:3, 3]
        return [
            line._replace(points_m=((line.points_m - translation_m) @ rotation)[:, :dimension]) for line in self.lines
        ]


@dataclass
class Scene:
    name: str
    site: str
    frames: list[SceneFrame]
    is_nuscenes: bool

    def get_window_pose(self, frame, producer):
        """Return the pose that ``producer`` expresses its points in."""
        if not self.is_nuscenes:
            return frame.site_from_ego
        if producer == "streammapnet":
            return project_to_se2(frame.site_from_ego)
        return project_to_se2(frame.site_from_lidar, np.pi / 2 if producer == "maptracker" else 0.0)


def generate_scene(*, is_nuscenes, frame_count=12):
    """A left curve of radius 80 m with a divider, a boundary and a crossing. On Argoverse 2 it has a 5 % grade."""
    grade = 0.0 if is_nuscenes else 0.05
    base_height_m = 0.0 if is_nuscenes else 12.0
    pitch = Rotation.from_euler("y", 0.02 if is_nuscenes else -np.arctan(grade))

    def to_site(arc_length_m, lateral_m):
        angle_rad = 0.7 + np.asarray(arc_length_m) / 80
        radius_m = 80 - np.asarray(lateral_m)
        x_m = 600 + radius_m * np.sin(angle_rad)
        y_m = 1700 - radius_m * np.cos(angle_rad)
        return np.stack((x_m, y_m, base_height_m + grade * (x_m - 650)), axis=-1)

    frames = []
    for index in range(frame_count):
        ego_m = 4.0 * index
        rotation = pitch * Rotation.from_euler("z", 0.7 + ego_m / 80)
        site_from_ego = build_pose(to_site(ego_m, 0), np.roll(rotation.as_quat(), 1))
        window_m = np.linspace(ego_m - 27, ego_m + 27, 20)
        lines = [SceneLine("divider", 0.9, to_site(window_m, 1.8)), SceneLine("boundary", 0.8, to_site(window_m, -4.0))]
        if abs(ego_m - 22) < 24:
            lines.append(SceneLine("ped_crossing", 0.7, to_site([20, 24, 24, 20, 20], [-4, -4, 5, 5, -4])))
        if is_nuscenes:
            timestamp_ns = 1533151603547590000 + index * 500_000_000
            token = hashlib.md5(bytes([index])).hexdigest()
        else:
            timestamp_ns = 315969904359876003 + index * 500_000_001
            token = str(timestamp_ns)
        frames.append(SceneFrame(timestamp_ns, token, site_from_ego, lines))
    return Scene("scene-0001", "boston-seaport", frames, True) if is_nuscenes else Scene(LOG_ID, "PIT", frames, False)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, default=lambda array: array.tolist()))
    return path


def write_jsonl(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(frame, default=lambda array: array.tolist()) + "\n" for frame in frames))
    return path


def write_pickle(path, value, protocol):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def write_log_without_poses(scene, directory):
    records = []
    for frame in scene.frames:
        lines = frame.transform_lines(scene.get_window_pose(frame, "streammapnet"))
        elements = [{"category": line.category, "score": line.score, "points": line.points_m} for line in lines]
        records.append(
            {"drive": scene.name, "timestamp_ns": frame.timestamp_ns, "token": frame.token, "elements": elements}
        )
    return write_jsonl(directory / "log.jsonl", records)


def write_submission(scene, directory, producer, propagation_key):
    """``propagation_key`` is the key that identifies the producer: "prop", "props" or ``None``."""
    results = {}
    for frame in scene.frames:
        lines = frame.transform_lines(scene.get_window_pose(frame, producer))
        results[frame.token] = {
            "vectors": [line.points_m for line in lines],
            "scores": [line.score for line in lines],
            "labels": [STREAMMAPNET_LABELS[line.category] for line in lines],
        } | ({propagation_key: [False] * len(lines)} if propagation_key else {})
    return write_json(directory / "submission_vector.json", {"meta": {"output_format": "vector"}, "results": results})


def write_streammapnet(scene, directory):
    return write_submission(scene, directory, "streammapnet", "prop")


def write_maptracker(scene, directory):
    return write_submission(scene, directory, "maptracker", "props")


def write_maptracker_pickle(scene, directory, flatten=True, protocol=5):
    records = []
    for index, frame in enumerate(scene.frames):
        site_from_window = scene.get_window_pose(frame, "maptracker")
        lines = frame.transform_lines(site_from_window)
        rotation = site_from_window[:3, :3]
        if scene.is_nuscenes:
            # The stored rotation keeps the vehicle's roll and pitch, although the window is planar.
            rotation = rotation @ (project_to_se2(frame.site_from_ego).T @ frame.site_from_ego)[:3, :3]
        vectors = [line.points_m.ravel() if flatten else line.points_m for line in lines]
        records.append(
            {
                "vectors": np.array(vectors) if flatten and len(set(map(len, vectors))) < 2 else vectors,
                "labels": np.array([STREAMMAPNET_LABELS[line.category] for line in lines]),
                "scores": [np.float64(line.score) for line in lines],
                "scene_name": scene.name,
                "local_idx": index,
                "meta": {
                    "token": frame.token,
                    "ego2global_translation": site_from_window[:3, 3].copy(),
                    "ego2global_rotation": rotation.tolist(),
                },
            }
        )
    return write_pickle(directory / "pos_predictions.pkl", records, protocol)


def write_tracking_pickle(scene, directory):
    """The output of MapTracker's tracking script."""
    return write_maptracker_pickle(scene, directory, flatten=False, protocol=2)


def write_maptr(scene, directory, dimension=2):
    results = []
    for frame in scene.frames:
        vectors = [
            {
                "pts": line.points_m,
                "pts_num": len(line.points_m),
                "cls_name": line.category,
                "type": MAPTR_LABELS[line.category],
                "confidence_level": line.score,
            }
            for line in frame.transform_lines(scene.get_window_pose(frame, "maptr"), dimension)
        ]
        token = frame.token if scene.is_nuscenes else f"{scene.name}_{frame.token}"
        results.append({"sample_token": token, "vectors": vectors})
    return write_json(directory / "nuscmap_results.json", {"meta": {"use_camera": True}, "results": results})


def write_maptr_v2(scene, directory):
    return write_maptr(scene, directory, dimension=2 if scene.is_nuscenes else 3)


def write_sparsedrive(scene, directory):
    content = json.loads(write_submission(scene, directory, "sparsedrive", None).read_text())
    return write_json(directory / "submission_vector.json", {"results": content["results"]})


def build_vad_results(scene, directory):
    path = write_maptr(scene, directory)
    frames = {frame["sample_token"]: frame for frame in json.loads(path.read_text())["results"]}
    path.unlink()
    return {"meta": {}, "results": {token: [] for token in frames}, "map_results": frames, "plan_results": {}}


def write_vad(scene, directory):
    return write_json(directory / "results_nusc.json", build_vad_results(scene, directory))


class _TorchTensor:
    """Pickles as two nested calls, whose names ``write_vad_pickle`` replaces with those that PyTorch uses."""

    def __init__(self, is_storage=False):
        self.is_storage = is_storage

    def __reduce__(self):
        return (json.loads, (b"data",)) if self.is_storage else (json.dumps, (_TorchTensor(True), 0, (3,), (1,), False))


def write_vad_pickle(scene, directory):
    results = build_vad_results(scene, directory)
    for token, frame in results["map_results"].items():
        results["plan_results"][token] = [_TorchTensor(), _TorchTensor()]
        for line in frame["vectors"]:
            line |= {"pts": np.array(line["pts"]), "confidence_level": np.float64(line["confidence_level"])}
    content = pickle.dumps(results, 2).replace(b"json\nloads", b"torch.storage\n_load_from_bytes")
    path = directory / "results_nusc.pkl"
    path.write_bytes(content.replace(b"json\ndumps", b"torch._utils\n_rebuild_tensor_v2"))
    return path


def write_nuscenes_root(scene, directory):
    """Each sample also has a camera key frame and a lidar sweep, with a distant pose that a reader must not use."""
    extrinsics = NUSCENES_LIDAR._asdict()
    tables = {
        "log": [{"token": "log", "location": scene.site}],
        "scene": [{"token": "scene", "name": scene.name, "log_token": "log"}],
        "sensor": [{"token": "cam", "channel": "CAM_FRONT"}, {"token": "lidar", "channel": "LIDAR_TOP"}],
        "calibrated_sensor": [{"token": name, "sensor_token": name, **extrinsics} for name in ("cam", "lidar")],
        "sample": [
            {"token": frame.token, "timestamp": frame.timestamp_ns // 1000, "scene_token": "scene"}
            for frame in scene.frames
        ],
        "ego_pose": [{"token": "far", "translation": [9, 9, 0], "rotation": [1, 0, 0, 0]}],
        "sample_data": [],
    }
    for frame in scene.frames:
        pose = frame.site_from_ego
        tables["ego_pose"].append({"token": frame.token, "translation": pose[:3, 3], "rotation": compute_wxyz(pose)})
        tables["sample_data"] += [
            {
                "sample_token": frame.token,
                "calibrated_sensor_token": sensor,
                "is_key_frame": is_key_frame,
                "ego_pose_token": pose_token,
            }
            for sensor, is_key_frame, pose_token in (
                ("lidar", True, frame.token),
                ("lidar", False, "far"),
                ("cam", True, "far"),
            )
        ]
    for name, rows in tables.items():
        write_json(directory / "nuscenes" / "v1.0-trainval" / f"{name}.json", rows)
    return directory / "nuscenes"


def write_argoverse2_root(scene, directory):
    log_directory = directory / "av2" / "val" / scene.name
    write_json(log_directory / "map" / f"log_map_archive_{scene.name}____{scene.site}_city_1.json", {})
    rows = [
        (frame.timestamp_ns, *compute_wxyz(frame.site_from_ego), *frame.site_from_ego[:3, 3]) for frame in scene.frames
    ]
    names = ("timestamp_ns", "qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m")
    table = pyarrow.table(list(map(list, zip(*rows, strict=True))), names)
    feather.write_feather(table, log_directory / "city_SE3_egovehicle.feather")
    return directory / "av2"


def write_dataset_root(scene, directory):
    return (write_nuscenes_root if scene.is_nuscenes else write_argoverse2_root)(scene, directory)


def _build_info(scene, frame, pose_key_prefix):
    pose = frame.site_from_ego
    if not scene.is_nuscenes:
        return {"e2g_translation": pose[:3, 3], "e2g_rotation": pose[:3, :3], "log_id": scene.name}
    return {
        f"{pose_key_prefix}_translation": pose[:3, 3].tolist(),
        f"{pose_key_prefix}_rotation": compute_wxyz(pose),
        "lidar2ego_translation": frame.lidar.translation,
        "lidar2ego_rotation": frame.lidar.rotation,
        "timestamp": frame.timestamp_ns // 1000,
    }


def write_streammapnet_infos(scene, directory):
    infos = [
        _build_info(scene, frame, "e2g") | {"token": frame.token, "scene_name": scene.name} for frame in scene.frames
    ]
    if scene.is_nuscenes:
        return write_pickle(directory / "infos.pkl", [info | {"location": scene.site} for info in infos], 2)
    map_paths = {scene.name: f"val/{scene.name}/map/log_map_archive_{scene.name}____{scene.site}_city_1.json"}
    return write_pickle(directory / "infos.pkl", {"samples": infos, "id2map": map_paths}, 2)


def write_maptr_infos(scene, directory):
    annotations = {"gt_names": np.array(["car"]), "gt_boxes": np.zeros((0, 7)), "valid_flag": np.array([True])}
    infos = [_build_info(scene, frame, "ego2global") | annotations for frame in scene.frames]
    for info, frame in zip(infos, scene.frames, strict=True):
        if scene.is_nuscenes:
            info.update(token=frame.token, scene_token="f" * 32, map_location=scene.site)
        else:
            info.update(token=f"{scene.name}_{frame.token}", timestamp=frame.token)
    root = {"infos": infos} if scene.is_nuscenes else {"samples": infos, "id2map": {scene.name: {"divider": []}}}
    return write_pickle(directory / "infos.pkl", root, 2)


def write_csv_table(scene, directory):
    rows = [("qw", "qx", "qy", "qz", "x", "y", "z", "token" if scene.is_nuscenes else "timestamp_ns", "drive", "site")]
    for frame in scene.frames:
        pose = frame.site_from_ego
        rows.append((*compute_wxyz(pose), *pose[:3, 3], frame.token, scene.name, scene.site))
    path = directory / "poses.csv"
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_tum_trajectory(scene, directory):
    rows = [("# timestamp tx ty tz qx qy qz qw",)]
    for frame in scene.frames:
        seconds = f"{frame.timestamp_ns // 10**9}.{frame.timestamp_ns % 10**9:09d}"
        rows.append((seconds, *frame.site_from_ego[:3, 3], *np.roll(compute_wxyz(frame.site_from_ego), -1)))
    path = directory / "trajectory.txt"
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return path


def build_frame(index=0, **overrides):
    """One frame of a drive log. Consecutive indices are 5 m and 0.5 s apart."""
    return {
        "drive": "a",
        "timestamp_ns": 1533151603547590001 + index * 500_000_000,
        "pose": {"x": 500 + 5.0 * index, "y": 800.0, "yaw": 0.0},
        "elements": [build_element()],
    } | overrides


def build_element(**overrides):
    return {"category": "divider", "score": 0.9, "points": [[-20, 1.5], [20, 1.5]]} | overrides
