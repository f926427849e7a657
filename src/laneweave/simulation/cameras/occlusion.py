"""Occlusion of ground truth lines by boxes."""

import numpy as np

from laneweave.geometry.jit import Records, compile_kernel
from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import Map
from laneweave.model.arrays import Floats, Ints
from laneweave.simulation.cameras.boxes import intersect_ray_box
from laneweave.simulation.cameras.rig import RIG, WIDTH_PX

VISIBLE = 1 << 30
_HALF_WINDOW_M = (30.0, 15.0)
_STEP_M = 0.5
_EGO_FROM_MOUNTS = np.array([camera.ego_from_mount for camera in RIG])
_HALF_TANGENTS = np.array([WIDTH_PX / 2 / camera.focal_px for camera in RIG])


def sample_lines_m(truth: Map) -> Floats:
    """Return (N, 2) points that are evenly spaced along all lines."""
    lengths_m = [compute_arc_lengths_m(line.points)[-1] for line in truth.elements]
    pairs = zip(truth.elements, lengths_m, strict=True)
    return np.concatenate(
        [interpolate_polyline(line.points, np.arange(_STEP_M / 2, end_m, _STEP_M)) for line, end_m in pairs]
    )


def find_occluder_ids(samples_m: Floats, site_from_ego: Floats, boxes: Records) -> Ints:
    """For each sample in the 60 x 30 m window, return the lowest id such that the boxes up to that id hide it.

    A sample is hidden when its sight line is blocked from every camera that faces it. Otherwise, and if no camera
    faces it, the result is ``VISIBLE``.
    """
    in_ego_m = (samples_m - site_from_ego[:2, 3]) @ site_from_ego[:2, :2]
    inside_m = samples_m[(np.abs(in_ego_m) <= _HALF_WINDOW_M).all(axis=1)]
    return _trace_sight_lines(inside_m, site_from_ego @ _EGO_FROM_MOUNTS, _HALF_TANGENTS, boxes)


@compile_kernel
def _trace_sight_lines(samples_m: Floats, site_from_mounts: Floats, half_tangents: Floats, boxes: Records) -> Ints:
    occluder_ids = np.full(len(samples_m), VISIBLE)
    for sample in range(len(samples_m)):
        max_id = -1
        for camera in range(len(site_from_mounts)):
            mount = site_from_mounts[camera]
            dx_m = samples_m[sample, 0] - mount[0, 3]
            dy_m = samples_m[sample, 1] - mount[1, 3]
            longitudinal_m = dx_m * mount[0, 0] + dy_m * mount[1, 0]
            lateral_m = dx_m * mount[0, 1] + dy_m * mount[1, 1]
            if abs(lateral_m) > longitudinal_m * half_tangents[camera]:
                continue
            min_id = VISIBLE
            for box in boxes:
                entry, exit_ = intersect_ray_box(box, mount[0, 3], mount[1, 3], dx_m, dy_m, 0.0)
                # The sight line falls all the way, so it is lowest where it leaves the box.
                if 0 < entry < min(exit_, 1.0) and mount[2, 3] * (1 - exit_) < box.height_m:
                    min_id = min(min_id, box.occluder_id)
            max_id = max(max_id, min_id)
        if max_id >= 0:
            occluder_ids[sample] = max_id
    return occluder_ids
