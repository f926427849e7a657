"""The JSON results of StreamMapNet, MapTracker, SparseDrive, MapTR and VAD. Points stay in the producer's frame."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from laneweave.formats.detections.detection_file import DetectionFile, Layout, NoDetectionsError
from laneweave.formats.detections.packed_lines import PackedLines, build_lines, create_line_locator, pack_json_lines
from laneweave.formats.parsing.file_errors import LocationFormatter, create_frame_locator, create_locator
from laneweave.formats.parsing.json_values import decode_frame, decode_json
from laneweave.formats.parsing.records import normalize_names, parse_argoverse2_token
from laneweave.formats.parsing.se3 import create_missing_poses
from laneweave.model import BOUNDARY, CROSSING, DIVIDER
from laneweave.runtime.errors import InputError

STREAMMAPNET_LABELS = {0: CROSSING, 1: DIVIDER, 2: BOUNDARY}
MAPTR_LABELS = {0: DIVIDER, 1: CROSSING, 2: BOUNDARY, 3: "centerline"}


class _Results(msgspec.Struct):
    results: dict[str, msgspec.Raw] | list[msgspec.Raw] = []
    map_results: dict[str, msgspec.Raw] | None = None


class _SubmissionFrame(msgspec.Struct, gc=False):
    vectors: list[msgspec.Raw] | None = None
    labels: list[int] | None = None
    scores: list[float | None] | None = None
    prop: msgspec.Raw = msgspec.Raw()
    props: msgspec.Raw = msgspec.Raw()


class _MapTRLine(msgspec.Struct, gc=False):
    pts: msgspec.Raw
    cls_name: str | None = None
    type: int | None = None
    confidence_level: float | None = None


class _MapTRFrame(msgspec.Struct, gc=False):
    sample_token: str | int
    vectors: list[_MapTRLine] | None = None


class _VADFrame(msgspec.Struct, gc=False):
    vectors: list[_MapTRLine] | None = None


_RESULTS_DECODER = msgspec.json.Decoder(_Results)
_SUBMISSION_FRAME_DECODER = msgspec.json.Decoder(_SubmissionFrame | None, strict=False)
_MAPTR_FRAME_DECODER = msgspec.json.Decoder(_MapTRFrame, strict=False)
_VAD_FRAME_DECODER = msgspec.json.Decoder(_VADFrame | None, strict=False)
_FAILED_SUBMISSION_FRAME = _SubmissionFrame()


def read_results_json(path: Path, content: bytes) -> DetectionFile:
    """Read a ``submission_vector.json``, or the results of MapTR or VAD. None of them holds poses."""
    root = decode_json(_RESULTS_DECODER, content, str(path))
    if root.map_results is not None:
        return _read_vad(path, root.map_results)
    if isinstance(root.results, list):
        return _read_maptr(path, root.results)
    if root.results and b'"vectors"' not in content:
        raise NoDetectionsError(f"{path}: no result has 'vectors', so these are not the results of a map detector")
    return _read_submission(path, root.results)


def _read_submission(path: Path, results: dict[str, msgspec.Raw]) -> DetectionFile:
    tokens = normalize_names(list(results), create_frame_locator(path))
    locate = create_locator(f"{path}, token", tokens)
    frames = []
    for index, raw in enumerate(results.values()):
        frame = decode_frame(_SUBMISSION_FRAME_DECODER, raw, locate(index))
        if frame is None or frame.vectors is None:
            frame = _FAILED_SUBMISSION_FRAME
        lengths = [len(values or ()) for values in (frame.vectors, frame.labels, frame.scores)]
        if len(set(lengths)) > 1:
            raise InputError(
                f"{locate(index)}: vectors, labels and scores must have the same length, "
                f"got {lengths[0]}, {lengths[1]} and {lengths[2]}"
            )
        frames.append(frame)
    return build_result_file(
        path,
        _infer_submission_layout(frames),
        tokens,
        [frame.vectors for frame in frames],
        [get_category(label, STREAMMAPNET_LABELS) for frame in frames for label in frame.labels or ()],
        [score for frame in frames for score in frame.scores or ()],
        pack_json_lines,
    )


def _infer_submission_layout(frames: Sequence[_SubmissionFrame]) -> Layout:
    """The files differ in one key, which StreamMapNet spells ``prop``, MapTracker ``props``, and SparseDrive omits."""
    has_prop = any(frame.prop for frame in frames)
    has_props = any(frame.props for frame in frames)
    if has_prop == has_props:
        return Layout.UNIDENTIFIED_SUBMISSION
    return Layout.STREAMMAPNET if has_prop else Layout.MAPTRACKER


def _read_maptr(path: Path, results: list[msgspec.Raw]) -> DetectionFile:
    locate = create_frame_locator(path)
    frames = [decode_frame(_MAPTR_FRAME_DECODER, raw, locate(index)) for index, raw in enumerate(results)]
    tokens = normalize_names([frame.sample_token for frame in frames], locate)
    return _build_maptr_file(path, tokens, [frame.vectors for frame in frames])


def _read_vad(path: Path, results: dict[str, msgspec.Raw]) -> DetectionFile:
    """VAD keys MapTR's frames by token."""
    tokens = normalize_names(list(results), create_frame_locator(path))
    locate = create_locator(f"{path}, token", tokens)
    frames = [decode_frame(_VAD_FRAME_DECODER, raw, locate(index)) for index, raw in enumerate(results.values())]
    return _build_maptr_file(path, tokens, [None if frame is None else frame.vectors for frame in frames])


def _build_maptr_file(
    path: Path, tokens: Sequence[str | None], frames: Sequence[list[_MapTRLine] | None]
) -> DetectionFile:
    lines = [line for frame in frames for line in frame or ()]
    return build_result_file(
        path,
        Layout.MAPTR,
        tokens,
        [None if frame is None else [line.pts for line in frame] for frame in frames],
        [line.cls_name or ("" if line.type is None else get_category(line.type, MAPTR_LABELS)) for line in lines],
        [line.confidence_level for line in lines],
        pack_json_lines,
    )


def get_category(label: int, categories_by_label: dict[int, str]) -> str:
    """Return the category of ``label``, or ``label_<n>`` for a class that the producer does not define."""
    return categories_by_label.get(label) or f"label_{label}"


def build_result_file[T](
    path: Path,
    layout: Layout,
    tokens: Sequence[str | None],
    vectors_by_frame: Sequence[Sequence[T] | None],
    categories: Sequence[str],
    scores: Sequence[float | None],
    pack_vectors: Callable[[Sequence[T], LocationFormatter], PackedLines],
) -> DetectionFile:
    """Build a file whose frames have only a token. A frame whose vectors are ``None`` has failed."""
    line_counts = [len(vectors or ()) for vectors in vectors_by_frame]
    locate_line = create_line_locator(line_counts, create_locator(f"{path}, token", tokens))
    packed = pack_vectors([vector for vectors in vectors_by_frame for vector in vectors or ()], locate_line)
    parsed_tokens = list(map(parse_argoverse2_token, tokens))
    return DetectionFile(
        path=path,
        layout=layout,
        lines=build_lines(packed, line_counts, categories, scores, locate_line),
        has_z=packed.has_z,
        failed_frames=frozenset(index for index, vectors in enumerate(vectors_by_frame) if vectors is None),
        site_from_ego=create_missing_poses(len(tokens)),
        drives=[token.log_id for token in parsed_tokens],
        sites=[None] * len(tokens),
        timestamps_ns=[token.timestamp_ns for token in parsed_tokens],
        tokens=tokens,
    )
