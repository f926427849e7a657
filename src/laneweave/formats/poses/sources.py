"""Format detection for pose sources, and the info pickles of StreamMapNet, MapTracker, MapTR and MapTRv2."""

import re
from pathlib import Path
from typing import Any

from laneweave.formats.datasets.argoverse2.logs import find_pose_files, parse_city_code
from laneweave.formats.datasets.nuscenes.tables import find_version_directories
from laneweave.formats.parsing.file_errors import create_frame_locator, read_file_bytes
from laneweave.formats.parsing.pose_table import Dataset, PoseSelection, PoseTable
from laneweave.formats.parsing.records import MAX_TIME_NS, normalize_names, parse_argoverse2_token
from laneweave.formats.parsing.safe_pickle import SafePickle, is_pickle, parse_pickled_name
from laneweave.formats.parsing.se3 import build_poses_from_rows
from laneweave.formats.poses.argoverse2 import read_argoverse2_poses
from laneweave.formats.poses.nuscenes import read_nuscenes_poses
from laneweave.formats.poses.text import read_pose_text
from laneweave.runtime.errors import InputError

POSE_FORMATS = "a nuScenes or Argoverse 2 root, an info pickle, or a CSV, TUM, GPX or NMEA file"
_SIGNATURE_BYTES = 65_536
_GPX_SIGNATURE = re.compile(rb"<gpx[\s>]")
_NMEA_SIGNATURE = re.compile(rb"\$[A-Z]{2}(?:RMC|GGA|GNS|GLL|GS[ATV]|VTG|ZDA|TXT),")


def read_pose_table(path: Path, selection: PoseSelection) -> PoseTable:
    """Read a nuScenes root, an Argoverse 2 root or pose file, an info pickle, or a CSV, TUM, GPX or NMEA file.

    ``selection`` limits what is read from the two datasets. The other formats are read in full.
    """
    if path.is_dir():
        if version_directories := find_version_directories(path):
            return read_nuscenes_poses(path, version_directories, selection)
        if pose_files := find_pose_files(path):
            return read_argoverse2_poses(path, pose_files, selection)
        raise InputError(
            f"{path}: poses (--poses) is a directory that holds neither nuScenes tables (v1.0-*/sample.json) nor "
            "Argoverse 2 logs (<log id>/city_SE3_egovehicle.feather)"
        )
    content = read_file_bytes(path)
    if is_pickle(path, content):
        return parse_info_pickle(path, SafePickle(path, content))
    if content.startswith(b"ARROW1"):
        return read_argoverse2_poses(path, [path], selection)
    table = _read_text_format(path, content, selection)
    if table.utm_codes is not None and not table.utm_codes.any():
        raise InputError(
            f"{path}: no GNSS fix gives a pose: either none is valid, or the track has no headings and the vehicle "
            "never moves far enough to estimate them. Give a longer track, or a CSV table with a 'heading' column"
        )
    return table


def _read_text_format(path: Path, content: bytes, selection: PoseSelection) -> PoseTable:
    # The two parsers are imported only when needed, to keep the start-up of other commands short.
    head = content[:_SIGNATURE_BYTES]
    if _GPX_SIGNATURE.search(head):
        from laneweave.formats.poses.gpx import read_gpx

        return read_gpx(path, content)
    if _NMEA_SIGNATURE.search(head):
        from laneweave.formats.poses.nmea import read_nmea

        return read_nmea(path, content, selection)
    return read_pose_text(path, content)


def parse_info_pickle(path: Path, pickled: SafePickle) -> PoseTable:
    """Read any producer's layout. A lidar calibration identifies nuScenes, and a ``log_id`` Argoverse 2."""
    root = pickled.value if isinstance(pickled.value, dict) else {"samples": pickled.value}
    records = _get_first(root, "samples", "infos")
    if not (isinstance(records, list) and records and all(map(_is_info_record, records))):
        raise InputError(f"{path}: not an info pickle: expected a list of frames, each with a token and a pose")
    locate = create_frame_locator(path)

    def read_names(*keys: str) -> list[str | None]:
        return normalize_names([parse_pickled_name(_get_first(record, *keys)) for record in records], locate)

    ego_rows = []
    lidar_rows = []
    for index, record in enumerate(records):
        translation = _get_first(record, "e2g_translation", "ego2global_translation")
        rotation = _get_first(record, "e2g_rotation", "ego2global_rotation")
        try:
            ego_rows.append(pickled.to_pose_row(translation, rotation))
            lidar_rows.append(
                pickled.to_pose_row(record.get("lidar2ego_translation"), record.get("lidar2ego_rotation"))
            )
        except InputError as error:
            raise InputError(f"{locate(index)}: {error}") from None
    site_from_ego = build_poses_from_rows(ego_rows, locate)
    tokens = read_names("token")
    drives = read_names("log_id", "scene_name", "scene_token")
    if any(lidar_rows):
        sites = read_names("location", "map_location")
        timestamps_ns = [_convert_microseconds_to_ns(record.get("timestamp")) for record in records]
        site_from_lidar = site_from_ego @ build_poses_from_rows(lidar_rows, locate)
        return PoseTable(path, Dataset.NUSCENES, site_from_ego, drives, sites, timestamps_ns, tokens, site_from_lidar)
    # Only StreamMapNet and MapTracker store the map paths, which contain the city code.
    map_paths = root["id2map"] if isinstance(root.get("id2map"), dict) else {}
    cities = {log_id: parse_city_code(file) for log_id, file in map_paths.items() if isinstance(file, str)}
    sites = [cities.get(drive) for drive in drives]
    timestamps_ns = [parse_argoverse2_token(token).timestamp_ns for token in tokens]
    dataset = Dataset.ARGOVERSE if "log_id" in records[0] else None
    return PoseTable(path, dataset, site_from_ego, drives, sites, timestamps_ns, tokens)


def _is_info_record(value: Any) -> bool:
    return isinstance(value, dict) and "token" in value


def _get_first(record: dict[Any, Any], *keys: str) -> Any:
    """Return the value of the first of ``keys`` that ``record`` has, or ``None``."""
    return next((record[key] for key in keys if key in record), None)


def _convert_microseconds_to_ns(value: Any) -> int | None:
    return value * 1000 if isinstance(value, int) and abs(value) <= MAX_TIME_NS // 1000 else None
