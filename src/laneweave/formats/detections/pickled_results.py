"""The result pickles of MapTracker and VAD. Points stay in the producer's frame."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laneweave.formats.detections.detection_file import DetectionFile, Layout, NoDetectionsError
from laneweave.formats.detections.packed_lines import build_lines, create_line_locator, pack_arrays
from laneweave.formats.detections.results import STREAMMAPNET_LABELS, build_result_file, get_category
from laneweave.formats.parsing.file_errors import create_frame_locator, create_locator, prefix_errors
from laneweave.formats.parsing.records import are_nuscenes_tokens, normalize_names, parse_argoverse2_token
from laneweave.formats.parsing.safe_pickle import SafePickle, parse_pickled_name
from laneweave.formats.parsing.se3 import build_poses_from_rows, project_to_se2
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError


class _PickledLine(NamedTuple):
    points_m: Floats
    category: str
    score: float


class _PickledFrame(NamedTuple):
    scene: str | None
    token: str | None
    pose_row: list[float]
    vectors: list[Floats]
    categories: list[str]
    scores: list[float]


def read_results_pickle(path: Path, content: bytes) -> DetectionFile:
    """Read VAD's ``results_nusc.pkl``, or MapTracker's ``pos_predictions.pkl`` or ``pos_predictions_<k>.pkl``."""
    pickled = SafePickle(path, content)
    root = pickled.value
    if isinstance(root, dict) and isinstance(root.get("map_results"), dict):
        return _read_vad(path, pickled, root["map_results"])
    if isinstance(root, list) and any(isinstance(record, dict) and "vectors" in record for record in root):
        return _read_maptracker(path, pickled, root)
    raise NoDetectionsError(
        f"{path}: not MapTracker's pos_predictions.pkl, which is a list of frames with 'vectors', nor VAD's "
        "results_nusc.pkl, which has 'map_results'. Pass an info pickle as poses (--poses)"
    )


def _read_vad(path: Path, pickled: SafePickle, records_by_token: dict[str, Any]) -> DetectionFile:
    tokens = normalize_names(list(map(parse_pickled_name, records_by_token)), create_frame_locator(path))
    locate = create_locator(f"{path}, token", tokens)
    frames = []
    for index, record in enumerate(records_by_token.values()):
        with prefix_errors(locate(index)):
            frames.append(_parse_vad_frame(pickled, record))
    lines = [line for frame in frames for line in frame or ()]
    return build_result_file(
        path,
        Layout.MAPTR,
        tokens,
        [None if frame is None else [line.points_m for line in frame] for frame in frames],
        [line.category for line in lines],
        [line.score for line in lines],
        pack_arrays,
    )


def _parse_vad_frame(pickled: SafePickle, record: Any) -> list[_PickledLine] | None:
    """Return the lines of a frame, or ``None`` if the detector gave no result for it."""
    records = record.get("vectors") if isinstance(record, dict) else record
    if records is None:
        return None
    if not (isinstance(records, list) and all(isinstance(line, dict) and "pts" in line for line in records)):
        raise InputError("'vectors' must be a list of dicts with the keys 'pts', 'cls_name' and 'confidence_level'")
    lines = []
    for line in records:
        score = pickled.to_floats(line.get("confidence_level", 1.0), "confidence_level")
        if score.size != 1:
            raise InputError(f"confidence_level must be one number, got the shape {score.shape}")
        category = parse_pickled_name(line.get("cls_name")) or ""
        lines.append(_PickledLine(pickled.to_floats(line["pts"], "pts"), category, score.item()))
    return lines


def _read_maptracker(path: Path, pickled: SafePickle, records: list[Any]) -> DetectionFile:
    locate = create_frame_locator(path)
    frames = []
    for index, record in enumerate(records):
        with prefix_errors(locate(index)):
            frames.append(_parse_pickled_frame(pickled, record))
    tokens = normalize_names([frame.token for frame in frames], locate)
    line_counts = [len(frame.vectors) for frame in frames]
    locate_line = create_line_locator(line_counts, locate)
    packed = pack_arrays([vector for frame in frames for vector in frame.vectors], locate_line)
    categories = [category for frame in frames for category in frame.categories]
    scores = [score for frame in frames for score in frame.scores]
    lines = build_lines(packed, line_counts, categories, scores, locate_line)
    poses = build_poses_from_rows([frame.pose_row for frame in frames], locate)
    scenes = normalize_names([frame.scene for frame in frames], locate)
    is_nuscenes = are_nuscenes_tokens(tokens) or all(re.fullmatch(r"scene-\d{4}", scene or "") for scene in scenes)
    return DetectionFile(
        path=path,
        layout=Layout.MAPTRACKER_PICKLE,
        lines=lines,
        has_z=packed.has_z,
        failed_frames=frozenset(index for index, record in enumerate(records) if record.get("vectors") is None),
        # On nuScenes the points are relative to a planar pose, although the stored rotation has roll and pitch.
        site_from_ego=project_to_se2(poses) if is_nuscenes else poses,
        drives=scenes,
        sites=[None] * len(frames),
        timestamps_ns=[parse_argoverse2_token(token).timestamp_ns for token in tokens],
        tokens=tokens,
    )


def _parse_pickled_frame(pickled: SafePickle, record: Any) -> _PickledFrame:
    if isinstance(record, dict) and record.get("vectors") is None:
        record = record | {"vectors": [], "labels": [], "scores": []}
    if not (isinstance(record, dict) and record.keys() >= {"vectors", "labels", "scores"}):
        raise InputError("expected a dict with the keys 'vectors', 'labels' and 'scores'")
    meta = record["meta"] if isinstance(record.get("meta"), dict) else {}
    vectors = record["vectors"]
    labels = pickled.to_floats(record["labels"], "labels")
    scores = pickled.to_floats(record["scores"], "scores")
    shape = (len(vectors),) if isinstance(vectors, list | tuple) else np.shape(vectors)[:1]
    if not (shape and shape == labels.shape == scores.shape):
        raise InputError(
            "vectors, labels and scores must have one entry per line, "
            f"got the shapes {shape}, {labels.shape} and {scores.shape}"
        )
    for label in labels.tolist():
        if not label.is_integer():
            raise InputError(f"labels must be integers, got {label:g}")
    arrays = [pickled.to_floats(vector, "a vector") for vector in vectors]
    return _PickledFrame(
        parse_pickled_name(record.get("scene_name", meta.get("scene_name"))),
        parse_pickled_name(meta.get("token")),
        pickled.to_pose_row(meta.get("ego2global_translation"), meta.get("ego2global_rotation")),
        [array.reshape(-1, 2) if array.ndim == 1 and not array.size % 2 else array for array in arrays],
        [get_category(int(label), STREAMMAPNET_LABELS) for label in labels.tolist()],
        scores.tolist(),
    )
