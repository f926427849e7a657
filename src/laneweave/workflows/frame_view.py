"""Render the effect of helper frames on one camera frame."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from laneweave.camera.dataset import clip_truth_to_window
from laneweave.camera.frame_index import PADDING_INDEX, FrameIndex
from laneweave.camera.inference import prepare_inference
from laneweave.camera.model import CameraModel
from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.geometry.clipping import MapClipper
from laneweave.model import Element
from laneweave.model.arrays import Floats, Ints
from laneweave.model.cameras import CameraLog
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, write_atomically
from laneweave.visualization.camera_frame import HelpedFrame, render_camera_frame_png
from laneweave.visualization.overwrite import check_view_output


def view_frame(
    logs: Iterable[CameraLog],
    token: str,
    out: PathLike,
    *,
    model: CameraModel | PathLike | None = None,
    segmenter: SurfaceSegmenter | None = None,
    k: int | None = None,
    policy: str = "ovs",
    seed: int = 0,
    device: str | None = None,
) -> HelpedFrame:
    """Write a PNG of one frame's uncertainty map, its helpers, and its detections without and with them.

    The keyword arguments are those of ``perceive`` and select the same helpers. Only the frame named by ``token`` and
    its helper candidates are encoded.

    Returns:
        The data shown in the image.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() != ".png":
        raise InputError(f"out (-o) must have the suffix .png, got {out}")
    check_view_output(out)
    predictor, helper_count, candidate_ids = prepare_inference(logs, model, k, policy, seed, device, segmenter)
    frame_index = predictor.frame_index
    tokens = [frame.token for frame in frame_index.frames]
    if token not in tokens:
        raise InputError(f"no frame has the token {token!r}: use a token from the drive logs, such as {tokens[0]!r}")
    ego_id = tokens.index(token)
    ego_ids = np.array([ego_id])
    helper_ids = predictor.select_helpers(ego_ids, candidate_ids, helper_count)
    (single_vehicle_elements,) = predictor.predict_elements(ego_ids, helper_ids[:, :0])
    (fused_elements,) = predictor.predict_elements(ego_ids, helper_ids)
    eligible_ids = frame_index.candidates[ego_id] if policy == "ovs" else frame_index.pools.of(ego_id)
    frame = HelpedFrame(
        token=token,
        policy=policy,
        window=frame_index.window,
        uncertainty=predictor.predict_uncertainty(ego_ids)[0, 0].cpu().numpy(),
        alone=single_vehicle_elements,
        helped=fused_elements,
        truth=_load_frame_truth(frame_index, ego_id),
        ego_from_candidates=_compute_unpadded_poses(frame_index, ego_id, eligible_ids),
        ego_from_helpers=_compute_unpadded_poses(frame_index, ego_id, helper_ids[0]),
    )
    write_atomically(out, render_camera_frame_png(frame))
    return frame


def _compute_unpadded_poses(frame_index: FrameIndex, ego_id: int, frame_ids: Ints) -> Floats:
    """Return the (N, 3) x, y and yaw in the ego frame of the ``frame_ids`` that are not padding."""
    return frame_index.compute_relative_poses(np.array([ego_id]), frame_ids[frame_ids != PADDING_INDEX][None])[0]


def _load_frame_truth(frame_index: FrameIndex, ego_id: int) -> list[Element]:
    """Return the 2D ground truth in the ego frame, or an empty list if the log has none."""
    load_truth = frame_index.log_by_frame[ego_id].truth
    if not load_truth:
        return []
    elements = clip_truth_to_window(MapClipper(load_truth()), frame_index.window, frame_index.site_from_ego[ego_id])
    return [replace(element, points=element.points[:, :2]) for element in elements]
